"""What `--eval-data` and `--task` give an export to be scored on, for a run and for `eval` alike."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from bitlathe.core.architecture.heads import KINDS
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.context import context_length
from bitlathe.core.calibration.eval_rows import EvalRows, read_eval_rows
from bitlathe.core.calibration.held_out import row_samples
from bitlathe.core.calibration.picture_samples import PictureSampler, has_pictures
from bitlathe.core.calibration.records import Content
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.adapters.adapter import Adapter
from bitlathe.core.checkpoint.files.documents import GENERATION_CONFIG, read_if_sound
from bitlathe.core.checkpoint.tokenizer.files import tokenizer_files
from bitlathe.core.checkpoint.tokenizer.stops import mended_stops
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.tasks.comparison import unjudged_findings
from bitlathe.core.evaluation.tasks.own import ClassifierTask, OwnTask
from bitlathe.core.evaluation.tasks.task import Spelling, Task
from bitlathe.core.evaluation.windows import ScoringText
from bitlathe.core.events import Finding
from bitlathe.core.network.sample import Sample
from bitlathe.core.settings import Job

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# About how many tokens of one source have their KL taken.
EVAL_DATA_TOKENS = 32768
ANSWERED_TOKENS = 2048  # of its rows with answers, for which being right matters more
RowSampler = Callable[[Iterable[Content], int], list[Sample]]  # from rows, and about how many tokens to take


@dataclass
class OwnData:
    texts: list[ScoringText] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def add(self, name: str, text: ScoringText | None, task: Task | None) -> None:
        if text:
            self.texts.append(text)
        if task:
            self.tasks.append(task)
            self.findings += unjudged_findings(name, task.unjudged)


def answer_stops(
    tokenizer: "PreTrainedTokenizerBase", model: Architecture, folder: Path, adapter: Adapter | None
) -> set[int]:
    """The tokens that end an answer. Both models stop at the original's, which are known before its weights."""
    generation = tokenizer_files(folder, adapter).get(GENERATION_CONFIG, folder / GENERATION_CONFIG)
    tokens = [tokenizer.eos_token_id, *mended_stops(tokenizer, model, folder, adapter)[0]]
    for document in (model.config, model.document, read_if_sound(generation) if generation.is_file() else {}):
        named = document.get("eos_token_id")
        tokens += named if isinstance(named, list) else [named]
    return {token for token in tokens if isinstance(token, int)}


def read_own_data(
    job: Job,
    model: Architecture,
    tokenizer: "PreTrainedTokenizerBase",
    stops: Collection[int],
    used: Collection[int] = (),
    sampler: PictureSampler | None = None,
) -> OwnData:
    """`stops` are the tokens that end an answer, and `used` the fingerprints of the rows that calibration uses.

    With a `sampler`, rows with pictures are scored too, apart from the others.
    """

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    own, spelling, context = OwnData(), Spelling(decode, frozenset(stops)), context_length(model, job)
    seen = 0
    for name in dict.fromkeys(job.eval_data):
        rows = read_eval_rows(name, job, len(tokenizer), used, pictures=sampler is not None)
        encoder = Encoder(tokenizer, rows.counts, job.chat_template)
        plain, pictured = _apart(rows)
        before = len(own.texts) + len(own.tasks)
        task = _own_task(name, plain, model, encoder, spelling, context)
        samples: RowSampler = partial(_text_rows, encoder, context)
        own.add(name, _text(name, rows, bool(task and task.requests), samples), task)
        if sampler:
            task = OwnTask(name, pictured, encoder, spelling, context, sampler) if pictured.questions else None
            is_asked = bool(task and task.requests)  # which names the rows that cannot be shown
            samples = partial(sampler.rows, skip_bad=job.skip_bad_rows or is_asked, setting="eval_data")
            text = _text(name, rows, is_asked, samples)
            own.add(name, text and replace(text, stops=spelling.stops), task)
            own.findings += sampler.findings("eval_data")
        own.findings += _reading_findings(name, rows, job)
        seen += rows.seen
        if len(own.texts) + len(own.tasks) == before and not rows.seen:
            raise Refused(f"{name} is too short to score on. Give other rows, or leave it out.", "eval_data")
    if seen and not (own.texts or own.tasks):
        message = "The text of --eval-data is also among the calibration samples. Give other rows, or leave it out."
        raise Refused(message, "eval_data")
    own.tasks += [_standard_task(name, job, model, tokenizer, spelling) for name in dict.fromkeys(job.task)]
    return own


