"""Pictures on a GPU, against the CPU: the tower, the blocks, the scores and an answer."""

import pytest
from runs import run_small
from task_rows import jsonl
from vision_models import picture_bytes, seeing_model

import bitlathe
from bitlathe.core.evaluation import written_answers


@pytest.mark.parametrize(("model_type", "method"), [("qwen3_vl", "best"), ("gemma3", "awq+gptq"), ("qwen3_5", "gptq")])
def test_a_run_with_pictures_scores_as_it_does_on_the_cpu(on_gpu, model_type, method, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlathe.core.evaluation.windows.SCORING_LENGTH", 32)
    monkeypatch.setattr(written_answers, "ANSWER_TOKENS", 3)
    source, pictures = seeing_model(model_type, tmp_path / "model"), tmp_path / "pictures"
    pictures.mkdir()
    for number in range(3):
        (pictures / f"{number}.png").write_bytes(picture_bytes(number, (64 + 32 * number, 64)))
    answer = "It shows the old stone bridge, and the river after the rain, when they went down to look at it."
    turns = [{"from": "human", "value": "<image>\nWhat is this?"}, {"from": "gpt", "value": answer}]
    rows = jsonl(tmp_path / "rows.jsonl", [{"image": f"pictures/{n}.png", "conversations": turns} for n in range(3)])
    bare = tmp_path / "bare"
    bare.mkdir()
    for number in range(2):
        (bare / f"{number}.png").write_bytes(picture_bytes(10 + number, (64, 64 + 64 * number)))
    data = {"calibration": ("starter", str(pictures)), "eval": True, "eval_data": (rows, str(bare))}
    with on_gpu() as card:
        device = str(card.device)
        finished = run_small(source, tmp_path / "out", device=device, method=method, **data)[-1]
        asked = bitlathe.generate(tmp_path / "out", "What?", images=[bare / "0.png"], max_tokens=3, device=device)
        assert "".join(asked)
    answered, written = [each for each in finished.assessments if each.pictures]
    assert written.answers_only and written.samples == 2
    on_cpu = bitlathe.evaluate(tmp_path / "out", source, eval_data=[rows], device="cpu")["assessments"][-1]
    assert answered.export.kl.value == pytest.approx(on_cpu["export"]["kl"]["value"], rel=0.25, abs=0.002)
