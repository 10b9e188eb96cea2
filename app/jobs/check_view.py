"""A plan or an audit, laid out for a terminal. A host prints it too, and sends the text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from bitlathe.app.jobs.messages import Check
from bitlathe.core.engines.gpus import capabilities
from bitlathe.core.events import Finding
from bitlathe.core.findings import allow_options, any_unchecked, errors_among
from bitlathe.core.planning.advice import Advice
from bitlathe.core.planning.fit import NO_ROOM, SPILLS, Fit
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.grid import Cell, PlanGrid
from bitlathe.core.planning.options import export_title, target_words
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.speed import plan_rate
from bitlathe.core.repair.audit import Audit
from bitlathe.core.repair.check import Planned, as_object, examine, findings_of, is_refused, verdict_of
from bitlathe.core.report.advice import (
    OPTION_HEADINGS,
    OPTION_KEY,
    describe_advice,
    describe_rate,
    option_figures,
    orders,
)
from bitlathe.core.report.wording import severity_word
from bitlathe.core.settings import Target, option_words
from bitlathe.core.system.disk import describe_bytes
from bitlathe.core.system.program import shell_line
from bitlathe.core.system.text import printable

if TYPE_CHECKING:
    from bitlathe.core.repair.gguf_check import GgufReport

ADVISED = 3
PIPE_WIDTH = 160  # so that a name is not broken in a log
STYLES = {"error": "red", "warning": "yellow", "info": ""}
SPEED_WORDS = {"fast": "fast", "slow": "SLOWER", "fails": "FAILS"}


def show_check(request: Check) -> bool:
    """Print the answer, and return whether nothing refuses it."""
    model = request.model
    result = examine(model, request.target, request.as_is, request.revision, request.adapter, request.as_source)
    if request.as_json:
        print(json.dumps(as_object(result), indent=2))
    elif isinstance(result, Planned):
        show_plan(request, result)
    elif isinstance(result, Audit):
        show_audit(request, result)
    else:
        show_gguf(result)
    if isinstance(result, Planned):
        return not is_refused(result.plan)
    return not (is_refused(result) if isinstance(result, Audit) else result.is_refused)


def show_plan(request: Check, planned: Planned) -> None:
    console, plan = _console(), planned.plan
    is_fixed = any(fix.applied and fix.kind != "slower-kernel" for fix in plan.fixes)
    fixed = ", with the fix below" if is_fixed else ""
    unknown = f"It meets the rules{fixed}, but is not known to load"
    _conclude(console, plan, {True: f"It will load{fixed}", None: unknown, False: "It will not load"})
    for settings in planned.remedies:
        there = plan.target.model_copy(update=settings)
        cards = there.tp * there.pp
        more = f", on {cards} such GPUs" if cards > plan.target.tp * plan.target.pp else ""
        _line(console, f"This passes{more}: {_command(request, there)}", "bold")
    _show_subject(console, request.model, plan)
    if plan.passes:
        size = describe_bytes(plan.size_bytes)
        _line(console, f"Export: {size}, with {plan.quantized_share:.1%} of the parameters quantized.")
        _show_fit(console, plan.fit)
        if rate := plan_rate(plan):
            _line(console, describe_rate(rate))
        _line(console, f"The run: {planned.estimate}, with the default settings.")
    console.print()
    _show_findings(console, planned.findings)
    if request.layers:
        _show_layers(console, plan)
    if fixes := [fix for fix in plan.fixes if fix.applied or fix in planned.fixes]:
        _table(console, ("", "Fix", "Cost", "Kernels", "Chosen by"), map(_fix_row, fixes))
    if plan.recipe.divisible:
        _show_grid(console, planned.grid, plan)
    _show_advice(console, request, planned.advice, plan)
    if other := planned.without_gpu:
        export = f"{export_title(other.target)} would be {describe_bytes(other.size_bytes)}"
        _line(console, f"For llama.cpp, Ollama or LM Studio, {export}: {_command(request, other.target)}")


def show_audit(request: Check, audit: Audit) -> None:
    console = _console()
    unknown = "Nothing that was checked stops it, but it is not known to load"
    _conclude(console, audit, {True: "It loads", None: unknown, False: "It does not load"})
    other_schemes = ""
    for scheme in dict.fromkeys(audit.schemes.values()):
        if scheme and scheme != audit.scheme:
            other_schemes += f" and {scheme.format.describe(scheme, {})}"
    _show_subject(console, request.model, audit, other_schemes)
    if audit.loads and not audit.unread:
        _show_fit(console, audit.fit)
    if audit.has_weights:
        _line(console, f"Checkpoint: {describe_bytes(audit.size_bytes)}.")
    sizes = ", ".join(map(str, audit.tp_sizes)) or "none"
    unchecked = any_unchecked(audit.findings)
    _line(console, f"TP sizes that {'may load' if unchecked else 'load'}: {sizes}.\n")
    _show_findings(console, findings_of(audit))
    if request.layers:
        _show_layers(console, audit)


def show_gguf(report: "GgufReport") -> None:
    console, model, fit = _console(), report.architecture, report.fit
    unknown = "The file is whole, but it is not known to load"
    sentence = {True: "It loads", None: unknown, False: "It does not load"}[report.loads]
    spills = fit is not None and fit.fits is False
    if spills and report.loads is not False:
        sentence += ", though it does not fit in that memory"
    colour = "red" if report.is_refused else "green" if report.loads and not spills else "yellow"
    _line(console, f"{sentence}.", f"bold {colour}")
    family = f": {model.family.title}, {len(model.blocks)} blocks" if model else ""
    _line(console, f"\n{report.header.path}{family}", "bold")
    size = f"{describe_bytes(report.header.size_bytes)}, {report.bits_per_weight:.2f} bits a weight"
    template = "a chat template" if report.has_chat_template else "no chat template"
    _line(console, f"GGUF {report.quant or 'of no named mix'}; {size}; {template}; for {report.engine.title}")
    if report.projector:
        _line(console, f"With the projector {report.projector.path.name}, of {describe_bytes(report.projector_bytes)}")
    if fit:
        _show_fit(console, fit)
    console.print()
    _show_findings(console, report.findings)
    rows = [(share.name, str(share.tensors), describe_bytes(share.size_bytes)) for share in report.types]
    _table(console, ("Type", "Tensors", "Size"), rows)


def _command(request: Check, target: Target) -> str:
    """The same check, for another target."""
    words = target_words(target)
    for name in ("revision", "adapter", "as_is", "as_source"):
        if value := getattr(request, name):
            words += option_words(name, value)
    words = [*words, "--", request.model] if request.model.startswith("-") else [request.model, *words]
    return shell_line(["bitlathe", "check", *words])


def _console() -> Console:
    """Markup is off, since paths and names are the user's text."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def _line(console: Console, text: str, style: str = "") -> None:
    console.print(printable(text), style=style, soft_wrap=not console.is_terminal)


