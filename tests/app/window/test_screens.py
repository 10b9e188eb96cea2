"""What the screens say and do with no run."""

import json

import pytest
import torch
from adapters import write_adapter
from made_up_run import made_up_run, write_log
from PySide6.QtCore import QMargins, QMimeData, QPointF, QRect, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QAbstractButton, QAbstractScrollArea, QLabel, QScrollArea, QWidget
from tiny import tiny_config

from bitlathe.app.window import placement, theme
from bitlathe.app.window.help import HelpWindow
from bitlathe.app.window.rail import STEPS
from bitlathe.app.window.widgets.form import Form
from bitlathe.core.calibration import extended
from bitlathe.core.events import Finding
from bitlathe.core.formats.registry import FORMATS
from bitlathe.core.planning.sample_count import sample_count
from bitlathe.core.project.file import Project, load_project, save_project
from bitlathe.core.settings import Job

LITE = {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 64}
LITE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 27}


@pytest.fixture
def lite(desk, tmp_path):
    """A window on a config.json with DeepSeek-V2-Lite's widths, and no weights."""
    (config := tmp_path / "config.json").write_text(json.dumps(tiny_config("deepseek_v2_lite", **LITE)))
    desk.open()
    desk.choose_model(config)
    return desk


def settle(desk):
    """Until Target has all its answers."""
    desk.until(lambda: (desk.page.refresh(), not desk.page.alternatives.busy and desk.page.alternatives.grid())[1])
    desk.page.refresh()


def words(widget):
    return " ".join(label.text() for label in widget.findChildren(QLabel) if label.isVisible())


def test_the_grid_says_why_group_128_fails_and_what_each_fix_costs(lite):
    page = lite.go("target")
    page.export.editors["fix"].widget.setChecked(False)
    settle(lite)
    lite.click(page.grid.buttons[128, 1])
    assert page.explanation.verdict.text() == "Group 128 at TP 1 cannot load"
    lite.until(lambda: "10944 is 85.5 groups of 128" in words(page.explanation.reasons))
    assert "intermediate_size from 10944 to 11008" in words(page.explanation.fixes)
    assert all(fix.cost in words(page.explanation.fixes) for fix in page.grid.buttons[128, 1].cell.fixes)
    assert not lite.go("review").start.isEnabled()

    lite.go("target")
    lite.until(lambda: not lite.session.remedies.busy)
    lite.click(
        next(use for use in page.explanation.fixes.findChildren(QAbstractButton) if "11008" in use.accessibleName())
    )
    settle(lite)
    assert page.explanation.verdict.text() == "Group 128 at TP 1 loads with a fix"
    lite.qtbot.keyClick(page.grid.buttons[128, 1], Qt.Key.Key_Down)
    assert page.explanation.verdict.text() == "Group 64 at TP 1 loads on the fast kernels"


def test_every_format_and_preset_gives_a_grid(lite):
    page = lite.go("target")
    formats = page.export.editors["format"].widget
    for _, chip in page.presets:
        lite.click(chip)
        settle(lite)
        assert chip.isChecked() and page.grid.isVisible() == lite.session.draft.recipe.divisible
        for name in FORMATS:
            formats.setCurrentIndex(formats.findData(name))
            assert lite.session.draft.plan.scheme.format.name == name
            settle(lite)
            assert sum(cell.isChecked() for cell in page.grid.buttons.values()) == 1


def test_the_rail_follows_the_arrow_keys(desk):
    window = desk.open()
    with desk.qtbot.waitActive(window):
        window.activateWindow()
    window.rail.steps["start"].setFocus()
    for _ in range(2):
        desk.qtbot.keyClick(window.focusWidget(), Qt.Key.Key_Down)
    assert window.step == "target"


def test_a_finding_leads_to_its_field(lite):
    lite.session.change(tp=3)
    links = lite.go("review").findings.findChildren(QAbstractButton)
    lite.click(next(link for link in links if link.text().startswith("TP size")))
    assert lite.window.focusWidget() is lite.page.server.editors["tp"].widget


