"""Planning a GGUF: its options, and the types within a size. tests/llama_cpp/test_mixes.py holds the named mixes."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from real_models import real_model

from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.formats.gguf.mixes import MIXES
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.planning.measurements import KlEstimate, Measurements
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.sizes import fitting_sizes
from bitlathe.core.planning.spending import Option, choose
from bitlathe.core.planning.type_choice import allocate_types
from bitlathe.core.settings import Target, listed_values

SMOL, LLAMA = real_model("SmolLM2-135M"), real_model("Llama-3.1-8B", num_hidden_layers=4)
LITE = real_model("DeepSeek-V2-Lite", num_hidden_layers=4)  # its experts are 1408 wide


def planned(model, **settings):
    return make_plan(model, Target.checked(**{"format": "gguf"} | settings))


def types_of(plan):
    return {matrix.source: name for matrix, name in plan.types.items()}


def measured(model, costs={}, table=1.0):  # noqa: B006
    """Every linear loses what usual weights do, times its entry in `costs`."""

    def by_type(cost):
        return {name: cost * each.error for name, each in TYPES.items()}

    blocks = [{} for _ in model.blocks]
    for index, linear in model.linears:
        types = by_type(costs.get((index, linear.name), 1.0))
        blocks[index][linear.name] = KlEstimate(kl=(0,) * 6, shares=(1,), types=types)
    tables = dict.fromkeys((model.embedding, model.head_weight), by_type(table))
    return Measurements(version=2, model={}, calibration="", blocks=blocks, tables=tables)


def test_the_setting_lists_every_mix_and_implies_the_format():
    assert listed_values("quant") == tuple(MIXES)
    target = Target.checked(quant="q4_K_s")
    assert (target.format, target.quant) == ("gguf", "Q4_K_S")
    assert planned(SMOL).quant == "Q4_K_M"


@pytest.mark.parametrize(
    ("settings", "setting"),
    [
        ({"bits": 4}, "bits"),
        ({"zero_points": True}, "zero_points"),
        ({"quant": "Q4_0", "size": "90MB"}, "size"),
        ({"quant": "Q4_0", "format": "awq"}, "quant"),
        ({"quant": "BF16", "method": "gptq"}, "method"),
        ({"kv_cache": "fp8"}, "kv_cache"),
        ({"attention_format": "int8"}, "attention_format"),
        ({"activations": "static"}, "activations"),
        ({"size": "60MB"}, "size"),
    ],
)
def test_what_does_not_apply_is_refused(settings, setting):
    with pytest.raises(Refused) as refusal:
        planned(SMOL, **settings)
    assert refusal.value.setting == setting


def test_a_family_with_no_layout_fails_and_cannot_be_allowed():
    plan = planned(real_model("Gemma-2-9B"))
    assert plan.verdict is False
    with pytest.raises(Refused, match="Gemma"):
        planned(plan.source, allow=tuple(finding.code for finding in plan.findings))


def test_bf16_needs_no_calibration():
    plan = planned(SMOL, quant="BF16")
    assert not plan.recipe.calibrated
    assert (plan.schemes, plan.head, plan.quantized_share) == ({}, None, 0)


@pytest.mark.parametrize("settings", [{"quant": "Q3_K_M"}, {"size": "2.2GB"}])
def test_skips_and_the_heads_bits_hold(settings):
    types = types_of(planned(LLAMA, skip=("layers.1.mlp.down_proj", "embed_tokens"), head_bits=8, **settings))
    assert {name for name in types if not types[name]} == {LLAMA.embedding, "model.layers.1.mlp.down_proj.weight"}
    assert types[LLAMA.head_weight] == "Q8_0"
    assert planned(SMOL, skip=("lm_head",)).head is None  # which is tied


@pytest.mark.parametrize("model", [SMOL, LLAMA])
def test_a_server_holds_all_of_the_file_but_its_header(model):
    plan = planned(model)
    assert plan.held.on(range(len(model.blocks))) == plan.size_bytes - plan.header_bytes


@given(st.sampled_from([SMOL, LLAMA, LITE]), st.floats(0, 1), st.integers(0, 64))
def test_a_size_is_kept_and_nearly_filled(model, share, header):
    sizes = fitting_sizes(planned(model))
    size = sizes.start + 1000 + int(share * (len(sizes) - 2000))
    plan = planned(model, size=f"{size / 1000:.3f}kB")
    assert plan.size_bytes == size
    allocated, _ = allocate_types(plan, measured(model), header * model.config["vocab_size"], {})
    largest = max(matrix.parameters for matrix in plan.matrices)
    assert size - largest // 4 - 40 * model.config["vocab_size"] < allocated.size_bytes <= size  # two bits of one
    assert MIXES[allocated.quant].base in allocated.types.values()


def test_bytes_go_where_they_save_most():
    plan, dear = planned(SMOL, size="95MB"), (7, "self_attn.v_proj")
    types = types_of(allocate_types(plan, measured(SMOL, {dear: 1e4, (8, dear[1]): 1e-4}), 0, {})[0])
    costly, cheap = (TYPES[types[f"model.layers.{index}.self_attn.v_proj.weight"]].bits for index in (7, 8))
    assert (costly, cheap) in [(8, 4), (8, 5)]  # the last few bytes may go to anything
    heads = [allocate_types(plan, measured(SMOL, table=cost), 0, {})[0].head for cost in (0.01, 1e5)]
    assert [head.weights.block_type for head in heads] == ["IQ4_NL", "Q8_0"]


def test_finished_blocks_keep_their_types_and_a_header_too_large_is_an_error():
    plan = planned(SMOL, size="95MB")
    allocated, _ = allocate_types(plan, measured(SMOL), 0, {(0, "mlp.up_proj"): "Q4_0"})
    assert allocated.schemes[0, "mlp.up_proj"].weights.block_type == "Q4_0"
    with pytest.raises(RunFailed, match="With its tokenizer"):
        allocate_types(plan, measured(SMOL), 40_000_000, {})


def size_of(model, quant):
    return f"{planned(model, quant=quant).size_bytes // 1000}kB"


def test_an_mlp_is_padded_for_a_size_at_which_that_pays():
    model = real_model("Qwen2-72B", num_hidden_layers=8)  # 29568 is 115.5 blocks
    padded = planned(model, size=size_of(model, "Q2_K"))
    assert padded.config_changes == {"intermediate_size": 29696}
    assert TYPES[padded.schemes[1, "mlp.down_proj"].weights.block_type].block == 256
    assert [fix.applied for fix in padded.fixes] == [True]
    assert "padded" in {finding.code for finding in padded.findings}

    unfixed = planned(model, size=size_of(model, "Q2_K"), fix=False)
    assert (unfixed.config_changes, [fix.applied for fix in unfixed.fixes]) == ({}, [False])
    assert not planned(model, quant="Q2_K").config_changes


def test_padding_by_a_tenth_serves_only_a_size_that_needs_it():
    assert "moe_intermediate_size" not in planned(LITE, size=size_of(LITE, "Q4_K_M")).config_changes
    size = f"{fitting_sizes(planned(LITE)).start // 1000 + 1}kB"
    assert planned(LITE, size=size).config_changes["moe_intermediate_size"] == 1536
    with pytest.raises(Refused, match="or let it be padded"):
        planned(LITE, size=size, fix=False)


OPTIONS = st.dictionaries(st.integers(0, 3), st.builds(Option, st.integers(1, 20), st.integers(0, 50)), min_size=1)


@given(st.lists(OPTIONS, min_size=1, max_size=4), st.integers(0, 40))
def test_no_choice_of_the_same_size_or_less_beats_the_allocators_by_more_than_one_step(places, room):
    size = room + sum(min(each.values()).size for each in places)
    chosen = [places[place][choice] for place, choice in choose(size, dict(enumerate(places))).items()]
    assert sum(option.size for option in chosen) <= size
    fitting = [each for each in product(*(each.values() for each in places)) if sum(o.size for o in each) <= size]
    best = min(sum(option.kl for option in each) for each in fitting)
    step = max(min(each.values()).kl - min(option.kl for option in each.values()) for each in places)
    assert sum(option.kl for option in chosen) <= best + step
