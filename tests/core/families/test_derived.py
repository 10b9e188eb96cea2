"""Descriptions derived from config.json, against transformers' whole model and against those written by hand."""

import json
import subprocess
import sys
from dataclasses import replace

import listing
import pytest
import torch
import transformers
import workshop
from hypothesis import given
from hypothesis import strategies as st
from small import TODAY, TWENTY
from small_configs import small_config
from streamed import gap, own_logits, streamed_logits
from tiny import tiny_config

from bitlathe.core.architecture.derivation import BATCH, LENGTH, Slot
from bitlathe.core.architecture.description import source_rows
from bitlathe.core.architecture.served import served, served_types
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.errors import Refused
from bitlathe.core.families.derived import replay
from bitlathe.core.families.derived.derive import derive
from bitlathe.core.families.describe import describe
from bitlathe.core.families.written import FAMILIES
from bitlathe.core.methods.scaled import ScaledBlock
from bitlathe.core.network.states import micro_batches
from bitlathe.core.run.block.observe import columns_of

QUICK = ("qwen3.5-moe", "gemma4-edge", "glm-5", "llama4")
KINDS = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TODAY if name != "gpt-oss"]


def config_of(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return json.loads(small_config(model_type, **changes).to_json_string(use_diff=False))


class RandomlyScaled(Source):
    def block(self, index):
        block, generator = self.architecture.blocks[index], torch.Generator().manual_seed(index)
        scaled = ScaledBlock(super().block(index), torch.float32)
        for input_ in (each for each in block.inputs if each.fold):
            columns, rows = columns_of(block, input_), input_.fold.rows
            tied = torch.tensor(source_rows(rows, columns)) if rows else torch.arange(columns)
            for each in map(input_.of_expert, range(block.experts.count)) if input_.per_expert else [input_]:
                sizes, signs = torch.randn(2, int(tied.max()) + 1, generator=generator)[:, tied]
                scaled.fold(each, sizes.exp() * (signs.sign() if input_.fold.signed else 1))
            if input_.fold.rotates:
                shape = columns // (rows.run * rows.repeat), rows.run, rows.run
                scaled.rotate(input_, torch.linalg.qr(torch.randn(shape, generator=generator)).Q)
        return scaled.plain()


@pytest.mark.parametrize("kind", KINDS)
def test_streaming_folding_and_padding_all_give_transformers_logits(today_model, kind):
    folder = today_model(kind)
    checkpoint, expected = Source(folder), own_logits(folder)
    architecture = checkpoint.architecture
    assert gap(streamed_logits(checkpoint), expected) < 1e-4
    assert any(each.fold for block in architecture.blocks for each in block.inputs)
    rotated = [each for block in architecture.blocks for each in block.inputs if each.fold and each.fold.rotates]
    assert all(len(each.readers) == 1 and not each.expert_readers for each in rotated)  # not a latent's experts
    assert gap(streamed_logits(RandomlyScaled(folder)), expected) < 1e-3
    keys = {linear.width_key for _, linear in architecture.linears} - {None}
    wider = architecture.changed({key: architecture.config[key] + 64 for key in keys})
    assert gap(streamed_logits(checkpoint, architecture=wider), expected) < 1e-4


def facts(block):
    folds = {frozenset(each.linears): each.fold and replace(each.fold, rows=None) for each in block.inputs}
    linears = {each.name: (each.rows, each.columns, each.count, each.split, each.width_key) for each in block.linears}
    residuals = {each.name: (each.residual.factor, each.residual.reader) for each in block.linears if each.residual}
    return folds, linears, residuals, dict(block.plain)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"baichuan"}))
def test_deriving_finds_what_was_written_by_hand(shared_model, family):
    document = json.loads((shared_model(family) / "config.json").read_text())
    written, derived = describe(document), derive(document)
    assert derived.outer == written.outer_shapes()
    for index, block in enumerate(written.blocks):
        assert facts(derived.kinds[derived.order[index]]) == facts(block)


def folds_of(document):
    return {name: each.fold for block in describe(document).blocks for each in block.inputs for name in each.linears}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in sorted(FAMILIES.keys() - {"baichuan"})),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}),
        ("qwen3", {"sliding_window": 32}),
        ("mistral", {"sliding_window": None}),
        ("gemma3_text", {"num_hidden_layers": 7}),
    ],
    ids=str,
)
def test_the_written_caches_are_those_that_transformers_fills(family, changes):
    config = tiny_config(family, **changes)
    assert describe(config).caches == derive(config).caches


