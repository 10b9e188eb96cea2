"""Our search for scales, against ggml's own encoders."""

import ctypes

import gguf
import numpy as np
import pytest
import torch
from llama_cpp import library

from bitlathe.core.formats.gguf.packing import from_blocks
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.methods.catalog import METHODS
from bitlathe.core.methods.quantizers.registry import grid_quantizer
from bitlathe.core.methods.solver import Solver


def encoded_by_ggml(weight, block_type):
    rows, columns = weight.shape
    octets = np.empty((rows, block_type.row_bytes(columns)), np.uint8)
    encode = ctypes.CDLL(library("ggml-base")).ggml_quantize_chunk
    encode.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    alike = torch.ones(columns)  # two of the codebook types refuse to go without importances
    importances = alike.data_ptr() if block_type.codebook else None
    encode(block_type.id, weight.data_ptr(), octets.ctypes.data, 0, rows, columns, importances)
    return octets


@pytest.mark.parametrize("name", TYPES)
def test_with_no_data_our_error_is_no_greater_than_ggmls_and_its_bytes_are_read(name):
    weight = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0)) / 50
    octets = encoded_by_ggml(weight, TYPES[name])
    theirs = from_blocks(torch.from_numpy(octets), TYPES[name]).dequantize()
    assert np.array_equal(theirs.numpy(), gguf.dequantize(octets, gguf.GGMLQuantizationType[name]))
    quantizer = grid_quantizer(TYPES[name].numbers, [[weight[None]]])
    ours = quantizer.stack(Solver(METHODS["rtn"], None).solve(weight[None], quantizer)).dequantize()
    assert (ours - weight).square().sum() <= (theirs - weight).square().sum()
