"""Whole runs that calibrate and score on pictures, and asking their exports."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from adapters import lora, write_adapter
from exports import divergence, write_decoded
from PIL import Image
from runs import all_finite, findings, of_type, run_small, run_until_block, small_job, weight_files
from small import model_class
from task_rows import jsonl
from vision_models import picture_bytes, sampler_for, seeing_model

import bitlathe
from bitlathe.app.jobs.candidates import parse_candidate
from bitlathe.core.calibration import picture_samples
from bitlathe.core.checkpoint.files.image_settings import image_settings, processor_documents
from bitlathe.core.checkpoint.files.locating import completed
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation import windows, written_answers
from bitlathe.core.evaluation.tasks import own
from bitlathe.core.network.states import embedded
from bitlathe.core.network.vision_encoder import VisionEncoder
from bitlathe.core.report import quality, verdict
from bitlathe.core.run.block.observe import observe, reader_of
from bitlathe.core.run.block.token_weights import MOST_PICTURE_WEIGHT, PICTURES_SHARE, TokenWeights
from bitlathe.core.run.preparation import prepare
from bitlathe.core.run.sweep.sweep import sweep

CPU = torch.device("cpu")
ANSWER = "It shows the old stone bridge, and the river after the rain, when they went down to look at it."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_model("qwen3_vl", tmp_path_factory.mktemp("seeing") / "model")


def folder_of_pictures(folder, count, first=0):
    folder.mkdir()
    for number in range(count):
        (folder / f"private-{number}.png").write_bytes(picture_bytes(first + number))
    return folder


def conversation(name, question="What is this?", answer=ANSWER):
    turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
    return {"image": name, "conversations": turns}


@pytest.fixture
def data(tmp_path):
    return {"calibration": ("starter", str(folder_of_pictures(tmp_path / "seen", 3))), "samples": 6}


@pytest.fixture(scope="module")
def scored(model, tmp_path_factory):
    """A run on text and pictures, scored on prose, questions and choices, each with pictures and without."""
    folder = tmp_path_factory.mktemp("scored")
    seen = folder_of_pictures(folder / "seen", 3)
    folder_of_pictures(folder / "other", 3, first=10)
    names = [f"other/private-{number}.png" for number in range(3)]
    prose = jsonl(folder / "prose.jsonl", [*map(conversation, names), {"text": ANSWER}])
    asked = [{"image": name, "question": "Which is it?", "choices": ["a", "b c"], "answer": "a"} for name in names]
    asked += [{"image": names[0], "question": "What is it?", "answer": "a"}, {"question": "Why?", "answer": "a"}]
    settings = {"eval_data": (prose, jsonl(folder / "asked.jsonl", asked))}
    towers, run_tower = [], VisionEncoder._run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VisionEncoder, "_run", lambda self, shown: towers.append(shown) or run_tower(self, shown))
        patch.setattr(windows, "SCORING_WINDOWS", 2)
        patch.setattr(windows, "SCORING_LENGTH", 32)
        patch.setitem(own.ANSWER_TOKENS, "short-answer", 2)
        events = run_small(model, folder / "out", calibration=("starter", str(seen)), samples=6, eval=True, **settings)
        in_the_run = list(towers)
        again = bitlathe.evaluate(folder / "out", model, **settings)
    return SimpleNamespace(folder=folder, finished=events[-1], towers=in_the_run, again=again, names=names)


def test_rows_with_pictures_are_scored_apart_and_as_transformers_scores_them(model, scored, tmp_path):
    text, pictured = [each for each in scored.finished.assessments if each.source.endswith("prose.jsonl")]
    assert (text.pictures, text.samples, pictured.pictures, pictured.samples) == (False, 1, True, 3)
    assert quality.title(pictured) == f"{quality.title(text)}, with pictures" and pictured.answers_only

    processor = sampler_for(Source(model), CPU, torch.float32).vision.processor
    plain = write_decoded(scored.folder / "out", tmp_path)
    both = [model_class("qwen3_vl").from_pretrained(each, dtype=torch.float32) for each in (model, plain)]
    prompt = "<s><|user|>\n<|vision_start|><image><|vision_end|>What is this?</s>\n<|assistant|>\n"
    kls = []
    for name in scored.names:
        images = [Image.open(scored.folder / name)]
        start, inputs = processor(prompt, images)["input_ids"].shape[1], processor(f"{prompt}{ANSWER}</s>", images)
        with torch.no_grad():
            kls.append(divergence(*(each(**inputs).logits[0, start - 1 : -1].log_softmax(-1) for each in both)))
    assert pictured.export.kl.value == pytest.approx(sum(kls) / 3, rel=0.02)


def test_questions_with_pictures_are_judged_apart_and_eval_agrees(scored):
    tasks = [each for each in scored.finished.tasks if each.source.endswith("asked.jsonl")]
    assert [(each.pictures, each.rows) for each in tasks] == [(False, 1), (True, 4)]
    assert sum("asked.jsonl, with pictures. " in line for line in verdict.terminal_lines(scored.finished)) == 1
    assert scored.again["tasks"] == [each.model_dump(mode="json") for each in scored.finished.tasks]
    ours = [(each.pictures, each.export.kl.value) for each in scored.finished.assessments]
    assert [(each["pictures"], each["export"]["kl"]["value"]) for each in scored.again["assessments"]] == ours


def test_the_tower_runs_once_for_each_picture_and_leaves_no_trace(scored):
    assert len(scored.towers) == 6
    assert scored.finished.takes_pictures and "which follow pictures" in (scored.folder / "out/README.md").read_text()
    assert not (scored.folder / "out.work").exists()
    assert not any(b"private-" in path.read_bytes() for path in (scored.folder / "out").iterdir())


def test_generate_answers_about_a_picture_in_a_file_or_a_data_url(scored, shared_model):
    export, first, second = scored.folder / "out", *(scored.folder / name for name in scored.names[:2])
    answers = ["".join(bitlathe.generate(export, "What?", images=[each], max_tokens=3)) for each in (first, second)]
    assert all(answers) and answers[0] != answers[1]
    with pytest.raises(Refused, match="has no vision tower"):
        next(bitlathe.generate(shared_model("llama"), "What?", images=[first]))
    with pytest.raises(Refused, match=r"absent\.png is missing"):
        next(bitlathe.generate(export, "What?", images=["absent.png"]))
    with pytest.raises(Refused, match="its text holds <image>"):
        next(bitlathe.generate(export, "What is <image>?", images=[first]))


@torch.no_grad()
def test_pictures_count_for_a_share_of_the_text_in_a_hessian(model, tmp_path):
    many = folder_of_pictures(tmp_path / "many", 6)
    job = small_job(model, tmp_path / "out", calibration=(str(many), "starter"), samples=7, seq_len=8)
    prepared = completed(prepare(job))
    network, samples = prepared.network, prepared.samples
    states = embedded(tmp_path / "states", network, prepared.weights, samples)
    block, input_ = network.load_block(0, prepared.weights), prepared.plan.architecture.blocks[0].inputs[-1]
    weights, rows = TokenWeights.expected(samples), []
    with reader_of(network, block, input_).register_forward_pre_hook(lambda _, given: rows.append(given[0][0].float())):
        observed = observe(network, 0, block, states, tmp_path / "next", 1, weights=weights)
    rows = torch.cat(rows)
    ids = torch.tensor([token for each in samples for token in each.ids])
    is_picture = ids == prepared.plan.source.document["image_token_id"]
    weight = PICTURES_SHARE * (~is_picture).sum() / is_picture.sum()
    assert 1.3 < weight < MOST_PICTURE_WEIGHT
    expected = rows[~is_picture].T @ rows[~is_picture] + weight * rows[is_picture].T @ rows[is_picture]
    found = observed.sums[input_].statistics().moments[0] * len(rows)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_large_pictures_are_made_smaller_and_a_row_that_cannot_be_shown_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr(picture_samples, "MOST_PICTURE_TOKENS", 8)
    (tmp_path / "large.png").write_bytes(picture_bytes(0, (256, 256)))
    (tmp_path / "narrow.png").write_bytes(picture_bytes(0, (600, 2)))
    rows = jsonl(tmp_path / "rows.jsonl", [conversation("large.png"), conversation("narrow.png")])
    with pytest.raises(Refused, match=r"rows\.jsonl, line 2 cannot be used: the model's processor fails"):
        completed(prepare(small_job(model, tmp_path / "out", calibration=(rows,))))
    prepared = completed(prepare(small_job(model, tmp_path / "out", calibration=(rows,), skip_bad_rows=True)))
    assert [0 < len(each.picture_places) <= 8 for each in prepared.samples if each.shown] == [True]
    assert {"pictures-shrunk", "pictures-passed-over"} <= {each.code for each in prepared.findings}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq+gptq", "best"])
def test_a_run_resumes_to_the_same_bytes_which_depend_on_the_pictures(model, data, method, tmp_path):
    events = run_small(model, tmp_path / "whole", method=method, **data)
    assert not findings(events, "no-gradients")
    run_until_block(small_job(model, tmp_path / "out", method=method, **data), 0)
    shutil.rmtree(tmp_path / "out.work/tower-outputs")
    assert of_type(run_small(model, tmp_path / "out", method=method, **data), "started")[0].resumed_blocks == 1
    assert weight_files(tmp_path / "out") == weight_files(tmp_path / "whole")
    if method != "best":
        (tmp_path / "seen/private-0.png").write_bytes(picture_bytes(99))
        run_small(model, tmp_path / "other", method=method, **data)
        assert weight_files(tmp_path / "other") != weight_files(tmp_path / "whole")


@pytest.mark.slow
def test_unused_bare_pictures_are_scored_on_the_originals_own_answers(model, tmp_path, monkeypatch):
    monkeypatch.setattr(written_answers, "ANSWER_TOKENS", 5)
    monkeypatch.setattr(windows, "SCORING_WINDOWS", 2)
    pictures = folder_of_pictures(tmp_path / "pictures", 5)
    finished = run_small(model, tmp_path / "out", calibration=(str(pictures),), samples=4, eval=True)[-1]
    (unused,) = [each for each in finished.assessments if each.pictures]
    assert (unused.text, unused.answers_only, unused.samples, unused.tokens) == ("unused-rows", True, 3, 15)


@pytest.mark.slow
def test_two_workers_give_each_layer_the_error_that_one_does(model, data, tmp_path):
    alone, shared = (run_small(model, tmp_path / str(count), workers=count, **data) for count in (1, 2))
    errors = [{each.module: each.rtn_error for each in of_type(events, "layer")} for events in (alone, shared)]
    assert errors[1] == pytest.approx(errors[0], rel=0.02)


@pytest.mark.slow
def test_a_sweeps_candidate_has_the_bytes_of_its_own_run(model, data, tmp_path):
    job = small_job(model, tmp_path / "sweep", **data)
    list(sweep(job, [parse_candidate(f"--format {name}") for name in ("awq", "gptq")]))
    run_small(model, tmp_path / "alone", format="gptq", **data)
    assert weight_files(tmp_path / "alone") in [weight_files(each.parent) for each in job.output.glob("*/config.json")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3", {"format": "gguf", "engine": "llama.cpp", "size": "1.5MB"}),
        ("qwen3_5", {"format": "gguf", "engine": "llama.cpp"}),
        ("qwen3_vl_moe", {"method": "best"}),
        ("gemma4", {"format": "compressed-tensors", "bits": 8, "head_bits": 8}),  # 4 bits ruin this random model
    ],
)
def test_other_families_and_passes(model_type, settings, data, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "SCORING_WINDOWS", 2)
    monkeypatch.setattr(windows, "SCORING_LENGTH", 32)
    rows = jsonl(tmp_path / "rows.jsonl", [conversation("seen/private-0.png")])
    source = seeing_model(model_type, tmp_path / "model")
    events = run_small(
        source, tmp_path / "out", eval=True, eval_data=(rows,), allow=("poor-quality", "text-only"), **data | settings
    )
    general, pictured = events[-1].assessments
    assert all_finite(tmp_path / "out") and not findings(events, "no-gradients")
    assert pictured.pictures and 0 < pictured.export.kl.value < 3 * general.export.kl.value


def test_pictures_are_prepared_by_an_adapters_processor_which_the_export_gets(model, data, tmp_path):
    def halved(document):
        settings = document.get("image_processor", document)
        settings["image_std"] = [each / 2 for each in settings["image_std"]]
        return document

    module = "model.language_model.layers.0.mlp.down_proj"
    adapter = write_adapter(tmp_path / "adapter", lora(module, *Source(model).block(0)["mlp.down_proj.weight"].shape))
    for name, document in processor_documents(model).items():
        (adapter / name).write_text(json.dumps(halved(document) if image_settings({name: document}) else document))

    def pixels(**settings):
        prepared = completed(prepare(small_job(model, tmp_path / "out", **data, **settings)))
        shown = next(sample.shown for sample in prepared.samples if sample.shown)
        processor = shown.encoder.processor
        return processor(processor.mark, [shown.pictures[0].open()])["pixel_values"]

    assert torch.allclose(pixels(adapter=str(adapter)), 2 * pixels(), atol=1e-5)
