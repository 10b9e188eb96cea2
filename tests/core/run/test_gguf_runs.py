"""Whole runs into GGUF: what is solved, how well, and whether the plan's types and sizes are the file's."""

import json

import gguf
import pytest
import torch
from gguf_models import gguf_model
from runs import findings, of_type, run_small, run_until_block, small_job
from tiny import tiny_model

from bitlathe.core.checkpoint.opening import open_checkpoint
from bitlathe.core.errors import Refused
from bitlathe.core.planning.measurements import MEASUREMENTS_NAME, read_measurements
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.run.block.linears import LinearSolver
from bitlathe.core.run.pipeline import run
from bitlathe.core.run.trial import try_block
from bitlathe.core.settings import Target

pytestmark = pytest.mark.usefixtures("short_scoring")
SIZE = 800_000


def file_in(folder):
    (file,) = folder.glob("*.gguf")
    return file


def types_in(folder):
    tensors = gguf.GGUFReader(file_in(folder)).tensors
    return {each.name.removesuffix(".weight"): each.tensor_type.name for each in tensors}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def fitted(shared_model, tmp_path_factory):
    output = tmp_path_factory.mktemp("fitted") / "out"
    return output, run_small(shared_model("llama"), output, format="gguf", size=f"{SIZE // 1000}kB", method="gptq")


@pytest.mark.parametrize("method", ["awq", "awq+gptq", pytest.param("best", marks=pytest.mark.slow)])
def test_a_method_beats_plain_rounding_where_neighbours_differ_in_type(tied, tmp_path, method):
    events = run_small(tied, tmp_path / "out", quant="Q2_K", method=method, samples=32, eval=True)
    types = types_in(tmp_path / "out")
    assert [types[f"blk.0.attn_{each}"] for each in "qkv"] == ["Q2_K", "Q2_K", "Q3_K"]
    assert (types["token_embd"], "output" in types) == ("Q6_K", False)
    (general,) = events[-1].assessments
    assert general.export.kl.value < 0.8 * general.rounded.kl.value


def test_the_plans_size_is_the_files_but_for_its_header(shared_model, tmp_path):
    run_small(shared_model("llama"), tmp_path / "out", quant="Q4_K_S", method="rtn")
    plan = make_plan(open_checkpoint(shared_model("llama")).architecture, Target(quant="Q4_K_S"))
    file = file_in(tmp_path / "out")
    assert file.stat().st_size - gguf.GGUFReader(file).data_offset == plan.size_bytes - plan.header_bytes
    assert [types_in(tmp_path / "out")[name] for name in ("token_embd", "output")] == ["Q4_K", "Q6_K"]


@pytest.mark.parametrize(
    ("name", "module", "method"),
    [
        ("qwen3.5", "linear_attn.out_proj", "gptq"),
        ("deepseek-v2", "self_attn.kv_b_proj", "gptq"),
        pytest.param("deepseek-v2", "self_attn.kv_b_proj", "best", marks=pytest.mark.slow),
    ],
)
def test_a_rearranged_linear_reads_back_as_it_was_solved(name, module, method, tmp_path, monkeypatch):
    """The reader undoes the file's order by itself. A refit goes on from `effective`, which must be the same."""
    model, solved, plain = gguf_model(name, tmp_path / "model"), [], LinearSolver.plain

    def noting(self, peaks):
        if not solved:
            solved.append((self.effective(module), self._scaled.folded([module])))
        return plain(self, peaks)

    monkeypatch.setattr(LinearSolver, "plain", noting)
    events = run_small(model, tmp_path / "out", quant="Q4_K_S", method=method, samples=32, allow=("text-only",))
    source, export = open_checkpoint(model), open_checkpoint(tmp_path / "out")
    path = f"{source.architecture.block_path(0)}.{module}"
    original, (effective, folded) = source.tensor(f"{path}.weight").float(), solved[0]
    stored = folded.unscaled(export.tensor(f"{export.architecture.block_path(0)}.{module}.weight").float()[None])[0]
    torch.testing.assert_close(stored, effective, rtol=0.01, atol=1e-5)
    assert (stored - original).norm() < 0.15 * original.norm()
    (layer,) = (each for each in of_type(events, "layer") if each.module == path)
    assert layer.held_out_error < layer.held_out_rtn_error


