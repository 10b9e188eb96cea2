"""Opening a work folder: what an earlier run left is checked first, and only what is sound stays."""

from collections.abc import Generator
from pathlib import Path

from pydantic import JsonValue

from bitlathe.core import __version__
from bitlathe.core.checkpoint.files.documents import CONFIG
from bitlathe.core.errors import Refused
from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.exports.files import block_shard
from bitlathe.core.planning.measurements import MEASUREMENTS_NAME
from bitlathe.core.project.output import MEASURING_NAME, STAGED_NAME, TUNING_NAME
from bitlathe.core.project.progress import (
    BACKWARD,
    COMPARE,
    MEASURE,
    QUANTIZE,
    STORE_TUNED,
    TUNE,
    WORK_VERSION,
    Inputs,
    Progress,
    cannot_resume,
    load_progress,
)
from bitlathe.core.project.workfolder import WorkFolder, comparison_path, held_out_path, logged_start
from bitlathe.core.run.migration import add_digests, with_stages
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.reading import has_digest
from bitlathe.core.run.streams import saved_paths
from bitlathe.core.settings import FIXED

TOKENS, MODEL_FILE = "the calibration tokens", "the model's "  # among the inputs
NAMED = 5  # changes or files in one message


def open_work(
    prepared: Prepared, folder: Path, fresh: Progress
) -> Generator[Event, None, tuple[WorkFolder, list[Finding]]]:
    """The folder is changed only once the run is known not to be refused."""
    work, findings = WorkFolder(folder, fresh), []
    try:
        saved = load_progress(folder)
        if saved and work.staged.is_dir():
            changed = _changed_inputs(prepared, folder, saved, fresh.inputs)
            yield Phase(name="prepare", detail="checking the finished blocks")
            work.progress = saved.changed(inputs=fresh.inputs, commits=fresh.commits)
            # A large model's files are compared by samples, which can miss a change.
            rereads = saved.blames_model or saved.stamps not in ("", fresh.stamps)
            findings = _drop_unsound(prepared.resuming(saved), work, changed, rereads)
            work.progress = work.progress.changed(version=WORK_VERSION, stamps=fresh.stamps)
        elif saved:
            findings = [_damage(folder, [STAGED_NAME])]
    except Refused as error:
        if not (error.setting == "restart" and prepared.job.restart):
            raise
        message = f"The unfinished run in {folder} could not be resumed, so it starts again."
        findings = [Finding(code="restarted", severity="warning", message=message, setting="restart")]
    if work.progress.digests:
        work.tidy()
    else:
        work.start(fresh)
    return work, findings


def _changed_inputs(prepared: Prepared, folder: Path, saved: Progress, now: Inputs) -> list[str]:
    """The changes that a run can go on after. Any other is refused."""
    added_since = {name: FIXED[name] for name in FIXED if name in now and name not in saved.inputs}
    before = saved.inputs | added_since
    changed = [name for name in before if before[name] != now.get(name)]

    def is_allowed(name: str) -> bool:
        if name == TOKENS:  # another release may draw other samples from the same text
            other_release = (saved.version, saved.release) != (WORK_VERSION, __version__)
            return other_release and _same_text(prepared, folder)
        return saved.blames_model and name.startswith(MODEL_FILE) and name != MODEL_FILE + CONFIG

    refused = [name for name in changed if not is_allowed(name)]
    if refused:
        changes = "; ".join(_change(name, before[name], now.get(name)) for name in refused[:NAMED])
        raise cannot_resume(
            f"{folder} holds an unfinished run with other inputs. Changed: {changes}. "
            "Restore them to resume, or choose another output."
        )
    return changed


def _same_text(prepared: Prepared, folder: Path) -> bool:
    """Files are compared by name, where the log has them, since they may have moved."""
    started = logged_start(folder)
    if started is None:
        return True
    then = [Path(name).name for name in started.job.calibration]
    now = [Path(name).name for name in prepared.job.calibration]
    return then == now and started.job.shuffle == prepared.job.shuffle


def _change(name: str, before: JsonValue, after: JsonValue) -> str:
    values = f" (was {before}, now {after})"
    return name + values if len(values) < 50 else name  # digests tell a reader nothing


