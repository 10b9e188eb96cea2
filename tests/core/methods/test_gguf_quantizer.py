"""ggml's block types through the solver. What is stored is read back by the `gguf` package."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import solver_inputs
from simulated_gpu import simulated_gpu

from bitlathe.core.formats.gguf.packing import to_blocks
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.formats.numbers import Numbers
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.hessian import damped
from bitlathe.core.methods.quantizers.base import join_rows
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver
from bitlathe.core.methods.statistics import Statistics


def problem(seed=0, batch=1, rows=24, columns=512):
    """Weights, and the H of inputs whose channels are correlated and of different sizes."""
    torch.manual_seed(seed)
    inputs = torch.randn(batch, 1024, columns) + torch.randn(batch, 1024, 8) @ torch.randn(batch, 8, columns)
    inputs *= torch.randn(batch, 1, columns).mul(0.5).exp()
    return torch.randn(batch, rows, columns) / 50, inputs.mT @ inputs / 1024


def solve(name, method, weight, hessian, tiles=(), band=0):
    """The solver's own result, and the stored one."""
    quantizer = grid_quantizer(TYPES[name].numbers, [[weight]])
    solved = Solver(METHODS[method], hessian.clone, TYPES[name].group, by_groups=True).solve(
        weight, quantizer, tiles, band
    )
    return solved.dequantize(), decoded(quantizer.stack(solved))


def decoded(weight):
    kind = gguf.GGMLQuantizationType[weight.block_type.name]
    return torch.from_numpy(gguf.dequantize(to_blocks(weight).numpy(), kind))


def loss(result, weight, hessian):
    return ((result - weight) @ hessian * (result - weight)).sum()


@pytest.mark.parametrize("name", TYPES)
def test_each_method_beats_the_simpler_one_and_stores_what_it_found(name):
    weight, hessian = problem(batch=2)
    losses = []
    for method in ("rtn", "awq", "gptq", "best"):
        solved, stored = solve(name, method, weight, hessian)
        torch.testing.assert_close(stored, solved, rtol=0, atol=1e-7)
        losses.append(loss(stored, weight, hessian))
    rtn, clipped, compensated, best = losses
    assert clipped < 0.8 * rtn and max(compensated, best) < 0.7 * clipped


@settings(max_examples=30)
@given(st.sampled_from(list(TYPES)), st.sampled_from(["rtn", "awq", "gptq", "best"]), st.integers(-9, 3))
def test_weights_of_any_size_are_stored_and_padding_stays_zero(name, method, power):
    weight, hessian = problem(rows=4, columns=256)
    weight *= 10.0**power
    weight[:, 0], weight[..., 192:], weight[:, 1, :32] = 0, 0, -(10.0**power) / 50
    hessian[:, 192:], hessian[..., 192:] = 0, 0
    hessian[0].diagonal().add_(0.1)
    solved, stored = solve(name, method, weight, hessian)
    torch.testing.assert_close(stored, solved, rtol=0, atol=1e-7 * 10.0**power + 1e-15)
    assert not stored[:, 0].any()
    if TYPES[name].codebook:  # which has no zero. A padded column is harmless, as its input is a padded row's output
        stored[..., 192:] = 0
    assert not stored[..., 192:].any()
    if power > -3:  # below which float16 has few scales left
        assert (stored - weight).norm() < 2.5 * 2.0 ** -TYPES[name].bits * weight.norm()


@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL", "Q3_K", "Q4_K", "IQ2_XXS"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1e12])
def test_a_weight_that_no_scale_can_hold_shows_in_the_result(name, fault):
    weight, hessian = problem(rows=4, columns=256)
    weight[0, 1, 7] = fault
    quantizer = grid_quantizer(TYPES[name].numbers, [[weight]])
    solved = Solver(METHODS["gptq"], hessian.clone, TYPES[name].group, by_groups=True).solve(weight, quantizer)
    assert not solved.scales.isfinite().all() and not quantizer.stack(solved).dequantize().isfinite().all()


