"""The model card: what was done, what was measured, and what loads the result.

A card is published. It is made of our own sentences, numbers, Hub ids and the source's licence, and of nothing else.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bitlathe.core import __version__
from bitlathe.core.calibration import extended
from bitlathe.core.checkpoint.credits import Credit
from bitlathe.core.checkpoint.files.model_card import CARD, card_text
from bitlathe.core.engines.units import Place
from bitlathe.core.events import Finding, Finished
from bitlathe.core.exports.front_matter import front_matter, repair_front_matter
from bitlathe.core.finding_kinds import KINDS
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.transformers_loader import TRIED_WITH, TransformersVerdict, loading_in_transformers
from bitlathe.core.settings import Job
from bitlathe.core.system.disk import write_atomically
from bitlathe.core.system.locations import DATASET_PRESETS, EXTENDED, STARTER
from bitlathe.core.system.text import printable

_OPENING = re.compile(r"\A((?:\s*---\s*\n(?s:.*?)^---[^\n]*)?(?:\s*# .*)?)", re.MULTILINE)  # front matter and title
_VERDICTS = {
    True: "it meets the rules for loading. No server was started on these files.",
    None: "**not known to load.** Nothing that was checked stops it, but not all could be checked.",
    False: "**not expected to load.**",
}
_LOADINGS = {
    "right": "loaded small exports of this kind rightly, on a CPU.",
    "untried": "was not tried on this kind of export. If it reports missing weights, its results are wrong.",
    "raises": "fails with an error, as {reason}.",
    "stopped": "**would load wrong weights**, as {reason}. A key in `quantization_config` makes it raise instead.",
}


def write_model_card(
    folder: Path,
    plan: Plan,
    job: Job,
    finished: Finished,
    findings: Sequence[Finding],
    made_from: Sequence[Credit],
    verdict: str = "",
) -> None:
    """`finished` is the event as it is published.

    `made_from` is the model, and then whatever was merged into it. `verdict` is a whole section.
    """
    model = made_from[0]
    name = _code(model.hub_id) if model.hub_id else f"A {plan.source.family.title} model"
    merged = " with a LoRA adapter" if len(made_from) > 1 else ""
    conversion = plan.source.conversion
    loading = loading_in_transformers(plan.architecture, plan.schemes)
    server = plan.engine.title if plan.engine.without_tp else f"{plan.engine.title} at tensor-parallel size {job.tp}"
    format_name = " ".join(filter(None, (plan.scheme.format.name, plan.quant)))
    is_joined = bool(plan.scheme.container.joined_suffix)
    sections = [
        front_matter(plan, made_from, folder),
        f"# {name}{merged}, quantized as {format_name}",
        f"Made by bitlathe {__version__}. The source model's licence applies.",
        "\n".join(map(_credit_line, made_from)),
        verdict,
        _warnings(finished, findings, conversion.note if conversion else ""),
        "## Serving",
        _loaders(server, finished, None if is_joined else loading),
        plan.engine.card_note or "`bitlathe check` lists the other sizes and servers.",
        "In this folder:",
        _indented(finished.serve_command),
        *(f"{heading}:\n\n{_indented(command)}" for heading, command in finished.other_commands),
        *(finding.message for finding in findings if finding.code in ("ollama-template", "ollama-text-only")),
        "## Settings",
        _table(("Setting", "Value"), _settings(plan, job)),
        "## Quality",
        _quality(finished),
    ]
    _write(folder, sections)


def write_repair_card(
    folder: Path,
    source: Credit,
    steps: Sequence[str],
    finished: Finished,
    findings: Sequence[Finding],
    server: str,
    loading: TransformersVerdict,
) -> None:
    """A Hub card is public, and is quoted whole. A local one gives only its licence and base."""
    start, rest = repair_front_matter(source, folder), ""
    if source.hub_id and source.has_readable_card:
        start, rest = _OPENING.split(card_text(source.folder), maxsplit=1)[1:]
    if loading.outcome == "right":  # only our own layouts and configs were tried
        loading = TransformersVerdict("untried")
    sections = [
        start.strip(),
        f"## Repaired by bitlathe {__version__}",
        _credit_line(source),
        "Every weight decodes to the same value as before. The changes were to:",
        "\n".join(f"- {step}" for step in steps or ["copy it"]),
        _warnings(finished, findings),
        "## Serving",
        _loaders(server, finished, loading),
        "In this folder:",
        _indented(finished.serve_command),
    ]
    if rest.strip():  # last, as it may say how to serve the original
        sections += ["## The original's card", "What follows describes the checkpoint before this repair.", rest]
    _write(folder, sections)


def _write(folder: Path, sections: list[str]) -> None:
    write_atomically(folder / CARD, printable("\n\n".join(filter(None, sections))) + "\n")


def _indented(command: str) -> str:
    return "\n".join(f"    {line}" for line in command.split("\n"))


def _credit_line(credit: Credit) -> str:
    line = f"- {credit.role}: "
    line += f"{_code(credit.hub_id)} at commit `{credit.commit}`" if credit.hub_id else "from a local folder"
    licences = credit.licence_names("license_name") or credit.licence_names("license")
    if licences:
        line += f", under the licence {', '.join(map(_code, licences))}"
    return line


def _warnings(finished: Finished, findings: Sequence[Finding], conversion: str = "") -> str:
    """A finding goes by its code and its title, as its message may quote a path or a row."""
    lines = [conversion, *finished.cautions]
    for finding in findings:
        if finding.code in KINDS and (finding.allowed or finding.severity == "error"):
            how = f"Made with `--allow {finding.code}`" if finding.allowed else f"It ended with `{finding.code}`"
            lines.append(f"{how}: {KINDS[finding.code].title}.")
    items = [f"- {line}" for line in dict.fromkeys(lines) if line]
    return "## Warnings\n\n" + "\n".join(items) if items else ""


def _loaders(server: str, finished: Finished, loading: TransformersVerdict | None) -> str:
    lines = [f"- {server}: {_VERDICTS[finished.loads]}"]
    if loading:
        lines.append(f"- transformers {TRIED_WITH} {_LOADINGS[loading.outcome].format(reason=loading.reason)}")
    return "\n".join(lines)


def _calibration(job: Job) -> str:
    """Only the texts that bitlathe itself names are named."""
    kinds = []
    for source in job.calibration or (STARTER,):
        if source == STARTER:
            kinds.append("bitlathe's starter text")
        elif source == EXTENDED:
            kinds += ["bitlathe's starter text", *(_code(file.repository) for file in extended.FILES)]
        else:
            kinds.append(_code(source) if source in DATASET_PRESETS else "the maker's own choice of data")
    order = f"seed {job.seed}" if job.shuffle else "in order"
    return f"{', '.join(dict.fromkeys(kinds))}; up to {job.sample_count} samples of {job.seq_len} tokens, {order}"


def _settings(plan: Plan, job: Job) -> dict[str, str]:
    rows: dict[str, str] = {"Format": plan.scheme.format.name, "Method": plan.recipe.method.name}
    rows |= plan.scheme.format.card_rows(
        plan.scheme, plan.recipe.attention_scheme, plan.head_bits, plan.quantization_config
    )
    if job.kv_cache != "auto":
        rows["KV cache"] = "FP8, with calibrated scales"
    if plan.recipe.calibrated:
        rows["Calibration"] = _calibration(job)
    rows["Parameters quantized"] = f"{plan.quantized_share:.1%}"
    for key, width in plan.config_changes.items():
        rows[f"Zero-padded `{key}`"] = f"{plan.source.config[key]} to {width}"
    if plan.tower_file:
        rows["Vision tower"] = "Unquantized, in the `mmproj` file"
    if plan.scheme.container.joined_suffix:  # each tensor names its own type
        return rows
    if plan.eight_bit:
        rows["In 8 bit"] = _unit_names(plan.eight_bit)
    if plan.kept:
        rows["Left in 16 bit"] = _unit_names(plan.kept)
    return rows


def _unit_names(places: Iterable[Place]) -> str:
    names = sorted({f"`{unit}`" for _, unit in places})
    return f"{', '.join(names)} (see config.json)"


def _quality(finished: Finished) -> str:
    scores = finished.scores
    if scores is None:
        return "Not measured. `bitlathe eval` scores this export against its source."
    rows = {
        "KL divergence from the source, for each token": f"{scores.kl:.4f}",
        "Perplexity": f"{scores.perplexity:.2f}",
        "The source's perplexity": f"{scores.source_perplexity:.2f}",
        "Same top token as the source": f"{scores.top1:.1%}",
    }
    lead = f"Read back from these files and scored on {scores.tokens:,} tokens that calibration did not use."
    if pictured := [each for each in finished.assessments if each.pictures]:
        tokens = sum(each.tokens for each in pictured)
        kl = sum(each.export.kl.value * each.tokens for each in pictured) / tokens
        rows[f"KL divergence on {tokens:,} more tokens, which follow pictures"] = f"{kl:.4f}"
    return f"{lead}\n\n{_table(('Measure', 'Value'), rows)}"


def _table(heads: tuple[str, str], rows: dict[str, str]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [heads, ("---", "---"), *rows.items()])


def _code(text: str) -> str:
    """A user's text as inline code, which can neither end early nor break a table."""
    return "`" + re.sub(r"[`|\s]+", " ", printable(text)) + "`"
