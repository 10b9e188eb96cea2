"""One method on a batch of weights: a dense input's readers, or one linear of several experts."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from bitlathe.core.methods.catalog import Method
from bitlathe.core.methods.codewords import gptq_by_codewords
from bitlathe.core.methods.gptq import gptq
from bitlathe.core.methods.grids import clipped_by_importance, clipped_jointly, round_to_nearest
from bitlathe.core.methods.hessian import Factor, damped, diagonal, doubt_for, factor, pivots
from bitlathe.core.methods.late_grids import gptq_with_late_grids
from bitlathe.core.methods.quantizers.base import Quantizer, Rounded
from bitlathe.core.methods.quantizers.codebook import CodebookQuantizer
from bitlathe.core.methods.quantizers.grid import GridQuantizer
from bitlathe.core.methods.scaled import FoldedScales
from bitlathe.core.methods.statistics import Statistics
from bitlathe.core.methods.trials import gptq_by_trials, suits_trials
from bitlathe.core.methods.two_sided import in_stages


def importance(method: Method, hessian: Tensor) -> Tensor:
    """What a squared rounding error costs in each column after the method. Uses `hessian` up."""
    return pivots(hessian) if method.compensates else diagonal(hessian).clone()


def searched(weight: Tensor, importance: Tensor, quantizer: GridQuantizer) -> Rounded:
    """Each group at its best by itself, where a squared error costs its `importance` [batch, columns]."""
    if isinstance(quantizer, CodebookQuantizer):
        return quantizer.searched(weight, importance)
    return quantizer.rounded(weight, *clipped_by_importance(weight, importance, quantizer))


class Solver:
    """A method, with the Hessians of one batch of inputs."""

    def __init__(
        self, method: Method, hessian: Callable[[], Tensor] | None, span: int = 1, *, by_groups: bool = False
    ) -> None:
        """`hessian` makes a new damped H, as copies are dear. `span` is the weights' group size.

        With `by_groups`, GPTQ finishes one group before the next, as it does in any refit.
        """
        self._method, self._make_hessian = method, hessian
        self.factor: Factor | None = None
        if hessian and method.compensates:
            self.factor = factor(hessian(), span if method.refits or by_groups else 1)

    @staticmethod
    def of(
        method: Method,
        quantizer: Quantizer,
        statistics: Statistics | None,
        folded: FoldedScales | None = None,
        *,
        per_expert: bool = False,
    ) -> "Solver":
        """The solver that suits `quantizer`, for weights into which this is `folded`."""
        if statistics is None:
            return Solver(method, None)
        scales, rotation = (folded.columns, folded.column_rotation) if folded else (None, None)

        def hessian() -> Tensor:
            found = damped(statistics, scales, doubt_for(per_expert))
            return rotation.hessian(found) if rotation else found

        span = quantizer.span(statistics.moments.shape[-1])
        return Solver(method, hessian, span, by_groups=quantizer.searches_closely)

    def solve(
        self,
        weight: Tensor,
        quantizer: GridQuantizer,
        tiles: Sequence[Tensor] = (),
        band: int = 0,
    ) -> Rounded:
        """The batch on its grid, `band` rows at a time: in stages, if given the `tiles` of a G."""
        band = band or weight.shape[1]
        parts = []
        if tiles and self.factor:
            for rows, some in _whole_tiles(tiles, band):
                parts.append(self._two_sided(weight[:, rows], quantizer.rows(rows), some))
        else:
            for start in range(0, weight.shape[1], band):
                rows = slice(start, start + band)
                parts.append(self._one_sided(weight[:, rows], quantizer.rows(rows)))
        return Rounded.joined(parts)

    def _two_sided(self, weight: Tensor, quantizer: GridQuantizer, tiles: Sequence[Tensor]) -> Rounded:
        def solve_stage(targets: Tensor, rows: Tensor) -> Rounded:
            return self._one_sided(targets, quantizer.rows(rows))

        return in_stages(weight, tiles, self._method.stages, solve_stage)

    def _one_sided(self, weight: Tensor, quantizer: GridQuantizer) -> Rounded:
        if isinstance(quantizer, CodebookQuantizer):
            if self.factor:
                return gptq_by_codewords(weight, self.factor, quantizer)
            if self._make_hessian and self._method.scales:
                return searched(weight, diagonal(self._make_hessian()).clone(), quantizer)
        if self.factor and self._method.refits and suits_trials(self.factor, quantizer):
            return gptq_by_trials(weight, self.factor, quantizer)
        if self.factor and quantizer.searches_closely and self.factor.span == quantizer.span(weight.shape[-1]):
            return gptq_with_late_grids(weight, self.factor, quantizer)
        if self.factor:
            return gptq(weight, self.factor, quantizer)
        if self._make_hessian and self._method.scales:
            grids = clipped_jointly(weight, self._make_hessian(), quantizer)
            return quantizer.rounded(weight, *grids)
        if quantizer.searches_closely:
            return searched(weight, weight.new_ones(len(weight), weight.shape[-1]), quantizer)
        return round_to_nearest(weight, quantizer)


def _whole_tiles(tiles: Sequence[Tensor], band: int) -> Iterator[tuple[slice, list[Tensor]]]:
    """Runs of tiles that fit in `band` rows, or lone tiles, with their rows."""
    run: list[Tensor] = []
    start = stop = 0
    for tile in tiles:
        if run and stop + len(tile) - start > band:
            yield slice(start, stop), run
            run, start = [], stop
        run.append(tile)
        stop += len(tile)
    yield slice(start, stop), run