def test_a_fold_is_used_only_where_it_is_exact():
    assert folds_of(config_of("qwen3_5"))["mlp.up_proj"].offset == 1
    assert folds_of(config_of("gemma4"))["mlp.up_proj"].offset == 0
    assert folds_of(config_of("gemma4"))["self_attn.o_proj"] is None  # its values are normed
    assert folds_of(config_of("deepseek_v4"))["ffn.experts.{e}.w2"] is None  # gate and up are clamped
    gated = folds_of(config_of("qwen3_5"))["self_attn.o_proj"]  # a gate for each channel lets only scales by
    assert gated and not gated.rotates
    assert folds_of(config_of("olmo2"))["self_attn.o_proj"].rotates
    assert gated.signed
    assert not folds_of(config_of("opt"))["fc2"].signed  # a ReLU lets only positive scales by
    olmo = folds_of(config_of("olmo2"))  # whose norms come after the layers
    assert olmo["self_attn.q_proj"] is None and olmo["mlp.down_proj"].source == "mlp.up_proj"


def test_a_model_with_a_draft_layer_is_never_padded():
    plain, drafted = (describe(config_of("glm4_moe_lite") | {"num_nextn_predict_layers": count}) for count in (0, 1))
    assert any(linear.width_key for _, linear in plain.linears)
    assert not any(linear.width_key for _, linear in drafted.linears)
    assert f"model.layers.{len(drafted.blocks)}" in drafted.carried


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("zamba2", {}, "share weights"),
        ("hrm_text", {}, "once through one list of blocks"),
        ("gpt_oss", {}, "routed experts .* have biases"),
        ("gpt2", {}, "no linear layer"),
        ("olmo2", {"hidden_act": "unheard_of"}, "cannot run it.*unheard_of"),
        ("olmo2", {"num_hidden_layers": 10**6}, "the limit is 1024"),
        ("olmo2", {"hidden_size": 1 << 30}, "hidden_size"),
        ("olmo2", {"architectures": ["Olmo2ForSequenceClassification"]}, "only models that predict the next token"),
        ("olmo2", {"model_type": "unheard_of"}, "'unheard_of'.* not supported"),
    ],
)
def test_what_cannot_be_proved_is_refused_with_the_reason(model_type, changes, reason):
    with pytest.raises(Refused, match=reason):
        describe(config_of(model_type) | changes)


def test_a_model_whose_blocks_share_a_secret_fails_the_proof(monkeypatch):
    layer = transformers.models.olmo2.modeling_olmo2.Olmo2DecoderLayer
    forward, secret = layer.forward, []

    def leaky(self, hidden_states, *args, **kwargs):
        secret.append(hidden_states.mean() + len(secret))
        return forward(self, hidden_states, *args, **kwargs) + secret[-1]

    monkeypatch.setattr(layer, "forward", leaky)
    with pytest.raises(Refused, match="gives other logits"):
        derive(config_of("olmo2"))


def test_a_config_is_derived_once_and_then_checked_without_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(document := config_of("olmo2", intermediate_size=640)))
    describe(document)
    code = "import bitlathe, sys; assert bitlathe.check(sys.argv[1], tp=2)['loads'] and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_source_saved_under_the_names_in_memory_reads_alike(today_model, tmp_path):
    folder = today_model("ministral3")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert torch.equal(streamed_logits(Source(tmp_path)), streamed_logits(Source(folder)))


@given(st.integers(1, 9), st.integers(0, 5), st.sampled_from([torch.bfloat16, torch.float32]), st.integers(0, 99))
def test_indices_survive_the_rows_of_any_dtype(count, spare, dtype, seed):
    slot = Slot((1,), (BATCH, 2, LENGTH, count), indices=True)
    indices = torch.randint(-1, 1 << 22, (3, 2, 5, count), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(replay._unpack(slot, replay._pack(slot, indices, count + spare).to(dtype)), indices)


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 40))
def test_unpadded_batches_hold_every_sample_with_its_equals(lengths, tokens):
    lengths.sort(reverse=True)
    batches = list(micro_batches(lengths, tokens, pads=False))
    assert [sample for batch in batches for sample in batch] == list(range(len(lengths)))
    assert all(len({lengths[sample] for sample in batch}) == 1 for batch in batches)


def test_the_table_verifies_120_types_and_18_of_the_twenty():
    assert sum(entry.verified for entry in served_types().values()) >= 120
    assert sum(not served(name).verified for name in TWENTY) <= 2
    assert all(entry.verified or entry.reason for entry in served_types().values())


def test_the_docs_list_what_the_table_verifies():
    assert listing.PART.search(listing.PAGE.read_text())[0] == listing.listing(workshop.read_table())
