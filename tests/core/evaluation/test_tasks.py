"""Right answers from end to end, and against lm-evaluation-harness on transformers' own model."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from exports import quantized, write_decoded
from fine_tunes import classifier
from runs import edit_weights, run_small
from task_rows import jsonl, marks_of, own_data, returned
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import bitlathe
from bitlathe.app.cli.main import main
from bitlathe.core.checkpoint.opening import open_checkpoint
from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.evaluation.scoring import ScoredExport, score, score_each
from bitlathe.core.evaluation.tasks import own
from bitlathe.core.evaluation.tasks.comparison import compare_marks
from bitlathe.core.evaluation.tasks.task import Replies
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.network.sample import Sample
from bitlathe.core.report import verdict
from bitlathe.core.report.page import render_report
from bitlathe.core.report.summary import RunSummary

CPU = torch.device("cpu")
WORDS = ["lathe", "wood", "chisel", "rain", "river", "stone", "bridge", "year", "the", "and"]
SECRET = "zebrafish"
TOKENS = 4  # that a tiny model may write


@pytest.fixture(scope="module", autouse=True)
def short_and_offline(tmp_path_factory):
    import datasets

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(own.ANSWER_TOKENS, "short-answer", TOKENS)
        patch.setattr("bitlathe.core.evaluation.windows.SCORING_WINDOWS", 1)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.setenv("BITLATHE_TASKS", str(tmp_path_factory.mktemp("tasks")))
        yield


@pytest.fixture(scope="module")
def source(shared_model):
    return shared_model("llama")


@pytest.fixture(scope="module")
def export(source, tmp_path_factory):
    return quantized(source, tmp_path_factory.mktemp("export") / "out")


def phrase(chance, most):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


@pytest.fixture(scope="module")
def files(source, short_and_offline):
    """Two task files, with the harness's description of each. Half the written answers are the model's own."""
    chance, folder = random.Random(0), own_folder()
    choices = [
        {"question": f"{SECRET} {phrase(chance, 8)}?", "choices": chance.sample(WORDS[:7], 3), "answer": number % 3}
        for number in range(24)
    ]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(source, dtype="float32"),
        AutoTokenizer.from_pretrained(source),
    )
    written = []
    while len(written) < 16:
        question = f"{SECRET} {phrase(chance, 8)}?"
        ids = tokenizer(question, return_tensors="pt").input_ids
        made = tokenizer.decode(model.generate(ids, max_new_tokens=1, do_sample=False)[0, -1]).strip()
        if made.startswith("word"):
            written.append({"question": question, "answer": made if len(written) % 2 else "word1"})
    generation = {"until": ["\n"], "max_gen_toks": TOKENS, "do_sample": False}
    first_word = [{"function": "regex", "regex_pattern": r"(word\d+)"}, {"function": "take_first"}]
    described = {
        "choices": {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
        "written": {
            "output_type": "generate_until",
            "generation_kwargs": generation,
            "filter_list": [{"name": "first", "filter": first_word}],
            "metric_list": [{"metric": "exact_match"}],
        },
        "perplexity": {"output_type": "loglikelihood_rolling"},
    }
    paths = {"choices": jsonl(folder / f"{SECRET}.jsonl", choices), "written": jsonl(folder / "written.jsonl", written)}
    for name, description in described.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": paths.get(name, paths["written"])}}
        asking = {"task": name, "test_split": "train", "doc_to_text": "question", "doc_to_target": "answer"}
        (folder / f"{name}.yaml").write_text(json.dumps(data | asking | description))
    return paths


def own_folder():
    return Path(os.environ["BITLATHE_TASKS"])


def by_harness(folder, tokenizer_folder, name, chat):
    """Each row's sample, by the harness's own wrapper of transformers' model."""
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    wrapped = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(tokenizer_folder), batch_size=8)
    tasks = TaskManager(include_path=own_folder(), include_defaults=False).load([name])
    return evaluate(wrapped, tasks, bootstrap_iters=0, apply_chat_template=chat)["samples"][name]