def test_a_size_is_filled_with_the_types_that_the_events_name(fitted):
    output, events = fitted
    assert 0.98 * SIZE < file_in(output).stat().st_size <= SIZE
    types = types_in(output)
    assert len(set(types.values()) - {"F32"}) > 2
    downs = [each.block_type for each in of_type(events, "layer") if each.projection == "mlp.down_proj"]
    assert downs == [types["blk.0.ffn_down"], types["blk.1.ffn_down"]]


@pytest.mark.parametrize("table", ["lm_head", "model.embed_tokens"])
def test_a_tables_measured_kl_is_what_rounding_it_alone_costs(fitted, shared_model, tmp_path, table):
    other = {"lm_head": "embed_tokens", "model.embed_tokens": "lm_head"}[table]
    skip = (other, "self_attn", "layers.0.mlp", "gate_proj")  # one linear must remain
    settings = {"quant": "Q2_K", "head_bits": 2, "method": "gptq", "skip": skip, "eval": True}
    kl = run_small(shared_model("llama"), tmp_path / "out", **settings)[-1].scores.kl
    measurements = read_measurements(fitted[0])
    predicted = measurements.tables[f"{table}.weight"]["Q2_K"] + measurements.blocks[1]["mlp.down_proj"].types["Q3_K"]
    assert kl == pytest.approx(predicted, rel=0.15)


def test_a_run_for_a_size_resumes_with_the_same_bytes(fitted, shared_model, tmp_path):
    settings = {"format": "gguf", "size": f"{SIZE // 1000}kB", "method": "gptq", "measurements": fitted[0]}
    job = small_job(shared_model("llama"), tmp_path / "out", **settings)
    run_until_block(job, 0)
    assert [event.block for event in of_type(list(run(job)), "block")] == [0, 1]
    assert file_in(tmp_path / "out").read_bytes() == file_in(fitted[0]).read_bytes()


def test_another_quant_cannot_resume_a_run(tied, tmp_path):
    run_until_block(small_job(tied, tmp_path / "out", quant="Q4_K_M", method="rtn"), 0)
    with pytest.raises(Refused, match="quant"):
        run_small(tied, tmp_path / "out", quant="Q4_K_S", method="rtn")


def test_measurements_with_no_types_serve_only_other_formats(fitted, shared_model, tmp_path):
    document = json.loads((fitted[0] / MEASUREMENTS_NAME).read_text())
    del document["tables"]
    (tmp_path / "old.json").write_text(json.dumps(document | {"version": 1}))
    with pytest.raises(Refused, match="lacks the types of gguf"):
        run_small(shared_model("llama"), tmp_path / "a", format="gguf", size="1MB", measurements=tmp_path / "old.json")
    settings = {"format": "gptq", "size": "1.4MB", "method": "rtn", "measurements": fitted[0]}
    assert findings(run_small(shared_model("llama"), tmp_path / "b", **settings), "measurements-reused")


@pytest.mark.slow
def test_a_padded_mixture_fits_a_size_that_it_otherwise_could_not(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=224, norm_topk_prob=True)
    settings = {"format": "gguf", "size": "715kB", "method": "gptq", "eval": True}
    with pytest.raises(Refused, match="let it be padded"):
        run_small(model, tmp_path / "out", fix=False, **settings)
    events = run_small(model, tmp_path / "out", **settings)
    assert findings(events, "padded") and file_in(tmp_path / "out").stat().st_size <= 800_000
    (general,) = events[-1].assessments
    assert general.export.kl.value < general.rounded.kl.value


@pytest.mark.slow
def test_two_workers_solve_a_latent_as_well_as_one(tmp_path):
    model = gguf_model("deepseek-v2", tmp_path / "model")
    settings = {"quant": "Q4_K_M", "samples": 32, "eval": True}
    alone, shared = (run_small(model, tmp_path / f"{count}", workers=count, **settings) for count in (1, 2))
    assert types_in(tmp_path / "1") == types_in(tmp_path / "2")
    assert shared[-1].scores.kl == pytest.approx(alone[-1].scores.kl, rel=0.2)


@pytest.mark.parametrize("settings", [{"quant": "BF16"}, {"format": "gguf", "size": "800kB", "method": "rtn"}])
def test_one_block_can_be_tried(tied, tmp_path, settings):
    events = list(try_block(small_job(tied, tmp_path / "out", **settings)))
    assert events[-1].type == "block"
    assert len(of_type(events, "layer")) == (7 if "size" in settings else 0)
