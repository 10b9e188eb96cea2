"""The planner's buffers against those that llama-server logs, with the flags of our serve line.

The files have true widths, few blocks, and holes for their weights, which no buffer's size depends on.
"""

import math
import os
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType
from gguf_models import MAMBA, QWEN3_5
from llama_cpp import llama_server
from real_models import real_config
from small import TODAY, VARIANTS, architecture, small_config

from bitlathe.core.engines.gpus import MIB
from bitlathe.core.families.describe import describe
from bitlathe.core.formats.gguf import families
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.planning.llama_memory import memory_for
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.settings import Target

LONG = {"max_position_embeddings": 32768}
GEMMA3_1B = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "num_hidden_layers": 6}
GEMMA3_1B |= {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1}
GEMMA3_1B |= {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 512, "vocab_size": 16384}


def true(name, **changes):
    return lambda: real_config(name, **{"num_hidden_layers": 2, **LONG, **changes})


def derived(name, **changes):
    def config():
        document = small_config(TODAY[name], **VARIANTS.get(name, {}) | changes | LONG).to_dict()
        return document | {"architectures": [architecture(TODAY[name])]}

    return config


CONFIGS = {
    "smollm2": true("SmolLM2-135M", num_hidden_layers=30),
    "wide mlp": true("Llama-3.1-8B", vocab_size=8192),
    "experts": true("Granite-3.1-1B-A400M", vocab_size=8192),
    "latent": true("DeepSeek-V2-Lite", vocab_size=8192, n_routed_experts=8),
    "windows": lambda: GEMMA3_1B | LONG,
    "ignored window": true("Phi-3-mini", vocab_size=8192, sliding_window=1 << 18),
    "shared caches": derived("gemma4-edge", head_dim=64, global_head_dim=128, sliding_window=512),
    "delta net": derived("qwen3.5", **QWEN3_5),
    "mamba": derived("nemotron-h", hybrid_override_pattern="M-*", **MAMBA),
}
_KINDS = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}


def write_hollow(path, model):
    writer = GGUFWriter(None, families.architecture_name(model))
    for key, value in families.metadata(model).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, GGUFValueType[_KINDS[type(value)]])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    others = range(len(tokens), model.config.size("vocab_size"))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens, *(f"t{number}" for number in others)])
    writer.add_token_types([*map(int, kinds), *[int(TokenType.NORMAL)] * len(others)])
    total = 0
    for tensor in families.tensors(model):
        count, is_packed = math.prod(tensor.shape), not tensor.in_float32 and tensor.shape[-1] % 32 == 0
        size, kind = (TYPES["Q4_0"].row_bytes(count), "Q4_0") if is_packed else (4 * count, "F32")
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, GGMLQuantizationType[kind])
        total += size + 32
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + total)


def logged(file, fit):
    """The MiB of its caches and of its compute buffer. Without the helper's `-np 1`, it has its usual slots."""
    with llama_server(file, *fit.flags, "-np", -1, "--fit", "off", "--no-repack", "-lv", 4) as server:
        log = server.log.read_text(errors="replace")

    def sizes(kind):
        return [float(each) for each in re.findall(rf"CPU +{kind} buffer size = +([0-9.]+) MiB", log)]

    return sum(sizes("(?:KV|RS)")), sizes("compute")[-1]


def fit_for(model, context, memory="64GB"):
    """The fit, and the MiB of its compute buffer."""
    target = Target(format="gguf", gpu="apple", gpu_memory=memory, context=context, allow=("text-only",))
    fit = make_plan(model, target).fit
    return fit, (fit.overhead_bytes - memory_for(target).reserved_bytes) / MIB


@pytest.mark.parametrize("name", CONFIGS)
def test_the_buffers_are_those_that_the_server_sets_aside(tmp_path, name):
    model = describe(CONFIGS[name]())
    write_hollow(tmp_path / "model.gguf", model)
    for context in (1000, 20000):
        fit, ours = fit_for(model, context)
        cache, compute = logged(tmp_path / "model.gguf", fit)
        print(f"{name} at {context}: cache {fit.request_bytes / MIB:.2f} for {cache}, compute {ours:.1f} for {compute}")
        assert fit.request_bytes / MIB == pytest.approx(cache, abs=0.02)
        assert compute - 5 <= ours <= compute + 40  # its allocator reuses some of what we add up


@pytest.mark.parametrize("name", ["smollm2", "latent", "windows"])
def test_where_only_an_8_bit_cache_fits_the_server_takes_the_flags_for_it(tmp_path, name):
    model = describe(CONFIGS[name]())
    write_hollow(tmp_path / "model.gguf", model)
    roomy, compute = fit_for(model, 20000)
    usable = (roomy.weight_bytes + 0.75 * roomy.request_bytes) / MIB + compute
    fit, _ = fit_for(model, 20000, f"{usable * 3 / 2:.0f}MiB")
    assert fit.fits and "q8_0" in fit.flags and [each.code for each in fit.findings] == ["cache-8-bit"]
    assert fit.request_bytes / MIB == pytest.approx(logged(tmp_path / "model.gguf", fit)[0], abs=0.02)
