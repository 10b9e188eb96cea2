"""All the text that a run reads: to calibrate on, to measure errors on, and to score on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse, tee
from pathlib import Path
from typing import TYPE_CHECKING

from bitlathe.core import __version__
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.context import context_length, cut_to_context, too_long
from bitlathe.core.calibration.first_tokens import calibration_sample, first_token_samples
from bitlathe.core.calibration.held_out import held_out_samples, row_samples
from bitlathe.core.calibration.made_up import made_up_samples
from bitlathe.core.calibration.picture_samples import has_pictures
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.samples import DrawnSamples, draw_samples, holds_starter
from bitlathe.core.calibration.starter import general_samples
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.calibration.tuning_text import rows_after, tuning_text
from bitlathe.core.checkpoint.adapters.adapter import Adapter
from bitlathe.core.checkpoint.tokenizer.files import missing_tokenizer, needs_code, no_tokenizer, tokenizer_files
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.checkpoint.tokenizer.stops import mended_stops
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.own_data import answer_stops, read_own_data
from bitlathe.core.evaluation.passages import Decode
from bitlathe.core.evaluation.seeing import picture_sampler
from bitlathe.core.evaluation.tasks.task import Task
from bitlathe.core.evaluation.windows import ScoringText, scoring_windows
from bitlathe.core.events import Finding, Severity
from bitlathe.core.findings import NO_TOKENIZER
from bitlathe.core.methods.catalog import GENERAL_SHARE, SAMPLES_FOR_A_MADE_UP
from bitlathe.core.network.sample import Sample
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.tuning import LENGTH, may_tune, tuning_tokens
from bitlathe.core.project.output import work_folder
from bitlathe.core.project.progress import load_progress
from bitlathe.core.settings import Job
from bitlathe.core.system.locations import EXTENDED, STARTER, is_local
from bitlathe.core.system.text import check_encoding

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

UNUSED_TOKENS = 8192  # about how many are scored of the rows that calibration leaves


@dataclass(frozen=True)
class Texts:
    """Samples are longest first."""

    for_any_method: list[Sample] = field(default_factory=list)  # empty if it needs no data
    for_refit: list[Sample] = field(default_factory=list)
    held_out: list[Sample] = field(default_factory=list)
    tuning: list[Sample] = field(default_factory=list)  # in random order
    scoring: list[ScoringText] = field(default_factory=list)  # general text, then the user's
    tasks: list[Task] = field(default_factory=list)
    decode: Decode = str
    stops: list[int] = field(default_factory=list)  # for the export's generation config

    @cached_property
    def samples(self) -> list[Sample]:
        """The samples that the run is calibrated on."""
        return sorted([*self.for_any_method, *self.for_refit], key=len, reverse=True)

    @property
    def all_samples(self) -> list[Sample]:
        scored = [sample for text in self.scoring for sample in text.samples]
        asked = [sample for task in self.tasks for sample in task.samples]
        return [*self.samples, *self.held_out, *self.tuning, *scored, *asked]


def read_texts(job: Job, model: Architecture, folder: Path, adapter: Adapter | None) -> tuple[Texts, list[Finding]]:
    if job.encoding is not None:
        check_encoding(job.encoding)
    calibrated = Recipe(job).calibrated
    has_text = bool(calibrated or job.calibration or job.eval)
    findings = list(missing_tokenizer(folder, adapter))
    has_code = needs_code(tokenizer_files(folder, adapter)) and not model.conversion
    if has_code and not (has_text or job.trust_tokenizer_code):
        return Texts(), findings  # a mere check of the tokenizer is not worth asking for consent
    try:
        tokenizer = source_tokenizer(folder, adapter, job.trust_tokenizer_code)
    except Refused as error:
        if calibrated or job.eval or (has_code and not job.trust_tokenizer_code):
            raise
        if all(finding.code != NO_TOKENIZER for finding in findings):
            findings.append(no_tokenizer(error))
        return Texts(), findings
    answers = job.eval_data or job.task or model.takes_pictures
    endings = answer_stops(tokenizer, model, folder, adapter) if answers else set()
    texts, about_data = _read_data(job, model, folder, adapter, tokenizer, endings) if has_text else (Texts(), [])
    if _begun_by(job) != __version__:  # a refusal could not change its samples any more
        about_data = [_as_warning(finding) for finding in about_data]
    stops, about_stops = mended_stops(tokenizer, model, folder, adapter)
    return replace(texts, stops=stops), [*findings, *about_data, *about_stops]


def _read_data(
    job: Job,
    model: Architecture,
    folder: Path,
    adapter: Adapter | None,
    tokenizer: "PreTrainedTokenizerBase",
    endings: set[int],
) -> tuple[Texts, list[Finding]]:
    """`endings` are the tokens that end an answer."""
    recipe = Recipe(job)
    calibrated = recipe.calibrated
    longest = context_length(model, job)
    encoder = Encoder(tokenizer, RowCounts(), job.chat_template)
    sampler = picture_sampler(model, folder, adapter, encoder, longest)
    texts = Texts()
    drawn: DrawnSamples | None
    if calibrated:
        job, findings = cut_to_context(job, longest)
        drawn = draw_samples(job, tokenizer, pictures=model.takes_pictures)
        findings += [*drawn.findings, *too_long(drawn.ids, longest)]
        shown = sampler.samples(drawn.with_pictures, job.seq_len, job.skip_bad_rows, "calibration") if sampler else ()
        texts = _calibration_texts(drawn, list(shown), model, tokenizer)
        if recipe.method.refits:
            texts = replace(texts, for_refit=_for_refit(job, drawn, model, encoder))
    else:
        drawn, findings = _draw_only_to_measure(job, tokenizer, model.takes_pictures)
    left, left_again = tee(drawn.unused if drawn else ())
    to_score, to_tune = tee(filterfalse(has_pictures, left))
    unused = row_samples(to_score, encoder, longest, UNUSED_TOKENS)
    with_pictures = []
    if sampler and drawn and drawn.with_pictures:
        if job.eval and not job.eval_data:
            with_pictures = sampler.rows(left_again, UNUSED_TOKENS, skip_bad=True, setting="calibration")
        findings += sampler.findings("calibration")
    texts = replace(texts, held_out=held_out_samples(unused, encoder, min(job.seq_len, longest)))
    used = drawn.used if drawn and calibrated else set()
    if may_tune(recipe) and (tokens := tuning_tokens(sum(map(len, texts.for_any_method)))):
        rows = rows_after(to_tune, to_score)
        tuning = tuning_text(rows, texts.samples, job, encoder, min(LENGTH, job.seq_len), tokens)
        texts, used = replace(texts, tuning=tuning.samples), used | tuning.used
    if not job.eval:
        return texts, findings
    scoring = [scoring_windows(None, tokenizer, model)]
    own = read_own_data(job, model, tokenizer, endings, used, sampler)
    findings += own.findings
    is_users = job.calibration != (EXTENDED,)
    if job.eval_data:
        scoring += own.texts
    elif (unused or with_pictures) and is_users:
        parts = (ScoringText.of("unused-rows", rows, decides=not job.task) for rows in (unused, with_pictures) if rows)
        scoring += [replace(text, stops=frozenset(endings)) for text in parts]
    elif job.calibration and calibrated and is_users:
        message = "Calibration used all of your data, so the export is scored on general text alone."
        advice = "To score it on your own task too, give other rows as --eval-data."
        findings.append(_unscored(message, advice))
    return replace(texts, scoring=scoring, tasks=own.tasks, decode=tokenizer.decode), findings


def _calibration_texts(
    drawn: DrawnSamples, with_pictures: list[Sample], model: Architecture, tokenizer: "PreTrainedTokenizerBase"
) -> Texts:
    """Add first tokens for a mixture of experts."""
    samples = sorted(map(calibration_sample, drawn.ids), key=len, reverse=True)
    if any(block.experts for block in model.blocks):
        samples += first_token_samples(samples, tokenizer, model.config.size("vocab_size"))
    if not (samples or with_pictures):
        raise Refused("None of the rows with pictures can be shown to this model. Give other data.", "calibration")
    return Texts(sorted([*samples, *with_pictures], key=len, reverse=True))


def _for_refit(job: Job, drawn: DrawnSamples, model: Architecture, encoder: Encoder) -> list[Sample]:
    """Starter text beside the user's own. Data that is general already gets random tokens."""
    lengths = sorted(map(len, drawn.ids), reverse=True)
    is_own = job.calibration and not any(map(holds_starter, job.calibration))
    if is_own and _begun_by(job) != "0.1.0":  # whose unfinished runs keep their random tokens
        spared = tuning_tokens(sum(lengths)) if may_tune(Recipe(job)) else 0
        if general := general_samples(encoder, job.seq_len, GENERAL_SHARE * sum(lengths), spared):
            return general
    some = lengths[SAMPLES_FOR_A_MADE_UP - 1 :: SAMPLES_FOR_A_MADE_UP]
    return made_up_samples(some, encoder.tokenizer, model.config.size("vocab_size"))


