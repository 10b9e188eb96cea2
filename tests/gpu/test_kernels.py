"""Each Triton kernel on a real device."""

import pytest
import torch
from kernel_cases import BLOCK_GRIDS, CASES, GRIDS, assert_twins_agree, on_floats, placed, solver_inputs

from bitlathe.core.formats.gguf.packing import from_blocks, to_blocks
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.quantizers.gguf import SEARCHES
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver
from bitlathe.core.system.kernel_checks import self_checks
from bitlathe.kernels import examples
from bitlathe.kernels.matmul import int4_matmul
from bitlathe.kernels.pack import pack_words
from bitlathe.kernels.score import score_grids
from bitlathe.kernels.sweep import sweep


def test_every_self_check_passes(gpu):
    assert [check.problem for check in self_checks(gpu)] == [""] * 5


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(("twin", "arguments"), CASES)
def test_twins_agree(gpu, twin, arguments, strided):
    assert_twins_agree(twin, placed(arguments, gpu, strided))


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("twin", "make", "shape"),
    [
        (score_grids, examples.scoring, (4, 16, 4096, 128, 4, torch.bfloat16)),
        (sweep, examples.sweeping, (64, 32, 2816, 4)),
        (score_grids, on_floats(examples.scoring), (256, 8, 4096, 16, 4, None)),
        (sweep, on_floats(examples.sweeping), (64, 32, 2816, 4)),
        (int4_matmul, on_floats(examples.multiplying), (512, 4096, 4096, 16, torch.bfloat16)),
        (pack_words, examples.packing, (4096, 4096, 4, 0)),
        (int4_matmul, examples.multiplying, (512, 4096, 4096, 128, torch.bfloat16)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_twins_agree_at_a_real_models_size_and_repeat_exactly(gpu, twin, make, shape):
    arguments = placed(make(*shape), gpu)
    assert_twins_agree(twin, arguments)
    assert torch.equal(twin.triton(*arguments), twin.triton(*arguments))


@pytest.mark.parametrize("numbers", GRIDS, ids=str)
def test_the_loops_over_groups_and_columns_never_make_the_host_wait(gpu, numbers):
    weight, hessian = solver_inputs(gpu)
    grid = grid_quantizer(numbers, [[weight]])
    solvers = [Solver(METHODS[name], hessian.clone, grid.span(weight.shape[-1])) for name in ("awq", "gptq", "best")]

    def solve():
        return [solver.solve(weight, grid).levels for solver in solvers]

    first = solve()  # with the self-checks, which do wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = solve()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, again))


@pytest.mark.parametrize("numbers", BLOCK_GRIDS, ids=lambda numbers: numbers.block_type)
def test_ggmls_types_are_solved_packed_and_decoded_with_no_wait(gpu, numbers, monkeypatch):
    weight, hessian = solver_inputs(gpu, 1, 4, 256)
    few = SEARCHES[numbers.block_type]._replace(shares=((1.0, 1.0), (0.9, 0.9)))  # Triton may be interpreted
    monkeypatch.setitem(SEARCHES, numbers.block_type, few)
    solver = Solver(METHODS["gptq"], hessian.clone, numbers.group_size, by_groups=True)

    def solve():
        grid = grid_quantizer(numbers, [[weight]])
        return from_blocks(to_blocks(grid.stack(solver.solve(weight, grid))), grid.block_type).dequantize()

    first = solve()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = solve()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, again) and (first - weight).norm() < 2.5 * 2.0**-numbers.bits * weight.norm()
