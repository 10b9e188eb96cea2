"""Figures and events in words, the same in the window and the report."""

import math
import re
from typing import NamedTuple

from bitlathe.core.events import Finding, Finished, Phase, Started
from bitlathe.core.formats.registry import FORMATS
from bitlathe.core.report.settings import value_label
from bitlathe.core.report.summary import Basis, LayerResult, ProjectionCell, RunSummary
from bitlathe.core.system.disk import describe_bytes

PHASES = {
    "download": "Downloading",
    "prepare": "Preparing",
    "measure": "Measuring",
    "quantize": "Quantizing",
    "tune": "Tuning",
    "export": "Writing the export",
    "evaluate": "Scoring the export",
}
SEVERITIES = {"info": "Note", "warning": "Warning", "error": "Problem"}
ERROR_NAMES: dict[Basis, str] = {
    "held-out": "Held-out error",
    "in-sample": "In-sample error",
    "weights": "Weight error",
}
_BASES: dict[Basis, str] = {
    "held-out": "Measured on samples that took no part in calibration.",
    "in-sample": "Measured on the calibration tokens, which flatter a run with few of them. Judge it by KL.",
    "weights": "No text was run, so this is the error of the weights, not of the outputs. Judge it by KL.",
}


class Headline(NamedTuple):
    name: str
    value: str
    note: str
    meaning: str


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def large_count(count: int) -> str:
    for scale, unit in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= scale:
            return f"{count / scale:.3g} {unit}"
    return f"{count:,}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def error_text(error: float) -> str:
    return "NaN" if math.isnan(error) else f"{error:.3g}"


def describe_basis(summary: RunSummary) -> str:
    """What a run's errors were measured on."""
    words = _BASES[summary.basis]
    others = len(summary.layers) - summary.held_out_count
    if summary.held_out_count and others:
        words += f" Left out: {plural(others, 'layer')} that met none of them."
    return words


def error_name(summary: RunSummary, layer: LayerResult) -> str:
    if summary.is_shown(layer):
        return ERROR_NAMES[summary.basis]
    return ERROR_NAMES["in-sample" if layer.tokens else "weights"]


def describe_layer(summary: RunSummary, layer: LayerResult) -> str:
    """A few lines, for hovering."""
    name = error_name(summary, layer)
    lines = [layer.module, f"{name}: {error_text(layer.error)}", f"Plain rounding: {error_text(layer.rtn_error)}"]
    if note := in_sample_note(summary, layer):
        lines.append(note)
    if layer.bits:
        lines.append(f"{layer.bits:.3g} bits")
    if note := kl_note(summary, summary.cells[layer.block, layer.projection]):
        lines.append(note)
    return "\n".join(lines)


def kl_note(summary: RunSummary, cell: ProjectionCell) -> str:
    if not cell.kl:
        return ""
    whose = f"All {len(cell.layers)} experts make" if len(cell.layers) > 1 else "It makes"
    so_far = " so far" if len(summary.blocks) < summary.block_count else ""
    return f"{whose} an estimated {share_text(cell.kl / summary.kl)} of the KL{so_far}."


def share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%" if share >= 1e-5 else "0%"


def in_sample_note(summary: RunSummary, layer: LayerResult) -> str:
    if not summary.is_shown(layer):
        return "It met no held-out token."
    if layer.held_out and layer.tokens:
        return f"On the calibration tokens: {error_text(layer.in_sample_error)}"
    return ""


def layer_headings(summary: RunSummary) -> tuple[str, str, str]:
    return "Layer", ERROR_NAMES[summary.basis], "Plain rounding"


def layer_row(layer: LayerResult) -> tuple[str, str, str]:
    return layer.module, error_text(layer.error), error_text(layer.rtn_error)


def describe_phase(phase: Phase) -> str:
    if phase.name == "download" and phase.total:
        return f"Downloading: {describe_bytes(phase.done)} of {describe_bytes(phase.total)}"
    return PHASES[phase.name] + (f": {phase.detail}" if phase.detail else "")


def describe_start(started: Started) -> str:
    job, form = started.job, FORMATS.get(started.job.format)  # a log may be a newer version's
    usual_mix = form.default_quant if form else None  # its name says more than a group size or a TP size
    parts = (
        started.family,
        f"{value_label('format', job.format)} format",
        (job.size or job.quant or usual_mix) if usual_mix else "",
        f"group {started.group_size}" if started.group_size and not usual_mix else "",
        "" if usual_mix else f"TP {job.tp}",
        f"by {value_label('method', started.method)}",
        f"on {started.device} in {started.dtype}",
    )
    return "  ·  ".join(filter(None, parts))


def severity_word(finding: Finding) -> str:
    """For a terminal. An error comes with its code, which is what --allow takes."""
    if finding.allowed:
        return f"allowed [{finding.code}]"
    return f"error [{finding.code}]" if finding.severity == "error" else finding.severity


def serve_heading(finished: Finished) -> str:
    """What the serve line is offered as. It promises no more than the verdict."""
    if finished.loads is None:
        return "Not known to load. Try it"
    return "Serve it" if finished.loads else "Not expected to load. Try it"


def finding_advice(finding: Finding) -> str:
    """Advice is written for the command line.

    Here fixes are chosen on the Target screen, and Repair is a button.
    """
    advice = re.sub(r"; (--[^()]*|the default)\)", ")", finding.advice)
    return re.sub(r"`bitlathe repair`( with these options)?", "Repair", advice)


def headlines(finished: Finished) -> list[Headline]:
    share = finished.size_bytes / max(finished.source_bytes, 1)
    was = f"{share:.0%} of {describe_bytes(finished.source_bytes)}"
    kl = perplexity = top1 = ("–", "scoring was turned off")
    if scores := finished.scores:
        kl = f"{scores.kl:.4f}", f"on {scores.tokens:,} held-out tokens"
        perplexity = f"{scores.perplexity:,.2f}", f"original: {scores.source_perplexity:,.2f}"
        top1 = f"{scores.top1:.1%}", "same next token"
    return [
        Headline("Size", describe_bytes(finished.size_bytes), was, "The export's weights on disk, and the original's."),
        Headline("KL divergence", *kl, "How far its predictions are from the original's; 0 is identical."),
        Headline("Perplexity", *perplexity, "How surprised it is by held-out text; lower is better."),
        Headline("Top-1 agreement", *top1, "How often it picks the same next token as the original."),
        Headline("Quantized", f"{finished.quantized_share:.1%}", "of the parameters", "The rest stays in 16 bit."),
    ]