def _draw_only_to_measure(
    job: Job, tokenizer: "PreTrainedTokenizerBase", pictures: bool
) -> tuple[DrawnSamples | None, list[Finding]]:
    """Draw for a method that needs no data. Only missing data is an error, not flawed data."""
    if not job.calibration:
        return None, []
    try:
        drawn = draw_samples(job.model_copy(update={"samples": 1}), tokenizer, pictures=pictures)
    except Refused as error:
        is_there = all(name == STARTER or is_local(name) for name in job.calibration)
        severity: Severity = "warning" if is_there else "error"
        message = f"{error} Plain rounding needs no calibration data, and can be measured without yours."
        return None, [Finding(code="calibration-unused", severity=severity, message=message, setting="calibration")]
    message = "Plain rounding needs no calibration data, so the data that you named serves only to measure it."
    return drawn, [Finding(code="calibration-unused", severity="info", message=message, setting="calibration")]


def _begun_by(job: Job) -> str:
    """The release that began the run: this one, unless an unfinished run is resumed."""
    try:
        saved = load_progress(work_folder(job.output))
    except Refused:  # opening the work folder says why
        return __version__
    return saved.release if saved and (saved.blocks_done or saved.digests) and not job.restart else __version__


def _as_warning(finding: Finding) -> Finding:
    if finding.severity == "error":
        return finding.model_copy(update={"severity": "warning"})
    return finding


def _unscored(message: str, advice: str = "") -> Finding:
    return Finding(code="eval-data-unscored", severity="info", message=message, advice=advice, setting="eval_data")
