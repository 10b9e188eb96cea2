"""What the window says of its runs and their outputs, and what it keeps from being lost."""

import pytest
from made_up_run import made_up_run, write_log
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QHelpEvent
from PySide6.QtWidgets import QApplication, QLabel, QToolTip

from bitlathe.app.window.pages.runs import LISTED
from bitlathe.app.window.widgets.form import RARE, Form
from bitlathe.core.events import TaskAssessment
from bitlathe.core.planning.measured_speeds import MeasuredSpeed, record_speed
from bitlathe.core.project.contents import write_list
from bitlathe.core.project.file import Project, save_project
from bitlathe.core.project.history import HistoryEntry
from bitlathe.core.project.runs import RunRecord, RunStore
from bitlathe.core.settings import SETTINGS, Job


@pytest.fixture
def chosen(desk, shared_model):
    desk.open()
    desk.choose_model(shared_model("llama"))
    return desk


def listed(page):
    """Each row of Runs, by heading."""
    table, headings = page.table, page.table.headerItem()
    columns = [index for index in range(table.columnCount()) if not table.isColumnHidden(index)]
    items = map(table.topLevelItem, range(table.topLevelItemCount()))
    return [{headings.text(index): item.text(index) for index in columns} for item in items]


def test_duplicate_asks_before_it_replaces_settings_that_are_kept_nowhere(chosen, shared_model, tmp_path):
    session = chosen.session
    events = made_up_run(tmp_path / "out", model=str(shared_model("llama")), seed=7)
    chosen.runner.adopt(write_log(tmp_path / "log.jsonl", events))
    session.change(samples=3)
    page = chosen.go("runs")
    chosen.answers.append("Cancel")
    chosen.click(page.duplicate)
    assert (session.draft.job.samples, chosen.window.step) == (3, "runs")
    chosen.answers.append("Don't save")
    chosen.click(page.duplicate)
    assert (session.draft.job.samples, session.draft.job.seed) == (None, 7)
    chosen.click(chosen.go("runs").duplicate)  # these settings are the run's, so nothing is asked
    assert len(chosen.said) == 2


def test_review_is_not_ready_for_an_output_that_a_queued_run_will_fill(chosen):
    page, session = chosen.go("review"), chosen.session
    output = session.draft.job.output
    chosen.click(page.queue)
    chosen.go("review")
    assert "in the queue" in page.verdict.title.text() and not page.start.isEnabled()
    assert "problem" not in chosen.window.footer.findings.text()
    session.change(seed=1)
    assert page.start.isEnabled() and session.draft.job.output != output
    session.change(output=output)
    assert page.verdict.title.text().startswith("Not ready") and not page.queue.isEnabled()
    assert "already going to" in page.findings.findings[0].message


def test_a_finished_project_has_no_problem_with_its_own_export(desk, shared_model, tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "config.json").write_text("{}")
    write_list(output)
    job = Job(model=str(shared_model("llama")), output=output)
    log = write_log(tmp_path / "log.jsonl", made_up_run(output, model=job.model))
    save_project(Project(job, (log,)), tmp_path / "done.bitlathe")
    desk.open().projects.open(tmp_path / "done.bitlathe")
    desk.until(lambda: desk.session.draft.plan)
    page = desk.go("review")
    assert "This job is done" in page.verdict.title.text() and not page.start.isEnabled()
    assert "problem" not in desk.window.footer.findings.text() and not desk.window.isWindowModified()
    desk.session.change(seed=1)
    assert page.start.isEnabled() and desk.session.draft.job.output.parent == tmp_path

    desk.session.change(output=output)  # the refusal names the window's field, and no flag
    desk.until(lambda: any("tick “Replace an earlier" in each.text() for each in page.findChildren(QLabel)))
    assert not [each.text() for each in page.findChildren(QLabel) if each.isVisible() and " --" in each.text()]