def _table(console: Console, titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)
    console.print()


def _show_subject(console: Console, model: str, result: Plan | Audit, other_schemes: str = "") -> None:
    architecture, target = result.architecture, result.target
    scheme = result.scheme.format.describe(result.scheme, result.quantization_config) + other_schemes
    if isinstance(result, Plan) and (attention := result.recipe.attention_scheme):
        scheme += f", with attention in {attention.format.name}"
    sms = capabilities(target.gpu, result.engine.support(result.scheme).made_for)
    gpu = f"SM {sms[0]} to {sms[-1]}" if target.gpu == "any" else target.gpu
    if target.gpu == "any" and not result.engine.needs_gpu:
        gpu = "this machine" if result.fit.machine else "any GPU"
    split = "" if target.tp == 1 and not result.engine.needs_gpu else f" at TP {target.tp}"
    spread = f", in {target.pp} stages" if target.pp > 1 else ""
    spread += ", expert parallel" if target.expert_parallel else ""
    _line(console, f"\n{model}: {architecture.family.title}, {len(architecture.blocks)} blocks", "bold")
    _line(console, f"{scheme}; for {result.engine.title}{split}{spread}, on {gpu}")


def _show_layers(console: Console, result: Plan | Audit) -> None:
    prefix = f"{result.architecture.blocks_path}."
    rows = [
        (each.module.removeprefix(prefix), each.shape, SPEED_WORDS[each.speed], each.kernel)
        for each in result.verdicts
        if each.unit
    ]
    if rows:
        _table(console, ("Blocks and layer", "On each GPU", "Verdict", "Kernel"), rows)


