import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitlathe.core.architecture.description import Rows, source_rows
from bitlathe.core.formats.numbers import Numbers
from bitlathe.core.methods import rotations
from bitlathe.core.methods.gptq import gptq
from bitlathe.core.methods.grids import round_to_nearest
from bitlathe.core.methods.hessian import factor
from bitlathe.core.methods.quantizers.integer import IntQuantizer
from bitlathe.core.methods.ranges import narrowing_scales
from bitlathe.core.methods.rotated import Rotation
from bitlathe.core.methods.rotations import Grouped, learn_rotations, values_fisher
from bitlathe.core.methods.scaled import FoldedScales

SIZE = 16


def head(symmetric=False, dtype=torch.float32):
    """Two heads whose weights have heavy tails, and whose values go together."""
    torch.manual_seed(0)
    values, outputs = (
        torch.randn(shape) * torch.randn(shape).mul(0.5).exp() for shape in [(2, SIZE, 64), (2, 96, SIZE)]
    )
    tokens = torch.randn(2, 200, SIZE) @ (torch.eye(SIZE) + 0.2 * torch.randn(2, SIZE, SIZE))
    grouped = Grouped(values.to(dtype), 32, symmetric), Grouped(outputs.to(dtype), SIZE, symmetric)
    return *grouped, (tokens.mT @ tokens / 200).to(dtype)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_gradient_is_that_of_the_loss(symmetric, monkeypatch):
    monkeypatch.setattr(rotations, "SMALLEST", 1e-9)
    monkeypatch.setattr(rotations, "SHORTER_SIDE", 1e-14)
    values, outputs, hessians = head(symmetric, torch.float64)

    def loss(matrices):
        return rotations._loss(
            values, outputs, values_fisher(outputs.weights), hessians, matrices, matrices.inverse(), 8
        )

    start, step = torch.eye(SIZE) + 0.1 * torch.randn_like(hessians), 1e-7 * torch.randn_like(hessians)
    change = loss(start + step @ start)[0] - loss(start - step @ start)[0]
    torch.testing.assert_close(change / 4, (loss(start)[1] * step).sum((1, 2)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("symmetric", [False, True])
def test_both_linears_round_better(symmetric, bits):
    values, outputs, hessians = head(symmetric)

    def losses(matrices):
        back = matrices.inverse()
        of_values = round_to_nearest(matrices @ values.weights, IntQuantizer(Numbers(bits, 32, symmetric)))
        factored = factor(matrices @ hessians @ matrices.mT)
        of_outputs = gptq(outputs.weights @ back, factored, IntQuantizer(Numbers(bits, SIZE, symmetric)))
        errors = of_outputs.dequantize() @ matrices - outputs.weights
        passed_on = outputs.weights @ (back @ of_values.dequantize() - values.weights)
        return torch.stack([passed_on.square().sum(), (errors @ hessians * errors).sum()])

    learned = learn_rotations(values, outputs, hessians, 24)
    assert (losses(learned) < 0.8 * losses(torch.eye(SIZE).repeat(2, 1, 1))).all()


@pytest.mark.parametrize("emptied", [slice(None), slice(1), slice(1, None)], ids=str)
@pytest.mark.parametrize("side", ["values", "outputs", "both"])
def test_a_pruned_head_stays_well_conditioned_and_spares_the_other(side, emptied):
    values, outputs, hessians = head()
    whole = learn_rotations(values, outputs, hessians, 48)
    if side != "outputs":
        values.weights[0, emptied] = 0
    if side != "values":
        outputs.weights[0, :, emptied] = 0
    learned = learn_rotations(values, outputs, hessians, 48)
    assert torch.linalg.cond(learned[0]) < 2 * SIZE
    torch.testing.assert_close(learned[1], whole[1])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(*(st.integers(*limits) for limits in [(1, 3), (2, 5), (0, 7), (0, 3), (1, 3), (5, 12)]))
def test_a_fold_is_the_dense_matrix_that_it_stands_for(heads, size, start, gap, repeat, tile):
    torch.manual_seed(0)
    places, rows, columns = Rows(size, start, size + gap, repeat), start + heads * (size + gap), heads * repeat * size
    matrices = torch.eye(size) + 0.2 * torch.randn(heads, size, size)
    rotation = Rotation(matrices, matrices.inverse(), places)
    of_rows, of_columns = torch.eye(rows), torch.block_diag(*matrices.repeat_interleave(repeat, 0))
    made = torch.tensor(source_rows(places, columns)).view(heads, repeat, size)[:, 0]
    of_rows[made[:, :, None], made[:, None]] = matrices

    folded, weight = FoldedScales(None, None, rotation, rotation), torch.randn(1, rows, columns)
    turned = folded.scaled(weight)
    torch.testing.assert_close(turned, of_rows @ weight @ of_columns.inverse(), atol=1e-4, rtol=1e-4)
    some = folded.unscaled_rows(lambda chosen: turned[:, chosen].clone(), slice(1, None, 2))
    torch.testing.assert_close(some, weight[:, 1::2], atol=1e-4, rtol=1e-4)

    tokens = torch.randn(1, 30, columns)
    read = tokens @ of_columns.T
    torch.testing.assert_close(rotation.hessian(tokens.mT @ tokens), read.mT @ read, atol=1e-3, rtol=1e-4)
    assert (folded.input_peaks(tokens.abs().amax(1)) >= read.abs().amax(1) - 1e-5).all()

    tiles = [each @ each.T for each in torch.randn(rows, 40).split(tile)]
    whole = of_rows.inverse().T @ torch.block_diag(*tiles) @ of_rows.inverse()
    within = torch.block_diag(*map(torch.ones_like, tiles))
    torch.testing.assert_close(torch.block_diag(*folded.scaled_tiles(tiles)), whole * within, atol=1e-2, rtol=1e-4)


def test_factors_narrow_the_ranges_and_signs_narrow_them_further():
    torch.manual_seed(0)
    weights, costs = torch.randn(16, 64, 32) * torch.randn(16, 1, 32).mul(0.2).exp(), torch.rand(16, 32) + 0.5
    quantizer = IntQuantizer(Numbers(4, 32, symmetric=False))

    def loss(scales):
        errors = round_to_nearest(weights * scales[:, None], quantizer).dequantize() / scales[:, None] - weights
        return (errors.square() * costs[:, None]).sum()

    positive, signed = (narrowing_scales(weights, torch.ones(64), costs, signed=each) for each in (False, True))
    assert (positive > 0).all() and torch.equal(signed.abs(), positive)
    assert loss(signed) < 0.95 * loss(positive) < 0.95**2 * loss(torch.ones_like(costs))


def test_empty_rows_columns_and_groups_get_usable_scales():
    weights = torch.randn(3, 20, 8, generator=torch.Generator().manual_seed(0))
    weights[0] = weights[1, :, 2] = weights[2, 5] = 0
    for row_costs in torch.ones(20), torch.zeros(20):
        sizes = narrowing_scales(weights, row_costs, torch.ones(3, 8), signed=True).abs()
        assert ((sizes >= 0.5) & (sizes <= 2)).all()
