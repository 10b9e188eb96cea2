import pytest
import torch

from bitlathe.kernels.matmul import Coded, prepare


def coded(rows, columns, group_size, bits):
    """With its dense twin."""
    torch.manual_seed(0)
    groups, column_group = -(-columns // group_size), torch.arange(columns) // group_size
    scales = torch.rand(rows, groups) + 0.5
    if bits == "fp8":
        values = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        return Coded(values, scales, None, 8, group_size), values.double() * scales[:, column_group]
    values, zeros = (torch.randint(1 << bits, (rows, width), dtype=torch.uint8) for width in (columns, groups))
    dense = (values.double() - zeros[:, column_group]) * scales[:, column_group]
    return Coded(values, scales, zeros, bits, group_size), dense


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("bits", [2, 4, 8, "fp8"])
@pytest.mark.parametrize(
    ("rows", "columns", "group_size"), [(1104, 576, 64), (48, 96, 32), (40, 256, 128), (16, 200, 128), (3, 7, 7)]
)
def test_it_equals_the_dense_product(rows, columns, group_size, bits, dtype, tolerance):
    weight, dense = coded(rows, columns, group_size, bits)
    product = prepare(weight, torch.device("cpu"), dtype)
    for count in (1, 5):
        tokens = torch.randn(count, columns).to(dtype)
        expected, actual = tokens.double() @ dense.T, product(tokens)
        assert actual.dtype == dtype
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_four_bit_weights_stay_near_half_a_byte_each(dtype):
    product = prepare(coded(256, 512, 128, 4)[0], torch.device("cpu"), dtype)
    held = sum(each.untyped_storage().nbytes() for each in vars(product).values() if torch.is_tensor(each))
    assert 0.5 <= held / (256 * 512) < 0.55


def test_every_finite_fp8_value_is_exact():
    values = torch.tensor([[code] for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(
        torch.float8_e4m3fn
    )
    product = prepare(Coded(values, torch.ones(254, 1), None, 8, 1), torch.device("cpu"), torch.float32)
    assert torch.equal(product(torch.ones(1, 1)), values.float().T)
