from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlathe.core.formats.activations import round_activations
from bitlathe.core.formats.fp4 import NV_GROUPS
from bitlathe.core.formats.fp8 import BY_BLOCK, BY_ROW, BY_TENSOR
from bitlathe.core.formats.numbers import WHOLE, Numbers
from bitlathe.core.methods.awq import RoundedInputs, curve, search_scales
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.correction import OUTPUT_STRENGTH, clip_drift, corrections
from bitlathe.core.methods.grids import round_to_nearest
from bitlathe.core.methods.hessian import damped, factor, pivots
from bitlathe.core.methods.losses import ErrorMeter, Errors
from bitlathe.core.methods.quantizers.integer import IntQuantizer
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver
from bitlathe.core.methods.statistics import Accumulator, stride_for

GRID = IntQuantizer(Numbers(4, 32, symmetric=False))
grids = st.builds(Numbers, st.sampled_from([4, 8]), st.sampled_from([32, 64]), st.booleans())


def problem(seed=0, rows=24, columns=128, tokens=2000):
    """Weights, and inputs whose channels are correlated and of very different sizes."""
    torch.manual_seed(seed)
    inputs = torch.randn(tokens, columns) + torch.randn(tokens, 8) @ torch.randn(8, columns)
    return torch.randn(1, rows, columns), inputs * torch.randn(columns).exp()


def measured(inputs, drift=None):
    sums = Accumulator(inputs.shape[1], torch.device("cpu"), 0 if drift is None else drift.shape[1], peaks=True)
    for rows in torch.arange(len(inputs)).split(700):
        sums.add(inputs[rows], None, None if drift is None else drift[rows])
    return sums.statistics()


def solve(method, weight, hessian, quantizer, tiles=(), band=0):
    solver = Solver(method, hessian.clone, quantizer.span(weight.shape[-1]))
    return solver.solve(weight, quantizer, tiles, band), solver.factor.extra_damping if solver.factor else [0.0]


def output_error(weight, result, inputs):
    return (inputs @ (result - weight)[0].T).square().sum().item()


def test_statistics_and_losses_equal_the_dense_computation():
    weight, inputs = problem(columns=416, tokens=5000)
    statistics, rounded = measured(inputs), round_to_nearest(weight, GRID).dequantize()
    torch.testing.assert_close(statistics.moments[0], inputs.T @ inputs / 5000, rtol=1e-3, atol=1e-3)
    assert statistics.peaks[0].equal(inputs.abs().amax(0))
    dense = output_error(weight, rounded, inputs) / output_error(weight, 0 * weight, inputs)
    errors = Errors.of(ErrorMeter(statistics, inputs[None]).energies(weight, rounded, rounded.clone())[0].tolist())
    assert errors == pytest.approx([dense] * 4, rel=0.02)


@pytest.mark.parametrize("tokens", [128, 512])
def test_with_few_tokens_a_solve_does_better_on_unseen_ones_than_one_that_trusts_them(tokens):
    torch.manual_seed(0)
    weight = torch.randn(1, 64, 128)
    inputs = torch.randn(8192, 128) * torch.randn(8192, 128).exp()  # each channel is now and then large
    statistics = measured(inputs[:tokens])
    solvers = Solver(METHODS["gptq"], lambda: damped(statistics)), Solver.of(METHODS["gptq"], GRID, statistics)
    trusting, doubting = (
        output_error(weight, each.solve(weight, GRID).dequantize(), inputs[tokens:]) for each in solvers
    )
    assert doubting < 0.95 * trusting


def test_a_stride_estimates_the_same_hessian_and_misses_no_peak():
    _, inputs = problem(columns=32, tokens=30000)
    sums = Accumulator(32, torch.device("cpu"), peaks=True, stride=stride_for(30000, 32))
    for rows in inputs.split(1000):
        sums.add(rows)
    coarse, exact = sums.statistics(), measured(inputs)
    assert 1e-3 < (coarse.moments - exact.moments).norm() / exact.moments.norm() < 0.05
    assert coarse.peaks.equal(exact.peaks) and coarse.tokens == exact.tokens
    assert stride_for(20000, 32) == stride_for(30000, 4096) == 1


