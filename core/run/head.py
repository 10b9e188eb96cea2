"""A quantized head: solved a few rows at a time, on what it reads for the calibration samples."""

from collections.abc import Generator

from torch import Tensor

from bitlathe.core.errors import BadWeights
from bitlathe.core.events import Event
from bitlathe.core.formats.packing import pack
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.quantizers.base import join_rows
from bitlathe.core.methods.quantizers.registry import quantizer_for
from bitlathe.core.methods.solver import Solver
from bitlathe.core.methods.statistics import Accumulator
from bitlathe.core.network.backoff import MemoryBackoff
from bitlathe.core.network.batching import Batching
from bitlathe.core.network.network import Network
from bitlathe.core.network.states import States
from bitlathe.core.network.weights import Weights
from bitlathe.core.planning.plan import Plan
from bitlathe.core.run.block.memory import FEWEST_ROWS
from bitlathe.core.run.block.stored_forms import rounded_alone
from bitlathe.core.system.ranks import Ranks

WEIGHTS_AT_ONCE = 1 << 24  # a head can be several times the size of a block


def solved_tables(
    plan: Plan, weights: Weights, network: Network, states: States | None, batching: Batching
) -> Generator[Event, None, dict[str, Tensor]]:
    """The packed tensors of all that is quantized outside the blocks. A tied table goes by the head's name."""
    model, tables = plan.architecture, {}
    if plan.head:
        # Joined only now, when the original is no longer in memory.
        head = join_rows((yield from quantize_head(plan, weights, network, states, batching)))
        tables = {f"{model.head}.{suffix}": each for suffix, each in pack(plan.head, head).items()}
        del head
    for name in model.outer_shapes():
        if name in plan.rounded:
            tables |= rounded_alone(plan.rounded[name], name, weights.tensor(name), network.device)
    return tables


def quantize_head(
    plan: Plan, weights: Weights, network: Network, states: States | None, batching: Batching
) -> Generator[Event, None, list[QuantizedWeight]]:
    """The head in bands of rows. `states` have left the last block. Any method that needs data uses GPTQ."""
    assert plan.head
    head = weights.head()
    quantizer, solver = quantizer_for(plan.head), Solver(METHODS["rtn"], None)
    if states and plan.recipe.method.needs_data:
        head_input = network.head_input(weights)
        sums = Accumulator(head.shape[1], network.device)
        for batch in states.batches(batching.tokens, network.device):
            inputs = head_input(batch.hidden)
            if (is_picture := network.picture_tokens(batch.hidden)) is not None:  # nobody reads what these predict
                inputs = inputs.masked_fill(is_picture[..., None], 0)
            sums.add(batch.real(inputs))
        solver = Solver.of(METHODS["gptq"], quantizer, sums.statistics())

    peaks = head.amax(0).maximum(-head.amin(0)).to(network.device).float()
    rows = min(len(head), max(1, WEIGHTS_AT_ONCE // head.shape[1]))
    parts: list[QuantizedWeight] = []

    def solve() -> None:
        parts.extend(quantizer.solve_bands(head.split(rows), peaks, solver))

    def halve() -> str:
        nonlocal rows
        if rows <= FEWEST_ROWS:
            return ""
        rows //= 2
        return f"{rows} rows at a time"

    name, last_block = weights.architecture.head, len(weights.architecture.blocks) - 1
    yield from MemoryBackoff(name, last_block, batching, Ranks(), []).until_it_fits(solve, halve)
    if not all(part.dequantize().isfinite().all() for part in parts):
        cause = f"{name} has weights too large for this format's 16-bit scales."
        raise BadWeights(f"{cause} Use --head-bits 16.", name)
    return parts
