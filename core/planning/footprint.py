"""What an export weighs, on disk and on each serving GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitlathe.core.architecture.model import Architecture, Shapes
from bitlathe.core.engines.units import Unit, row_extents
from bitlathe.core.formats.choices import HEADER_ENTRY, PLAIN
from bitlathe.core.formats.format import Scheme, file_bytes
from bitlathe.core.formats.tower_file import TowerFile
from bitlathe.core.planning.server import Loading, Server

FLOAT32 = 4  # bytes


def unit_bytes(scheme: Scheme, unit: Unit) -> int:
    """A unit's size in the files, for all its blocks."""
    stored = None if unit.kept else scheme
    return len(unit.blocks) * sum(file_bytes(stored, linear) for linear in unit.linears)


def head_parameters(architecture: Architecture) -> int:
    """The parameters that a quantized head takes out of 16 bit. A tied model's embedding is stored all the same."""
    return sum(map(math.prod, architecture.head_shapes().values()))


def other_bytes(architecture: Architecture, head: Scheme | None = None) -> int:
    """The language model's tensors besides its blocks' linears, with the head in this scheme or in 16 bit."""
    shapes = [
        *architecture.outer_shapes().values(),
        *(shape for block in architecture.blocks for _, shape in block.plain),
    ]
    total = sum(PLAIN * math.prod(shape) + HEADER_ENTRY for shape in shapes)
    if head is None:
        return total
    packed = head.nbytes(architecture.config.size("vocab_size"), architecture.config.size("hidden_size"))
    return total + packed + len(head.tensors(1, 1)) * HEADER_ENTRY - PLAIN * head_parameters(architecture)


def predictor_shapes(architecture: Architecture) -> Shapes:
    """Each multi-token-prediction layer has a block, a projection, and its own copies of the embedding and the head."""
    table = architecture.outer_shapes()[architecture.embedding]
    own = {"eh_proj.weight": (table[1], 2 * table[1]), "embed_tokens.weight": table, "shared_head.head.weight": table}
    return {
        f"{architecture.block_path(index)}.{name}": shape
        for index in architecture.predictors
        for name, shape in (architecture.block_shapes(index) | own).items()
    }


@dataclass(frozen=True)
class Held:
    """The bytes of weights on one GPU of a stage that has them."""

    blocks: tuple[int, ...]
    first: int  # the embedding, and whatever else lies outside the blocks
    head: int
    tied: bool  # the head is the embedding, so that a lone stage has one copy
    partial: bool = False  # a tower of unknown size is left out
    tower: TowerFile | None = None  # one that is loaded from a file of its own

    def on(self, stage: range) -> int:
        is_first, is_last = stage.start == 0, stage.stop == len(self.blocks)
        head = self.head if is_last and not (is_first and self.tied) else 0
        first = self.first + (self.tower.data_bytes if self.tower else 0)
        return sum(self.blocks[stage.start : stage.stop]) + (first if is_first else 0) + head

    def plus(self, extra: int) -> "Held":
        """The same, with these bytes spread over the blocks."""
        return replace(self, blocks=tuple(each + extra // len(self.blocks) for each in self.blocks))


def spread(architecture: Architecture, size: int) -> Held:
    """Weights of which only the size is known."""
    return Held((0,) * len(architecture.blocks), 0, 0, tied=False).plus(size)


def held_weights(
    architecture: Architecture,
    server: Server,
    units: Sequence[Unit],
    head: Scheme | None = None,
    towers: int = 0,
    partial: bool = False,
) -> Held:
    """The weights as the kernels hold them. `head` is that layer's scheme, and `towers` are their bytes."""
    tp = server.target.tp
    kinds = {id(block): block for block in architecture.blocks}
    plain = {key: sum(PLAIN * math.prod(shape) for _, shape in block.plain) for key, block in kinds.items()}
    blocks = [plain[id(block)] for block in architecture.blocks]
    for unit in units:
        held = unit_on_gpu(server, unit, server.load(unit))
        for index in unit.blocks:
            blocks[index] += held
    head_shapes = architecture.head_shapes()
    outer = [shape for name, shape in architecture.outer_shapes().items() if name not in head_shapes]
    first = sum(PLAIN * math.prod(shape) // (tp if len(shape) == 2 else 1) for shape in outer)
    first += towers if server.engine.tower_flags(architecture, tp) else towers // tp
    rows, columns = architecture.config.size("vocab_size"), architecture.config.size("hidden_size")
    if head:
        return Held(tuple(blocks), first, head.nbytes(rows, columns) // tp, tied=False, partial=partial)
    shapes = [(rows, columns)] if architecture.tied else head_shapes.values()
    head_bytes = sum(PLAIN * math.prod(shape) for shape in shapes) // tp
    return Held(tuple(blocks), first, head_bytes, architecture.tied, partial)


def unit_on_gpu(server: Server, unit: Unit, outcome: Loading) -> int:
    """One block's unit on the fullest GPU, with the padding of whichever of its kernels pads most."""
    scheme, ranks, tp = server.scheme_of(unit), server.ranks(unit), server.target.tp
    matrices: dict[tuple[str, int], int] = {}  # the rows of each one that a kernel sees, by its name and its columns
    for linear in unit.linears:
        columns = linear.columns // (ranks if linear.split == "columns" else 1)
        key = (linear.name if unit.routed else "", columns)
        matrices[key] = matrices.get(key, 0) + sum(part.share for part in row_extents(linear, ranks))
    total = 0
    for (name, columns), rows in matrices.items():
        if unit.kept or unit.linears[0].absorbed:
            total += PLAIN * rows * columns
        if not unit.kept:
            order = -1 if name == unit.linears[-1].name else 1  # an expert's width is its down projection's K
            choices = [kernel.tiles for kernel in outcome.kernels] or [((1, 1),)]
            total += max(_packed(scheme, rows, columns, [tile[::order] for tile in tiles]) for tiles in choices)
    count = unit.linears[0].count
    return total * (count if ranks == tp else math.ceil(count / tp))


def _packed(scheme: Scheme, rows: int, columns: int, tiles: Sequence[Sequence[int]]) -> int:
    """A matrix's bytes, padded to whichever tile costs least."""
    shapes = [(math.ceil(rows / down) * down, math.ceil(columns / across) * across) for down, across in tiles]
    tensors = scheme.tensors(*min(shapes, key=math.prod)).values()
    return sum(tensor.nbytes for tensor in tensors if not tensor.optional)