def test_stressed_rows_count_for_the_solver_and_not_for_the_reported_error():
    _, inputs = problem(columns=300, tokens=500)
    sums = Accumulator(300, torch.device("cpu"))
    sums.add(inputs)
    sums.emphasize(inputs[:2], torch.tensor([3.0, 0.0]))
    statistics, weighted = sums.statistics(), torch.cat([inputs[:1] * 10**0.5, inputs[1:]])
    torch.testing.assert_close(statistics.moments[0], weighted.T @ weighted / 500, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(statistics.plain[0], inputs.T @ inputs / 500, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("symmetric", [False, True])
def test_gptq_equals_the_papers_column_by_column_update(symmetric):
    weight, inputs = problem(columns=288)  # more than two bands
    hessian = damped(measured(inputs))
    solved, _ = solve(METHODS["gptq"], weight, hessian, IntQuantizer(Numbers(4, 32, symmetric)))
    rest, inverse = weight[0].double(), hessian[0].double().inverse()
    scales, zeros = (each[0].double().repeat_interleave(32, 1) for each in (solved.scales, solved.zeros))
    codes = torch.empty_like(rest)
    for column in hessian[0].diagonal().argsort(descending=True):
        codes[:, column] = (rest[:, column] / scales[:, column] + zeros[:, column]).round().clamp(0, 15)
        error = rest[:, column] - (codes[:, column] - zeros[:, column]) * scales[:, column]
        rest = rest - error.outer(inverse[column] / inverse[column, column])
        inverse = inverse - inverse[:, column].outer(inverse[column]) / inverse[column, column]
    assert (codes - zeros == solved.levels[0]).float().mean() > 0.995  # a near tie may fall the other way in float32


def test_each_solver_beats_the_simpler_one():
    weight, inputs = problem(rows=128)
    hessian = damped(measured(inputs))
    solved = [solve(METHODS[name], weight, hessian, GRID)[0].dequantize() for name in ("rtn", "awq", "gptq")]
    rtn, clipped, compensated = (((each - weight) @ hessian * (each - weight)).sum() for each in solved)
    assert clipped < 0.7 * rtn and compensated < 0.7 * clipped


def test_a_batch_is_solved_as_its_entries_are_alone():
    problems = [problem(seed) for seed in range(3)]
    weights, metrics = [each for each, _ in problems], [damped(measured(inputs)) for _, inputs in problems]
    for name in ("awq", "best"):
        together = solve(METHODS[name], torch.cat(weights), torch.cat(metrics), GRID)[0].levels
        alone = torch.cat([solve(METHODS[name], *each, GRID)[0].levels for each in zip(weights, metrics, strict=True)])
        assert (together == alone).float().mean() > 0.99


@given(grids, st.sampled_from(list(METHODS)), st.integers(1, 40), st.sampled_from([1e-9, 1e-3, 1.0, 1e3]))
def test_any_solution_is_storable_and_keeps_dead_groups_zero(grid, method, tokens, size):
    weight, inputs = problem(tokens, rows=5, tokens=tokens)
    weight *= size
    weight[..., 64:], inputs[:, 64:], weight[:, 0] = 0, 0, 0  # as padding leaves them
    inputs[:, 1] = inputs[:, 0]
    solved, extra = solve(METHODS[method], weight, damped(measured(inputs)), IntQuantizer(grid))
    assert extra == [0.0]
    stored = IntQuantizer(grid).stack(solved).entry(0)
    assert max(stored.codes.max(), stored.zeros.max()) <= 2**grid.bits - 1
    assert stored.dequantize().equal(solved.dequantize()[0])
    assert solved.scales.equal(solved.scales.half().float()) and solved.scales.equal(solved.scales.bfloat16().float())
    assert solved.scales.isfinite().all() and solved.scales.ne(0).all()
    assert not solved.dequantize()[..., 64:].any() and not solved.dequantize()[:, 0].any()


def test_a_matrix_that_will_not_factor_gets_more_damping_and_then_no_coupling():
    matrices = torch.tensor([[[1.0, c], [c, 1.0]] for c in (0.5, 1.05, 1.5, 5.0)])
    assert pivots(matrices.clone()).tolist() == [[1, pytest.approx(0.75)], [1, 1], [1, 1], [1, 1]]
    factored = factor(matrices)
    assert factored.extra_damping == [0.0, 0.1, 1.0, None]
    assert factored.coupling[:, 1, 0].tolist() == pytest.approx([0.5, 1.05 / 1.1, 0.75, 0.0])


def test_scales_lower_the_real_output_error_and_respect_ties():
    weight, inputs = problem(rows=128)
    ties = [*range(64)] * 2
    search = search_scales(weight, inputs.square().mean(0)[None], GRID.numbers, ties)
    scaled = round_to_nearest(weight * search.scales, GRID).dequantize() / search.scales
    assert output_error(weight, scaled, inputs) < 0.8 * output_error(
        weight, round_to_nearest(weight, GRID).dequantize(), inputs
    )
    assert search.scales[0, :64].equal(search.scales[0, 64:])
    assert curve(search.losses[0].tolist())[0] == (0.0, 1.0)


def test_a_drift_is_corrected_where_the_input_explains_it_and_not_where_it_is_noise():
    torch.manual_seed(0)
    inputs, cause = torch.randn(4000, 64), torch.randn(8, 64)
    statistics = measured(inputs, torch.cat([inputs @ cause.T, 8 * torch.randn(4000, 8)], 1))
    fitted = corrections(statistics, statistics.drift, damped(statistics))[0]
    assert (fitted[:8] - cause).norm() < 0.1 * cause.norm()
    assert fitted[8:].norm() < 0.03 * fitted[:8].norm()
    in_residual = corrections(statistics, replace(statistics.drift, of_output=True), damped(statistics))[0]
    torch.testing.assert_close(in_residual, OUTPUT_STRENGTH * fitted)


def test_a_few_huge_drifts_do_not_spoil_the_correction():
    torch.manual_seed(0)
    inputs, cause = torch.randn(4000, 64), torch.randn(8, 64)
    drift = inputs @ cause.T
    drift[:8] = 1000 * drift.std()  # as at attention sinks

    def miss(drift):
        statistics = measured(inputs, drift)
        return (corrections(statistics, statistics.drift, damped(statistics))[0] - cause).norm()

    assert miss(clip_drift(drift)) < 0.1 * cause.norm() < miss(drift)


FLOAT_AND_ROW_GRIDS = [NV_GROUPS, Numbers(8, WHOLE), BY_TENSOR, BY_ROW, BY_BLOCK]


@pytest.mark.parametrize("numbers", FLOAT_AND_ROW_GRIDS, ids=str)
def test_on_every_grid_the_solvers_beat_rounding_and_store_what_they_found(numbers):
    weight, inputs = problem(rows=160, columns=192)
    hessian, quantizer = damped(measured(inputs)), grid_quantizer(numbers, [[weight]])
    tiles = [torch.eye(160) + 0.3]
    solved = [solve(METHODS[name], weight, hessian, quantizer)[0] for name in ("rtn", "awq", "gptq")]
    rtn, clipped, compensated = (output_error(weight, each.dequantize(), inputs) for each in solved)
    assert clipped <= rtn and compensated < 0.6 * rtn
    for each in (*solved, solve(METHODS["best"], weight, hessian, quantizer, tiles)[0]):
        assert quantizer.stack(each).entry(0).dequantize().equal(each.dequantize()[0])


@pytest.mark.parametrize("numbers", [NV_GROUPS, Numbers(8, WHOLE)], ids=str)
def test_scales_that_know_of_rounded_inputs_lower_the_real_output_error(numbers):
    weight, inputs = problem(rows=128)
    energy = inputs.square().mean(0)[None]

    def error(scales):
        rounded = round_to_nearest(weight * scales, grid_quantizer(numbers, [[weight * scales]])).dequantize()[0]
        return (round_activations(inputs / scales, numbers) @ rounded.T - inputs @ weight[0].T).square().sum()

    aware = search_scales(weight, energy, numbers, (), RoundedInputs(numbers, energy)).scales
    assert error(aware) < 0.8 * error(torch.ones(128))
    assert error(aware) <= 1.02 * error(search_scales(weight, energy, numbers).scales)


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize("numbers", [GRID.numbers, *FLOAT_AND_ROW_GRIDS], ids=str)
def test_bands_of_rows_are_solved_as_the_whole_is(method, numbers):
    weight, inputs = problem(rows=300)
    hessian, quantizer = damped(measured(inputs)), grid_quantizer(numbers, [[weight]])
    whole, banded = (solve(METHODS[method], weight, hessian, quantizer, band=band)[0] for band in (0, 128))
    assert (whole.dequantize() == banded.dequantize()).float().mean() > 0.99