@pytest.mark.parametrize(("name", "chat"), [("choices", False), ("choices", True), ("written", False)])
def test_each_row_is_marked_as_the_harness_marks_it_on_transformers_model(source, export, files, tmp_path, name, chat):
    tasks = own_data(source, files[name], chat_template=chat, task=() if chat else (name,)).tasks
    for ours, theirs in ((source, source), (export, write_decoded(export, tmp_path / "decoded"))):
        samples = by_harness(theirs, source, name, chat)
        right = [bool(sample["acc" if name == "choices" else "exact_match"]) for sample in samples]
        if name == "choices":
            likeliest = [max(range(3), key=lambda n: sample["filtered_resps"][n][0]) for sample in samples]
            texts = [sample["doc"]["choices"][n] for sample, n in zip(samples, likeliest, strict=True)]
        else:
            texts = [sample["resps"][0][0].strip() for sample in samples]
        assert 0 < sum(right) < len(right)
        for marks in marks_of(ours, tasks, tmp_path):  # by --eval-data, and by --task
            assert [(mark.text.strip(), mark.right) for mark in marks] == list(zip(texts, right, strict=True))


def test_a_task_that_cannot_be_used_is_refused_before_any_work(source, files, monkeypatch):
    from bitlathe.core.evaluation.tasks import harness

    with pytest.raises(Refused, match="has no right answers"):
        own_data(source, task=("perplexity",))
    local = harness._index(str(own_folder()))
    monkeypatch.setattr(harness, "_index", lambda _: local)  # the harness's own takes long to read
    for name, words in (("choises", "Did you mean choices"), (str(own_folder() / "choices.yaml"), "BITLATHE_TASKS")):
        with pytest.raises(Refused, match=words):
            own_data(source, task=(name,))
    monkeypatch.setattr("bitlathe.core.evaluation.own_data.find_spec", lambda _: None)
    with pytest.raises(Refused, match="pip install"):
        own_data(source, task=("choices",))


