import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlathe.kernels.pack import pack_words, unpack_words


def test_the_first_code_takes_the_lowest_bits():
    codes = torch.arange(8, 16, dtype=torch.uint8)[None]
    assert pack_words(codes, 4, 1).item() == 0xFEDCBA98 - (1 << 32)
    assert pack_words(codes.T, 4, 0, (0, 2, 4, 6, 1, 3, 5, 7)).item() == 0xFDB9ECA8 - (1 << 32)
    assert pack_words(codes, 8, 1).tolist() == [[0x0B0A0908, 0x0F0E0D0C]]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("bits", [2, 4, 8])
@given(data=st.data(), words=st.integers(1, 4), width=st.integers(1, 5), seed=st.integers(0, 99))
def test_words_equal_python_integers_and_unpack_again(bits, dim, data, words, width, seed):
    per_word = 32 // bits
    order = data.draw(st.permutations(range(per_word)))
    shape, generator = (width, words * per_word), torch.Generator().manual_seed(seed)
    lines = torch.randint(1 << bits, shape, generator=generator, dtype=torch.uint8)
    expected = [
        [sum(run[lane] << slot * bits for slot, lane in enumerate(order)) for run in line]
        for line in lines.view(width, words, per_word).tolist()
    ]
    codes = lines if dim else lines.T
    packed = pack_words(codes, bits, dim, order)
    assert ((packed if dim else packed.T).long() % (1 << 32)).tolist() == expected
    assert torch.equal(unpack_words(packed, bits, dim, order), codes)
