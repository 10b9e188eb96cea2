"""Review: what will happen, what it needs, and what stands in the way."""

from pathlib import Path
from statistics import median

from PySide6.QtGui import QResizeEvent, QShowEvent
from PySide6.QtWidgets import QCheckBox, QWidget

from bitlathe.app.jobs.messages import Run
from bitlathe.app.window.pages.page import ROOMY_HEIGHT, SetupPage
from bitlathe.app.window.state.draft import OWN_RUN
from bitlathe.app.window.state.naming import located
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.threads.task import Task
from bitlathe.app.window.widgets import dialogs
from bitlathe.app.window.widgets.basics import STRETCH, button, card, column, panel, paragraph, row, set_tone
from bitlathe.app.window.widgets.form import Form
from bitlathe.app.window.widgets.host_picker import HostPicker, describe_machine
from bitlathe.app.window.widgets.notices import Banner, Busy, FindingList, progress_bar, set_share, with_code
from bitlathe.app.window.widgets.overview import Overview
from bitlathe.app.window.widgets.readouts import FigureBox, copy_button
from bitlathe.app.window.widgets.remedy_list import RemedyList
from bitlathe.core.findings import by_severity
from bitlathe.core.project.hosts import on_host
from bitlathe.core.report.settings import quantize_command
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.report.wording import ERROR_NAMES, duration, error_text, plural
from bitlathe.core.settings import Job, on_page
from bitlathe.core.system.disk import describe_bytes

MEMORY = "Memory to quantize"


