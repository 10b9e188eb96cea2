"""The CPU's short cuts to XᵀX, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitlathe.core.methods.losses import GRAM_ROWS, ErrorMeter
from bitlathe.core.methods.statistics import Accumulator, Statistics
from bitlathe.kernels.gram import gram_products, mirror
from bitlathe.kernels.gram_int8 import add_gram_int8, suits_int8

CPU = torch.device("cpu")


def activations(tokens, columns, seed):
    """Heavy tails, channels of all sizes, one that is dead, and a huge first token in every 512."""
    generator = torch.Generator().manual_seed(seed)
    gate, up, sizes = torch.randn(3, tokens, columns, generator=generator)
    rows = torch.nn.functional.silu(gate) * up * (2 * sizes[0]).exp()
    rows[::512] *= 1000
    rows[:, -1] = 0
    return rows


@settings(max_examples=10, deadline=None)
@given(st.integers(600, 4200), st.integers(2, 400), st.integers(0, 99))
def test_rounding_disturbs_h_far_less_than_damping(tokens, columns, seed):
    rows = activations(tokens, columns, seed)
    rows[::512] /= 100  # so that float32 still resolves the other tokens beside them
    total = torch.zeros(columns, columns)
    assert torch.equal(add_gram_int8(total, rows), rows.abs().amax(0))
    mirror(total)
    exact, ordinary = rows.double().T @ rows.double(), rows.double()
    ordinary[::512] = 0
    sizes = ordinary.norm(dim=0).clamp(min=1e-30)
    assert ((total - exact).abs() / sizes / sizes[:, None]).max() < 0.01


def test_huge_tokens_leave_the_others_their_levels():
    rows = activations(2048, 64, 0)
    rows[::512, 32:] = 0
    rows[::512, 32:-1] = 300 * rows[:, 32:-1].std(0)
    total = torch.zeros(64, 64)
    add_gram_int8(total, rows)
    mirror(total)
    first, others = rows[::512].double(), rows.double()
    others[::512] = 0
    found, expected = ((each[32:-1, 32:-1]).diagonal() for each in (total - first.T @ first, others.T @ others))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("tokens", [[5], [5, 6]])
def test_a_token_that_overflows_h_still_does(value, tokens):
    rows = activations(1024, 512, 0)
    rows[tokens, 7] = value
    sums = Accumulator(512, CPU, peaks=True)
    sums.add(rows)
    assert not sums.peaks[0, 7] < 1e30
    assert sums.statistics().reset_overflowed() == [0]


@pytest.mark.parametrize("weighted", [False, True])
def test_the_peaks_are_those_of_the_tokens_as_given(weighted):
    rows, sums = activations(1024, 512, 1), Accumulator(512, CPU, peaks=True)
    sums.add(rows, torch.full((1024,), 3.0) if weighted else None)
    assert torch.equal(sums.peaks[0], rows.abs().amax(0))


def test_int8_is_not_used_where_torch_would_loop(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not suits_int8(torch.zeros(2048, 512))


@settings(max_examples=10, deadline=None)
@given(st.integers(1, 2), st.integers(1, 40), st.integers(1, 300), st.booleans())
def test_gram_products_are_the_output_energies(batch, rows, columns, held_out):
    generator = torch.Generator().manual_seed(columns)
    weights = torch.randn(3, batch, rows, columns, generator=generator)
    seen, unseen = torch.randn(2, batch, 50, columns, generator=generator)
    found = gram_products(list(weights), seen.mT @ seen, unseen if held_out else None)
    texts = [seen, unseen] if held_out else [seen]
    expected = torch.stack([(each.double() @ weights.double().mT).square().sum((2, 3)).T for each in texts], 1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)


def test_a_tall_linears_errors_are_the_sums_of_its_short_bands():
    """The two are measured in different ways."""
    rows = activations(300, 200, 2)[1:]
    meter = ErrorMeter(Statistics((rows.T @ rows)[None], (299,), None), rows[None, :50])
    weights = torch.randn(3, 1, GRAM_ROWS, 200, generator=torch.Generator().manual_seed(0))
    weights[1] = weights[0] + weights[1] / 10
    bands = sum(meter.energies(*band) for band in weights.split(GRAM_ROWS // 2, 2))
    torch.testing.assert_close(meter.energies(*weights), bands, rtol=0.01, atol=0)
