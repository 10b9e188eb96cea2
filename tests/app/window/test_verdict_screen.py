"""The verdict on Result, and judging an export that no run of the window made."""

import pytest
from exports import quantized
from made_up_run import made_up_run, write_log
from on_screen import clipped_texts, unexplained_terms
from PySide6.QtWidgets import QScrollArea
from task_rows import jsonl

from bitlathe.core.evaluation.verdict import decide
from bitlathe.core.events import Finding, FlippedRow, TaskAssessment, UnjudgedRow

FLIP = FlippedRow(place="line 7", question="<b>Capital?", expected="Oslo", original="Oslo.", export="Bergen", lost=True)
TASK = TaskAssessment(
    source="capitals.jsonl", kind="short-answer", rows=12, original_correct=12, export_correct=11, same_answers=11,
    lost=1, gained=0, unjudged=1, flipped_rows=[FLIP], unjudged_rows=[UnjudgedRow(place="line 9", reason="it is torn")],
)  # fmt: skip


def show(desk, name, findings=(), **changes):
    *events, finished = made_up_run(desk.folder / name, time=1.7e9 + len(desk.runner.records), findings=findings)
    log = write_log(desk.folder / f"{name}.jsonl", [*events, finished.model_copy(update=changes)])
    record = desk.runner.adopt(log)
    desk.session.show_run(record.id, "result")
    desk.until(lambda: desk.runner.summary(record.id).finished and not desk.runner.is_loading(record.id))
    return desk.page


def test_result_opens_with_the_verdict_and_the_rows_that_flipped(desk):
    desk.open().resize(1280, 720)
    page = show(desk, "a", tasks=(TASK,), verdict=decide([TASK], [], ()))
    assert page.verdict.title.text() == "Too few rows to tell" and page.verdict.y() == 0
    assert "11 of 12 rows" in page.verdict.body.text() and "more rows would settle it" in page.verdict.body.text()
    listed = page.answers.toPlainText()
    assert page.answers.isVisible() and all(each in listed for each in ("<b>Capital?", "Oslo.", "Bergen", "line 9"))
    desk.qtbot.wait(10)
    assert not [*clipped_texts(desk.window), *unexplained_terms(desk.window)]
    assert not page.findChild(QScrollArea).verticalScrollBar().maximum()
    desk.click(page.judge)
    assert (page.judging.export.text(), page.judging.original.text()) == (str(desk.folder / "a"), "owner/model")
    page.judging.close()

    page = show(desk, "older", [Finding(code="calibration-too-small", severity="warning", message="Too few.")])
    assert page.cautions.isVisible() and "calibration" in page.cautions.body.text().lower()
    assert not page.verdict.isVisible() and page.assessments.isVisible()


@pytest.mark.slow
def test_any_export_is_judged_with_no_run_and_no_model_chosen(desk, shared_model, tmp_path):
    source = shared_model("llama")
    export = quantized(source, tmp_path / "export", format="gguf")
    rows = [{"question": f"Is it {number}?", "choices": ["a", "b"], "answer": number % 2} for number in range(12)]
    desk.open()
    desk.click(desk.go("result").judge_other)
    dialog = desk.page.judging
    dialog.export.setText(str(next(export.glob("*.gguf"))))
    assert not dialog.judge.isEnabled()
    dialog.original.setText(str(source))
    dialog.form.editors["eval_data"].widget.setText(jsonl(tmp_path / "rows.jsonl", rows))
    desk.click(dialog.judge)
    desk.until(lambda: not dialog.task.busy)
    assert dialog.verdict.title.text() == "Too few rows to tell", dialog.verdict.body.text()
    assert dialog.answers.isVisible() and "of 12 right" in dialog.answers.toPlainText()
    dialog.close()


@pytest.mark.parametrize("older", [False, True], ids=["scored", "chat is the only tab"])
def test_the_serve_line_can_be_reached_in_a_small_window_and_the_chat_is_in_view_in_a_large_one(desk, tmp_path, older):
    window = desk.open()
    window.resize(1280, 720)
    window.projects.open_log(write_log(tmp_path / "log.jsonl", made_up_run(tmp_path / "out", older=older)))
    desk.until(lambda: not desk.runner.is_loading(desk.session.shown))
    page = desk.go("result")
    assert page.serve.isVisible() and page.prompt.isVisible() == older
    page.panes.raise_page(page.prompt)
    assert page.prompt.isVisible() and page.serve.isVisible() == older
    window.resize(1920, 1080)
    desk.until(lambda: page.serve.isVisible() and page.prompt.isVisible() and page.plot.series)
