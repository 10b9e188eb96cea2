"""One model's pass over the scoring texts, with one of its blocks in memory at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from bitlathe.core.evaluation.generation_layers import load_block
from bitlathe.core.evaluation.rounded import PlainlyRounded
from bitlathe.core.evaluation.windows import Text
from bitlathe.core.exports.reader import Export
from bitlathe.core.models.networks import network_for
from bitlathe.core.models.readout import Readout
from bitlathe.core.models.states import advanced, embedded
from bitlathe.core.models.weights import Weights
from bitlathe.core.system.devices import scoring_dtype
from bitlathe.kernels.twins import uses_triton

BATCH_TOKENS = 2048
LOGITS_AT_ONCE = 1 << 22


class ModelPass:
    def __init__(self, model: Weights, texts: Sequence[Text], path: Path, device: torch.device) -> None:
        longest = max(len(text.rows[0].ids) for text in texts)
        self._model, self._network = model, network_for(model, device, scoring_dtype(device), longest)
        self._states = {
            text.kind: embedded(path.with_name(f"{path.name}-{text.kind}"), self._network, model, text.samples)
            for text in texts
        }

    def advance(self, index: int) -> None:
        block = self._block(index)
        for kind, before in self._states.items():
            path = before.path.with_suffix(f".{index}")
            self._states[kind] = advanced(self._network, index, block, before, path, BATCH_TOKENS)
            before.path.unlink()

    def log_probabilities(self, text: Text) -> Iterator[Tensor]:
        """[tokens, vocabulary], a few at a time, for every token that is scored."""
        head, device = self._network.head(self._model), self._network.device
        tokens = max(64, LOGITS_AT_ONCE // self._model.architecture.config.size("vocab_size"))
        for row, batch in zip(text.rows, self._states[text.kind].batches(1, device), strict=True):
            before = torch.tensor(row.scored, device=device) - 1
            for hidden in batch.hidden[:, before].split(tokens, 1):
                yield head(hidden)[0].float().log_softmax(-1)

    def outputs(self, text: Text) -> Iterator[Tensor]:
        """A classifier's or an embedding model's [tokens, outputs], a sample at a time."""
        readout = Readout(self._model, self._network)
        return (readout(batch.hidden)[0] for batch in self._states[text.kind].batches(1, self._network.device))

    def _block(self, index: int) -> nn.Module:
        model, network = self._model, self._network
        if isinstance(model, Export) and (model.rounds_activations or uses_triton(network.device)):
            return load_block(network, model, index)  # as it is served, which is also far less to send
        if isinstance(model, PlainlyRounded) and model.rounds_activations:
            return model.served_block(network, index)
        return network.load_block(index, model)
