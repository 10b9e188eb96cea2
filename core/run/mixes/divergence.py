"""The KL between the original's and a mix's predictions, from the states that leave their last blocks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bitlathe.core.network.network import Network
from bitlathe.core.network.readout import Readout
from bitlathe.core.network.states import States
from bitlathe.core.network.weights import Weights

LOGITS_AT_ONCE = 1 << 22  # for each model


class Divergence:
    """Both go through the original's head. A token for which the original's output is not finite counts for nothing."""

    def __init__(self, weights: Weights, network: Network) -> None:
        self._generates = weights.architecture.task == "generate"
        self._head = network.head(weights) if self._generates else Readout(weights, network)
        self._at_once = max(64, LOGITS_AT_ONCE // weights.architecture.config.size("vocab_size"))
        self._network, self._device = network, network.device

    def means(self, original: States, mixes: Sequence[States]) -> list[float]:
        """Each mix's KL for a token."""
        totals = torch.zeros(len(mixes), device=self._device)
        for wanted, found in self._pieces(original, mixes):
            totals += torch.stack([self._total(wanted, hidden) for hidden in found])
        means: list[float] = (totals / sum(original.lengths)).tolist()
        return means

    def gradients(self, original: States, mix: States) -> Iterator[Tensor]:
        """Those of the summed KL at the mix's states, [tokens, width]."""
        for wanted, (hidden,) in self._pieces(original, [mix]):
            leaf = hidden.detach().requires_grad_()
            with torch.enable_grad():
                total = self._total(wanted, leaf)
            yield torch.autograd.grad(total, leaf)[0][0]

    def _pieces(self, original: States, mixes: Sequence[States]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """A few tokens at a time: the original's outputs, and each mix's states."""
        for batches in zip(*(each.batches(1, self._device) for each in (original, *mixes)), strict=True):
            for hidden, *others in zip(*(each.hidden.split(self._at_once, 1) for each in batches), strict=True):
                yield self._outputs(hidden), others

    def _outputs(self, hidden: Tensor) -> Tensor:
        outputs = self._head(hidden)[0].float()
        return outputs.log_softmax(-1) if self._generates else outputs

    def _total(self, wanted: Tensor, hidden: Tensor) -> Tensor:
        gap = wanted - self._outputs(hidden)
        # For other outputs than tokens, it is the KL between unit Gaussians around them.
        by_token = (wanted.exp() * gap if self._generates else gap.square() / 2).sum(-1)
        if (is_picture := self._network.picture_tokens(hidden)) is not None:  # nobody reads what these predict
            by_token = by_token.masked_fill(is_picture[0], 0)
        return by_token.where(wanted.sum(-1).isfinite(), 0).sum()
