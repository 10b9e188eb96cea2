"""The alignment failures that people report, and the fixes for them."""

import pytest
from real_models import MODEL_NAMES, real_model

from bitlathe.core.errors import Refused
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.verdicts import serve_flags
from bitlathe.core.settings import Target


def plan_for(name, sizes=None, **settings):
    return make_plan(real_model(name, **(sizes or {})), Target(**settings))


def finding(plan, code):
    return next(each for each in plan.findings if each.code == code)


def fixes(plan):
    return {fix.kind: fix for fix in reversed(plan.fixes)}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_can_be_planned(name):
    assert plan_for(name, engine="vllm-0.10" if name == "Baichuan2-13B" else None).loads


def test_an_aligned_model_is_left_alone():
    plan = plan_for("Llama-3.1-8B", tp=8)
    assert (plan.scheme.group_size, plan.config_changes, plan.kept) == (128, {}, frozenset())
    assert plan.findings == plan.fixes == ()
    assert {verdict.kernel for verdict in plan.verdicts} == {"Marlin; Machete on SM 90"}


@pytest.mark.parametrize("group_size", [128, "auto"])
def test_deepseek_v2_lite_is_padded(group_size):
    plan = plan_for("DeepSeek-V2-Lite", group_size=group_size)
    assert (plan.loads, plan.scheme.group_size, plan.config_changes) == (True, 128, {"intermediate_size": 11008})
    assert plan.architecture.block_shapes(0)["mlp.down_proj.weight"] == (2048, 11008)
    (padded,) = (each for each in plan.findings if each.code != "samples-grown")
    assert padded.module == "model.layers.0.mlp.down_proj"
    assert "10944 is 85.5 groups of 128" in padded.message


@pytest.mark.parametrize(
    ("name", "tp", "arithmetic", "padded"),
    [
        ("Qwen-14B", 2, "13696 / 2 = 6848 is 53.5 groups of 128", 13824),
        ("Qwen1.5-14B", 2, "13696 / 2 = 6848 is 53.5 groups of 128", 13824),
        ("Qwen1.5-14B", 4, "13696 / 4 = 3424 is 26.75 groups of 128", 13824),
        ("Baichuan2-13B", 4, "13696 / 4 = 3424 is 26.75 groups of 128", 13824),
        ("Qwen2-72B", 8, "29568 / 8 = 3696 is 28.875 groups of 128", 29696),
    ],
)
def test_a_group_that_straddles_gpus(name, tp, arithmetic, padded):
    settings = {"tp": tp, "group_size": 128, "engine": "vllm-0.10" if name == "Baichuan2-13B" else None}
    fixed, refused = plan_for(name, **settings), plan_for(name, **settings, fix=False)
    assert fixed.loads and fixed.config_changes == {"intermediate_size": padded}
    assert arithmetic in finding(fixed, "padded").message
    assert not refused.loads and not refused.config_changes
    error = finding(refused, "misaligned")
    assert arithmetic in error.message and error.module.endswith("mlp.down_proj")
    assert str(padded) in error.advice and "--group-size 64" in error.advice
    assert 0 < fixes(fixed)["pad"].extra_bytes < fixes(fixed)["group"].extra_bytes


def test_costly_padding_names_the_cheaper_choice_and_each_engine():
    plan = plan_for("DeepSeek-V2", tp=8, group_size=128)
    assert plan.config_changes == {"moe_intermediate_size": 2048}
    assert "1536 / 8 = 192 is 1.5 groups of 128" in finding(plan, "padded").message
    assert "--group-size 64" in finding(plan, "costly-fix").advice
    assert "--expert-parallel" in finding(plan, "costly-fix").advice
    engines = finding(plan, "engines").message
    assert "vLLM 0.35 uses the slower Triton MoE" in engines and "vLLM 0.5 cannot load" in engines
    auto = plan_for("DeepSeek-V2", tp=8)
    assert (auto.scheme.group_size, auto.config_changes) == (64, {})


def test_without_fixes_awq_experts_are_slow_and_compressed_tensors_experts_fail():
    settings = {"tp": 8, "group_size": 128, "fix": False}
    slow = plan_for("DeepSeek-V2", **settings)
    assert slow.loads and finding(slow, "slow-kernel").severity == "warning"
    assert not plan_for("DeepSeek-V2", **settings, format="compressed-tensors").loads


def test_vllm_0_5_has_no_four_bit_experts():
    plan = plan_for("DeepSeek-V2", engine="vllm-0.5", tp=8)
    assert not plan.loads
    assert "vLLM 0.5 has no 4-bit experts" in finding(plan, "no-kernel").message
    assert plan_for("Mixtral-8x7B", engine="vllm-0.5", tp=8).loads
    assert plan_for("DeepSeek-V2", engine="vllm-0.5", tp=8, format="fp8", gpu="H100").loads


def test_loading_with_wrong_values_is_failing():
    settings = {"format": "gptq", "group_size": 128, "tp": 2, "gpu": "H100"}
    plan = plan_for("Llama-3.1-8B", {"intermediate_size": 384}, **settings, fix=False)
    assert not plan.loads
    assert "384 / 2 = 192 is 1.5 groups of 128" in finding(plan, "loads-wrong").message
    assert plan_for("Llama-3.1-8B", {"intermediate_size": 384}, **settings).config_changes == {"intermediate_size": 512}


