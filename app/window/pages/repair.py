"""Repair: where an already quantized checkpoint loads, and an exact rewrite for where it does not."""

import json
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QTreeWidgetItem, QWidget

from bitlathe.app.jobs.messages import AuditCheckpoint, Audited, Repair, RepairEstimate
from bitlathe.app.window.pages.model import LONGEST_CONFIG
from bitlathe.app.window.pages.page import ROOMY_HEIGHT, Page
from bitlathe.app.window.state.draft import HOST_EXPORTS
from bitlathe.app.window.state.naming import absolute, located, model_name, unused_folder
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.totals import Totals
from bitlathe.app.window.threads.task import Task
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import STRETCH, button, card, column, label, panel, paragraph, row, rule
from bitlathe.app.window.widgets.checkpoint_list import CheckpointList
from bitlathe.app.window.widgets.form import Form
from bitlathe.app.window.widgets.host_picker import HostPicker
from bitlathe.app.window.widgets.notices import Banner, Busy, FindingList, with_code, with_icon
from bitlathe.app.window.widgets.picker import ModelPicker
from bitlathe.app.window.widgets.readouts import CommandLine, FigureBox, Table, text_view
from bitlathe.core.engines.registry import DEFAULT_ENGINE, engine_for
from bitlathe.core.findings import by_severity
from bitlathe.core.report.kernels import KERNEL_HEADINGS
from bitlathe.core.report.settings import value_label
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.report.wording import serve_heading
from bitlathe.core.settings import Job, Target, on_page
from bitlathe.core.system.disk import describe_bytes

SETTLE_MS = 300
SERVER = on_page("server")
HOW = (
    "A repair splits groups or pads with zeros. It needs no calibration, changes no output, "
    "and leaves the checkpoint itself as it is."
)
MENDS = (
    ("good", "Groups that do not divide among the GPUs", "They are split, and each part repeats its group's scale."),
    ("good", "Widths that no fast kernel takes", "MLPs and experts are padded with zeros."),
    ("good", "Faults in its files", "Wrong skip lists, missing settings, stale indexes and misnamed tensors."),
    ("error", "Columns that really are reordered", "Splitting such groups would need new scales."),
    ("error", "A TP size that does not divide the heads", "The check lists those that do."),
    ("error", "A format that the engine has no kernel for", "Quantize the original model again."),
)


