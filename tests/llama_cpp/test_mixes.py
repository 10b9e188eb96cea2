"""For each value of --quant, our types and sizes against a dry run of llama-quantize, on published models' shapes."""

import math
import os
import re

import gguf
import llama_cpp
import numpy as np
import pytest
from real_models import real_config
from small_configs import small_config

from bitlathe.core.families.describe import describe
from bitlathe.core.formats.gguf import families, type_of
from bitlathe.core.formats.gguf.mixes import MIXES
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.settings import Target

KEY_TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}
LINE = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) +- \[[^]]*\], type = +(\w+),(.*)$", re.MULTILINE)


def published(name, **changes):
    return lambda: real_config(name, **changes)


def small(model_type, **changes):
    return lambda: small_config(model_type, **changes).to_dict()


def hybrid(kinds, times):
    """Some rules count the blocks, some only those with values, and some ask the first block for its heads."""
    return {"layer_types": kinds * times, "num_hidden_layers": len(kinds) * times, "num_key_value_heads": 1}


MODELS = {
    "Llama-3.1-8B": published("Llama-3.1-8B"),
    "Llama-3.1-70B": published("Llama-3.1-8B", num_hidden_layers=80, hidden_size=8192, num_attention_heads=64),
    "SmolLM2-135M": published("SmolLM2-135M"),
    "Qwen2-72B": published("Qwen2-72B"),
    "Phi-3-mini": published("Phi-3-mini"),
    "Granite-3.1-1B-A400M": published("Granite-3.1-1B-A400M"),
    "8 experts": published("Granite-3.1-1B-A400M", num_local_experts=8),
    "Qwen3-30B-A3B": published("Qwen3-30B-A3B", norm_topk_prob=True),
    "DeepSeek-V2-Lite": published("DeepSeek-V2-Lite"),
    "GLM-4.5-Air": published("GLM-4.5-Air"),
    "Qwen3.5": small("qwen3_5_moe", **hybrid(["linear_attention"] * 3 + ["full_attention"], 6)),
    "Gemma 4": small("gemma4"),
    "Nemotron-H": small("nemotron_h", hybrid_override_pattern="MEM*E" * 4),
    "LFM2": small("lfm2", **hybrid(["conv", "conv", "full_attention"], 6)),
}


def write_header(path, model):
    """A 16-bit file with no tokenizer, whose tensors are a hole."""
    writer = gguf.GGUFWriter(path, families.architecture_name(model))
    for key, value in families.metadata(model).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType[KEY_TYPES[type(value)]])
    tensors = families.tensors(model)
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType["F32" if tensor.in_float32 else "BF16"]
        size = math.prod(tensor.shape) * (4 if tensor.in_float32 else 2)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + sum(tensor.unquantized_bytes for tensor in tensors))


@pytest.fixture(scope="module")
def importance_matrix(tmp_path_factory):
    """The types depend only on whether there is one."""
    path = tmp_path_factory.mktemp("importance") / "imatrix.gguf"
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    writer.add_tensor("unused.weight.in_sum2", np.ones((1, 32), np.float32))
    writer.add_tensor("unused.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def their_types(path, matrix, quant):
    done = llama_cpp.run("llama-quantize", "--dry-run", "--imatrix", matrix, path, quant)
    found = {}
    for name, before, rest in LINE.findall(done.stdout + done.stderr):
        after = re.search(r"\((\w+)\)", rest)
        found[name] = (after[1] if after else before).upper()
    return found


def our_types(plan):
    found = {}
    for tensor in families.tensors(plan.architecture):
        scheme = plan.stored_scheme(tensor.block, tensor.linear, tensor.sources[0]) if tensor.sources else None
        plain = "F32" if tensor.in_float32 else "BF16"
        found[tensor.name] = type_of(scheme).for_row(tensor.shape[-1]).name if scheme else plain
    return found


def data_bytes(model, types):
    total = 0
    for tensor in families.tensors(model):
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[types[tensor.name]]]
        total += gguf.GGUFWriter.ggml_pad(math.prod(tensor.shape) // block * size, gguf.GGUF_DEFAULT_ALIGNMENT)
    return total


@pytest.mark.parametrize("name", MODELS)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(name, importance_matrix, tmp_path):
    model = describe(MODELS[name]())
    write_header(tmp_path / "model.gguf", model)
    for quant in MIXES:
        plan = make_plan(model, Target(quant=quant, allow=("text-only",)))
        theirs = their_types(tmp_path / "model.gguf", importance_matrix, quant)
        # Where no type suits a row, it falls back on float16, and we keep the source's 16 bits.
        theirs = {tensor: "BF16" if kind == "F16" else kind for tensor, kind in theirs.items()}
        assert our_types(plan) == theirs, quant
        assert plan.size_bytes - plan.header_bytes == data_bytes(model, theirs), quant