def test_block_fp8_experts_have_three_ways_out():
    plan = plan_for("Qwen3-30B-A3B", {"moe_intermediate_size": 384}, format="fp8-block", tp=2)
    assert plan.loads and plan.config_changes == {"moe_intermediate_size": 512}
    assert {"pad", "format", "expert-parallel"} <= fixes(plan).keys()
    assert fixes(plan)["format"].settings == {"format": "fp8-channel"}


def test_heads_that_do_not_divide_name_the_sizes_that_work():
    plan = plan_for("Qwen2.5-0.5B", tp=4)
    (error,) = plan.findings
    assert not plan.loads and "14 attention heads / 4" in error.message
    assert error.advice == "The TP sizes that work are 1, 2."  # not 7 or 14, for its 2 KV heads and its vocabulary


def test_auto_takes_a_smaller_group_for_a_hidden_size_off_the_grid():
    plan = plan_for("SmolLM2-135M", tp=3)
    assert (plan.scheme.group_size, plan.config_changes, plan.kept) == (64, {}, frozenset())
    assert "576 is 4.5 groups of 128" in finding(plan, "smaller-group").message


def test_an_explicit_group_is_refused_sooner_than_leave_most_weights_unquantized():
    plan = plan_for("SmolLM2-135M", group_size=128)
    assert not plan.loads and not plan.kept
    assert "--group-size 64" in plan.findings[0].advice and "--skip" not in plan.findings[0].advice


def test_a_small_layer_that_cannot_be_padded_is_kept():
    plan = plan_for("Qwen2.5-0.5B", group_size=128, tp=2)
    assert plan.loads and plan.kept == {(block, "self_attn.o_proj") for block in range(24)}
    assert "896 / 2 = 448" in finding(plan, "kept-16-bit").message
    assert "model.layers.23.self_attn.o_proj" in plan.quantization_config["modules_to_not_convert"]
    assert not plan_for("Qwen2.5-0.5B", group_size=128, tp=2, engine="vllm-0.5").loads  # it reads no skip list


def test_shared_experts_grow_with_the_padded_width():
    shapes = plan_for("DeepSeek-V2-Lite", group_size=128, tp=4).architecture.block_shapes(1)
    assert shapes["mlp.experts.0.down_proj.weight"] == (2048, 1536)
    assert shapes["mlp.shared_experts.down_proj.weight"] == (2048, 3072)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm-0.35", ()),
        ("vllm-0.10", ("--dtype", "float16")),
        ("vllm-0.5", ("--quantization", "awq", "--dtype", "float16")),
    ],
)
def test_older_fallback_kernels_need_flags(engine, flags):
    plan = plan_for("SmolLM2-135M", engine=engine)
    assert plan.loads and serve_flags(plan.verdicts) == flags
    assert any(each.code == "slow-kernel" for each in plan.findings) == bool(flags)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("Baichuan2-13B", {}, "up to 0.23"),
        ("DeepSeek-V3", {"engine": "vllm-0.5", "format": "fp8"}, "cannot serve DeepSeek-V3"),
        ("Granite-3.1-1B-A400M", {"engine": "autoawq"}, "cannot serve Granite"),
        ("Llama-3.1-8B", {"engine": "autoawq", "format": "gptq"}, "does not read"),
        ("Llama-3.1-8B", {"engine": "autoawq", "tp": 2}, "no tensor parallelism"),
        ("Llama-3.1-8B", {"engine": "autoawq", "skip": ("layers.0",)}, "in all blocks or in none"),
        ("Llama-3.1-8B", {"engine": "vllm-0.5", "format": "fp8-block"}, "does not read"),
        ("Llama-3.1-8B", {"engine": "vllm-0.5", "skip": ("o_proj",)}, "cannot leave a layer"),
        ("Llama-3.1-8B", {"engine": "vllm-0.10", "format": "fp8", "gpu": "T4"}, "on SM 75"),
        ("Llama-3.1-8B", {"gpu": "V100"}, "does not run on SM 70"),
        ("Llama-3.1-8B", {"expert_parallel": True}, "no experts"),
        ("Gemma-2-9B", {"gpu": "T4"}, "float16"),
        ("DeepSeek-V2", {"engine": "vllm-0.10", "format": "fp8", "skip": ("experts",)}, "cannot leave experts"),
        ("Mixtral-8x7B", {"tp": 16, "expert_parallel": True}, "8 experts are too few"),
    ],
)
def test_what_an_engine_cannot_do(name, settings, words):
    plan = plan_for(name, **settings)
    assert not plan.loads
    assert any(words in each.message and each.severity == "error" and each.advice for each in plan.findings)


@pytest.mark.parametrize("settings", [{"gpu": "Voodoo"}, {"bits": 8}, {"format": "gptq", "bits": 3}, {"skip": ("*",)}])
def test_nonsense_is_refused(settings):
    with pytest.raises(Refused):
        plan_for("Llama-3.1-8B", **settings)
