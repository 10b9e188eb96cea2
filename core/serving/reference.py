"""Our own log-probabilities for the probes, and how far a sound server's arithmetic would move them.

Both are computed on the CPU, a block at a time: the cards are the server's, and on them we compute in 16 bit too.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.errors import RunFailed
from bitlathe.core.evaluation.passes import ModelPass
from bitlathe.core.evaluation.windows import ScoringText, check_vocabulary
from bitlathe.core.events import Phase
from bitlathe.core.network.sample import Sample
from bitlathe.core.serving.clients.client import TOP, Likeliest
from bitlathe.core.serving.probes import Probes
from bitlathe.core.system.devices import HOST, default_threads, tuned
from bitlathe.core.system.failures import explained

SMALL_BLOCK = 32  # of inputs, in a layer whose width the larger blocks do not divide


class Prediction(NamedTuple):
    """Our own of the token that follows a prompt."""

    prompt: list[int]
    logprobs: Tensor  # [vocabulary]
    rounded: Likeliest  # with a server's rounding


@dataclass(frozen=True)
class Reference:
    probes: Probes
    openings: list[Prediction]
    long: list[Prediction]  # shortest first, so that each extends the server's cache
    quiz: list[Prediction]


def compute_reference(weights: Checkpoint, probes: Probes) -> Generator[Phase, None, Reference]:
    groups = probes.openings, [probes.long], [probes.quiz] if probes.quiz else []
    return Reference(probes, *(yield from predict(weights, groups)))


def predict(weights: Checkpoint, groups: Sequence[Sequence[Sample]]) -> Generator[Phase, None, list[list[Prediction]]]:
    """For each group, those at all its samples' scored positions."""
    text = ScoringText.of("general", (sample for group in groups for sample in group))
    check_vocabulary(weights.architecture, text.samples)
    with explained("try again."), tuned(default_threads()), TemporaryDirectory(prefix="bitlathe-") as scratch:
        exact = yield from _logprobs(weights, text, Path(scratch, "exact"), nullcontext(), 0)
        rounded = yield from _logprobs(weights, text, Path(scratch, "rounded"), ServerRounding(weights.input_block), 1)
    if exact.isnan().any() or rounded.isnan().any():
        raise RunFailed("The export gives NaN logits in our own pass. Its weights are damaged; do not serve it.")
    rows = zip(exact, rounded, strict=True)
    predicted = {id(sample): list(_predictions(sample, rows)) for sample in text.samples}
    return [[each for sample in group for each in predicted[id(sample)]] for group in groups]


def _predictions(sample: Sample, rows: Iterator[tuple[Tensor, Tensor]]) -> Iterator[Prediction]:
    for position in sample.scored:
        exact, rounded = next(rows)
        values, tokens = rounded.topk(TOP)
        head = Likeliest(dict(zip(tokens.tolist(), values.tolist(), strict=True)), float(values[-1]))
        yield Prediction(sample.ids[:position], exact, head)


def _logprobs(
    weights: Checkpoint, text: ScoringText, path: Path, arithmetic: AbstractContextManager[Any], lap: int
) -> Generator[Phase, None, Tensor]:
    """[scored positions, vocabulary]. `arithmetic` is left before each yield, so that it never reaches the caller."""
    blocks = len(weights.architecture.blocks)
    model = ModelPass(weights, [text], path, HOST)
    steps = model.run(range(blocks))
    while True:
        with arithmetic:
            event = next(steps, None)
            if event is None:
                return torch.cat(list(model.log_probabilities(text)))
        if isinstance(event, Phase):
            done = lap * blocks + event.done
            yield Phase(name="evaluate", detail="computing our own log-probabilities", done=done, total=2 * blocks)


class ServerRounding(TorchFunctionMode):
    """Each linear rounds its inputs to 8 bits, as llama.cpp's do, and its outputs to bfloat16, as a GPU's do.

    The products stay in float32, which many CPUs compute tens of times faster than bfloat16.
    """

    def __init__(self, block: int) -> None:
        super().__init__()
        self._block = block

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not torch.nn.functional.linear or not args:
            return function(*args, **kwargs or {})
        inputs, *others = args
        return function(_in_8_bits(inputs, self._block), *others, **kwargs or {}).bfloat16().to(inputs.dtype)


def _in_8_bits(inputs: Tensor, block: int) -> Tensor:
    width = inputs.shape[-1]
    blocks = inputs.unflatten(-1, (-1, math.gcd(width, SMALL_BLOCK) if width % block else block))
    steps = blocks.abs().amax(-1, keepdim=True).div_(127).clamp_(min=torch.finfo(inputs.dtype).tiny)
    rounded: Tensor = (blocks / steps).round_().mul_(steps)
    return rounded.flatten(-2)
