"""A run as the terminal shows it."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from bitlathe.core.events import BlockDone, Event, Finding, Finished, Phase, Started
from bitlathe.core.findings import fail_for_errors
from bitlathe.core.project.log import checked_log, logged
from bitlathe.core.report import quality, verdict
from bitlathe.core.report.pace import time_left
from bitlathe.core.report.summary import LayerResult, RunSummary
from bitlathe.core.report.wording import ERROR_NAMES, layer_headings, layer_row, serve_heading, severity_word
from bitlathe.core.serving.programs import can_start
from bitlathe.core.system.program import assists, shell_line
from bitlathe.core.system.text import in_columns, printable

SHOWN_PER_CODE = 8
WORST_LAYERS = 10
SECONDS_BETWEEN_LINES = 30  # of the scoring's progress, where there is no bar
STYLES = {"info": "cyan", "warning": "yellow", "error": "bold red"}


def follow(events: Iterable[Event], log: Path | None = None, output: Path = Path(), details: bool = False) -> None:
    """Show progress on standard error and the result on standard output, and copy the events to `log`.

    That file must lie outside `output`, the folder that the run writes.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    display = _Display(console, details)
    with ExitStack() as stack:
        if log is not None and not assists():
            events = stack.enter_context(closing(logged(events, checked_log(log, output))))
        if console.is_terminal:
            stack.enter_context(display.bar)
        for event in events:
            display.show(event)
    summary = display.summary
    if summary.finished:
        fail_for_errors(summary.findings, summary.finished.output)


class _Display:
    def __init__(self, console: Console, details: bool = False) -> None:
        self.console, self._details = console, details
        self.summary = RunSummary()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self.bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self.bar.add_task("starting", total=None)
        self._measuring = False
        self._tuning = ""  # its last line, where there is no bar
        self._last_line = time.monotonic()
        self._findings: set[Finding] = set()
        self._counts: Counter[str] = Counter()  # of findings, by code

    def show(self, event: Event) -> None:
        self.summary.add(event)
        match event:
            case Started():
                self.console.print(printable(_heading(event)))
            case Phase():
                self._show_phase(event)
            case Finding() if event not in self._findings:
                self._show_finding(event)
            case BlockDone():
                self.console.print(_block(event, self.summary))
            case Finished():
                self.bar.live.stop()
                print(printable("\n".join(_result_lines(event, self.summary, self._details))))

    def _show_phase(self, phase: Phase) -> None:
        if phase.name == "measure" and not self._measuring:
            self._measuring = True
            self.console.print("Measuring what errors in each layer would cost the whole model.")
        if phase.name == "tune" and phase.detail != self._tuning and not self.console.is_terminal:
            self._tuning = phase.detail
            self.console.print(f"Tuning: {phase.detail}")
        text = f"{phase.name} {phase.detail}"
        if phase.name != "evaluate":
            self._last_line = time.monotonic()
        elif not self.console.is_terminal and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.console.print(printable(f"Scoring: {phase.detail}"))
        if phase.name in ("tune", "evaluate") and time_left(self.summary):
            text += f"  ETA {_eta(self.summary)}"
        total = phase.total or 1
        self.bar.update(self._task, description=printable(text), completed=phase.done, total=total)

    def _show_finding(self, finding: Finding) -> None:
        self._findings.add(finding)
        self._counts[finding.code] += 1
        count = self._counts[finding.code]
        if count <= SHOWN_PER_CODE or finding.severity == "error":
            self.console.print(_finding(finding))
        elif count == SHOWN_PER_CODE + 1:
            self.console.print(
                f"Further findings of the kind {finding.code} are not shown. --events FILE keeps them all."
            )


def _heading(event: Started) -> str:
    group = f", group {event.group_size}" if event.group_size else ""
    workers = f", with {event.workers} workers" if event.workers > 1 else ""
    resumed = f" Resuming after block {event.resumed_blocks}." if event.resumed_blocks else ""
    return (
        f"{event.family}, {event.blocks} blocks, to {event.job.format}{group} for TP {event.job.tp} "
        f"by {event.method}, on {event.device} in {event.dtype}{workers}.{resumed}"
    )


def _finding(event: Finding) -> Text:
    where = f"{event.module}: " if event.module and event.module not in event.message else ""
    return Text.assemble((severity_word(event), STYLES[event.severity]), printable(f": {where}{event}"))


def _block(event: BlockDone, summary: RunSummary) -> str:
    line = f"block {event.block + 1}/{event.blocks}  {event.seconds:.1f} s"
    layers: list[LayerResult] = []
    for projection in summary.projections:
        if cell := summary.cells.get((event.block, projection)):
            layers += filter(summary.is_shown, cell.layers)
    if layers:
        error = median(layer.error for layer in layers)
        rounding = median(layer.rtn_error for layer in layers)
        name = ERROR_NAMES[summary.basis].lower()
        line += f"  median {name} {error:.2e} (plain rounding {rounding:.2e})"
    return f"{line}  ETA {_eta(summary)}"


def _eta(summary: RunSummary) -> str:
    left = time_left(summary)
    if left:
        clock = timedelta(seconds=round(left.seconds))
        return str(clock) if left.whole else f"{clock} and the final check"
    if len(summary.blocks) < summary.block_count:
        return "warming up"
    return "not known for the final check"


def score_lines(scored: verdict.Scored, details: bool) -> Iterator[str]:
    """The figures that follow the verdict."""
    for each in quality.own_first(scored):
        if details:
            yield from quality.terminal_lines(each)
        elif each.text != "general":
            yield quality.terminal_line(each)
    if details and scored.assessments:
        yield " ".join(quality.caveats(scored))


def _layer_lines(summary: RunSummary) -> Iterator[str]:
    rows = [layer_headings(summary), *map(layer_row, summary.worst_layers(WORST_LAYERS))]
    yield "The layers with the largest error:"
    for line in in_columns(rows):
        yield f"  {line}"


def _result_lines(event: Finished, summary: RunSummary, details: bool) -> Iterator[str]:
    yield from verdict.terminal_lines(event, details)
    for caution in event.cautions:
        yield f"Caution: {caution}"
    yield (
        f"Wrote {event.output} in {timedelta(seconds=round(event.seconds))}: "
        f"{decimal(event.source_bytes)} became {decimal(event.size_bytes)}, "
        f"with {event.quantized_share:.1%} of the parameters quantized."
    )
    if event.scores:
        yield f"{event.scores}."
    yield from score_lines(event, details)
    if details and summary.layers:
        yield from _layer_lines(summary)
    for check in event.checks:
        yield f"Checked: {check}"
    yield f"{serve_heading(event)} with: {event.serve_command}"
    for heading, command in event.other_commands:
        yield f"{heading} with: {command}"
    if can_start(event.serve_command):
        export = shell_line([event.output])
        yield f"Or let bitlathe start its server: bitlathe serve {export}"
        yield f"Check that the server agrees: bitlathe verify {export}"
    if event.upload_command:
        yield f"Publish it with: {event.upload_command}"
