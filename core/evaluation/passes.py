"""Each model's pass over the scoring texts, with one block in memory at a time."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from bitlathe.core.evaluation.generation_layers import load_block, runs_packed
from bitlathe.core.evaluation.rounded import PlainlyRounded
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.events import Event, Phase, TextKind
from bitlathe.core.network.batching import Batching
from bitlathe.core.network.block_pass import BlockPass, BlockReader
from bitlathe.core.network.lazy import LazyBlock
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.readout import Readout
from bitlathe.core.network.sample import vision_document
from bitlathe.core.network.states import States, advanced, embedded
from bitlathe.core.network.weights import Weights
from bitlathe.core.planning.estimate import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS
from bitlathe.core.system.devices import HOST, scoring_dtype, total_memory
from bitlathe.core.system.shares import READ_AHEAD

LOGITS_AT_ONCE = 3 << 22


class ModelPass:
    """One model's hidden states for the texts, which `run` takes through its blocks."""

    def __init__(self, model: Weights, texts: Sequence[ScoringText], path: Path, device: torch.device) -> None:
        self._model = model
        self._longest = max(len(text.samples[0]) for text in texts)
        vision = vision_document(sample for text in texts for sample in text.samples)
        self._network = network_for(model, device, scoring_dtype(device), self._longest, vision)
        tokens = GPU_BATCH_TOKENS if device.type == "cuda" else CPU_BATCH_TOKENS
        self._batching = Batching(tokens=tokens, expert_bytes=0, threads=torch.get_num_threads())
        self._states: dict[tuple[TextKind, str, bool], States] = {}
        for number, text in enumerate(texts):
            file = path.with_name(f"{path.name}-{number}")
            self._states[text.kind, text.source, text.pictures] = embedded(file, self._network, model, text.samples)

    def run(self, indices: Sequence[int], rounded: Sequence["ModelPass"] = ()) -> Iterator[Event]:
        """Yields one Phase before each block. `rounded` copies of this model share its reading."""
        model, network = self._model, self._network
        device, blocks = network.device, len(model.architecture.blocks)

        def phase(index: int) -> Phase:
            detail = f"block {index + 1} of {blocks}"
            return Phase(name="evaluate", detail=detail, done=index, total=blocks + 1)

        def visit(block: LoadedBlock) -> Sequence[Event]:
            if runs_packed(model, device):
                self._advance(block, load_block(network, model, block.index))
                return ()
            # Not `block.module`, which would hold the weights that rounding takes over.
            self._advance(block, network.build_block(block.index, block.weights))
            for other in rounded:
                other._advance(block, other._rounded_block(block.index, block.weights))
            return ()

        room = int(READ_AHEAD * total_memory(HOST)) if device.type == "cuda" else 0
        reader = BlockReader(model, device, room)
        return BlockPass(network, reader, self._batching).run(indices, visit, phase)

    def log_probabilities(self, text: ScoringText) -> Iterator[Tensor]:
        """[tokens, vocabulary], a few at a time, for every token that is scored."""
        head, device = self._network.head(self._model), self._network.device
        tokens = max(64, LOGITS_AT_ONCE // self._model.architecture.config.size("vocab_size"))
        batches = self._states[text.kind, text.source, text.pictures].batches(1, device)
        for sample, batch in zip(text.samples, batches, strict=True):
            before = torch.tensor(sample.scored, device=device) - 1
            # In even pieces, since each reads the whole head.
            for hidden in batch.hidden[:, before].tensor_split(math.ceil(len(before) / tokens) or 1, 1):
                yield head(hidden)[0].float().log_softmax(-1)

    def continuations(self, text: ScoringText) -> Iterator[tuple[list[float], list[bool], Tensor]]:
        """For each sample: its scored tokens' log-probabilities, whether each is the likeliest, and all
        log-probabilities [vocabulary] in the last one's place.

        A sample scores few tokens, so several share each reading of the head.
        """
        head, device = self._network.head(self._model), self._network.device
        tokens = max(64, LOGITS_AT_ONCE // self._model.architecture.config.size("vocab_size"))
        batches = self._states[text.kind, text.source, text.pictures].batches(1, device)
        rows = (
            batch.hidden[0, position - 1]
            for sample, batch in zip(text.samples, batches, strict=True)
            for position in sample.scored
        )

        def predictions() -> Iterator[Tensor]:
            while some := [row.clone() for row in islice(rows, tokens)]:
                yield from head(torch.stack(some)[None])[0].float().log_softmax(-1).cpu()

        predicted = predictions()
        for sample in text.samples:
            chosen, greedy = [], []
            for position in sample.scored:
                last = next(predicted)
                chosen.append(float(last[sample.ids[position]]))
                greedy.append(int(last.argmax()) == sample.ids[position])
            yield chosen, greedy, last

    def discard(self) -> None:
        for states in self._states.values():
            states.path.unlink()

    def outputs(self, text: ScoringText) -> Iterator[Tensor]:
        """A classifier's or an embedding model's [tokens, outputs], a sample at a time."""
        readout = Readout(self._model, self._network)
        batches = self._states[text.kind, text.source, text.pictures].batches(1, self._network.device)
        return (readout(batch.hidden)[0] for batch in batches)

    def _advance(self, block: LoadedBlock, module: nn.Module) -> None:
        following = {}

        def attempt(tokens: int) -> None:
            for kind, states in self._states.items():
                path = states.path.with_suffix(f".{block.index}")
                following[kind] = advanced(self._network, block.index, module, states, path, tokens)

        # Only the batches shrink. That changes no export, so it is not reported.
        backoff = replace(block.backoff, batching=self._batching, resident=[])
        deque(backoff.over_samples(self._longest, attempt), maxlen=0)
        self.discard()
        self._states = following

    def _rounded_block(self, index: int, original: LazyBlock) -> nn.Module:
        model, network = self._model, self._network
        assert isinstance(model, PlainlyRounded)
        if model.rounds_activations:
            return model.served_block(network, index, original)
        weights = network.on_device(index, model.block_from(index, original))
        # Each rounded weight takes the place of its original, so that the device holds one block's
        # experts at most.
        original.shed(spare=weights.room * torch.bfloat16.itemsize // network.dtype.itemsize)
        for name in list(original.cached):
            weights[name]
        return network.build_block(index, weights)