class RepairPage(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Repair", "For a quantized checkpoint made by any tool.")
        self.job = Job.model_construct(model="", output=Path())
        self.audit: Audited | None = None  # of the checkpoint, or of its copy once that is made
        self.outcome = RunSummary()
        self._output_is_chosen = False
        self._made: set[Path] = set()  # copies on a host, which this machine cannot see
        self.auditing, self.repairing = Task(self), Task(self)
        self.auditing.answered.connect(self._audited)
        self.repairing.answered.connect(lambda event: self.outcome.add(event))
        self.repairing.finished.connect(self._check)
        self._settle = QTimer(self, singleShot=True, interval=SETTLE_MS)
        self._settle.timeout.connect(self._check)
        self.picker = ModelPicker("Checkpoint", "Check", self.choose)
        self.host = HostPicker(session)
        self._host = session.draft.host  # where the checkpoint lies, and its copy goes
        self.form, self.output = Form(*SERVER), Form("output")
        self.form.add_first("Run on", self.host)
        self.form.set_automatic("engine", DEFAULT_ENGINE.title)
        self.form.edited.connect(self._edit)
        self.output.edited.connect(self._edit)
        self.verdict, self.serve = Banner(), CommandLine("Serve it")
        self.figures = {name: FigureBox(name) for name in ("Family", "Format", "Size", "Loads at TP")}
        self.findings = FindingList("Every tensor is in place, and every layer gets a fast kernel.", allow=self._allow)
        figures = card(row(*((figure, 1) for figure in self.figures.values())))
        self._destination = card(self.output, self.serve)
        self.estimates = Table("What each TP size needs", ("TP", "Size", "What a repair does"), numbers=(0, 1), wide=2)
        self.estimates.setTextElideMode(Qt.TextElideMode.ElideRight)
        self.estimates.itemActivated.connect(self._choose_tp)
        self.estimates.itemClicked.connect(self._choose_tp)
        self.layers = Table("Layers and their kernels", KERNEL_HEADINGS)
        self.settings = text_view("How it says that it is quantized", fixed=True)
        layers = card((self.layers, 1), title="Layers and their kernels")
        settings = card((self.settings, 1), title="How it says that it is quantized")
        self._layers = panel(row((layers, 1), (settings, 1), spacing=12))
        findings = card((self.findings, 1), title="Findings")
        estimates = card((self.estimates, 1), title="At each TP size")
        middle = row((findings, 1), (estimates, 1), spacing=12)
        self._found = panel(column(figures, (middle, 1), (self._layers, 1), self._destination, spacing=12))
        self.checkpoints = CheckpointList(session, self.choose)
        self._nothing = card((self.checkpoints, 1), title="Quantized checkpoints at hand")
        self._mends = _what_it_mends()
        self._server = card(self.form, rule(), paragraph(HOW, "muted"), STRETCH, title="Server", width=316)
        busy = Busy(self.auditing, "Checking…"), Busy(self.repairing, "Repairing…")
        answer = column(*busy, self.verdict, (self._found, 1), (self._nothing, 1), self._mends, spacing=12)
        body = row(self._server, (answer, 1), spacing=12)
        self.lay_out(column(self.picker, (body, 1), spacing=12))
        self.start = button("Repair", self._repair, "primary")
        self.start.setMinimumWidth(110)
        self.add_buttons(self.start)
        self.watch(self.auditing.changed, self.repairing.changed)

    @property
    def _target(self) -> Target:
        return Target.checked(**self.job.model_dump(include={*SERVER, "allow"}))

    @property
    def _estimate(self) -> RepairEstimate | None:
        estimates = self.audit.estimates if self.audit else ()
        return next((each for each in estimates if each.tp == self.job.tp), None)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()

    def _arrange(self) -> None:
        roomy = self.height() >= ROOMY_HEIGHT
        self._layers.setVisible(roomy)
        self._mends.setVisible(roomy or not self.job.model)

    def totals(self) -> Totals:
        if self.audit is None:
            return Totals()
        size = self.audit.size_bytes if self.outcome.finished else self._estimate and self._estimate.size_bytes
        findings = by_severity(self.audit.findings)
        return Totals(
            size=describe_bytes(size) if size else "",
            findings=findings,
            findings_at="repair",
        )

    def choose(self, checkpoint: str) -> None:
        if not self.repairing.busy:
            self.audit, self.job = None, self.job.model_copy(update={"allow": ()})
            self._edit("model", located(checkpoint, self._host))

    def refresh(self) -> None:
        draft = self.session.draft
        if draft.host != self._host and not self.repairing.busy:
            self._host, self._output_is_chosen = draft.host, False
            self.choose(self.job.model)
        finished, audit = self.outcome.finished, self.audit
        if not self.job.model and draft.quantized:
            self.choose(draft.job.model)
        self.picker.show_model(self.job.model, self._host)
        for part in (self.picker, self._server, self.output):
            part.setEnabled(not self.repairing.busy)
        self.form.show_values(self.job)
        self.output.show_values(self.job)
        self._found.setVisible(audit is not None)
        self._nothing.setVisible(audit is None and finished is None)
        self.checkpoints.refresh()
        self._arrange()
        self.output.setVisible(finished is None)
        self.serve.setVisible(finished is not None)
        settled = not (self.auditing.busy or self.repairing.busy or self._settle.isActive())
        repairable = self._estimate is not None and not self._estimate.refusal
        self.start.setEnabled(repairable and settled and finished is None)
        self._judge(settled)
        if audit:
            self._describe(audit)

    def _judge(self, settled: bool) -> None:
        engine = engine_for(self.audit.format if self.audit else self.job.format, self.job.engine)
        place = f"in {engine.title} at TP {self.job.tp}"
        if finished := self.outcome.finished:
            loads = {True: "loads", None: "is not known to load", False: "does not load"}[finished.loads]
            tone = "good" if finished.loads else "warning"
            self.verdict.say(tone, f"Repaired. The copy {loads} {place}.", " ".join(finished.checks))
            self.serve.set(finished.serve_command, serve_heading(finished))
        elif failure := self.auditing.failure or self.repairing.failure:
            title = "It cannot be checked" if self.auditing.failure else "Not repaired"
            self.verdict.say("error", title, failure.message)
        elif self.audit is None or self._estimate is None or not settled:
            self.verdict.hide()
        elif self.audit.fits is False and self.job.tp in self.audit.tp_sizes:
            self.verdict.say("error", f"It does not fit {place}.", "No repair makes it smaller.")
        elif self.audit.loads is None:
            self.verdict.say("warning", f"It is not known to load {place}.", "Nothing that was checked stops it.")
        elif self.audit.loads:
            offer = _offer(self._estimate, self.audit) if self._estimate.steps else ""
            self.verdict.say("good", f"It loads {place} as it is.", offer)
        else:
            self.verdict.say("error", f"It does not load {place}.", _offer(self._estimate, self.audit))

    def _describe(self, audit: Audited) -> None:
        figures, size = self.figures, audit.group_size
        group = "" if size is None else f", group {size}" if size > 0 else ", one group a row"
        figures["Family"].set(audit.family)
        figures["Format"].set(value_label("format", audit.format), f"{audit.bits} bits{group}" if audit.bits else "")
        finished = self.outcome.finished
        before = f"from {describe_bytes(finished.source_bytes)}" if finished else ""
        figures["Size"].set(describe_bytes(audit.size_bytes), before)
        tp_sizes = ", ".join(map(str, audit.tp_sizes[:6])) or "None"
        whose = "the repaired copy" if finished else "as it is"
        figures["Loads at TP"].set(tp_sizes, "not known for sure" if audit.loads is None else whose)
        self.layers.set_rows(audit.layers)
        settings = json.dumps(audit.settings, indent=2)[:LONGEST_CONFIG]
        if settings != self.settings.toPlainText():
            self.settings.setPlainText(settings)
        self.findings.set(by_severity(audit.findings))
        rows = (_estimate_row(each, each.tp in audit.tp_sizes) for each in audit.estimates)
        for item, each in zip(self.estimates.set_rows(rows), audit.estimates, strict=True):
            item.setSelected(each.tp == self.job.tp)

    def _allow(self, code: str, checked: bool) -> None:
        if not self.repairing.busy:
            self._edit("allow", with_code(self.job.allow, code, checked))

    def _choose_tp(self, item: QTreeWidgetItem) -> None:
        if int(item.text(0)) != self.job.tp and not self.repairing.busy:
            QTimer.singleShot(0, self, partial(self._edit, "tp", int(item.text(0))))  # which replaces the item

    def _edit(self, name: str, value: object) -> None:
        self.job = self.job.model_copy(update={name: value})
        self._output_is_chosen |= name == "output"
        if name == "output" or not self.job.model:
            return
        if not self._output_is_chosen:
            parent = HOST_EXPORTS if self._host else self.session.folders.exports
            taken = self.session.taken_folders() | self._made
            output = unused_folder(parent, f"{model_name(self.job.model)}-tp{self.job.tp}", taken, self._host)
            self.job = self.job.model_copy(update={"output": output})
        if self.outcome.finished:
            self.audit = None
        self.outcome = RunSummary()
        self._settle.start()
        self.auditing.cancel()
        self.repairing.cancel()

    def _check(self) -> None:
        checkpoint = self.job.model
        if self.outcome.finished:
            checkpoint, self.audit = self.outcome.finished.output, None
            self._made |= {self.job.output} if self._host else set()
        with dialogs.refusals_shown(self, "It cannot be checked."):
            self.auditing.start(AuditCheckpoint(checkpoint=checkpoint, target=self._target), self._host)

    def _audited(self, audit: Audited) -> None:
        self.audit = audit

    def _repair(self) -> None:
        self.setFocus()  # or it would pass from the disabled button to the rail
        self.outcome = RunSummary()
        with dialogs.refusals_shown(self, "It cannot be repaired."):
            output = self.job.output if self._host else absolute(self.job.output)
            request = Repair(checkpoint=self.job.model, output=output, target=self._target)
            self.repairing.start(request, self._host)


def _what_it_mends() -> QWidget:
    lists = []
    for tone, heading in (("good", "A repair mends"), ("error", "It cannot mend")):
        entries = [
            with_icon(tone, panel(column(paragraph(title), paragraph(words, "caption"), spacing=0)))
            for kind, title, words in MENDS
            if kind == tone
        ]
        lists.append(column(label(heading, "heading"), *entries, STRETCH, spacing=6))
    return card(row(*((each, 1) for each in lists)))


def _offer(estimate: RepairEstimate, audit: Audited) -> str:
    if estimate.refusal:
        return estimate.refusal
    growth = estimate.size_bytes / max(audit.size_bytes, 1) - 1
    cost = f"The copy takes about {describe_bytes(estimate.size_bytes)} ({growth:+.1%})."
    return f"A repair will {'; '.join(estimate.steps)}. {cost}"


def _estimate_row(estimate: RepairEstimate, loads: bool) -> tuple[str, str, str]:
    what = "; ".join(estimate.steps) or ("none is needed" if loads else "none can make it load")
    size = describe_bytes(estimate.size_bytes) if estimate.size_bytes else ""
    return str(estimate.tp), size, what[0].upper() + what[1:]