@pytest.mark.parametrize("look", ["light", "dark"])
def test_every_screen_fits_is_labelled_and_shows_plain_text(lite, tmp_path, look):
    alert = Finding(code="nan-solve", severity="warning", module="a.<b>b</b>", message="<img src=x>", block=1)
    lite.window.set_theme(look)
    lite.window.projects.open_log(write_log(tmp_path / "log.jsonl", made_up_run(tmp_path / "out", findings=[alert])))
    lite.until(lambda: lite.page.plot.nan_blocks == [1] and len(lite.page.plot.series[0].x) == 60)
    lite.session.change(method="rtn")  # so that no samples are drawn
    for step in STEPS:
        page = lite.go(step)
        lite.qtbot.wait(10)
        outer = page.findChild(QScrollArea)
        assert lite.window.size().toTuple() == (1280, 720)
        assert (outer.horizontalScrollBar().maximum(), outer.verticalScrollBar().maximum()) == (0, 0), step
        assert page.grab().toImage().pixelColor(2, 2) == theme.colour("window")
        assert all(label.textFormat() == Qt.TextFormat.PlainText for label in page.findChildren(QLabel) if label.text())
        for widget in page.findChildren(QWidget):
            inner = isinstance(widget.parent(), QAbstractScrollArea) or widget.parent().focusPolicy()
            if widget.isVisible() and widget.focusPolicy() & Qt.FocusPolicy.TabFocus and not inner:
                assert widget.accessibleName() or (isinstance(widget, QAbstractButton) and widget.text()), widget
    editors = {name: each for form in lite.window.findChildren(Form) for name, each in form.editors.items()}
    assert editors.keys() == Job.model_fields.keys() - {"model", "calibration"}
    assert all(editor.widget.toolTip() for editor in editors.values())


def test_saving_keeps_what_was_added_meanwhile_and_the_window_remembers(lite, tmp_path):
    window, path = lite.window, tmp_path / "lite.bitlathe"
    lite.answers.append(path)
    assert window.projects.save() and not window.isWindowModified()
    log = write_log(tmp_path / "elsewhere.jsonl", made_up_run(tmp_path / "out"))
    save_project(Project(load_project(path).job, (log,)), path)
    lite.session.change(tp=2)
    lite.answers += ["Cancel", "Save"]
    window.projects.new()
    assert window.isWindowModified() and lite.session.project == path
    window.resize(760, 600)
    window.set_theme("dark")
    assert window.close()
    assert (load_project(path).job.tp, load_project(path).runs) == (2, (log,))

    window = lite.open()
    assert window.height() == 600 and lite.session.preferences.theme == "dark"
    lite.click(next(link for link in lite.page.findChildren(QAbstractButton) if link.text() == "lite"))
    assert window.step == "result" and lite.page.figures[1].value.text() == "0.0625"


def test_a_dropped_model_that_cannot_be_used_says_why(desk, tmp_path):
    (folder := tmp_path / "a model").mkdir()
    (folder / "config.json").write_text('{"model_type": "kestrel"}')
    dropped = QMimeData()
    dropped.setUrls([QUrl.fromLocalFile(folder)])
    event = QDropEvent(QPointF(), Qt.DropAction.CopyAction, dropped, Qt.MouseButton.LeftButton, Qt.KeyboardModifier(0))
    desk.open().dropEvent(event)
    desk.until(lambda: "'kestrel'" in desk.page.recommended.notice.body.text())

    (folder / "config.json").write_text(json.dumps(tiny_config("llama")))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "model-2.safetensors"}}')
    desk.choose_model(folder)
    assert "model-2.safetensors is missing" in desk.page.banner.body.text()
    assert not desk.go("review").start.isEnabled()


def test_the_model_screen_takes_an_adapter_and_forgets_it_with_the_model(desk, shared_model, tmp_path):
    adapter = write_adapter(tmp_path / "lora", {"score.weight": torch.ones(3, 256)}, modules_to_save=["score"])
    desk.open()
    desk.choose_model(shared_model("llama"))
    desk.type(desk.page.forms["adapter"].editors["adapter"].widget, adapter)
    desk.until(lambda: not desk.session.inspection.busy)
    draft = desk.session.draft
    assert (draft.job.adapter, draft.architecture.task, draft.can_run) == (str(adapter), "classify", True)
    desk.until(lambda: "is merged" in desk.page.banner.body.text())
    desk.choose_model(shared_model("qwen3"))
    assert desk.session.draft.job.adapter is None and desk.session.draft.architecture.task == "generate"


def test_the_grid_shows_what_fits_and_one_click_takes_the_advice(lite):
    page = lite.go("target")
    lite.session.change(gpu="RTX 3060", format="fp8")
    settle(lite)
    assert page.gauge.verdict.text().startswith("Too large by") and lite.window.footer.fit.text().startswith(
        "Too large"
    )
    assert (
        page.explanation.verdict.text() == "At TP 1 it does not fit on these GPUs"
        and "estimate" in page.explanation.fit.text()
    )
    page.beside["gpu_memory"].editors["gpu_memory"].widget.setText("14")
    page.beside["gpu_memory"].editors["gpu_memory"].edited.emit()
    lite.click(page.views["What fits"])
    lite.click(page.advice.orders["Fastest"])
    lite.until(lambda: "Use this" in [each.text() for each in page.advice.findChildren(QAbstractButton)])
    settle(lite)
    fastest = page.alternatives.advice().fastest[0]
    uses = [use for use in page.advice.rows.findChildren(QAbstractButton) if use.isVisible()]
    lite.click(next(use for use in uses if use.accessibleName() == f"Use this: {fastest.title}"))
    assert lite.session.draft.plan.fit == fastest.fit and fastest.fit.fits
    lite.until(lambda: "In use" in words(page.advice))