def _fix_row(fix: Fix) -> tuple[str, ...]:
    applied = "applied" if fix.applied else ""
    return applied, fix.title, fix.cost, SPEED_WORDS[fix.speed].lower(), fix.options


def _show_grid(console: Console, grid: PlanGrid, plan: Plan) -> None:
    rows = []
    for size in grid.group_sizes:
        name = f"group {size}" if size else plan.scheme.format.name
        rows.append([name, *(_cell_words(grid.cells[size, tp]) for tp in grid.tp_sizes)])
    _table(console, ["", *(f"TP {tp}" for tp in grid.tp_sizes)], rows)


def _show_fit(console: Console, fit: Fit) -> None:
    if fit.memory_bytes is None:
        needs = f"{describe_bytes(fit.weight_bytes)} of weights on each GPU"
        if fit.kv_bytes_per_token:
            needs += f", and {describe_bytes(fit.kv_bytes_per_token)} of KV cache a token"
        _line(console, f"Serving: {needs}. Name a --gpu to learn whether it fits.")
    elif fit.fits:
        _line(console, f"Serving, by an estimate: {fit}")
    elif fit.fits is None:
        _line(console, f"Whether it fits is not known. By an estimate that leaves a part out: {fit}")


def _show_advice(console: Console, request: Check, advice: Advice, plan: Plan) -> None:
    if plan.fit.memory_bytes is None or not (advice.options or plan.engine.serves(plan.source)):
        return
    _line(console, describe_advice(advice, plan.target), "bold")
    lists = {name: options[:ADVISED] for name, options in orders(advice).items()}
    if not plan.recipe.divisible:  # its exports differ only in size, so one order tells all
        lists = {"Closest": advice.closest}
    rows = []
    for name, options in (lists | {"Other engines": advice.others}).items():
        for place, option in enumerate(options):
            chosen_by = option.options + (f" ({option.copies} copies)" if option.copies > 1 else "")
            rows.append(("" if place else name, chosen_by, *option_figures(option)))
    if rows:
        _table(console, ("", "Chosen by", *OPTION_HEADINGS), rows)
        _line(console, OPTION_KEY)
        _line(console, f"A row's options replace your own, as in: {_command(request, advice.closest[0].target)}")


def _cell_words(cell: Cell) -> str:
    if cell.too_large:
        return "too large"
    words = {"slow": "slower"}.get(cell.status, cell.status)
    if fix := cell.applied:
        words = f"fix {fix.extra_share:+.1%}" + (", slower" if fix.speed == "slow" else "")
    if cell.verified or cell.status == "fails":
        return words
    return "not known" if cell.status == "loads" else f"not known ({words})"


def _show_findings(console: Console, findings: Sequence[Finding]) -> None:
    advised = set()
    for finding in findings:
        module = f"{finding.module}: " if finding.module else ""
        _line(console, f"{severity_word(finding)}: {module}{finding.message}", STYLES[finding.severity])
        if finding.advice and finding.advice not in advised:
            _line(console, f"  {finding.advice}")
            advised.add(finding.advice)
    if findings:
        console.print()


def _conclude(console: Console, result: Plan | Audit, words: Mapping[bool | None, str]) -> None:
    """`words` has a sentence for each verdict."""
    findings, verdict = findings_of(result), verdict_of(result)
    sentence = words[verdict]
    codes = {finding.code for finding in findings}
    if result.loads and NO_ROOM in codes:
        sentence = "It will not fit on these GPUs"
    elif verdict is not False and SPILLS in codes:
        sentence += f", though it does not fit {'in this memory' if result.fit.machine else 'on these GPUs'}"
    elif verdict and any(each.speed == "slow" for each in result.verdicts):
        sentence += ", partly on a slower kernel"
    errors = errors_among(findings)
    if errors and verdict is not False:
        sentence += ", but it is refused for the error below. "
        sentence += f"To go on all the same, add {allow_options(errors)}"
    colour = "red" if errors else "green" if verdict and SPILLS not in codes else "yellow"
    _line(console, f"{sentence}.", f"bold {colour}")
