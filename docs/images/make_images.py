"""Make the manual's pictures from the real window: the first screen, a model's grid, and the demo as it runs.

    python docs/images/make_images.py [MODEL]

MODEL is a Hub id, a folder or a config.json. Only the config is read.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
os.environ.setdefault("QT_SCALE_FACTOR", "1.5")

from PySide6.QtCore import QEventLoop, QTimer
from PySide6.QtWidgets import QApplication

from bitlathe.app.window.launch import create_window
from bitlathe.app.window.state.session import DEMO_MODEL, Folders

BLOCKS_DONE = 22


def wait_until(condition):
    loop, timer = QEventLoop(), QTimer(interval=300)
    timer.timeout.connect(lambda: condition() and loop.quit())
    timer.start()
    loop.exec()


def save(window, name, theme):
    window.set_theme(theme)
    wait_until(lambda: True)
    window.grab().save(str(Path(__file__).with_name(name)))


def start(window):
    page = window.page("start")
    page.path.choose_model(DEMO_MODEL)
    wait_until(lambda: page.start.isEnabled() or window.session.draft.model_problem)
    save(window, "start.png", "light")
    window.session.new_project()


def grid(window, model):
    session = window.session
    session.choose_model(model)
    wait_until(lambda: not session.inspection.busy)
    if session.draft.model_problem:
        sys.exit(session.draft.model_problem)
    session.change(tp=2, group_size=128, gpu="RTX 4090")
    window.go("target")
    wait_until(lambda: not window.page("target").alternatives.busy)
    save(window, "grid.png", "light")


def run(window):
    session = window.session
    session.start_demo()
    wait_until(lambda: not session.runner.active or len(session.runner.summary(session.shown).blocks) >= BLOCKS_DONE)
    if not session.runner.active:
        sys.exit(str(session.shown_record.ending))
    save(window, "run.png", "dark")


if __name__ == "__main__":
    app = QApplication([])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"] = os.environ["BITLATHE_CACHE"] = folder  # no speed measured here shows
        window = create_window(Folders(Path(folder), Path(folder)))
        try:
            start(window)
            grid(window, sys.argv[1] if sys.argv[1:] else "deepseek-ai/DeepSeek-V2-Lite")
            run(window)
        finally:
            window.shut_down()
