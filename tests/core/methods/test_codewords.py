"""The search for codewords and its error feedback, against references that try everything."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import solver_inputs
from simulated_gpu import simulated_gpu

from bitlathe.core.formats.gguf.codebooks import codewords
from bitlathe.core.formats.gguf.packing import from_blocks, to_blocks
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.grids import round_to_nearest
from bitlathe.core.methods.quantizers.codebook import relative
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver, searched
from bitlathe.core.methods.statistics import Statistics
from bitlathe.kernels import codewords as kernel

NAMES = [name for name, each in TYPES.items() if each.codebook]


def quantizer_of(name, weight):
    return grid_quantizer(TYPES[name].numbers, [[weight]])


def least_loss(name, weight, costs, units):
    """Every step, every codeword and every way to keep the rule on signs. weight is [rows, columns]."""
    table, group = codewords(name), TYPES[name].group
    steps = torch.arange(1, 32, 2)[:, None, None] * units.repeat_interleave(group // 8, 1)  # [16, rows, runs]
    runs, costs = weight.unflatten(1, (-1, 8)), costs.view(-1, 8 // table.shape[1], table.shape[1])
    least = torch.full_like(steps, torch.inf)
    for flip in [torch.ones(8), *(1 - 2 * torch.eye(8) if TYPES[name].codebook.even else ())]:
        values = (runs.abs() * flip).unflatten(2, costs.shape[1:])
        dots, squares = (values * costs) @ table.T, costs @ table.square().T
        losses = (steps[..., None, None] * (steps[..., None, None] * squares - 2 * dots)).amin(-1).sum(-1)
        allowed = (runs.sign() * flip).prod(-1) > 0 if TYPES[name].codebook.even else torch.tensor(True)
        least = least.minimum(losses.where(allowed, torch.inf))
    return least.unflatten(2, (-1, group // 8)).sum(-1).amin(0).sum() + (weight.square() @ costs.flatten()).sum()


@pytest.mark.parametrize("name", NAMES)
def test_the_search_comes_near_to_trying_everything(name):
    torch.manual_seed(0)
    weight, costs = torch.randn(1, 4, 256), torch.randn(1, 256).mul(0.5).exp()
    quantizer = quantizer_of(name, weight)
    loss = ((searched(weight, costs, quantizer).dequantize() - weight).square() * costs).sum()
    assert 0.999 < loss / least_loss(name, weight[0], costs[0], quantizer.least_steps[0]) < 1.06


@pytest.mark.parametrize("name", ["IQ2_XS", "IQ3_S"])
def test_each_group_is_rounded_from_its_best_values_given_the_earlier_groups(name, monkeypatch):
    """The reference solves H's own equations, with no factor. Bands of 64 make both of the matmuls count."""
    monkeypatch.setattr("bitlathe.core.methods.codewords.CPU_BAND", 64)
    weight, hessian = solver_inputs("cpu", 2, 6, 256)
    quantizer, size = quantizer_of(name, weight), TYPES[name].group
    solver = Solver(METHODS["gptq"], hessian.clone, size, by_groups=True)
    result = solver.solve(weight, quantizer).dequantize()[1]
    order = solver.factor.order[1].view(-1, size).sort().values.flatten()
    errors, matrix, agreeing = (weight[1] - result).double(), hessian[1].double(), []
    for start in range(0, 256, size):
        done, own, inverse = (
            order[:start],
            order[start : start + size],
            matrix[order[start:]][:, order[start:]].inverse(),
        )
        values = weight[1][:, own].T + (inverse @ matrix[order[start:]][:, done] @ errors[:, done].T)[:size].float()
        costs = relative(inverse[:size, :size].inverse().diagonal().float())
        found = quantizer.round_groups(values[None], costs[None], quantizer.least_steps[1:, :, own[0] // size])[0]
        agreeing.append(result[:, own] == (found[:-1] * found[-1]).T)
    assert torch.stack(agreeing).float().mean() > 0.98


@settings(max_examples=15)
@given(st.sampled_from(NAMES), st.integers(1, 3), st.integers(1, 9), st.integers(10, 16), st.booleans())
def test_any_tiling_gives_the_same_codewords_and_the_file_holds_them(name, batch, rows, power, plain):
    weight = torch.randn(batch, rows, 256, generator=torch.Generator().manual_seed(rows)) ** 3
    weight[..., 5:20] = 0  # whose signs are free, and whose costs are none
    quantizer = quantizer_of(name, weight)

    def solved():
        return round_to_nearest(weight, quantizer) if plain else searched(weight, weight[:, 0].abs(), quantizer)

    whole = solved()
    stored = from_blocks(to_blocks(quantizer.stack(whole).entry(-1)), TYPES[name])
    assert stored.dequantize().equal(whole.dequantize()[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "CPU_SCORES", 1 << power + 2)
        patch.setattr("bitlathe.core.methods.quantizers.codebook.FEWEST_WEIGHTS", 1)
        assert (solved().levels == whole.levels).float().mean() > 0.9


def test_the_self_checks_examples_lie_far_from_any_tie():
    torch.manual_seed(0)
    for values, costs, units, table, *flags in kernel.round_groups.examples():
        expected = kernel.round_groups(values, costs, units, table, *flags)
        for _ in range(20):  # ten times what a GPU's products may be off by
            shaken = (each * (1 + 1e-5 * torch.randn_like(each)) for each in (values, costs))
            assert kernel.round_groups(*shaken, units, table, *flags).equal(expected)


def test_on_a_gpu_a_batch_takes_three_launches_for_each_group_and_no_more_memory_or_waits():
    def counted(name):
        with simulated_gpu(invent=lambda _, args, __: torch.zeros(args[0].shape, dtype=args[0].dtype)) as card:
            weight = torch.empty(4, 3072, 2048, device=card.device)
            statistics = Statistics(torch.empty(4, 2048, 2048, device=card.device), (65536,) * 4, None)
            quantizer = quantizer_of(name, weight)
            solver = Solver.of(METHODS["gptq"], quantizer, statistics)
            quantizer.stack(solver.solve(weight[:, :1], quantizer.rows(slice(1))))  # which uploads the tables
            card.reset_counts()
            quantizer.stack(solver.solve(weight, quantizer))
            return card.launches, card.peak_bytes, card.waits

    (launches, peak, waits), (_, usual_peak, _) = counted("IQ2_S"), counted("Q2_K")
    assert launches < 3 * 2048 // 16 + 100 and peak <= usual_peak and not waits