class ReviewPage(SetupPage):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Review")
        self.verdict = Banner()
        self.figures = {name: FigureBox(name) for name in ("Export size", "Quantized", MEMORY, "Disk needed")}
        self._bars = {name: progress_bar(name) for name in self.figures}
        self.findings = FindingList("Nothing stands in the way, and nothing needed fixing.", session.go, self._allow)
        self.form = Form(*on_page("machine"))
        output = Form(*on_page("output"))
        endings = [Form(name) for name in on_page("ending") if name not in ("eval_data", "allow")]
        ticks = [form for form in endings if form.findChild(QCheckBox)]
        self.scored = Form("eval_data")
        # Shown once it holds a code, as that need not be of a finding in the list.
        self.allowed = Form("allow")
        self.fetching = Form("fetch_pictures")  # Calibration has it too, but not for a method that needs no data
        self._forms = (output, self.scored, self.fetching, self.allowed, *endings, self.form)
        self.host = HostPicker(session)
        self.machine = paragraph("", "caption")
        self.form.add_first("Run on", self.host)
        self.overview = Overview()
        self.browse = button("Browse…", self._browse)
        self.add_scored = button("Add files…", self._add_scored, tip="Rows of your own task, on this machine.")
        self.add_folder = button("Add a folder…", self._add_folder, tip="Such as one of pictures.")
        self.add_hosts = button("On the host…", lambda: self._add_scored(session.draft.host))
        for form in self._forms:
            form.edited.connect(self.edit)
        self.trial = Trial(session)
        gauges = [column(self.figures[name], bar, spacing=6) for name, bar in self._bars.items()]
        figures = card(row(*((gauge, 1) for gauge in gauges), spacing=24))
        destination = card(
            row((output, 1), self.browse, spacing=8),
            row((self.scored, 1), self.add_hosts, self.add_scored, self.add_folder, spacing=8),
            row(*(form for form in endings if form not in ticks), STRETCH, spacing=20),
            row(*ticks, STRETCH, spacing=20),
            self.fetching,
            spacing=7,
        )
        trial = card((self.trial, 1), title="Try one block", width=316, spacing=6)
        side = column(card(self.form, self.machine, width=316), (trial, 1), spacing=12)
        # The field lies below the list, so that a tick stays under the mouse when it appears.
        self.remedies = RemedyList(session)
        listed = card((self.findings, 1), self.remedies, self.allowed, title="Findings")
        findings = column(destination, (listed, 1), spacing=12)
        middle = row((findings, 1), side, spacing=12)
        self.lay_out(column(self.verdict, figures, (middle, 1), (self.overview, 1), spacing=12), self.no_model())
        self.copy = copy_button("Copy command", self._command, "The same run, for a terminal.")
        self.queue = button("Add to queue", self._enqueue, tip="Run it later, from the Runs screen.")
        self.start = button("Start", self._start, "primary")
        self.start.setMinimumWidth(110)
        self.add_buttons(self.copy, self.queue, self.start)
        self.watch(self.trial.task.changed, session.preview.task.changed, session.scoring.task.changed)
        self.watch(session.gpu_search.changed, session.remedies.ready)

    def showEvent(self, event: QShowEvent) -> None:
        """The data, the output folder and the free space may all have changed."""
        self.session.check_data(again=True)
        self.session.survey.ask_again()
        self.session.update()
        super().showEvent(event)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._show_overview()

    def edit(self, name: str, value: object) -> None:
        if name == "eval_data" and isinstance(value, tuple):
            known = self.session.draft.job.eval_data
            value = tuple(dict.fromkeys(each if each in known else located(each) for each in value))
        super().edit(name, value)

    def refresh(self) -> None:
        self.session.check_data()
        draft = self.session.draft
        job = draft.job
        recipe = draft.recipe
        plan = draft.plan
        estimate = draft.estimate
        self.copy.setEnabled(self.has_model())
        for each in (self.start, self.queue):
            each.setEnabled(draft.can_run)
        samples = f"{plural(draft.sample_count, 'sample')} of up to {job.seq_len:,} tokens"
        data = samples if recipe.calibrated else "no calibration"
        what = f"{recipe.format.title} format  ·  by {recipe.method.title}  ·  {data}"
        self.about.setText(f"{job.model}  ·  {what}" if job.model else "The last look before the run.")
        gpus = [gpu.device for gpu in draft.machine.gpus]
        together = [",".join(gpus)] if len(gpus) > 1 else []
        self.form.set_choices("device", ["auto", "cpu", *gpus, *together])
        self.form.set_shown("measurements", recipe.fitted or job.measurements is not None)
        self.form.set_shown("compare_mixes", recipe.fitted)
        self.form.set_shown("tune", recipe.method.refits)
        is_asked_for = any(finding.setting == "fetch_pictures" for finding in draft.findings)
        self.fetching.set_shown("fetch_pictures", is_asked_for or job.fetch_pictures)
        if is_asked_for:
            self.fetching.reveal("fetch_pictures")
        for form in self._forms:
            form.show_values(job)
        for part in (self.scored, self.add_scored, self.add_folder, self.add_hosts):
            part.setEnabled(job.eval)
        self.allowed.set_shown("allow", bool(job.allow))
        self.add_hosts.setVisible(draft.host is not None)
        self._show_overview()
        self.trial.refresh()
        self.findings.set(by_severity([*self.session.remedies.findings(draft), *self.trial.summary.findings]))
        self.remedies.refresh()
        self.verdict.say(*self._verdict())
        if plan and estimate:
            original = (draft.model and draft.model.weight_bytes) or plan.original_bytes
            there = f" on {draft.host}" if draft.host else ""
            self._show("Export size", plan.size_bytes, original, f"from {describe_bytes(original)}")
            self._show_need(MEMORY, estimate.memory_bytes, draft.free_memory, " on the GPU" if draft.gpu else there)
            self._show_need("Disk needed", estimate.disk_bytes, draft.free_disk, there)
            self.figures["Quantized"].set(f"{plan.quantized_share:.1%}", "of the parameters")
            set_share(self._bars["Quantized"], plan.quantized_share)
        else:
            for name, figure in self.figures.items():
                figure.set()
                set_share(self._bars[name], 0)

    def _show(self, name: str, amount: int, whole: int, note: str) -> None:
        self.figures[name].set(describe_bytes(amount), note)
        set_share(self._bars[name], amount / max(whole, 1))
        set_tone(self._bars[name], "warning" if amount > whole else "")

    def _show_need(self, name: str, needed: int, free: int | None, where: str) -> None:
        if free is None:
            self._show(name, 0, 1, "")
            self.figures[name].set(describe_bytes(needed), "estimate")
        else:
            self._show(name, needed, free, f"estimate, of {describe_bytes(free)} free{where}")

    def _verdict(self) -> tuple[str, str]:
        session, draft = self.session, self.session.draft
        plan, engine = draft.plan, draft.recipe.engine.title
        split = f" at TP {draft.job.tp}" if draft.recipe.divisible else ""
        loads = f"The export will load in {engine}{split}."
        if problems := sum(finding.severity == "error" for finding in draft.findings):
            return "error", f"Not ready: {plural(problems, 'problem')} below must be put right first."
        if draft.own_run:
            return "info", OWN_RUN[draft.own_run.state]
        if not (plan and draft.can_run):
            return "info", f"Planned from the config alone. {loads if plan and plan.verdict else ''}".strip()
        drawing = session.preview.pending and draft.job.calibration and not draft.samples
        if drawing or session.scoring.pending:
            return "info", "Reading your data, to see that the run can…"
        if plan.fit.fits is False:
            return "warning", "Ready, but the export will not fit on the serving GPUs: see below."
        if plan.verdict is False:
            return "warning", f"Ready, as you allow it, but {engine} will not load the export: see below."
        if plan.verdict is None:
            return "warning", f"Ready, but it is not known whether {engine} loads the export: see below."
        if any(finding.allowed for finding in draft.findings):
            return "warning", f"Ready, with what you allow below. {loads}"
        if draft.recipe.calibrated and draft.job.calibration and not draft.previewed:
            return "info", f"{loads} Your data has not been read yet: the run does that first."
        return "good", f"Ready. {loads}"

    def _allow(self, code: str, checked: bool) -> None:
        self.edit("allow", with_code(self.session.draft.job.allow, code, checked))

    def _show_overview(self) -> None:
        plan = self.session.draft.plan
        roomy = self.height() >= ROOMY_HEIGHT
        self.machine.setVisible(roomy)
        self.overview.setVisible(roomy and plan is not None)
        if roomy and plan:
            self.machine.setText(describe_machine(self.session))
            self.overview.set(plan, self.session.draft.job, self._command())

    def _command(self) -> str:
        draft = self.session.draft
        command = quantize_command(draft.job.model_copy(update={"output": draft.output}))
        return command.replace(" quantize ", f" quantize --host {draft.host} ", 1) if draft.host else command

    def _browse(self) -> None:
        """People pick the folder that should hold the export more often than an empty one."""
        if chosen := dialogs.choose_folder(self, "Choose where the export goes", self.session.draft.host):
            self.session.export_into(Path(chosen))

    def _add_scored(self, host: str | None = None) -> None:
        chosen = dialogs.choose_files(self, "Add rows to score on", host)
        added = (on_host(host, path) if host else path for path in chosen)
        self.edit("eval_data", (*self.session.draft.job.eval_data, *added))

    def _add_folder(self) -> None:
        if folder := dialogs.choose_folder(self, "Add a folder to score on"):
            self.edit("eval_data", (*self.session.draft.job.eval_data, folder))

    def _start(self) -> None:
        self.trial.task.cancel()
        with dialogs.refusals_shown(self, "The run cannot start."):
            self.session.start()

    def _enqueue(self) -> None:
        with dialogs.refusals_shown(self, "The run cannot be queued."):
            self.session.enqueue()
            self.session.go("runs")


