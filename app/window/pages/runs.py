"""Runs: the queue and the history in one list, and comparisons between them."""

from collections.abc import Iterable

from PySide6.QtCore import QEvent, QSignalBlocker, Qt
from PySide6.QtGui import QResizeEvent, QShowEvent
from PySide6.QtWidgets import QTreeWidgetItem

from bitlathe.app.window import theme
from bitlathe.app.window.pages.page import ROOMY_HEIGHT, Page
from bitlathe.app.window.state.run_figures import run_cells
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.status import STATES, export_location
from bitlathe.app.window.state.totals import Totals
from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import button, card, column, tooltip
from bitlathe.app.window.widgets.comparison import LETTERS, Compared, RunComparison
from bitlathe.app.window.widgets.notices import Banner, Placeholder
from bitlathe.app.window.widgets.readouts import UNKNOWN, Table
from bitlathe.core.events import Failed
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.report.verdict import right_answers
from bitlathe.core.report.wording import plural

FIGURES = ("Size", "KL", "KL, your rows", "KL, pictures", "Right answers", "Tokens/s", "Took")
HEADINGS = ("", "Model", "Export", "State", "Host", "Format", *FIGURES, "Added")
MODEL, EXPORT, STATE = map(HEADINGS.index, ("Model", "Export", "State"))
IF_ANY = ("Host", "KL, your rows", "KL, pictures")  # columns that are shown only if some run fills them
IF_ROOM = ("Took", "Added")
ROOMY_WIDTH = 1300
LISTED = 60  # runs at first, the newest, so that a long history does not stall the window
TIPS = {
    "": "Tick runs to compare them.",
    "Right answers": "The share of your questions that the export answers rightly. Give some as Score on, on Review.",
    "Tokens/s": "Its speed in a real server, once Verify on Result has measured it.",
}
RUN_ID = Qt.ItemDataRole.UserRole


