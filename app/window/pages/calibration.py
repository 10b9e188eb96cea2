"""Calibration: the text, and the samples as the model will see them."""

from functools import partial

import numpy as np
from PySide6.QtWidgets import QComboBox, QSpinBox, QWidget

from bitlathe.app.jobs.messages import Columns, Previewed
from bitlathe.app.window.pages.page import SetupPage
from bitlathe.app.window.state.naming import located
from bitlathe.app.window.state.session import Session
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
    tooltip,
)
from bitlathe.app.window.widgets.charts import Bars
from bitlathe.app.window.widgets.form import Form
from bitlathe.app.window.widgets.notices import Banner, Busy, FindingList, Placeholder
from bitlathe.app.window.widgets.readouts import FigureBox, text_view
from bitlathe.app.window.widgets.thumbnails import Thumbnails
from bitlathe.core.project.hosts import on_host
from bitlathe.core.report.settings import setting_tip
from bitlathe.core.report.wording import plural
from bitlathe.core.settings import on_page
from bitlathe.core.system.locations import DATASET_PRESETS, STARTER, is_local

BINS = 24
THUMBNAIL_SIDE = 96
FIGURES = ("Samples", "Tokens", "Pictures", "Rows used", "Tokens for each expert")


class CalibrationPage(SetupPage):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Calibration", setting_tip("calibration"))
        self.task = session.preview.task
        self._columns: tuple[str, ...] = ()
        self._listed: tuple[tuple[str, ...], str] | None = None
        self._working = panel(row(self._settings(), (self._preview(), 1), spacing=12))
        reason = "This method looks at the weights alone, so there is nothing to choose here."
        self._skipped = Placeholder(
            "skip-forward", "No calibration needed", reason, self.link("Change the method", "method")
        )
        self.lay_out(column(self._working, self._skipped), self.no_model())
        self.add_buttons(self.link("Back", "target"), self.link("Next: Review", "review", "primary"))
        self.watch(self.task.changed)

    def _settings(self) -> QWidget:
        self.sources = scrolling(QWidget())
        self.sources.setMaximumHeight(140)
        self.dataset = QComboBox()
        self.dataset.setEditable(True)
        self.dataset.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.dataset.setAccessibleName("Calibration text to add")
        self.dataset.setToolTip(tooltip("A preset, a Hub data set as owner/name:config:split, or a path."))
        self.dataset.addItems([STARTER, *DATASET_PRESETS])
        self.dataset.setCurrentIndex(-1)
        field = self.dataset.lineEdit()
        assert field
        field.setPlaceholderText("Hub data set or path")
        field.returnPressed.connect(self._add_typed)
        self.form = Form(*on_page("sampling"))
        self.form.edited.connect(self.edit)
        self.from_host = button("", self._add_from_host, "link", "Files there need not be sent.")
        return card(
            (self.sources, 99),
            row((self.dataset, 1), button("Add", self._add_typed), spacing=6),
            row(
                button("Add files…", lambda: self.add(*dialogs.choose_files(self, "Add calibration data"))),
                button("Add a folder…", lambda: self.add(dialogs.choose_folder(self, "Add calibration data"))),
                STRETCH,
                spacing=6,
            ),
            self.from_host,
            rule(),
            self.form,
            STRETCH,
            title="Data",
            width=316,
        )

    def _preview(self) -> QWidget:
        self.figures = {name: FigureBox(name) for name in FIGURES}
        tip = "This machine, or the host, will ask each address that the rows name for its picture."
        self.allow_fetching = button("Allow fetching", partial(self.edit, "fetch_pictures", True), tip=tip)
        self.thumbnails = Thumbnails(THUMBNAIL_SIDE)
        self.problem = Banner(self.allow_fetching, button("Try again", self.session.preview.ask_again))
        self.text = text_view("The sample, decoded", fixed=True, placeholder="The samples appear here once drawn.")
        self.number = QSpinBox(prefix="Sample ", minimum=1, maximum=1)
        self.number.setAccessibleName("Which sample to show")
        self.number.setMinimumWidth(120)
        self.number.valueChanged.connect(self._show_sample)
        self.histogram = Bars("Histogram of sample lengths", "tokens in a sample", "samples")
        self.notes = FindingList("Nothing to note about this text.")
        heading = row(label("As the model will see it", "heading"), STRETCH, self.number)
        sample = card(heading, self.thumbnails, (self.text, 1))
        lengths = card((self.histogram, 1), title="Lengths")
        notes = card((self.notes, 1), title="Notes")
        below = row((lengths, 1), (notes, 1), spacing=12)
        figures = card(row(*((figure, 1) for figure in self.figures.values())))
        busy = Busy(self.task, "Drawing the samples…")
        self._below = panel(below)
        return panel(column(busy, self.problem, figures, (sample, 4), (self._below, 3), spacing=12))

    def add(self, *names: str) -> None:
        sources = (*self.session.draft.job.calibration, *filter(None, map(located, names)))
        self.edit("calibration", tuple(dict.fromkeys(sources)))

    def refresh(self) -> None:
        draft = self.session.draft
        self._working.setVisible(draft.recipe.calibrated)
        self._skipped.setVisible(not draft.recipe.calibrated)
        if not self.has_model() or not draft.recipe.calibrated:
            return
        self.from_host.setText(f"Add from {draft.host}…")
        self.from_host.setVisible(draft.host is not None)
        reply = draft.previewed
        if reply and (columns := reply.answer(Columns)):
            self._columns = columns.names
        elif draft.samples:
            self._columns = draft.samples.columns
        self.form.set_choices("column", [None, *self._columns])
        if draft.job.samples is None:
            self.form.set_automatic_number("samples", draft.sample_count)
        takes_pictures = draft.architecture is not None and draft.architecture.takes_pictures
        self.form.set_shown("pictures", takes_pictures or not draft.job.pictures)
        self.form.set_shown("fetch_pictures", takes_pictures or draft.job.fetch_pictures)
        self.form.show_values(draft.job)
        self.allow_fetching.setVisible(bool(reply and reply.failure and reply.failure.setting == "fetch_pictures"))
        self._list_sources(draft.job.calibration, draft.fetched_text)
        self.session.preview.want(draft.preview_request, draft.host)
        if self.session.preview.pending:
            self.problem.hide()
        elif reply and reply.failure and draft.model and draft.model.config_only:
            self.problem.say("info", "No samples to show, and planning needs none", reply.failure.message)
        elif reply and reply.failure:
            self.problem.say("error", "The samples cannot be drawn", reply.failure.message)
        elif not reply:
            self.problem.say("info", "The preview was cancelled", "The run does not need it.")
        else:
            self.problem.hide()
        self._show_samples(draft.samples)

    def _list_sources(self, names: tuple[str, ...], fetched: str) -> None:
        if self._listed == (names, fetched):
            return
        self._listed = names, fetched
        starter = [one_line("The starter text"), one_line("Prose, code, chat and maths; works offline", "caption")]
        if fetched:
            starter = [one_line("The starter text, and more from the Hub"), paragraph(f"{fetched}.", "caption")]
        replace_items(self.sources, *[self._source(name) for name in names] or starter, spacing=2)

    def _show_samples(self, samples: Previewed | None) -> None:
        architecture, figures = self.session.draft.architecture, self.figures
        blocks = architecture.blocks if architecture else ()
        experts = next((block.experts for block in blocks if block.experts), None)
        figures["Tokens for each expert"].setVisible(experts is not None)
        figures["Pictures"].setVisible(bool(samples and samples.pictures))
        self.notes.set(samples.findings if samples else ())
        self._below.setVisible(samples is not None)
        self.number.setMaximum(len(samples.texts) if samples else 1)
        self._show_sample()
        if samples is None:
            for figure in figures.values():
                figure.set()
            return
        draft = self.session.draft
        lengths, job = samples.lengths, draft.job
        tokens = sum(length * count for length, count in lengths.items())
        asked = f"of {draft.sample_count:,}{'; the run fetches more' if draft.fetched_text else ' asked for'}"
        figures["Samples"].set(f"{sum(lengths.values()) + samples.picture_samples:,}", asked)
        shortest = f"{min(lengths):,} to " if len(lengths) > 1 else ""
        extent = "in those of text alone" if samples.pictures else f"{shortest}{max(lengths):,} in a sample"
        figures["Tokens"].set(f"{tokens:,}", extent)
        figures["Pictures"].set(f"{samples.pictures:,}", f"in {plural(samples.picture_samples, 'sample')}")
        figures["Rows used"].set(f"{samples.rows_used:,}", f"{samples.rows_left_out:,} left out")
        if experts:
            in_all = draft.sample_count * job.seq_len if draft.fetched_text else tokens
            each = in_all * experts.per_token // experts.count
            figures["Tokens for each expert"].set(f"{each:,}", "if routed evenly")
        counts, edges = np.histogram(list(lengths), BINS, (0, job.seq_len), weights=list(lengths.values()))
        self.histogram.set(((edges[:-1] + edges[1:]) / 2).tolist(), counts.tolist(), job.seq_len / BINS)

    def _show_sample(self) -> None:
        samples = self.session.draft.samples
        place = self.number.value() - 1
        text = samples.texts[place] if samples else ""
        self.thumbnails.set(samples.thumbnails[place] if samples and place < len(samples.thumbnails) else ())
        if text != self.text.toPlainText():
            self.text.setPlainText(text)

    def _source(self, name: str) -> QWidget:
        rest = tuple(each for each in self.session.draft.job.calibration if each != name)
        remove = button("Remove", partial(self.edit, "calibration", rest), "link")
        remove.setAccessibleName(f"Remove {name}")
        entry = one_line(name.replace("\\", "/").rpartition("/")[2] if is_local(name) else name)
        entry.setToolTip(tooltip(name))
        return panel(row((entry, 1), remove))

    def _add_typed(self) -> None:
        self.add(self.dataset.currentText())
        self.dataset.setCurrentIndex(-1)
        self.dataset.clearEditText()

    def _add_from_host(self) -> None:
        if host := self.session.draft.host:
            self.add(*(on_host(host, path) for path in dialogs.choose_files(self, "Add calibration data", host)))