def test_a_commands_run_appears_on_runs_with_what_users_compare(desk, tmp_path):
    desk.open()
    page, output = desk.go("runs"), tmp_path / "out"
    *events, finished = made_up_run(output)
    task = TaskAssessment(
        source="mine.csv", kind="label", rows=200, original_correct=190, export_correct=187, same_answers=195,
        lost=4, gained=1,
    )  # fmt: skip
    entry = HistoryEntry(RunStore(desk.runner.store.folder), events[0].job, None)
    for event in events:
        entry.add(event)
    desk.until(lambda: [row["State"] for row in listed(page)] == ["Running"])
    desk.click(page.open)
    desk.until(lambda: len(desk.runner.summary(desk.session.shown).blocks) == 3)
    assert "A command" in desk.page.ending.title.text() and not desk.page.stop.isVisible()

    entry.add(finished.model_copy(update={"tasks": (task,)}))
    speed = {"model": "", "engine": "vllm-0.35", "target": None, "device": "CPU", "tokens_per_second": 41.25}
    record_speed(MeasuredSpeed(export=str(output), time=1.8e9, **speed))
    (row,) = listed(desk.go("runs"))
    figures = [row[name] for name in ("State", "Model", "Size", "KL", "KL, your rows", "Right answers", "Tokens/s")]
    assert figures == ["Finished", "model", "1.00 kB", "0.0625", "0.0625", "93.5%", "41.2"]
    assert [point[1] for point in page.comparison.quality.right.points] == [93.5]


def test_a_command_that_was_killed_is_listed_as_stopped(desk, tmp_path):
    desk.open()
    started = next(made_up_run(tmp_path / "out"))
    entry = HistoryEntry(RunStore(desk.runner.store.folder), started.job, None)
    entry.add(started)
    assert [row["State"] for row in listed(desk.go("runs"))] == ["Running"]
    _, lock, log = entry._open  # a kill lets go of both, and writes nothing
    log.close()
    lock.release()
    desk.runner.take_news()
    assert [row["State"] for row in listed(desk.page)] == ["Stopped"] and desk.page.resume.isEnabled()


def test_a_paused_run_is_called_paused_everywhere(chosen):
    chosen.session.start()
    chosen.until(lambda: chosen.runner.worker.pid)
    chosen.click(chosen.page.pause)
    chosen.until(lambda: chosen.runner.worker.paused)
    assert chosen.page.doing.text().startswith("Paused") and chosen.window.rail.steps["run"].word == "Paused"
    assert [row["State"] for row in listed(chosen.go("runs"))] == ["Paused"]


def test_rare_settings_are_folded_until_they_are_asked_for_or_in_use(chosen):
    def shown():
        names = set()
        for step in ("model", "target", "review"):
            forms = chosen.go(step).findChildren(Form)
            names |= {name for form in forms for name, each in form.editors.items() if each.widget.isVisible()}
        return names

    assert SETTINGS.keys() >= RARE
    assert not shown() & RARE and len(shown()) <= 12
    chosen.session.change(threads=2)
    chosen.window.go("skip")  # as a finding's link does
    assert shown() & RARE == {"threads", "skip"}
    chosen.click(chosen.page.all_settings)
    assert shown() >= {"engine", "pp", "revision", "workers", "overwrite"}
    captions = [each.text() for each in chosen.go("target").findChildren(QLabel) if each.isVisible()]
    assert captions.count("Size") == 1


def test_a_term_with_no_tooltip_of_its_own_is_explained_on_hover(desk, tmp_path):
    desk.open().projects.open_log(write_log(tmp_path / "log.jsonl", made_up_run(tmp_path / "out")))
    desk.until(lambda: "Held-out" in desk.page.measure.text())
    header = desk.go("runs").table.header()
    (kl,) = (index for index in range(header.count()) if header.model().headerData(index, Qt.Horizontal) == "KL")
    for step, widget, point, meaning in (
        ("runs", header.viewport(), QPoint(header.sectionViewportPosition(kl) + 9, 9), "0 is identical"),
        ("run", desk.window.page("run").measure, QPoint(9, 9), "no part in calibration"),
    ):
        desk.go(step)
        desk.qtbot.wait(10)
        QApplication.sendEvent(widget, QHelpEvent(QHelpEvent.Type.ToolTip, point, widget.mapToGlobal(point)))
        assert meaning in QToolTip.text()


def test_a_long_history_is_listed_a_part_at_a_time(desk, tmp_path):
    desk.open()
    for number in range(LISTED + 1):
        job = Job(model="owner/model", output=tmp_path / str(number))
        desk.runner.set_record(RunRecord(job=job, created=number, state="stopped"))
    page = desk.go("runs")
    assert [row["Export"] for row in listed(page)] == [str(number) for number in range(LISTED, 0, -1)]
    desk.click(page.older)
    assert listed(page)[-1]["Export"] == "0" and not page.older.isVisible()