class Trial(QWidget):
    """Quantizes one block for real, and writes nothing."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._job: Job | None = None
        self._host: str | None = None
        self.summary = RunSummary()
        self.task = Task(self)
        self.task.answered.connect(lambda event: self.summary.add(event))
        self.words = paragraph("", "muted")
        self.figures = [FigureBox(name) for name in ("The whole run", "Peak memory", "Error")]
        time, memory, error = self.figures
        self._measured = panel(column(row((time, 1), (memory, 1)), error, spacing=8))
        self.start = button("Try one block", self._try)
        busy = Busy(self.task, "Starting…")
        self.setLayout(column(self.words, self._measured, STRETCH, busy, self.start, spacing=6))

    def refresh(self) -> None:
        draft = self._session.draft
        tried = self._job and self._job.model_copy(update={"output": draft.job.output})
        if tried and (tried, self._host) != (draft.job, draft.host):
            self._job, self.summary = None, RunSummary()
            self.task.cancel()
        failure, layers = self.task.failure, self.summary.layers
        done = bool(self.summary.blocks and layers)
        about = "Measure time, memory and loss on one real block before the whole run. Nothing is written."
        self.words.setText(in_window_words(failure.message) if failure else about)
        self.words.setVisible(not done)
        self._measured.setVisible(done)
        self.start.setVisible(not self.task.busy)
        has_weights = draft.model is not None and not draft.model.config_only
        self.start.setEnabled(bool(has_weights and draft.plan and draft.plan.passes))
        if done:
            block = self.summary.blocks[-1]
            (time, memory, error) = self.figures
            whole = block.seconds + (block.eta_seconds or 0) + (block.check_seconds or 0)
            time.set(f"≈ {duration(whole)}", f"this block: {duration(block.seconds)}")
            memory.set(describe_bytes(block.memory_bytes), "measured")
            layers = [each for each in layers if self.summary.is_shown(each)]
            ours = median(each.error for each in layers)
            plain = median(each.rtn_error for each in layers)
            error.name.setText(f"Median {ERROR_NAMES[self.summary.basis].lower()}")
            error.set(error_text(ours), f"plain rounding: {error_text(plain)}, in block {block.block}")

    def _try(self) -> None:
        self._job, self.summary = self._session.draft.job, RunSummary()
        self._host = self._session.draft.host
        self.task.start(Run(job=self._job, one_block=True), self._host)
