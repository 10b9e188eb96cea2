import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlathe.kernels.attention import causal_attention


@given(st.integers(1, 300), st.integers(1, 3), st.integers(1, 3), st.sampled_from([8, 24]))
def test_it_equals_torchs_attention(length, kv_heads, sharing, value_size):
    torch.manual_seed(length)
    query, key = torch.randn(2, kv_heads * sharing, length, 24), torch.randn(2, kv_heads, length, 24)
    value = torch.randn(2, kv_heads, length, value_size)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(causal_attention(query, key, value, 0.3), expected.transpose(1, 2), atol=1e-5, rtol=1e-4)
