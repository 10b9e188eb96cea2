"""What rounding the head and the embedding would add to the model's KL, in each of a format's types.

An error e in the head's row for a token of probability p moves its logit by e·x, which costs p (1 - p) (e·x)² / 2.
One in the embedding costs (e·g)² / 2, for the gradient g that the backward pass brings to that row.
Some rows are really solved, since what GPTQ does to suit the head costs more where the table is also the embedding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.formats.tensor_types import TensorTypes
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver
from bitlathe.core.methods.statistics import Accumulator, Statistics
from bitlathe.core.network.network import Network
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.states import States
from bitlathe.core.network.weights import Weights
from bitlathe.core.run.block.sensitivity import EmbeddingCosts
from bitlathe.core.run.stages.labels import LOGITS_AT_ONCE

SOLVED_ROWS, PROBED_TOKENS = 512, 64


class Costs(NamedTuple):
    """The errors E [rows, hidden] cost Σ rows[i] E[i] columns E[i]ᵀ / 2 for each token."""

    rows: Tensor  # [vocabulary]
    columns: Tensor  # [hidden, hidden], or only its diagonal


def embedding_costs(network: Network, gradients: Sequence[States], samples: Sequence[Sample]) -> EmbeddingCosts:
    """From the gradients at the first block's input. A token has the same error wherever it stands in a sample."""
    config = network.architecture.config
    rows = torch.zeros(config.size("vocab_size"), device="cpu")
    columns = torch.zeros(config.size("hidden_size"), device="cpu")
    for states in gradients:
        for batch in states.batches(1, torch.device("cpu")):
            sample = samples[states.numbers[batch.samples[0]]]
            ids, places = torch.tensor(sample.text_ids).unique(return_inverse=True)
            by_place = network.hidden_states(batch.hidden[0]).float().nan_to_num(0, 0, 0)
            if sample.shown:
                by_place = by_place[sorted(set(range(len(sample))) - set(sample.shown.places))]
            squares = by_place.new_zeros(len(ids), len(columns)).index_add_(0, places, by_place).square_()
            rows[ids] += squares.sum(1)
            columns += squares.sum(0)
    return EmbeddingCosts(rows / sum(map(len, samples)), columns / columns.sum().clamp(min=1e-30))


def estimate_tables(
    types: TensorTypes, weights: Weights, network: Network, states: States, lookups: EmbeddingCosts
) -> dict[str, dict[str, float]]:
    """By tensor and type. `states` have left the last block."""
    model = weights.architecture
    of_logits, statistics = _head_costs(weights, network, states)
    of_lookups = _lookup_costs(weights, network, lookups)
    if model.tied:
        return {model.embedding: _losses(types, weights.head(), [of_logits, of_lookups], statistics)}
    return {
        model.head_weight: _losses(types, weights.head(), [of_logits], statistics),
        model.embedding: _losses(types, weights.embedding(), [of_lookups], None),
    }


def _head_costs(weights: Weights, network: Network, states: States) -> tuple[Costs, Statistics]:
    """The costs, with the statistics by which a run solves the head."""
    config, device = weights.architecture.config, network.device
    some_rows = weights.head()[:SOLVED_ROWS].to(device).float()
    head, head_input = network.head(weights), network.head_input(weights)
    plain, weighted = (Accumulator(config.size("hidden_size"), device) for _ in range(2))
    rows, energies = torch.zeros(config.size("vocab_size"), device=device), torch.zeros(2, device=device)
    for batch in states.batches(1, device):
        if not batch.hidden.isfinite().all():
            continue
        for hidden in batch.hidden.split(max(64, LOGITS_AT_ONCE // len(rows)), 1):
            inputs, logits = head_input(hidden)[0], head(hidden)[0].float()
            products = inputs.float() @ some_rows.T
            energies += torch.stack([logits[:, :SOLVED_ROWS].square().sum(), products.square().sum()])
            variances = logits.softmax(-1)
            variances -= variances.square()
            if (is_picture := network.picture_tokens(hidden)) is not None:  # nobody reads what these predict
                variances.masked_fill_(is_picture[0, :, None], 0)
            rows += variances.sum(0)
            plain.add(inputs)
            weighted.add(inputs, variances.sum(1).sqrt())
    gain = energies[0] / energies[1].clamp(min=1e-30)  # some families scale their logits
    return Costs(rows / rows.sum().clamp(min=1e-30), gain * weighted.statistics().moments[0]), plain.statistics()


def _lookup_costs(weights: Weights, network: Network, lookups: EmbeddingCosts) -> Costs:
    ids = lookups.rows.argsort(descending=True)[:PROBED_TOKENS]
    looked_up = network.looked_up(weights, ids[None]).float().square().sum()
    gain = looked_up / weights.embedding()[ids].float().square().sum().clamp(min=1e-30)  # some scale their embedding
    return Costs(lookups.rows.to(network.device), gain * lookups.columns.to(network.device))


def _losses(
    types: TensorTypes, table: Tensor, costs: Sequence[Costs], statistics: Statistics | None
) -> dict[str, float]:
    """The rows that cost more are more often drawn, and count for less."""
    device, hidden = costs[0].rows.device, table.shape[1]
    shares = torch.stack([each.rows / each.rows.sum().clamp(min=1e-30) for each in costs]).mean(0).cpu().double()
    marks = (torch.arange(SOLVED_ROWS, device="cpu") + 0.5) / SOLVED_ROWS
    drawn = torch.searchsorted(shares.cumsum(0), marks * shares.sum()).clamp_(max=len(table) - 1)
    counts = (shares.sum() / (SOLVED_ROWS * shares[drawn]).clamp(min=1e-30)).float().to(device)
    sample = table[drawn].to(device).float()[None]
    row_costs = counts * torch.stack([each.rows[drawn.to(device)] for each in costs])

    found = dict.fromkeys(types.names, 0.0)  # no plan asks for a type that the rows do not allow
    allowed = [name for name in types.names if hidden % types.block_of(name) == 0]
    quantizers = {name: grid_quantizer(types.numbers(name), [[sample]]) for name in allowed}
    for span in {each.span(hidden) for each in quantizers.values()}:
        alike = {name: each for name, each in quantizers.items() if each.span(hidden) == span}
        solver = Solver.of(METHODS["gptq"], next(iter(alike.values())), statistics)
        for name, quantizer in alike.items():
            errors = (solver.solve(sample, quantizer).dequantize() - sample)[0]
            kls = torch.stack([_by_row(errors, each.columns) for each in costs]) * row_costs
            found[name] = float(f"{kls.sum().abs().nan_to_num(0, 0, 0).item() / 2:.4g}")
    return found


def _by_row(errors: Tensor, columns: Tensor) -> Tensor:
    return errors.square() @ columns if columns.ndim == 1 else (errors @ columns * errors).sum(1)
