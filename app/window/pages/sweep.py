"""Sweep: several candidates of the job in one run, and which of them to keep."""

from functools import partial

from PySide6.QtWidgets import QComboBox, QWidget

from bitlathe.app.window.pages.page import Page
from bitlathe.app.window.state import candidates
from bitlathe.app.window.state.background import Background
from bitlathe.app.window.state.candidates import PlannedCandidate, candidate_of, candidate_title
from bitlathe.app.window.state.naming import model_name, unused_folder
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.sweeper import StoredSweep
from bitlathe.app.window.state.totals import Totals
from bitlathe.app.window.state.wording import in_window_words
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
    replace_items,
    row,
    rule,
    scrolling,
)
from bitlathe.app.window.widgets.host_picker import HostPicker
from bitlathe.app.window.widgets.notices import Placeholder, with_icon
from bitlathe.app.window.widgets.sweep_result import SweepResult
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.project.sweeps import Candidate, SweepFinished, check_candidates
from bitlathe.core.settings import Job, Target
from bitlathe.core.system.disk import describe_bytes

ABOUT = "Make several exports in one go, and see which to keep. They share much of the work."
REPLACE = "Start the new one"
EMPTY = "Choose the candidates on the left, and press Start. Their table, a plot and a recommendation appear here."


class SweepPage(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Sweep", ABOUT)
        self._background = Background(self)
        self._chosen: list[Candidate] | None = None  # None: the advice's
        self._chosen_for = ""  # the model
        self._offered: list[Candidate] = []
        self.planned: list[PlannedCandidate] | None = None
        self._list = scrolling(QWidget())
        self.offers = QComboBox()
        self.offers.setAccessibleName("Add a candidate")
        self.offers.setPlaceholderText("Add a candidate…")
        self.offers.setMaxVisibleItems(16)
        self.offers.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.offers.activated.connect(lambda index: self._add(self._offered[index]))
        tip = "Set up any export in the full wizard, then add it here."
        self.add_own = button("Add the wizard's", lambda: self._add(candidate_of(session.draft.job, {})), "link", tip)
        self.advise = button("Take the advice's", self._take_advice, "link", "A few that fit where it will run.")
        self.host = HostPicker(session)
        self.model = one_line("", "muted")
        links = row(self.add_own, STRETCH, self.advise)
        machine = row(label("Run on", "muted"), (self.host, 1))
        parts = self.model, (self._list, 1), self.offers, links, rule(), machine
        self._setup = card(*parts, title="Candidates", width=316, spacing=8)
        self.stop = button("Stop", session.sweeper.stop, tip="Finished blocks are kept, and Resume goes on from them.")
        self.resume = button("Resume", self._resume, "primary")
        self.result = SweepResult(session.sweeper, self.stop, self.resume)
        self.result.table.itemActivated.connect(self._open)
        self._empty = Placeholder("scales", "No sweep yet", EMPTY)
        nothing = Placeholder("cube", "No model yet", ABOUT, self.link("Choose a model", "start", "primary"))
        self.lay_out(row(self._setup, (self.result, 1), (self._empty, 1), spacing=12), nothing)
        self.open = button("Open its result", self._open, tip="Of the candidate that is chosen in the table.")
        self.start = button("Start the sweep", self._start, "primary")
        self.result.table.currentItemChanged.connect(lambda: self.open.setEnabled(self._record() is not None))
        self.add_buttons(self.open, self.start)
        self.watch(self._background.finished, session.sweeper.changed, session.runner.listed)

    def totals(self) -> Totals:
        size = sum(each.size_bytes for each in self.planned or ())
        return Totals(size=f"{describe_bytes(size)} in all" if size else "")

    def refresh(self) -> None:
        draft, sweeper = self.session.draft, self.session.sweeper
        has_model = draft.architecture is not None and draft.is_source
        self.show_body(has_model or sweeper.sweep is not None)
        self._setup.setVisible(has_model)
        self._show_candidates(self._plan() if has_model else None)
        self.result.setVisible(sweeper.sweep is not None)
        self._empty.setVisible(sweeper.sweep is None)
        ending = sweeper.sweep.ending if sweeper.sweep else None
        self.stop.setVisible(sweeper.worker is not None)
        self.stop.setEnabled(sweeper.worker is not None and not sweeper.worker.stopping)
        self.resume.setVisible(sweeper.can_resume)
        if sweeper.sweep:
            self.result.refresh(sweeper.sweep)
        self.open.setVisible(isinstance(ending, SweepFinished))
        self.open.setEnabled(self._record() is not None)
        sound = self.planned and not any(each.problem for each in self.planned)
        has_weights = draft.model is not None and not (draft.model.config_only or draft.model.problem)
        self.start.setEnabled(bool(sound and has_weights and sweeper.worker is None))

    def _plan(self) -> list[PlannedCandidate] | None:
        draft = self.session.draft
        job, architecture, model = draft.job, draft.architecture, draft.model
        assert architecture and model
        self.model.setText(f"of {model_name(job.model)}")
        if self._chosen_for != job.model:
            self._chosen_for, self._chosen = job.model, None
        offered = list(candidates.on_offer(job))
        if offered != self._offered:
            self._offered = offered
            self.offers.clear()
            self.offers.addItems([candidate_title(each) for each in offered])
        self.offers.setCurrentIndex(-1)
        key = model, [getattr(job, name) for name in Target.model_fields]
        chosen = self._chosen
        if chosen is None:
            chosen = self._background.soon("advised", key, partial(candidates.advised, job, architecture, model))
        if chosen is None:
            return None
        work = partial(candidates.planned, chosen, job, architecture, model)
        return self._background.soon("planned", (key, chosen), work)

    def _show_candidates(self, planned: list[PlannedCandidate] | None) -> None:
        if planned is None or planned != self.planned:
            self.planned = planned
            nothing = paragraph("Planning…" if planned is None else "None yet. Add some below.", "muted")
            replace_items(self._list, *[self._entry(each) for each in planned or ()] or [nothing])
        for control in (self.offers, self.add_own):
            control.setEnabled(planned is not None)

    def _entry(self, each: PlannedCandidate) -> QWidget:
        title = candidate_title(each.candidate)
        remove = button("Remove", partial(self._remove, each.candidate), "link")
        remove.setAccessibleName(f"Remove {title}")
        note = paragraph(in_window_words(each.problem) or describe_bytes(each.size_bytes), "muted")
        entry = panel(column(row((paragraph(title, "heading"), 1), remove), note, spacing=0))
        return with_icon("error", entry) if each.problem else entry

    def _add(self, candidate: Candidate) -> None:
        self._chosen = [*self._all_but(candidate), candidate]
        self._refresh_in_view()

    def _remove(self, candidate: Candidate) -> None:
        self._chosen = self._all_but(candidate)
        self._refresh_in_view()

    def _all_but(self, candidate: Candidate) -> list[Candidate]:
        return [each.candidate for each in self.planned or () if each.candidate.name != candidate.name]

    def _take_advice(self) -> None:
        self._chosen = None
        self._refresh_in_view()

    def _record(self) -> RunRecord | None:
        """That of the candidate which is chosen in the table."""
        sweep, name = self.session.sweeper.sweep, self.result.chosen
        if sweep is None or name is None:
            return None
        place = (sweep.host, sweep.job.output.name, name)
        records = reversed(self.session.runner.records.values())
        return next((each for each in records if (each.host, each.job.output.parent.name, each.name) == place), None)

    def _open(self) -> None:
        if record := self._record():
            self.session.show_run(record.id, "result" if record.finished else "run")

    def _start(self) -> None:
        draft, earlier = self.session.draft, self.session.sweeper.sweep
        if earlier and self.session.sweeper.can_resume:
            detail = f"The window could no longer resume it. What it has made stays in {earlier.job.output}."
            if dialogs.ask(self, "The last sweep did not finish.", detail, REPLACE, "Cancel") != REPLACE:
                return
        chosen = tuple(each.candidate for each in self.planned or ())
        taken = self.session.taken_folders()
        taken |= {folder.parent for folder in taken} | ({earlier.job.output} if earlier else set())
        folder = unused_folder(draft.output.parent, f"{model_name(draft.job.model)}-sweep", taken, draft.host)
        with dialogs.refusals_shown(self, "The sweep cannot start."):
            check_candidates(chosen)
            job = Job.checked(**dict(candidates.shared_job(draft.job)) | {"output": folder})
            self.session.sweeper.start(StoredSweep(job=job, host=draft.host, candidates=chosen))

    def _resume(self) -> None:
        with dialogs.refusals_shown(self, "The sweep cannot start."):
            if sweep := self.session.sweeper.sweep:
                self.session.sweeper.start(sweep)
