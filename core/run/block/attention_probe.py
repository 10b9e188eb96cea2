"""G for queries, keys and values, where no backward pass gives one.

Random gradients go back through attention alone. A key's error counts only along the queries that
meet it, and a head's queries fill few of its directions. A value's counts as the output
projection passes it on. methods/two_sided.py uses the result.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from itertools import islice

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.description import Block, Input, Linear, Rows
from bitlathe.core.events import Event
from bitlathe.core.methods.rotated import head_columns
from bitlathe.core.methods.rotations import values_fisher
from bitlathe.core.methods.sensitivity import FisherSums, squared_norms
from bitlathe.core.network.attention import repeatable_backward
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States
from bitlathe.core.run.block.findings import BlockFindings
from bitlathe.core.system.shares import TILE
from bitlathe.core.system.transfers import upload
from bitlathe.kernels.memory import out_of_memory

SAMPLES, LENGTH = 2, 512  # the run's first samples, and how much of each


def probed_linears(block: Block, inputs: Sequence[Input]) -> list[Linear]:
    """Attention's linears that read what the values are made from, if that is among `inputs`.

    A latent has no such input. In a parallel block the MLP reads it too, and is left out.
    """
    if not (block.values and _output(block)):
        return []
    readers = next((each.readers for each in inputs if block.values.name in each.readers), ())
    return [each for each in block.linears if each.name in readers and each.kind == "attention"]


def probe_attention(
    block: LoadedBlock, states: States, linears: Sequence[Linear]
) -> Generator[Event, None, dict[str, list[Tensor]]]:
    """The tiles of each linear's G, over all the workers."""
    device, values = block.network.device, block.description.values
    assert values
    sums, succeeded = yield from block.backoff.over_samples(
        states.longest, lambda _tokens: _sum_gradients(block, states, linears)
    )
    if not succeeded:
        yield BlockFindings.of(block).attention_not_differentiable(linears[0].name)
    found = {}
    for linear, total in zip(linears, sums, strict=True):
        tiles = total.merge(block.ranks, 1).to(device, []).tiles
        found[linear.name] = _within_heads(tiles, linear, values)
    for input_ in block.description.inputs:
        fold = input_.fold
        if fold and fold.rotates and fold.rows and fold.source in found:
            outputs = head_columns(block.weights[f"{input_.linears[0]}.weight"], fold.rows)
            _set_values(found[fold.source], values_fisher(outputs.float()), fold.rows)
    return found


def _sum_gradients(block: LoadedBlock, states: States, linears: Sequence[Linear]) -> tuple[list[FisherSums], bool]:
    """The sums over this worker's share of the first samples, and whether autograd worked."""
    network = block.network
    sums = [FisherSums(each.rows, 1, network.device) for each in linears]
    places = {place for place, number in enumerate(states.numbers) if number < SAMPLES}
    chosen = states.without(set(range(len(states.lengths))) - places)
    try:
        for batch in islice(chosen.batches(1, network.device), len(places - states.dropped)):
            hidden = batch.hidden[:, :LENGTH] if states.pads else batch.hidden
            gradients = _gradients(block, hidden, linears, seed=states.numbers[batch.samples[0]])
            for total, gradient in zip(sums, gradients, strict=True):
                total.add(gradient, squared_norms(gradient))
    except RuntimeError as error:
        if out_of_memory(error) or network.architecture.family.differentiable:
            raise
        return sums, False
    return sums, True


def _output(block: Block) -> Linear | None:
    """Attention's last linear."""
    later = block.linears[block.linears.index(block.values) :] if block.values else ()
    for linear in later:
        if linear.kind == "attention" and linear.split == "columns":
            return linear
    return None


def _gradients(block: LoadedBlock, hidden: Tensor, linears: Sequence[Linear], seed: int) -> list[Tensor]:
    """The gradients [tokens, rows] at each linear's output, for one sample."""
    network, output = block.network, _output(block.description)
    assert output
    modules = [network.module_of(block.module, each.name) for each in linears]
    last = network.module_of(block.module, output.name)
    outputs: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, _given: object, result: Tensor) -> None:
        outputs[module] = result.requires_grad_()

    with ExitStack() as hooks, torch.enable_grad(), repeatable_backward():
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note))
        attended = last(network.run_until(block.index, block.module, hidden, last))
    generator = torch.Generator("cpu").manual_seed(seed)
    noise = torch.randn(attended.shape, generator=generator, device="cpu")
    noise = upload(noise, attended.device).to(attended.dtype)
    found = torch.autograd.grad(attended, [outputs[each] for each in modules], noise)
    return [each.flatten(0, -2).nan_to_num(0, 0, 0) for each in found]


def _within_heads(tiles: Sequence[Tensor], linear: Linear, values: Linear) -> list[Tensor]:
    """So few tokens tell only how one head's rows go together, and of the values not even that."""
    part = values.parts[-1]
    rows = torch.arange(linear.rows, device=tiles[0].device)
    heads = rows // (part.rows // (part.kv_heads or 1))
    if linear == values:  # each row of the values is then a head of its own
        heads = heads.where(rows < linear.rows - part.rows, -1 - rows)
    pairs = zip(tiles, heads.split(TILE), strict=True)
    return [tile * (head == head[:, None]) for tile, head in pairs]


def _set_values(tiles: Sequence[Tensor], fishers: Tensor, places: Rows) -> None:
    """Put in each head's G [heads, size, size] as the output projection gives it, unless it is zero."""
    stride = places.stride or places.run
    for head, fisher in enumerate(fishers):
        start = places.start + head * stride
        for number in range(start // TILE, (start + places.run - 1) // TILE + 1):
            first = start - number * TILE
            inside = slice(max(0, -first), min(places.run, TILE - first))
            here = slice(first + inside.start, first + inside.stop)
            own = tiles[number][here, here]
            own.copy_(fisher[inside, inside].where(fisher[0, 0] > 0, own))
