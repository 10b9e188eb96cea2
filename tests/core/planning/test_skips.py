import pytest
from real_models import real_model

from bitlathe.core.errors import Refused
from bitlathe.core.planning.skips import match_skips

LLAMA = real_model("Llama-3.1-8B", num_hidden_layers=12)
DEEPSEEK = real_model("DeepSeek-V2", num_hidden_layers=3)


def test_one_part_takes_its_whole_fused_unit():
    kept, (note,) = match_skips(LLAMA, ["k_proj"])
    assert kept == {(block, "self_attn.qkv_proj") for block in range(12)}
    assert note.code == "skip-widened"


def test_the_router_is_never_gate_proj():
    kept, (note,) = match_skips(DEEPSEEK, ["mlp.gate"])
    assert not kept and note.code == "skip-needless"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("mlp.down_proj", {(0, "mlp.down_proj")}),
        ("model.layers.0.mlp.down_proj.weight", {(0, "mlp.down_proj")}),
        ("layers.2.mlp.experts.159.up_proj", {(2, "mlp.experts")}),
        ("experts", {(1, "mlp.experts"), (2, "mlp.experts")}),
        ("layers.[01].*.q_a_proj", {(0, "self_attn.fused_qkv_a_proj"), (1, "self_attn.fused_qkv_a_proj")}),
        ("layers.1.mlp.shared_*", {(1, "mlp.shared_experts.gate_up_proj"), (1, "mlp.shared_experts.down_proj")}),
        ("lm_head", set()),
    ],
)
def test_patterns(pattern, expected):
    assert match_skips(DEEPSEEK, [pattern])[0] == expected


@pytest.mark.parametrize("pattern", ["layers.1", "model.layers.1."])
def test_block_1_is_not_block_10(pattern):
    assert {block for block, _ in match_skips(LLAMA, [pattern])[0]} == {1}


@pytest.mark.parametrize("pattern", ["mlp.gate", "proj", "layers.12", "", "[", "re:.*gate$"])
def test_a_pattern_that_matches_nothing_is_an_error(pattern):
    with pytest.raises(Refused, match="matches no layer"):
        match_skips(LLAMA, [pattern])


def test_a_misspelling_gets_the_nearest_name():
    with pytest.raises(Refused, match="did you mean 'down_proj'"):
        match_skips(LLAMA, ["donw_proj"])