def test_a_run_and_eval_agree_and_nothing_of_the_rows_is_published(source, files, tmp_path):
    (prose := tmp_path / "prose.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=600)))
    asked = {
        "eval_data": (files["written"], str(prose), files["choices"]),
        "task": ("choices",),
        "chat_template": False,
    }
    events = run_small(source, tmp_path / "out", method="rtn", eval=True, seed=3, **asked)
    finished, again = events[-1], bitlathe.evaluate(tmp_path / "out", source, device="cpu", **asked)
    dumped = finished.model_dump(mode="json")
    assert all(again[key] == dumped[key] for key in ("tasks", "assessments", "verdict"))
    listed = [(task["source"], task["kind"], task["rows"]) for task in again["tasks"]]
    assert listed == [
        (files["written"], "short-answer", 16),
        (files["choices"], "choice", 24),
        ("choices", "choice", 24),
    ]
    assert [text.source for text in finished.assessments] == ["", *asked["eval_data"]]
    assert any("has answered" in event.detail for event in events if event.type == "phase")

    flipped = [row for task in finished.tasks for row in task.flipped_rows]
    assert flipped and len(flipped) == sum(task.lost + task.gained for task in finished.tasks)
    summary, title = RunSummary(), verdict.TITLES[finished.verdict.outcome]
    for event in events:
        summary.add(event)
    report, public = render_report(summary), render_report(summary, public=True)
    assert report.index(title) < report.index("KL divergence") and flipped[0].question in report
    card = (tmp_path / "out" / "README.md").read_text()
    assert card.index(title) < card.index("## Serving") and title in public
    published = [path.read_bytes() for path in (tmp_path / "out").iterdir()] + [public.encode()]
    for private in (SECRET, "written.jsonl", "prose.txt", '"choices"'):
        assert not any(private.encode() in each for each in published)


def test_exports_scored_together_get_what_they_would_alone_and_a_ruined_one_spares_them(
    source, export, files, tmp_path
):
    ruined = shutil.copytree(source, tmp_path / "ruined")
    edit_weights(ruined, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    original, *others = map(open_checkpoint, (source, export, ruined, source))
    data = own_data(source, *files.values(), chat_template=False)
    texts = [ScoringText("general", [Sample(list(range(5, 45)))]), *data.texts]
    given = texts, tmp_path, CPU, str, data.tasks
    first, failed, same = returned(score_each(original, list(map(ScoredExport, others)), *given))
    assert isinstance(failed, RunFailed) and first == returned(score([original, others[0]], *given))
    assert [(task.lost, task.gained, task.same_answers) for task in same.tasks] == [(0, 0, 24), (0, 0, 16)]


def test_each_kind_is_marked_and_what_cannot_be_judged_is_not_counted(source, tmp_path):
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    rows = [
        {"question": "Capital?", "answer": "Paris"},
        {"question": "7 + 5?", "answer": 12},
        {"question": "Weather?", "answer": call},
        {"question": "Hard?", "answer": "yes"},
        {"question": "Broken?", "answer": "yes"},
        {"question": "Time?", "answer": call, "tools": [{"name": "weather"}]},  # the template drops tools
        {"question": "stone " * 9000, "answer": "yes"},
    ]
    data = own_data(source, jsonl(tmp_path / "a.jsonl", rows))
    (task,), (finding,) = data.tasks, [each for each in data.findings if each.code == "rows-unjudged"]
    assert "line 6: the model's chat template drops its tools" in finding.message and "line 7" in finding.message

    def marks(*texts):
        return task.mark(Replies(texts=dict(zip(task.prompts, texts, strict=True))))

    original = marks("<think>Lyon?</think>It is Paris.", "13", json.dumps(call), "<think>Well", None)
    compared = compare_marks(task, original, marks("Lyon", "Twelve", 'weather(city="Oslo")', "<think>Yes", "yes"))
    assert (compared.rows, compared.original_correct, compared.export_correct, compared.same_answers) == (3, 2, 2, 1)
    assert [(row.place, row.original, row.export, row.lost) for row in compared.flipped_rows] == [
        ("line 1", "It is Paris.", "Lyon", True),
        ("line 2", "13", "Twelve", False),
    ]
    assert sorted(row.place for row in compared.unjudged_rows) == ["line 4", "line 5", "line 6", "line 7"]


def test_labels_are_listed_in_the_prompt_and_chosen_by_likelihood(source, tmp_path):
    rows = [{"text": f"The {word} was late.", "label": "xy"[number % 2]} for number, word in enumerate(WORDS)]
    (task,) = own_data(source, jsonl(tmp_path / "a.jsonl", rows), chat_template=False).tasks
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(source, dtype="float32"),
        AutoTokenizer.from_pretrained(source),
    )
    for row, mark in zip(rows, *marks_of(source, [task], tmp_path), strict=True):
        ids = tokenizer(
            f"{row['text']}\n\nAnswer with one of these labels: x, y.\nLabel: ", return_tensors="pt"
        ).input_ids
        logits = model(ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["x", "y"])]
        assert (mark.text, mark.expected) == ("xy"[logits.argmax()], row["label"])
    numbered = own_data(source, jsonl(tmp_path / "b.jsonl", [row | {"label": n % 2} for n, row in enumerate(rows)]))
    assert numbered.tasks[0].unjudged.count == len(rows) and numbered.texts[0].decides


def test_a_classifier_is_marked_by_its_own_labels(tmp_path):
    folder = classifier(tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype="float32")
    tokenizer, names = AutoTokenizer.from_pretrained(folder), model.config.id2label
    rows = [{"text": f"The {word}", "label": names[0] if n % 2 else 1} for n, word in enumerate(WORDS)]
    tasks = own_data(folder, jsonl(tmp_path / "a.jsonl", [*rows, {"text": "Odd", "label": "none such"}])).tasks
    for row, mark in zip(rows, *marks_of(folder, tasks, tmp_path), strict=True):
        top = int(model(**tokenizer(row["text"], return_tensors="pt")).logits.argmax())
        assert (mark.text, mark.right) == (names[top], row["label"] in (top, names[top]))
    assert [row.place for row in tasks[0].unjudged.named] == ["line 11"]


def test_the_terminal_gives_the_verdict_first_and_tables_on_request(source, export, files, monkeypatch, capsys):
    def printed(*options):
        words = ["bitlathe", "eval", export, "--reference", source, "--eval-data", files["choices"], *options]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
        return capsys.readouterr().out

    assert (brief := printed()).startswith("Too few rows to tell. The export answers") and "Same next" not in brief
    assert "Same next token" in printed("--details")
