"""A new user's way through every screen, with the real worker."""

import json
import shlex
from itertools import pairwise

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from bitlathe.core.events import LayerDone, parse_event
from bitlathe.core.project.file import load_project
from bitlathe.core.project.output import LOG_NAME
from bitlathe.core.settings import Target


def test_from_an_empty_start_to_two_compared_exports(desk, shared_model, tmp_path):
    window = desk.open()
    desk.type(desk.page.picker.field, shared_model("deepseek_v2"))
    desk.until(desk.page.start.isEnabled)
    desk.click(desk.page.wizard)
    desk.session.change(**Target().model_dump())
    desk.go("model")
    assert desk.page.figures["Family"].value.text() == "DeepSeek-V2"
    desk.click(desk.page.next)
    desk.until(lambda: (64, 2) in desk.page.grid.buttons)
    desk.click(desk.page.grid.buttons[64, 2])
    desk.click(desk.page.next)
    calibrate(desk, tmp_path)
    first = review_and_run(desk)
    read_the_result(desk, tmp_path, first)

    project = tmp_path / "work.bitlathe"
    assert window.isWindowModified()
    desk.answers += ["Save", project]
    assert window.close()

    desk.open("another machine").projects.open(project)
    assert desk.window.step == "result" and not desk.window.isWindowModified()
    assert desk.page.figures[1].value.text() == f"{first.finished.scores.kl:.4f}"
    desk.click(desk.page.duplicate)
    desk.until(lambda: desk.session.draft.plan)
    desk.click(next(chip for _, chip in desk.page.presets if chip.text() == "Quickest to make"))
    desk.click(desk.page.next)
    assert desk.window.step == "review"  # plain rounding skips Calibration
    desk.click(desk.page.start)
    desk.finish_runs()
    assert len(load_project(project).runs) == 2

    comparison = desk.go("runs").comparison
    desk.until(lambda: [len(line.y) > 0 for line in comparison.plot.series] == [True] * 4)
    assert [point[1] for point in comparison.quality.kl.points] == [
        run.finished.scores.kl for run in desk.page.compared
    ]
    assert not np.array_equal(*(line.y for line in comparison.plot.series[1::2]))
    assert comparison.heading.text() == "Held-out error of each block"  # though one run took no calibration
    differing = comparison.settings.topLevelItem(0)
    assert [differing.text(index) for index in range(3)] == ["Method", "AWQ + GPTQ", "Plain rounding"]
    assert not desk.said[1:]


def calibrate(desk, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"text": f"Row {n} says <b>hello</b>. " * 9}) + "\n" for n in range(24)))
    page = desk.page
    desk.type(page.dataset.lineEdit(), data)
    page.form.editors["samples"].widget.setValue(8)
    page.form.editors["seq_len"].widget.setValue(64)
    desk.until(lambda: desk.session.draft.samples)
    assert page.figures["Tokens"].value.text() == "512"
    assert page.figures["Tokens for each expert"].value.text() == "256"  # 2 of 4 experts take each token
    assert "<b>hello</b>" in page.text.toPlainText()


def review_and_run(desk):
    page = desk.go("review")
    output = desk.session.draft.job.output
    assert "calibration-few-tokens" in [finding.code for finding in page.findings.findings]
    desk.click(page.copy)
    options = set(pairwise(shlex.split(QApplication.clipboard().text())))
    assert options >= {("-o", str(output)), ("--group-size", "64"), ("--tp", "2"), ("--samples", "8")}
    desk.click(page.trial.start)
    desk.until(lambda: not page.trial.task.busy)
    assert 0 < float(page.trial.figures[2].value.text()) < 0.1
    assert not output.parent.exists()

    desk.click(page.start)
    desk.finish_runs()
    page = desk.page
    assert page.doing.text().startswith("Finished")
    layers = [e for e in map(parse_event, (output / LOG_NAME).read_bytes().splitlines()) if isinstance(e, LayerDone)]
    plain, ours = page.plot.series
    assert 10**ours.y == pytest.approx([layer.held_out_error for layer in layers])
    assert 10**plain.y == pytest.approx([layer.held_out_rtn_error for layer in layers])
    cell = page.heat.cell_rect(1, "mlp.experts.up_proj").center().toPoint()
    desk.qtbot.mouseClick(page.heat, Qt.MouseButton.LeftButton, pos=cell)
    assert len(page.detail.tokens.heights) == 4 and sum(page.detail.tokens.heights) == 2 * 512
    assert json.loads((output / "config.json").read_text())["quantization_config"]["group_size"] == 64
    desk.click(page.to_result)
    return desk.session.shown_record


def read_the_result(desk, tmp_path, record):
    page = desk.page
    desk.click(page.serve.copy)
    assert QApplication.clipboard().text() == record.finished.serve_command
    assert "On your rows that calibration did not use" in page.passages.text.toPlainText()
    page.panes.raise_page(page.prompt)
    desk.click(page.prompt.ask)
    desk.until(lambda: not page.prompt.task.busy)
    (turn,) = page.prompt.turns
    assert turn.whole and turn.export and turn.original
    desk.answers.append(tmp_path / "report.html")
    desk.click(page.report)
    assert f"{record.finished.scores.kl:.4f}" in (tmp_path / "report.html").read_text("utf-8")
