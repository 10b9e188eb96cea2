"""The Repair screen, from a checkpoint that does not load to a copy that does."""

import pytest
from exports import QUICK
from foreign import foreign_checkpoint
from made_up_run import made_up_run, write_log
from PySide6.QtCore import Qt, QThread
from tiny import tiny_model

import bitlathe
from bitlathe.app.jobs.messages import Repair
from bitlathe.app.window.closing import STOP
from bitlathe.core.settings import Target


@pytest.mark.slow
def test_a_checkpoint_is_checked_and_repaired_for_another_tp_size(desk, tmp_path):
    source = tiny_model(tmp_path / "source", "llama", intermediate_size=384)
    bitlathe.quantize(source, tmp_path / "awq", **QUICK | {"group_size": 128})
    desk.open()
    page = desk.go("repair")
    desk.type(page.picker.field, tmp_path / "awq")
    page.form.editors["tp"].widget.setValue(2)
    desk.until(page.start.isEnabled)
    assert "does not load" in page.verdict.title.text() and "A repair will" in page.verdict.body.text()

    desk.click(page.start)
    desk.until(lambda: "Repaired. The copy loads" in page.verdict.title.text() and page.audit)
    assert page.audit.group_size == 64
    assert bitlathe.check(page.outcome.finished.output, tp=2)["loads"]


def test_an_earlier_runs_export_is_listed_to_be_checked(desk, shared_model, tmp_path):
    foreign_checkpoint(shared_model("llama"), export := tmp_path / "awq", "awq")
    window = desk.open()
    for name in ("awq", "deleted"):
        window.projects.open_log(write_log(tmp_path / f"{name}.jsonl", made_up_run(tmp_path / name, time=len(name))))
    page = desk.go("repair")
    table = page.checkpoints.table
    desk.until(table.isVisible)
    (item,) = table.findItems(str(tmp_path), Qt.MatchFlag.MatchStartsWith)
    table.itemClicked.emit(item, 0)
    assert page.job.model == str(export)


def test_closing_the_window_during_a_repair_begins_no_check(desk, tmp_path):
    desk.open()
    page = desk.go("repair")
    page.repairing.start(Repair(checkpoint=str(tmp_path), output=tmp_path / "out", target=Target()))
    desk.answers.append(STOP)
    assert desk.window.close()
    desk.until(lambda: not page.repairing.busy)
    assert not page.auditing.busy
    assert not any(thread.isRunning() for thread in desk.window.findChildren(QThread))
