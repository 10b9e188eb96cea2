"""Scoring an export that already exists, ours or another tool's."""

from collections.abc import Generator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bitlathe.core.architecture.heads import KINDS
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.context import context_length
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.checkpoint.files.locating import download
from bitlathe.core.checkpoint.opening import open_export
from bitlathe.core.checkpoint.origin import find_origin
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.assessment import Assessment
from bitlathe.core.evaluation.own_data import OwnData, answer_stops, read_own_data
from bitlathe.core.evaluation.scoring import score
from bitlathe.core.evaluation.seeing import attach_tower, picture_sampler
from bitlathe.core.evaluation.windows import check_vocabulary, scoring_windows
from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.settings import Job
from bitlathe.core.system.devices import choose_device, default_threads, fallback_findings, tuned, warm_up
from bitlathe.core.system.failures import explained

SETTINGS = (  # those of a run that `evaluate` takes
    *("eval_data", "task", "eval_rows", "column", "encoding", "chat_template", "skip_bad_rows"),
    *("pictures", "fetch_pictures", "revision", "adapter", "device", "trust_tokenizer_code"),
)


def evaluate(
    export: str,
    reference: str,
    text: Path | None,
    device: str = "auto",
    trust_tokenizer_code: bool = False,
    revision: str | None = None,
    adapter: str | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> Generator[Event, None, Assessment]:
    """Score on `text`, or else on the same tokens as a run.

    `revision` and `adapter` are the reference's. `settings` are a run's, such as `eval_data` and `task`.
    """
    if unknown := sorted(settings.keys() - set(SETTINGS)):
        raise Refused(f"Scoring has no setting {unknown[0]!r}. Its settings: {', '.join(SETTINGS)}.")
    job = Job.checked(model=reference, output=Path(export), encoding=encoding, **settings)
    place = choose_device(device)
    yield from fallback_findings(device)
    warm_up(place)
    quantized = yield from open_export(export)
    origin = yield from find_origin(reference, revision, adapter)
    source = Source((yield from download(origin.model, origin.fetched_at)), origin.adapter)
    yield from (finding for finding in source.findings if finding.setting == "adapter")
    quantized.take_unused_rows(source)
    _check_related(quantized, source.architecture)
    tokenizer = source_tokenizer(source.folder, source.adapter, trust_tokenizer_code)
    guesses: list[Finding] = []
    windows = scoring_windows(text, tokenizer, source.architecture, encoding, guesses.append)
    yield from guesses
    own = OwnData()
    if job.eval_data or job.task:
        yield Phase(name="prepare", detail="reading the rows to score on")
        stops = answer_stops(tokenizer, source.architecture, source.folder, source.adapter)
        encoder = Encoder(tokenizer, RowCounts(), job.chat_template)
        context = context_length(source.architecture, job)
        sampler = picture_sampler(source.architecture, source.folder, source.adapter, encoder, context)
        own = read_own_data(job, source.architecture, tokenizer, stops, sampler=sampler)
        yield from own.findings
    texts = [windows, *own.texts]
    for samples in [text.samples for text in texts] + [task.samples for task in own.tasks]:
        check_vocabulary(source.architecture, samples)
        attach_tower(samples, source, place)
    with explained("try again."), tuned(default_threads()), TemporaryDirectory(prefix="bitlathe-") as scratch:
        return (yield from score([source, quantized], texts, Path(scratch), place, tokenizer.decode, own.tasks))


def _check_related(quantized: Checkpoint, source: Architecture) -> None:
    export = quantized.architecture
    advice = "Give the model that the export was made from as the reference, with its --adapter if it had one."
    if (export.task, export.output.labels) != (source.task, source.output.labels):
        raise Refused(f"The export is {_kind(export)} and the reference is {_kind(source)}. {advice}")
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers")
    for key in sizes if quantized.is_of_family(source) else ("model_type", *sizes):
        ours, theirs = export.config.get(key), source.config.get(key)
        if ours != theirs:
            raise Refused(f"The export's {key} is {ours!r} and the reference's is {theirs!r}. {advice}")


def _kind(model: Architecture) -> str:
    labels = model.output.labels
    return KINDS[model.task] + (f" of {labels} labels" if labels else "")
