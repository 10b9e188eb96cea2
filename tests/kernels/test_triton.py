"""Each Triton kernel against its torch twin in the interpreter, and through the real compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreter import use_triton_on_the_cpu
from kernel_cases import BLOCK_GRIDS, CASES, GRIDS, assert_twins_agree, placed, solver_inputs

from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.quantizers.gguf import SEARCHES
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver
from bitlathe.core.system.kernel_checks import self_checks
from bitlathe.kernels import examples
from bitlathe.kernels.codeword_examples import rounding_groups
from bitlathe.kernels.codewords import round_groups
from bitlathe.kernels.sweep import sweep

pytest.importorskip("triton")
CPU = torch.device("cpu")
KERNELS = ["score_grids", "sweep", "round_groups", "pack_words", "int4_matmul"]
# In PTX: the exponent's mask, the large number that is added and taken away, and the cast to a place in the lookup.
ROUNDINGS = {"floats": ("2139095040",), "whole": ("0f4B400000", "0fCB400000"), "table": ("cvt.rzi.s32.f32",)}


@pytest.fixture(autouse=True, scope="module")
def interpreted():
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_triton_on_the_cpu(monkeypatch)
        yield


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(("twin", "arguments"), CASES)
def test_twins_agree(twin, arguments, strided):
    assert_twins_agree(twin, placed(arguments, CPU, strided))


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 40), st.integers(2, 8))
def test_sweeps_agree_in_any_shape(batch, run, rows, bits):
    assert_twins_agree(sweep, examples.sweeping(batch, run, rows, bits))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_halves_go_to_the_even_level_and_nan_is_kept():
    targets = torch.tensor([[[-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 1e30, -torch.inf, torch.nan]]])
    zero, one = torch.zeros_like(targets), torch.ones_like(targets)
    levels = -sweep.triton(targets, zero, torch.zeros(1, 1, 1), one, 8 * one, 4)
    expected = torch.tensor([[[-2, -2, 0, 0, 2, 2, 0, 7, -8, torch.nan]]])
    torch.testing.assert_close(levels, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("twin", [sweep.plain, sweep.triton], ids=["torch", "triton"])
def test_floats_round_as_torchs_own_cast_and_as_the_e2m1_table(twin):
    def levels(values, bits):
        targets = torch.tensor([[values]])
        return -twin(targets, torch.zeros_like(targets), torch.zeros(1, 1, 1), torch.ones_like(targets), None, bits)[
            0, 0
        ]

    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.01, 1e30, torch.nan]
    torch.testing.assert_close(levels(ties, 4), torch.tensor([0, 1, 1, 2, 2, 4, 4, -6, 6, torch.nan]), equal_nan=True)
    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = torch.cat([every.lerp(every.roll(1), share) for share in (0, 0.49, 0.5)])
    assert levels(between.tolist(), 8).equal(between.to(torch.float8_e4m3fn).float())


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("twin", [sweep.plain, sweep.triton], ids=["torch", "triton"])
def test_a_tables_nearest_level_is_found_and_nan_reads_within_the_lookup(twin):
    table = torch.tensor(examples.UNEVEN.table).float()
    values = torch.cat([torch.arange(-140, 140, 0.5) + 0.01, torch.tensor([-1e30, 1e30, torch.nan])])
    targets = values[None, None]
    levels = -twin(
        targets, torch.zeros_like(targets), torch.zeros(1, 1, 1), torch.ones_like(targets), None, examples.UNEVEN
    )[0, 0]
    assert levels[:-1].equal(table[(values[:-1, None].clamp(-200, 200) - table).abs().argmin(1)])
    assert levels[-1] in table


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize("twin", [round_groups.plain, round_groups.triton], ids=["torch", "triton"])
def test_zeros_and_nan_get_codewords_and_signs_that_can_be_stored(twin):
    values, costs, units, table, *flags = rounding_groups(1, 8, 4, 32, 8, even=True)
    values[..., 0], values[0, :, 1], values[0, 0, 2], units[0, 3] = 0, -1, torch.nan, torch.nan
    values[0, :7, 1] = torch.nan
    levels, steps = twin(values, costs, units, table, *flags)[0].T.split(8, 1)
    assert (levels.abs()[:, None] == table).all(-1).any(-1).all() and (levels.sign().prod(1) == 1).all()
    assert steps[0] == units[0, 0] and steps[3].isnan()


def test_every_self_check_passes():
    assert {check.kernel: check.problem for check in self_checks(CPU)} == dict.fromkeys(KERNELS, "")


@pytest.mark.parametrize("method", ["awq", "best"])
@pytest.mark.parametrize("numbers", GRIDS, ids=str)
def test_the_solvers_choose_the_same_codes_with_either_twin(method, numbers, monkeypatch):
    weight, hessian = solver_inputs(CPU, *([] if numbers == GRIDS[0] else [1, 8, 48]))

    def solved():
        quantizer = grid_quantizer(numbers, [[weight]])
        solver = Solver(METHODS[method], hessian.clone, quantizer.span(weight.shape[-1]))
        return solver.solve(weight, quantizer).dequantize()

    with_triton = solved()
    assert not any(check.problem for check in self_checks(CPU))
    monkeypatch.setattr("bitlathe.kernels.twins.TRITON_DEVICE", "cuda")
    assert (with_triton == solved()).float().mean() > 0.95  # a near tie may fall the other way, and its row with it


@pytest.mark.parametrize("numbers", BLOCK_GRIDS, ids=lambda numbers: numbers.block_type)
def test_ggmls_types_get_the_same_codes_with_either_twin(numbers, monkeypatch):
    weight, hessian = solver_inputs(CPU, 1, 4, 256 if numbers.block_type.endswith("K") else 64)
    few = SEARCHES[numbers.block_type]._replace(shares=((1.0, 1.0), (0.9, 0.9)))  # the interpreter is slow
    monkeypatch.setitem(SEARCHES, numbers.block_type, few)

    def solved():
        solver = Solver(METHODS["gptq"], hessian.clone, numbers.group_size, by_groups=True)
        return solver.solve(weight, grid_quantizer(numbers, [[weight]])).dequantize()

    with_triton = solved()
    assert not any(check.problem for check in self_checks(CPU))
    monkeypatch.setattr("bitlathe.kernels.twins.TRITON_DEVICE", "cuda")
    assert (with_triton == solved()).float().mean() > 0.95


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """In a process of its own, since the interpreter patches Triton's language."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    script = Path(__file__).with_name("compile_ahead.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("kernel", KERNELS)
def test_it_compiles_for_real_gpus(compiled, kernel, sm):
    variants = [each for each in compiled if (each["kernel"], each["sm"]) == (kernel, sm)]
    assert variants
    for each in variants:
        assert f".target sm_{sm}" in each["ptx"] and each["code_bytes"] > 0
        assert each["shared_bytes"] <= 99 << 10  # all that SM 86 and 89 have
        if kernel in ("score_grids", "sweep"):  # no optimisation has taken the exact division or the rounding away
            assert all(part in each["ptx"] for part in ("div.rn.f32", *ROUNDINGS[each["grid"]]))


def test_every_kernel_compiles_for_an_amd_card(compiled):
    variants = [each for each in compiled if each["sm"] == "gfx90a"]
    assert {each["kernel"] for each in variants} == set(KERNELS)
    assert all("gfx90a" in each["ptx"] and each["code_bytes"] and each["shared_bytes"] <= 64 << 10 for each in variants)