def _apart(rows: EvalRows) -> tuple[EvalRows, EvalRows]:
    """The questions without pictures, and those with. Unjudged rows go with the first, if it has any questions."""
    plain = [each for each in rows.questions if not each.chat.pictures]
    pictured = [each for each in rows.questions if each.chat.pictures]
    if not pictured:
        return rows, EvalRows()
    if not plain:
        return EvalRows(), rows
    return replace(rows, questions=plain), EvalRows(questions=pictured)


def _own_task(
    name: str, rows: EvalRows, model: Architecture, encoder: Encoder, spelling: Spelling, context: int
) -> Task | None:
    if not (rows.answered or rows.unjudged.count):
        return None
    if model.task == "generate":
        return OwnTask(name, rows, encoder, spelling, context)
    if model.task == "classify" and model.output.labels > 1:
        named = model.document.get("id2label") or {}
        names = [str(named.get(str(number), number)) for number in range(model.output.labels)]
        return ClassifierTask(name, rows, encoder, spelling, context, names)
    return None


def _text_rows(encoder: Encoder, context: int, contents: Iterable[Content], tokens: int) -> list[Sample]:
    return row_samples(filterfalse(has_pictures, contents), encoder, context, tokens)


def _text(name: str, rows: EvalRows, is_asked: bool, samples_of: RowSampler) -> ScoringText | None:
    """The rows whose KL is taken."""
    decides = not is_asked or rows.answerless > rows.answered
    samples = samples_of(rows.without_answers, EVAL_DATA_TOKENS)
    samples += samples_of(rows.with_answers, ANSWERED_TOKENS if is_asked else EVAL_DATA_TOKENS)
    return ScoringText.of("eval-data", samples, name, decides) if samples else None


def _reading_findings(name: str, rows: EvalRows, job: Job) -> Iterator[Finding]:
    if rows.seen:
        message = f"Rows that calibration also uses are not scored: {rows.seen:,} of {name}."
        yield Finding(code="eval-data-unscored", severity="info", message=message, setting="eval_data")
    if rows.answered > job.eval_rows:
        message = f"{name} has {rows.answered:,} rows with an answer. {job.eval_rows:,} of them are drawn at random."
        yield Finding(code="task-rows-drawn", severity="info", message=message, setting="eval_rows")
    if rows.answered >= rows.answerless:  # questions are read by columns of their own
        rows.counts.used_columns.clear()
        rows.counts.likelier_columns.clear()
        rows.counts.template_problem = ""
    for finding in rows.counts.reading_findings(job):
        setting = "eval_data" if finding.setting == "calibration" else finding.setting
        yield finding.model_copy(update={"message": f"In --eval-data: {finding.message}", "setting": setting})


def _standard_task(
    name: str, job: Job, model: Architecture, tokenizer: "PreTrainedTokenizerBase", spelling: Spelling
) -> Task:
    if model.task != "generate":
        raise Refused(f"--task needs a model that writes text, and this is {KINDS[model.task]}. Leave it out.", "task")
    if find_spec("lm_eval") is None:
        raise Refused("--task needs lm-evaluation-harness. In bitlathe's clone, run: pip install '.[tasks]'", "task")
    from bitlathe.core.evaluation.tasks.harness import HarnessTask

    return HarnessTask(name, job.eval_rows, tokenizer, spelling, context_length(model, job))