@pytest.mark.parametrize("name", ["IQ4_XS", "Q4_K", "IQ3_XXS"])
@pytest.mark.parametrize("method", ["gptq", "best"])
def test_a_g_lowers_the_loss_on_both_sides(name, method):
    weight, hessian = problem(rows=32, columns=256)
    outputs = torch.randn(4, 32)
    tile = outputs.T @ outputs + 0.1 * torch.eye(32)
    one, two = (solve(name, method, weight, hessian, tiles)[1] - weight for tiles in ((), [tile]))
    assert (tile @ two @ hessian * two).sum() < 0.5 * (tile @ one @ hessian * one).sum()


@pytest.mark.parametrize("name", ["Q8_0", "Q3_K", "Q5_K", "IQ2_XS"])
def test_batches_bands_and_a_heads_bands_are_solved_as_the_whole_is(name):
    weight, hessian = problem(batch=2)
    whole = solve(name, "gptq", weight, hessian)[1]
    banded = solve(name, "gptq", weight, hessian, band=10)[1]
    solver = Solver(METHODS["gptq"], hessian[1:].clone, TYPES[name].group, by_groups=True)
    quantizer = grid_quantizer(TYPES[name].numbers, [[weight[1:, :1]]])
    head = decoded(join_rows(quantizer.solve_bands(weight[1].split(10), weight[1].abs().amax(0), solver)))
    assert (banded == whole).float().mean() > 0.9 and (head == whole[1]).float().mean() > 0.9


def test_grids_that_are_chosen_late_beat_those_chosen_beforehand():
    weight, hessian = solver_inputs("cpu", 1, 128, 512)  # correlated all through, with channels of one size
    quantizer = grid_quantizer(TYPES["Q3_K"].numbers, [[weight]])
    early, late = (
        loss(
            Solver(METHODS["gptq"], hessian.clone, 16, by_groups=each).solve(weight, quantizer).dequantize(),
            weight,
            hessian,
        )
        for each in (False, True)
    )
    assert late < 0.97 * early


def test_doubt_helps_on_unseen_tokens_where_a_few_tokens_make_up_most_of_h():
    torch.manual_seed(0)
    weight, sizes = torch.randn(1, 64, 256), torch.randn(512, 1).exp()
    inputs = torch.randn(1, 512, 256) * sizes  # whose true H is the identity
    statistics = Statistics(inputs.mT @ inputs / 512, (512,), None)
    quantizer = grid_quantizer(TYPES["Q4_K"].numbers, [[weight]])
    trusting = Solver(METHODS["gptq"], lambda: damped(statistics), 32, by_groups=True)
    doubting = Solver.of(METHODS["gptq"], quantizer, statistics, per_expert=True)
    before, after = (
        (each.solve(weight, quantizer).dequantize() - weight).square().sum() for each in (trusting, doubting)
    )
    assert after < 0.8 * before


def test_on_a_gpu_a_wide_linear_takes_few_more_launches_than_integers_and_no_more_memory():
    def counted(numbers):
        with simulated_gpu(invent=lambda _, args, __: torch.zeros(args[0].shape, dtype=args[0].dtype)) as card:
            weight = torch.empty(1, 4096, 4096, device=card.device)
            statistics = Statistics(torch.empty(1, 4096, 4096, device=card.device), (65536,), None)
            solver = Solver.of(METHODS["gptq"], grid_quantizer(numbers, [[weight]]), statistics)
            card.reset_counts()
            quantizer = grid_quantizer(numbers, [[weight]])
            quantizer.stack(solver.solve(weight, quantizer))
            return card.launches, card.peak_bytes

    launches, peak = counted(Numbers(4, 128, symmetric=False))
    for name in "Q4_K", "IQ4_XS":
        own_launches, own_peak = counted(TYPES[name].numbers)
        assert own_launches < launches + 1000 and own_peak <= peak
