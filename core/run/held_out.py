"""The held-out samples' hidden states, and the alert that their errors can raise."""

from collections.abc import Generator, Iterable
from functools import partial
from statistics import median

from bitlathe.core.events import Event, Finding, LayerDone
from bitlathe.core.network.block_pass import BlockPass, BlockReader
from bitlathe.core.network.states import States, embedded
from bitlathe.core.project.workfolder import WorkFolder, held_out_path
from bitlathe.core.run.preparation import Prepared, samples_digest

TOO_SMALL = "calibration-too-small"
WIDE_GAP = 1.4  # SmolLM2's first blocks pass it at about 2,000 tokens, and have 1.1 at 8,000


def held_out_digest(prepared: Prepared) -> str:
    """Another release may hold out other samples, so saved states are known by this."""
    return samples_digest(prepared.texts.held_out) if prepared.texts.held_out else ""


def held_out_states(
    prepared: Prepared, work: WorkFolder, block: int, rank: int = 0
) -> Generator[Event, None, States | None]:
    """The states that enter `block`: the saved ones, or else new ones, from the embedding on."""
    samples, network = prepared.texts.held_out, prepared.network
    if not samples:
        return None
    if work.progress.held_out == held_out_digest(prepared):
        lengths = [len(sample) for sample in samples]
        return States.of(network, held_out_path(work.path, block), lengths)
    path = partial(held_out_path, work.path, rank=rank)
    states = embedded(path(0), network, prepared.weights, samples)
    reader = BlockReader(prepared.weights, network.device)
    blocks = BlockPass(network, reader, work.progress.batching.with_tokens(states.longest))
    return (yield from blocks.advance(states, range(block), path))


def too_small(events: Iterable[Event]) -> Finding | None:
    """The alert, if one block's layers do far worse on held-out text.

    Each error is taken relative to plain rounding's, which cancels whatever makes one text harder
    than the other. Experts get too few held-out tokens to tell, and have an alert of their own.
    """
    layers = [each for each in events if isinstance(each, LayerDone) and each.expert is None]
    gaps = [
        each.held_out_error / each.held_out_rtn_error * each.rtn_error / each.error
        for each in layers
        if each.held_out_error and each.held_out_rtn_error and each.error and each.tokens
    ]
    gap = median(gaps) if gaps else 0
    if not gap > WIDE_GAP:
        return None
    return Finding(
        code=TOO_SMALL,
        severity="warning",
        message=f"This block's error is {gap:.1f} times as high on held-out text as on the "
        "calibration samples: they are too few, or too much alike, and the export will be worse "
        "than it could be.",
        advice="Stop, and start again with more samples or more varied ones.",
        block=layers[0].block,
        setting="samples",
    )