class RunsPage(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Runs", "The queue and the history, with the runs made on the command line.")
        # Each ticked run's place, which is its letter and colour. Until the user chooses, the latest two are compared.
        self._ticked: dict[str, int] | None = None
        self._listed: list[RunRecord] = []
        self._marks: dict[str, tuple[int | None, str]] = {}  # each row's place and state, as they are shown
        self._most = LISTED
        self.table = Table("Runs", HEADINGS, numbers=[*map(HEADINGS.index, FIGURES)], wide=MODEL)
        for heading, tip in TIPS.items():
            self.table.headerItem().setToolTip(HEADINGS.index(heading), tooltip(tip))
        self.table.itemChanged.connect(self._tick)
        self.table.currentItemChanged.connect(self._enable)
        self.table.itemActivated.connect(self._open)
        self.older = button("Show older runs", self._show_older, "link")
        self.comparison = RunComparison()
        self.unreadable = Banner()
        about = "Runs that you start here or on the command line are listed here, to be compared."
        nothing = Placeholder("stack", "No runs yet", about, self.link("Choose a model", "start", "primary"))
        self.lay_out(
            column(self.unreadable, card(self.table, self.older, spacing=2), (self.comparison, 1), spacing=12), nothing
        )
        self.start_queue = button("Start the queue", self._start_queue, "primary")
        self.header.addWidget(self.start_queue)
        self.remove = button("Remove", self._remove, tip="Take it off this list. Its export stays on disk.")
        self.duplicate = button("Duplicate and change", self._duplicate)
        self.resume = button("Resume", self._resume)
        self.open = button("Open", self._open, "primary")
        self.add_buttons(self.remove, self.duplicate, self.resume, self.open)
        self.watch(session.runner.listed, session.runner.progressed)

    @property
    def compared(self) -> list[RunRecord]:
        """In the order of their letters."""
        places = self._places
        return [self.session.runner.records[run] for run in sorted(places, key=places.__getitem__)]

    @property
    def _places(self) -> dict[str, int]:
        records = self.session.runner.records
        if self._ticked is None:
            own = [records[run] for run in self.session.project_runs if run in records] or records.values()
            latest = [record.id for record in own if record.started][-2:]
            return {run: place for place, run in enumerate(latest)}
        return {run: place for run, place in self._ticked.items() if run in records}

    @property
    def _chosen(self) -> RunRecord | None:
        item = self.table.currentItem()
        return self.session.runner.records.get(item.data(0, RUN_ID)) if item else None

    def refresh(self) -> None:
        runner = self.session.runner
        records = sorted(runner.records.values(), key=lambda record: -record.created)[: self._most]
        self.older.setVisible(len(runner.records) > self._most)
        self.show_body(bool(records or runner.store.unreadable))
        self.start_queue.setVisible(bool(runner.queued) and runner.active is None and not runner.held)
        if unreadable := runner.store.unreadable:
            why = f"Damaged, or from a newer bitlathe, and left untouched: {unreadable[0]}"
            self.unreadable.say("warning", f"{plural(len(unreadable), 'run')} cannot be listed", why)
        if records != self._listed or len(records) != self.table.topLevelItemCount():
            self._list(records)
        self._fit_table()
        self._mark(map(self.table.topLevelItem, range(len(records))))
        places = self._places
        self.comparison.set([Compared(places[each.id], each, runner.summary(each.id)) for each in self.compared])
        self._enable()

    def totals(self) -> Totals:
        return Totals()

    def showEvent(self, event: QShowEvent) -> None:
        self._listed = []  # a speed may have been measured
        self.session.runner.take_news()
        super().showEvent(event)

    def resizeEvent(self, event: QResizeEvent) -> None:
        for heading in IF_ROOM:
            self.table.setColumnHidden(HEADINGS.index(heading), self.width() < ROOMY_WIDTH)
        self._fit_table()

    def _fit_table(self) -> None:
        self.table.fit_rows(14 if self.height() >= ROOMY_HEIGHT else 7)

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange and self._listed:
            self._list(self._listed)  # in the new theme's colours

    def _list(self, records: list[RunRecord]) -> None:
        """Each row is whole before it is added, as every later change has the table measure its columns again."""
        chosen = self._chosen.id if self._chosen else self.session.shown
        self._listed, self._marks = records, {}
        known = [run_cells(record) for record in records]
        items = [self._row(record, cells) for record, cells in zip(records, known, strict=True)]
        self._mark(items)
        with QSignalBlocker(self.table):
            self.table.set_items(items)
            if items:
                self.table.setCurrentItem(next((item for item in items if item.data(0, RUN_ID) == chosen), items[0]))
        for heading in IF_ANY:
            self.table.setColumnHidden(HEADINGS.index(heading), not any(heading in cells for cells in known))

    def _row(self, record: RunRecord, cells: dict[str, str]) -> QTreeWidgetItem:
        item = self.table.make_item([cells.get(heading, UNKNOWN) for heading in HEADINGS])
        item.setData(0, RUN_ID, record.id)
        item.setToolTip(EXPORT, tooltip(f"{export_location(record)}\nfrom {record.job.model}"))
        if record.finished:
            item.setToolTip(HEADINGS.index("Right answers"), tooltip(right_answers(record.finished)))
        elif isinstance(record.ending, Failed):
            item.setToolTip(STATE, tooltip(in_window_words(record.ending.message)))
        return item

    def _mark(self, items: Iterable[QTreeWidgetItem | None]) -> None:
        """Ticks, letters and states, where they have changed."""
        places = self._places
        with QSignalBlocker(self.table):
            for record, item in zip(self._listed, items, strict=True):
                place, state = places.get(record.id), self.session.runner.state_of(record)
                if item is None or self._marks.get(record.id) == (place, state):
                    continue
                self._marks[record.id] = place, state
                item.setCheckState(0, Qt.CheckState.Unchecked if place is None else Qt.CheckState.Checked)
                item.setText(0, "" if place is None else LETTERS[place])
                dot = None if place is None else theme.icon("circle-fill", f"series_{place}")
                item.setData(0, Qt.ItemDataRole.DecorationRole, dot)
                word, icon, role = STATES[state]
                item.setText(STATE, word)
                item.setIcon(STATE, theme.icon(icon, role))

    def _show_older(self) -> None:
        self._most += LISTED
        self.refresh()

    def _tick(self, item: QTreeWidgetItem) -> None:
        run = item.data(0, RUN_ID)
        self._ticked = places = self._places
        places.pop(run, None)
        if item.checkState(0) == Qt.CheckState.Checked:
            if len(places) == len(LETTERS):
                del places[next(iter(places))]  # the one ticked first makes room
            places[run] = min(set(range(len(LETTERS))) - set(places.values()))
        self.refresh()

    def _enable(self) -> None:
        record = self._chosen
        self.buttons.setEnabled(record is not None)
        self.resume.setEnabled(record is not None and record.can_resume)
        self.remove.setEnabled(record is not None and record.state != "running")

    def _open(self) -> None:
        if record := self._chosen:
            self.session.show_run(record.id, "result" if record.finished else "run")

    def _duplicate(self) -> None:
        if record := self._chosen:
            self.session.duplicate(record.id)

    def _resume(self) -> None:
        with dialogs.refusals_shown(self, "The run cannot start."):
            if record := self._chosen:
                self.session.start(record.id)

    def _start_queue(self) -> None:
        with dialogs.refusals_shown(self, "The queue cannot start."):
            self.session.runner.start_queue()

    def _remove(self) -> None:
        record = self._chosen
        if record is None:
            return
        if record.started:
            where = record.host or "disk"
            stays = f"Its plots go with it. Its export, or its unfinished work, stays on {where}."
            if dialogs.ask(self, f"Remove {record.name}?", stays, "Remove", "Cancel") != "Remove":
                return
        self.session.runner.remove(record.id)