def _drop_unsound(prepared: Prepared, work: WorkFolder, changed: list[str], rereads: bool) -> list[Finding]:
    """If it `rereads`, each finished block's source is compared with its digest."""
    findings = []
    if TOKENS in changed:
        message = (
            "This release draws other samples than the one that began the run, or the text has "
            "changed. The run goes on with the hidden states of the samples that it began with."
        )
        findings.append(Finding(code="resumed-samples", severity="warning", message=message))
        work.progress = work.progress.changed(numbers=[])
    if work.progress.version == 1:
        bad = add_digests(prepared, work)
        message = "The release that began this run kept no digests, so only the sizes of its files were checked."
        findings.append(Finding(code="resumed-unchecked", severity="info", message=message))
    else:
        work.finish_replacing()
        bad = work.damaged_files()
    if bad:
        findings.append(_damage(work.path, bad))
    if work.progress.version < 3:
        work.progress = with_stages(work.progress, len(prepared.plan.source.blocks))

    finished = sorted(work.progress.sources)
    stale = _stale_blocks(prepared, work.progress) if rereads else []
    other_weights = bool(stale) or any(name != TOKENS for name in changed)
    if other_weights and prepared.plan.recipe.fitted:  # each layer's bits follow from all layers
        stale = finished
        bad += work.progress.digests
    if other_weights or changed:  # the gradients go through the whole model, for the old samples
        bad += [name for name in work.progress.digests if name.startswith(f"{MEASURING_NAME}/")]
    if other_weights:
        bad += [name for name in work.progress.digests if name.startswith(f"{TUNING_NAME}/")]
        remaining = f"{len(finished) - len(stale)} of {len(finished)}"
        message = f"The model's weights have changed. {remaining} blocks are kept."
        findings.append(Finding(code="source-changed", severity="info", message=message))
    _forget(prepared, work, {work.path / name for name in bad}, stale)
    return findings


def _stale_blocks(prepared: Prepared, progress: Progress) -> list[int]:
    """The first block whose source has changed, and all after it, as they read its output."""
    finished = sorted(progress.sources)
    for place, index in enumerate(finished):
        if not has_digest(prepared, index, progress.sources[index]):
            return finished[place:]
    return []


def _forget(prepared: Prepared, work: WorkFolder, bad: set[Path], stale: list[int]) -> None:
    """Drop the bad files from the progress, with whatever cannot be used without them."""
    progress = work.progress
    recorded = {work.path / name for name in progress.digests}
    states = set(saved_paths(prepared, progress, work.path))
    held_out = held_out_path(work.path, progress.blocks_done)
    measuring = {path for path in recorded if path.parent == work.measuring}
    blocks = {index: {block_shard(work.staged, index), work.events_path(index)} for index in progress.sources}

    lost = {index for index, paths in blocks.items() if index in stale or paths & bad}
    rewinds = bool(states & bad) or any(index < progress.blocks_done for index in lost)
    remeasures = work.staged / MEASUREMENTS_NAME in bad
    tuning = {path for path in recorded if path.parent == work.tuning}
    rewinds |= bool(tuning & bad and progress.stage(STORE_TUNED).done)  # a tuned shard cannot be tuned back
    # The states of a model that is refitted come only from solving its blocks.
    if remeasures or (rewinds and prepared.plan.recipe.method.refits):
        lost, rewinds = set(blocks), True

    gone = bad.union(*(blocks[index] for index in lost))
    restarted = set()  # stages
    if remeasures:
        restarted.add(MEASURE)
    if measuring & bad:
        gone |= measuring
        restarted.add(BACKWARD)
        if not progress.stage(MEASURE).finished:
            restarted.add(MEASURE)
    is_comparing = not progress.stage(COMPARE).finished
    if remeasures or comparison_path(work.path) in bad or (is_comparing and measuring & bad):
        gone |= {comparison_path(work.path), *(path for path in measuring if path.name.startswith(COMPARE))}
        restarted.add(COMPARE)
    if rewinds or tuning & bad:
        gone |= tuning
        restarted |= {TUNE, STORE_TUNED}
    if rewinds and progress.blocks_done:
        gone |= {*states, held_out}
        restarted |= {QUANTIZE, BACKWARD}  # a finished block's gradients have been deleted

    digests = progress.digests
    work.progress = progress.changed(
        digests={name: digests[name] for name in digests if work.path / name not in gone},
        sources={index: each for index, each in progress.sources.items() if index not in lost},
        stages={name: each for name, each in progress.stages.items() if name not in restarted},
        held_out="" if held_out in gone else progress.held_out,
    )


def _damage(folder: Path, names: list[str]) -> Finding:
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    listed = ", ".join(names[:NAMED]) + more
    message = f"Missing or damaged in {folder}: {listed}. That work is done again."
    advice = "If you did not change that folder yourself, check the disk."
    return Finding(code="work-damaged", severity="warning", message=message, advice=advice)
