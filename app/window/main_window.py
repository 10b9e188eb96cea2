"""The window: the rail, the screen in view, the footer and the menus."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import get_args

from PySide6.QtCore import QByteArray, QChildEvent, QEvent, Qt, QThread, QTimer
from PySide6.QtGui import (
    QActionGroup,
    QCloseEvent,
    QDragEnterEvent,
    QDropEvent,
    QGuiApplication,
    QHelpEvent,
    QKeySequence,
)
from PySide6.QtWidgets import QApplication, QMainWindow, QMenu, QStackedWidget, QToolTip, QWidget

from bitlathe.app.window import theme
from bitlathe.app.window.closing import may_close
from bitlathe.app.window.failures import FailureBanner
from bitlathe.app.window.footer import Footer
from bitlathe.app.window.help import HelpWindow
from bitlathe.app.window.pages.calibration import CalibrationPage
from bitlathe.app.window.pages.model import ModelPage
from bitlathe.app.window.pages.page import Page
from bitlathe.app.window.pages.repair import RepairPage
from bitlathe.app.window.pages.result import ResultPage
from bitlathe.app.window.pages.review import ReviewPage
from bitlathe.app.window.pages.run import RunPage
from bitlathe.app.window.pages.runs import RunsPage
from bitlathe.app.window.pages.start import StartPage
from bitlathe.app.window.pages.sweep import SweepPage
from bitlathe.app.window.pages.target import TargetPage
from bitlathe.app.window.placement import first_geometry
from bitlathe.app.window.project_menu import ProjectMenu
from bitlathe.app.window.rail import STEPS, Rail
from bitlathe.app.window.self_test import SelfTestDialog
from bitlathe.app.window.state.preferences import ThemeChoice
from bitlathe.app.window.state.session import Folders, Session
from bitlathe.app.window.state.status import STATES
from bitlathe.app.window.tab_order import next_stop
from bitlathe.app.window.terms import explanation
from bitlathe.app.window.threads.relay import Relay
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import column, panel, row, tooltip
from bitlathe.app.window.widgets.form import Form
from bitlathe.core import __version__
from bitlathe.core.findings import errors_among
from bitlathe.core.planning.recipe import device_names
from bitlathe.core.project.file import SUFFIX
from bitlathe.core.settings import SETTINGS
from bitlathe.core.system.locations import is_local

SCREENS = {
    "model": "model",
    "server": "target",
    "export": "target",
    "data": "calibration",
    "sampling": "calibration",
}
HOMES = {name: SCREENS.get(setting.page, "review") for name, setting in SETTINGS.items()} | {"log": "run"}
IDLE_MS = 400
LOOKED_AT = 200  # of a dropped folder's files
PROBLEM_MARK = ("Has a problem", "x-circle-fill", "error")


class MainWindow(QMainWindow):
    def __init__(self, folders: Folders) -> None:
        super().__init__()
        self.session = session = Session(self, folders)
        theme.apply(session.preferences.theme)
        self.projects = ProjectMenu(self, session)
        session.may_replace = self.projects.may_replace_settings
        self.rail = Rail(self.go)
        self.footer = Footer(session)
        self._stack = QStackedWidget()
        self.step = "start"
        self._pages: dict[str, Page] = {}
        self.failures = FailureBanner(session)
        self._above = panel(column(self.failures))
        self._above.setContentsMargins(22, 12, 22, 0)
        screen = column(self._above, (self._stack, 1), self.footer, spacing=0)
        self._centre = panel(row(self.rail, (screen, 1), spacing=0))
        self.setCentralWidget(self._centre)
        for menu in (self.projects, self._view_menu(), self._help_menu()):
            self.menuBar().addMenu(menu)
        self.setWindowIcon(theme.logo())
        self.setAcceptDrops(True)
        self.setGeometry(first_geometry(self.screen()))
        self.restoreGeometry(QByteArray.fromBase64(session.preferences.geometry.encode()))
        session.asked_for.connect(self.go)
        session.changed.connect(self._refresh)
        self.failures.changed.connect(self._refresh)  # whenever the list of runs has changed
        session.sweeper.changed.connect(self._refresh)
        session.runner.ended.connect(self._ended)
        session.runner.write_failed.connect(self._write_failed, Qt.ConnectionType.QueuedConnection)
        QGuiApplication.styleHints().colorSchemeChanged.connect(self._apply_theme)
        self.go("start")
        self._apply_theme()
        self._builder = QTimer(self, interval=IDLE_MS)
        self._builder.timeout.connect(self._build_ahead)
        self._builder.start()

    def page(self, step: str) -> Page:
        """Each screen is built when it is first wanted, so that the window opens at once."""
        if step not in self._pages:
            makers: dict[str, Callable[[Session], Page]] = {
                "start": partial(StartPage, projects=self.projects),
                "model": ModelPage,
                "target": TargetPage,
                "calibration": CalibrationPage,
                "review": ReviewPage,
                "run": RunPage,
                "result": ResultPage,
                "runs": RunsPage,
                "repair": RepairPage,
                "sweep": SweepPage,
            }
            page = self._pages[step] = makers[step](self.session)
            self._stack.addWidget(page)
            if isinstance(page, RepairPage):
                page.repairing.changed.connect(self._refresh)
        return self._pages[step]

    def _build_ahead(self) -> None:
        """One screen at a time, so that no click waits for one to be built."""
        unbuilt = [step for step in STEPS if step not in self._pages]
        if unbuilt:
            self.page(unbuilt[0])
        else:
            self._builder.stop()

    def go(self, place: str) -> None:
        """To a screen, to the field of a setting, or to the run's log."""
        self.step = place if place in STEPS else HOMES.get(place, "review")
        page = self.page(self.step)
        theme.style(page)
        self._stack.setCurrentWidget(page)
        self.footer.show_step(self.step, page)
        self.rail.steps[self.step].setChecked(True)
        if isinstance(page, RunPage):
            page.fold.setChecked(place == "log")
        fields = (form.reveal(place) for form in page.findChildren(Form) if place in form.editors)
        (next(fields, None) or page.first_stop()).setFocus()
        self._refresh()

    def set_theme(self, choice: ThemeChoice) -> None:
        self.session.preferences.theme = choice
        self._apply_theme()

    def _apply_theme(self) -> None:
        theme.apply(self.session.preferences.theme)
        beside = (each for each in self.children() if isinstance(each, QWidget) and each is not self._centre)
        for part in (*beside, self.rail, self._above, self.footer, self.page(self.step)):
            theme.style(part)

    def childEvent(self, event: QChildEvent) -> None:
        """A dialog takes the theme as it is about to be shown."""
        if event.polished():
            child = event.child()
            if isinstance(child, QWidget) and child.isWindow():
                theme.style(child)
        super().childEvent(event)

    def event(self, event: QEvent) -> bool:
        """A request for a tooltip comes here if no widget under the pointer had one."""
        if isinstance(event, QHelpEvent) and (under := self.childAt(event.pos())):
            words = explanation(under, under.mapFrom(self, event.pos()))
            QToolTip.showText(event.globalPos(), tooltip(words), under)
            return True
        return super().event(event)

    def focusNextPrevChild(self, forward: bool) -> bool:
        if stop := next_stop(self._centre, self.focusWidget(), forward):
            stop.setFocus(Qt.FocusReason.TabFocusReason if forward else Qt.FocusReason.BacktabFocusReason)
        return stop is not None

    def _view_menu(self) -> QMenu:
        menu = QMenu("&View", self)
        for number, step in enumerate(STEPS, 1):
            menu.addAction(step.capitalize(), QKeySequence(f"Ctrl+{number % 10}"), partial(self.go, step))
        menu.addSeparator()
        themes = QActionGroup(menu)
        for choice in get_args(ThemeChoice):
            action = menu.addAction(f"{choice.capitalize()} theme", partial(self.set_theme, choice))
            themes.addAction(action)
            action.setCheckable(True)
            action.setChecked(choice == self.session.preferences.theme)
        return menu

    def _help_menu(self) -> QMenu:
        menu = QMenu("&Help", self)
        about = f"Preferences and the history of runs are kept in {self.session.folders.data}"
        menu.addAction("&Help for This Screen", QKeySequence("F1"), lambda: self.show_help(self.step))
        for topic in ("Getting started", "Words", "Settings", "Keys"):
            menu.addAction(topic, partial(self.show_help, topic))
        menu.addSeparator()
        menu.addAction("Run the &Self-Test…", self.run_self_test)
        menu.addAction("&About bitlathe", lambda: dialogs.tell(self, f"bitlathe {__version__}", about))
        return menu

    def show_help(self, topic: str) -> None:
        (self.findChild(HelpWindow) or HelpWindow(self)).show_topic(topic)

    def run_self_test(self) -> None:
        dialog = self.findChild(SelfTestDialog) or SelfTestDialog(self)
        dialog.start(device_names(self.session.draft.job)[0], self.session.draft.host)

    def _refresh(self) -> None:
        session, steps = self.session, self.rail.steps
        name = session.project.stem.replace("[*]", "") if session.project else "Untitled"
        self.setWindowTitle(f"{name}[*] – bitlathe")
        self.setWindowModified(session.modified)
        errors = errors_among(session.draft.findings)
        problems = {HOMES.get(error.setting, error.setting) for error in errors}
        for step in ("model", "target", "calibration"):
            steps[step].set_mark(*(PROBLEM_MARK if step in problems else ()))
        self._mark_work()
        self.failures.refresh(session.shown if self.step == "run" else None)
        self._above.setVisible(not self.failures.isHidden())

    def _mark_work(self) -> None:
        runner = self.session.runner
        steps = self.rail.steps
        failed = STATES["failed"]
        record = runner.records.get(runner.active or self.session.shown or "")
        if self.failures.last_run_failed and not (record and record.state == "running"):
            steps["run"].set_mark(*failed)  # even if an earlier run, which finished, is on show
        else:
            steps["run"].set_mark(*(STATES[runner.state_of(record)] if record else ()))
        if unread := self.failures.unread:
            steps["runs"].set_mark(f"{len(unread)} failed", *failed[1:])
        else:
            steps["runs"].set_mark(*(STATES["queued"] if runner.queued else ()))
        steps["sweep"].set_mark(*(STATES["running"] if self.session.sweeper.worker else ()))
        repair = self._pages.get("repair")
        if isinstance(repair, RepairPage):
            task = repair.repairing
            steps["repair"].set_mark(*(STATES["running"] if task.busy else failed if task.failure else ()))

    def _ended(self) -> None:
        QApplication.alert(self)

    def _write_failed(self, message: str) -> None:
        dialogs.tell(self, "A run could not be recorded. The run itself is not affected.", message)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        paths = [url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile()]
        page = self.page(self.step)
        if paths[0].endswith(SUFFIX):
            self.projects.open(Path(paths[0]))
        elif isinstance(page, CalibrationPage) and self.session.draft.architecture:
            page.add(*paths)
        elif isinstance(page, ResultPage) and page.body.isVisible() and _is_picture(paths[0]):
            page.add_pictures(paths)
        elif isinstance(page, StartPage) and (_is_picture(paths[0]) or _holds_pictures(Path(paths[0]))):
            page.questions.add_data(*paths)
        elif _is_picture(paths[0]):
            where = "Drop it on Start or Calibration as data, or on a finished run's Result for the chat."
            dialogs.tell(self, "This screen takes no picture.", where)
        elif isinstance(page, RepairPage):
            page.choose(paths[0])
        elif isinstance(page, StartPage):
            page.path.choose_model(paths[0])
        else:
            self.session.choose_model(paths[0])
            self.go("model")

    def closeEvent(self, event: QCloseEvent) -> None:
        repair = self._pages.get("repair")
        repairing = isinstance(repair, RepairPage) and repair.repairing.busy
        if may_close(self, self.session, repairing) and self.projects.may_discard():
            self.session.preferences.geometry = bytes(self.saveGeometry().toBase64().data()).decode()
            self.session.save_preferences()
            self.shut_down()
        else:
            event.ignore()

    def shut_down(self) -> None:
        """Leave no thread and no child behind."""
        for timer in self.findChildren(QTimer):
            timer.stop()
        self.session.runner.shut_down()
        self.session.sweeper.shut_down()
        for relay in self.findChildren(Relay):
            relay.shut_down()
        for thread in self.findChildren(QThread):
            thread.wait()


def _is_picture(path: str) -> bool:
    from bitlathe.core.calibration.pictures.decoding import is_picture_name  # brings in Pillow

    return is_picture_name(path)


def _holds_pictures(folder: Path) -> bool:
    """A model's folder may have a logo, so one with a config is no data."""
    names = (each.name for each in islice(folder.glob("*"), LOOKED_AT))
    return not is_local(str(folder / "config.json")) and any(map(_is_picture, names))
