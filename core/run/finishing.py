"""What a run says about its export: the card, the last event, and notes for its publisher."""

from collections.abc import Iterator, Sequence

from bitlathe.core.checkpoint.credits import Credit, credits_of
from bitlathe.core.checkpoint.files.gguf_files import find_gguf
from bitlathe.core.checkpoint.side_findings import left_out
from bitlathe.core.evaluation.assessment import Assessment
from bitlathe.core.events import Finding, Finished, Scores
from bitlathe.core.exports.card import write_model_card
from bitlathe.core.findings import cautions, errors_among
from bitlathe.core.project.privacy import public
from bitlathe.core.project.workfolder import WorkFolder
from bitlathe.core.report.verdict import card_section
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.settings import Job
from bitlathe.core.system.upload import upload_line


def made_from(prepared: Prepared) -> list[Credit]:
    """All that the card, the report and the log credit, the model first."""
    adapter = prepared.checkpoint.adapter
    return credits_of(prepared.checkpoint.folder, adapter.folder if adapter else None)


def publishing_findings(prepared: Prepared) -> Iterator[Finding]:
    yield from left_out(prepared.checkpoint.folder)


def finish(
    job: Job, prepared: Prepared, work: WorkFolder, assessment: Assessment, seconds: float, findings: Sequence[Finding]
) -> Finished:
    codes = {event.code for event in work.finished_events() if isinstance(event, Finding)}
    overflows = "float16-overflow" in codes
    container = prepared.plan.scheme.container
    weights = sorted(work.outgoing.glob(f"*{container.joined_suffix or '.safetensors'}"))
    served, projector = job.output, None
    if container.joined_suffix:
        model = find_gguf(work.outgoing)
        served = job.output / model.name
        projector = next((job.output / path.name for path in weights if path != model), None)
    dtype = "bfloat16" if overflows and not container.joined_suffix else None
    command = prepared.plan.serve_command(served, dtype, projector)
    finished = Finished(
        output=str(job.output),
        seconds=seconds,
        source_bytes=prepared.checkpoint.size_bytes,
        size_bytes=sum(path.stat().st_size for path in weights),
        quantized_share=prepared.plan.quantized_share,
        scores=assessment.scores,
        checks=_checks(prepared, assessment.scores),
        serve_command=command,
        other_commands=prepared.plan.engine.other_commands(served),
        upload_command="" if errors_among(findings) else upload_line(job.output),
        assessments=assessment.texts,
        tasks=assessment.tasks,
        verdict=assessment.verdict,
        loads=prepared.plan.verdict,
        cautions=cautions(findings),
        takes_pictures=prepared.plan.source.takes_pictures and bool(projector or not container.joined_suffix),
    )
    published = public(finished)
    verdict = card_section(published)
    write_model_card(work.outgoing, prepared.plan, job, published, findings, made_from(prepared), verdict)
    return finished


def _checks(prepared: Prepared, scores: Scores | None) -> tuple[str, ...]:
    plan, checks = prepared.plan, []
    if plan.loads:
        size = "" if plan.scheme.container.joined_suffix else f" at TP {plan.target.tp}"
        checks.append(f"Every layer meets the rules of {plan.engine.name}{size} (no server was started).")
    checks.append("Every source weight and every quantized layer is finite.")
    if scores:
        tokens = f"{scores.tokens:,} held-out tokens"
        checks.append(f"The export was read back from disk and scored on {tokens}.")
    return tuple(checks)
