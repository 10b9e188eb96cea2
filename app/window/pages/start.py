"""Start: the simple path. Three questions, one recommendation, and Start."""

from functools import partial
from pathlib import Path

from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QWidget

from bitlathe.app.window.pages.page import ROOMY_HEIGHT, Page
from bitlathe.app.window.project_menu import ProjectMenu
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.simple_path import SimplePath
from bitlathe.app.window.state.totals import Totals
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import (
    STRETCH,
    button,
    card,
    column,
    label,
    one_line,
    panel,
    paragraph,
    row,
    rule,
)
from bitlathe.app.window.widgets.fit import FitGauge
from bitlathe.app.window.widgets.host_picker import HostPicker, describe_machine
from bitlathe.app.window.widgets.model_search import ModelSearch
from bitlathe.app.window.widgets.notices import Banner
from bitlathe.app.window.widgets.other_goals import OtherGoals
from bitlathe.app.window.widgets.questions import Questions
from bitlathe.app.window.widgets.recommended import Recommended
from bitlathe.app.window.widgets.trade_off import TradeOff
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.report.wording import plural

ABOUT = "Three questions lead to one recommendation. Rest the pointer on any term to see what it means."
DEMO = "Quantize SmolLM2-135M-Instruct on general text. A 270 MB download, and no GPU is needed."
MEMORY = "It must hold the weights, the server itself, and a cache for the conversation."
RECENT = 3  # projects; the File menu has the rest


class StartPage(Page):
    def __init__(self, session: Session, projects: ProjectMenu) -> None:
        super().__init__(session, "Make a model smaller", ABOUT)
        self._projects = projects
        self.path = SimplePath(session, self)
        self.search = ModelSearch(session, self.path.choose_model)
        self.picker = self.search.picker
        self.questions = Questions(session, self.path)
        self.recommended = Recommended(session, self.path)
        self.resume = button("Resume", self._resume, "primary")
        self.unfinished = Banner(self.link("See all runs", "runs"), self.resume)
        self.host = HostPicker(session)
        self.machine = one_line("", "muted")
        self.host_problem = Banner(button("Try again", session.reconnect))
        self._recent = row(spacing=4)
        self._listed: list[Path] | None = None
        self.header.addWidget(button("Run the demo", projects.demo, "link", DEMO))
        self.header.addWidget(button("Open a project…", projects.open, "link"))
        model = card((self.search, 1), self._recent, title="1. Which model?", spacing=6)
        machine = row(label("Make it on", "muted"), self.host, (self.machine, 1), spacing=8)
        answer = card((self.recommended, 1), rule(), machine, spacing=8)
        self.other_goals = OtherGoals(self.path)
        self.trade_off = TradeOff(self.path)
        self.gauge, self.memory = FitGauge(), paragraph("", "muted")
        goals = card(self.other_goals, title="What each choice would give", spacing=4)
        memory = card(self.gauge, self.memory, STRETCH, title="Memory where it will run")
        plot = card((self.trade_off, 1), title="Size against loss", spacing=4)
        self._more = panel(row((column(goals, (memory, 1)), 3), (plot, 2)))
        asking = row((model, 1), (self.questions, 1))
        self.lay_out(column(self.unfinished, self.host_problem, (asking, 1), answer, (self._more, 1)))
        self.sweep = self.link("Compare several…", "sweep")
        self.wizard = button("Open the full wizard", self._open_wizard, tip="Every setting of this same job.")
        self.start = button("Start", self._start, "primary")
        self.start.setMinimumWidth(110)
        self.add_buttons(self.sweep, self.wizard, self.start)
        self.watch(session.runner.listed, session.sweeper.changed, session.gpu_search.changed, self.path.changed)

    def first_stop(self) -> QWidget:
        return self.picker.field

    def totals(self) -> Totals:
        """The size and the fit are on the screen already."""
        draft = self.session.draft
        return Totals(findings=draft.findings if draft.plan and not self.path.pending else None)

    def resizeEvent(self, event: QResizeEvent) -> None:
        roomy = self.height() >= ROOMY_HEIGHT
        if roomy == self._more.isHidden():
            self._more.setVisible(roomy)
            self._refresh_in_view()

    def refresh(self) -> None:
        session = self.session
        self.search.refresh()
        self.questions.refresh()
        if not self.path.pending:
            session.check_data()
        self.start.setEnabled(self.recommended.refresh())
        if not self._more.isHidden():
            self._show_more()
        self.sweep.setEnabled(session.draft.plan is not None)
        self.machine.setText(describe_machine(session))
        if problem := session.draft.host_problem:
            self.host_problem.say("error", f"{session.draft.host} cannot be used", problem)
        else:
            self.host_problem.hide()
        self._offer_to_resume()
        self._list_recent(session.preferences.recent[:RECENT])

    def _show_more(self) -> None:
        self.other_goals.refresh()
        self.trade_off.refresh()
        plan = None if self.path.pending else self.session.draft.plan
        self.gauge.set(plan)
        self.gauge.setVisible(plan is not None)
        self.memory.setText(f"An estimate. {plan.fit}" if plan and plan.loads else MEMORY)

    def _offer_to_resume(self) -> None:
        record, runner = self._interrupted(), self.session.runner
        if record:
            self.unfinished.say("info", f"{record.name} did not finish. Resume goes on where it left off.")
        elif self._has_sweep_left:
            self.unfinished.say("info", "A sweep did not finish. Resume goes on where it left off.")
        elif runner.queued and not runner.active:
            self.unfinished.say("info", f"The queue holds {plural(len(runner.queued), 'run')}, and nothing is running.")
        else:
            self.unfinished.hide()
        self.resume.setText("Resume" if record or self._has_sweep_left else "Start the queue")

    def _list_recent(self, paths: list[Path]) -> None:
        if paths == self._listed:
            return
        self._listed = paths
        while item := self._recent.takeAt(0):
            if old := item.widget():
                old.deleteLater()
        if paths:
            links = [button(path.stem, partial(self._projects.open, path), "link", str(path)) for path in paths]
            for link in links:
                link.setMaximumWidth(18 * self.fontMetrics().averageCharWidth())
            for widget in (label("Recent projects", "caption"), *links):
                self._recent.addWidget(widget)
            self._recent.addStretch()

    @property
    def _has_sweep_left(self) -> bool:
        return self.session.sweeper.can_resume and not self.session.runner.active

    def _interrupted(self) -> RunRecord | None:
        """The latest run that was not merely queued or refused, if it is unfinished."""
        records = reversed(self.session.runner.records.values())
        latest = next((each for each in records if each.started or each.state == "stopped"), None)
        return latest if latest and latest.can_resume else None

    def _open_wizard(self) -> None:
        self.session.go("target" if self.session.draft.plan else "model")

    def _start(self) -> None:
        with dialogs.refusals_shown(self, "The run cannot start."):
            self.session.start()

    def _resume(self) -> None:
        with dialogs.refusals_shown(self, "The run cannot start."):
            record, sweeper = self._interrupted(), self.session.sweeper
            if not record and sweeper.sweep and self._has_sweep_left:
                sweeper.start(sweeper.sweep)
                self.session.go("sweep")
            else:
                self.session.start((record or self.session.runner.queued[0]).id)
