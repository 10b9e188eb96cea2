"""A block's weights with scales and rotations folded in, such that the block computes what it did before.

awq.py and rotations.py find them, and cite the papers.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.core.architecture.description import Fold, Input, expert_pattern, source_rows
from bitlathe.core.methods.rotated import Rotation
from bitlathe.core.system.transfers import upload


class FoldedScales(NamedTuple):
    """What has been folded into a batch of weights [batch, rows, columns]."""

    columns: Tensor | None  # multipliers [batch, columns]
    rows: Tensor | None  # divisors [batch, rows]
    # These follow the scales. A batch that has either is of one weight.
    column_rotation: Rotation | None = None
    row_rotation: Rotation | None = None

    def scaled(self, weights: Tensor, out: Tensor | None = None) -> Tensor:
        """A float32 copy, which may be put in `out`."""
        weights = weights.to(torch.float32, copy=True) if out is None else out.copy_(weights)
        if self.columns is not None:
            weights *= self.columns[:, None]
        if self.rows is not None:
            weights /= self.rows[..., None]
        if self.column_rotation:
            self.column_rotation.columns(weights[0])
        if self.row_rotation:
            self.row_rotation.rows(weights[0])
        return weights

    def unscaled(self, weights: Tensor) -> Tensor:
        """What scaled weights amount to in the original block. Works in place."""
        return self.unscaled_rows(lambda rows: weights[:, rows], slice(None))

    def unscaled_rows(self, read: Callable[[slice], Tensor], rows: slice) -> Tensor:
        """The same for some `rows`, in what `read` gives for those that it is asked for."""
        if self.row_rotation:  # which makes each row of all its head's
            weights = self.row_rotation.undone().rows(read(slice(None))[0])[None, rows]
        else:
            weights = read(rows)
        if self.column_rotation:
            self.column_rotation.undone().columns(weights[0])
        if self.columns is not None:
            weights /= self.columns[:, None]
        if self.rows is not None:
            weights *= self.rows[:, rows, None]
        return weights

    def scaled_tiles(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """Tiles along the diagonal of a G, which the batch shares, as they apply to scaled rows."""
        if tiles and self.rows is not None:
            divisors = self.rows[0].split([len(tile) for tile in tiles])
            tiles = [tile * each * each[:, None] for tile, each in zip(tiles, divisors, strict=True)]
        return self.row_rotation.tiles(tiles) if tiles and self.row_rotation else list(tiles)

    def input_peaks(self, peaks: Tensor) -> Tensor:
        """The most that each input can now reach, from its `peaks` [batch, columns] in the original block."""
        if self.columns is not None:
            peaks = peaks / self.columns.abs()
        return self.column_rotation.peaks(peaks) if self.column_rotation else peaks


class ScaledBlock:
    """Scales are applied on reading, so nothing is rounded twice and no float32 copy is held."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        dtype: torch.dtype,
        full_precision: Collection[str] = (),
    ) -> None:
        self.original = weights
        self._dtype, self._full_precision = dtype, full_precision
        self._norms: dict[str, Tensor] = {}
        self._columns: dict[str, Tensor] = {}  # multipliers
        self._rows: dict[str, Tensor] = {}  # divisors
        self._column_rotations: dict[str, Rotation] = {}
        self._row_rotations: dict[str, Rotation] = {}

    def fold(self, input_: Input, scales: Tensor) -> None:
        """Divide an input by about `scales`, and multiply the columns of all that read it."""
        fold = input_.fold
        assert fold
        if fold.rows is None:
            source = self.original[f"{fold.source}.weight"]
            scales = self._fold_into_norm(fold, source, scales)
            self._rows[fold.source] = scales  # for its bias
        elif input_.per_expert:  # an expert's up projection makes the columns, each from one row
            self._rows[fold.source] = scales
        else:
            source = self.original[f"{fold.source}.weight"]
            rows = torch.tensor(source_rows(fold.rows, len(scales)), device="cpu")
            rows = upload(rows, scales.device)
            self._rows[fold.source] = scales.new_ones(len(source)).index_put_((rows,), scales)
        self._columns.update(dict.fromkeys(input_.linears + input_.bystanders, scales))

    def rotate(self, input_: Input, matrices: Tensor) -> None:
        """Multiply each head's values by its one of `matrices`, and undo that in all that read them."""
        fold = input_.fold
        assert fold and fold.rows and fold.rotates
        rotation = Rotation(matrices, torch.linalg.inv_ex(matrices).inverse, fold.rows)
        self._row_rotations[fold.source] = rotation
        self._column_rotations.update(dict.fromkeys(input_.linears + input_.bystanders, rotation))

    def column_scales(self, module: str) -> Tensor | None:
        return self._columns.get(expert_pattern(module), self._columns.get(module))

    def stack(self, modules: Sequence[str]) -> Tensor:
        """The original weights [batch, rows, columns] of these modules."""
        return _stacked([self.original[f"{module}.weight"] for module in modules])

    def folded(self, modules: Sequence[str]) -> FoldedScales:
        columns = [self.column_scales(module) for module in modules]
        rows = [self._rows.get(module) for module in modules]
        rotations = self._column_rotations.get(modules[0]), self._row_rotations.get(modules[0])
        return FoldedScales(_stacked_if_any(columns), _stacked_if_any(rows), *rotations)

    def plain(self, quantized: Collection[str] = ()) -> dict[str, Tensor]:
        """Every tensor but the `quantized` modules' weights, on the host, as it will be stored."""
        tensors = {}
        for name in self.original:
            module, _, leaf = name.rpartition(".")
            if leaf == "weight" and module in quantized:
                continue
            tensor = self.original[name]
            dtype = tensor.dtype if name in self._full_precision else self._dtype
            if leaf == "weight" and module in self._norms:
                tensor = self._norms[module]
            elif leaf == "weight":
                tensor = self.folded([module]).scaled(tensor[None])[0].to(dtype)
            elif leaf == "bias":
                tensor = tensor.float() / self._rows.get(module, 1.0)
                if module in self._row_rotations:
                    self._row_rotations[module].rows(tensor[:, None])
                tensor = tensor.to(dtype)
            tensors[name] = tensor.cpu()
        return tensors

    def _fold_into_norm(self, fold: Fold, weight: Tensor, scales: Tensor) -> Tensor:
        """The result is the scales that the norm really divides by, once it is rounded."""
        gain = weight.float() + fold.offset
        stored = (gain / scales - fold.offset).to(self._dtype)
        exact = gain / (stored.float() + fold.offset)
        usable = exact.isfinite() & (exact * scales > 0)  # not where the gain is zero or out of range
        self._norms[fold.source] = stored.where(usable, weight.to(self._dtype))
        return exact.where(usable, 1.0)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """A lone tensor is not copied."""
    return torch.stack([*tensors]) if len(tensors) > 1 else tensors[0][None]


def _stacked_if_any(tensors: Sequence[Tensor | None]) -> Tensor | None:
    known = [tensor for tensor in tensors if tensor is not None]
    return _stacked(known) if known else None