def test_every_gpu_is_listed_with_its_memory_and_whether_the_export_fits(lite):
    page = lite.go("target")
    box = page.server.editors["gpu"].widget
    assert box.itemText(box.findData("RTX 4090")) == "RTX 4090 (24 GiB)"
    lite.session.change(format="fp8")
    lite.click(page.views["What fits"])
    settle(lite)
    lite.until(page.gpus.topLevelItemCount)
    for name, fits in (("RTX 3060", False), ("H100", True)):
        (item,) = page.gpus.findItems(name, Qt.MatchFlag.MatchExactly)
        assert (item.text(2) != "Too large") == fits
        page.gpus.itemClicked.emit(item, 0)
        assert (lite.session.draft.job.gpu, lite.session.draft.plan.fit.fits) == (name, fits)


def test_the_grid_stays_under_the_mouse(desk, tmp_path):
    smol = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    (config := tmp_path / "config.json").write_text(
        json.dumps(tiny_config("llama", **smol, head_dim=64, vocab_size=49152))
    )
    desk.open()
    desk.choose_model(config)
    page, places = desk.go("target"), set()
    for key in list(page.grid.buttons):
        desk.click(page.grid.buttons[key])
        settle(desk)
        desk.qtbot.wait(1)
        places.add(tuple(each.mapTo(page, each.rect().center()).toTuple() for each in page.grid.buttons.values()))
    assert len(places) == 1 and {(128, 3), (64, 3)} <= page.grid.buttons.keys()


def test_the_preset_for_an_h100_chooses_one_and_shows_no_group_size(lite):
    page = lite.go("target")
    lite.session.change(gpu="RTX 3060", group_size=64)
    lite.click(next(chip for _, chip in page.presets if "H100" in chip.text()))
    assert (lite.session.draft.job.gpu, lite.session.draft.job.group_size) == ("H100", "auto")
    assert not page.export.editors["group_size"].widget.isVisible()


def test_tab_reaches_the_grid_before_the_footer_and_every_stop_once(lite):
    window, page = lite.window, lite.go("target")
    with lite.qtbot.waitActive(window):
        window.activateWindow()
    lite.until(page.grid.buttons[128, 1].isVisible)
    stops = []
    while not stops or stops[-1] not in stops[:-1]:
        lite.qtbot.keyClick(window.focusWidget(), Qt.Key.Key_Tab)
        stops.append(window.focusWidget())
    chosen = next(each for each in page.grid.buttons.values() if each.isChecked())
    assert stops[0] is stops[-1]
    assert stops.index(page.server.editors["tp"].widget) < stops.index(chosen) < stops.index(page.next)


def test_the_first_window_and_its_frame_fit_a_small_screen(lite, monkeypatch):
    small = QRect(0, 0, 1280, 720 - 48)  # less a task bar
    monkeypatch.setattr(placement, "_available", lambda _screen: small)
    geometry = placement.first_geometry(None)
    assert small.contains(geometry.marginsAdded(QMargins(2, 32, 2, 2)))
    lite.window.setGeometry(geometry)
    lite.go("target")
    assert lite.window.size() == geometry.size()


def test_help_has_a_topic_for_every_screen_and_finds_words(desk):
    window = desk.open()
    for step in STEPS:
        window.show_help(step)
        assert window.findChild(HelpWindow).text.toPlainText().startswith(step.capitalize())
    manual = window.findChild(HelpWindow)
    manual.search.setText("desc_act")
    assert manual.titles.currentItem().text() == "Repair"


def test_a_large_models_samples_and_their_download_are_named_before_the_run(lite, monkeypatch):
    monkeypatch.setattr(lite.session.preview, "want", lambda *_: None)
    count, page = sample_count(lite.session.draft.architecture, lite.session.draft.job), lite.go("calibration")
    field = page.form.editors["samples"].widget
    assert count > 128 and field.text() == f"Auto: {count:,}" and extended.description() in words(page.sources)
    assert extended.description() in words(lite.go("review").findings)
    field.stepUp()
    assert lite.session.draft.job.samples == count + 1
    lite.session.change(samples=128)
    assert "Hub" not in words(lite.go("calibration").sources) and field.text() == "128"
