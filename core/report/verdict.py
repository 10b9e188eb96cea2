"""The verdict and the right answers in words, the same in the window, the terminal, the report and the card."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from bitlathe.core.events import FlippedRow, Outcome, TaskAssessment, TaskKind, TextAssessment, UnjudgedRow, Verdict
from bitlathe.core.report.wording import plural
from bitlathe.core.system.text import printable

TITLES: dict[Outcome, str] = {
    "as-good": "As good as the original",
    "slightly-worse": "Slightly worse than the original",
    "worse": "Worse than the original",
    "too-few-rows": "Too few rows to tell",
}
TONES: dict[Outcome, str] = {"as-good": "good", "slightly-worse": "warning", "worse": "error", "too-few-rows": "info"}
KINDS: dict[TaskKind, str] = {
    "short-answer": "short answers",
    "number": "numbers",
    "choice": "multiple choice",
    "tool-call": "tool calls",
    "label": "labels",
}
TASK_HEADINGS = ("Task", "Kind", "Rows", "Original right", "Export right", "Lost", "Gained", "Same answer")
FLIPS_IN_TERMINAL = 5
WITH_PICTURES = ", with pictures"


class Scored(Protocol):
    """A run's last event, or the result of `eval`."""

    @property
    def assessments(self) -> Sequence[TextAssessment]: ...
    @property
    def tasks(self) -> Sequence[TaskAssessment]: ...
    @property
    def verdict(self) -> Verdict | None: ...


class Counts(NamedTuple):
    rows: int
    original: int
    export: int
    lost: int
    gained: int

    @staticmethod
    def of(tasks: Sequence[TaskAssessment]) -> "Counts":
        each = [(task.rows, task.original_correct, task.export_correct, task.lost, task.gained) for task in tasks]
        return Counts(*map(sum, zip(*each, strict=True)))


def right_answers(scored: Scored) -> str:
    """All tasks together, for a column of a table."""
    if not any(task.rows for task in scored.tasks):
        return ""
    counts = Counts.of(scored.tasks)
    return f"{counts.export:,} of {counts.rows:,} (original {counts.original:,})"


def reasons(scored: Scored) -> str:
    """What the verdict rests on, and what would settle it."""
    verdict = scored.verdict
    if verdict is None:
        return ""
    sentences = [*(_by_answers(verdict, scored) if verdict.basis == "answers" else _by_kl(verdict, scored))]
    if verdict.more_rows:
        sentences.append(f"At these rates, about {plural(verdict.more_rows, 'more row')} would settle it.")
    return " ".join(sentences)


def _by_answers(verdict: Verdict, scored: Scored) -> Iterator[str]:
    tasks = scored.tasks if verdict.part is None else [scored.tasks[verdict.part]]
    counts = Counts.of(tasks)
    where = f"In {task_title(tasks[0])}, the" if len(tasks) < len(scored.tasks) else "The"
    if not counts.original:
        yield f"{where} original answers none of {plural(counts.rows, 'row')} rightly, so they cannot show a loss."
        return
    yield (
        f"{where} export answers {counts.export:,} of {plural(counts.rows, 'row')} rightly, "
        f"and the original {counts.original:,}: {counts.lost:,} lost, {counts.gained:,} gained."
    )
    yield f"The change lies between {100 * verdict.low:+.1f} and {100 * verdict.high:+.1f} points (95%)."


def _by_kl(verdict: Verdict, scored: Scored) -> Iterator[str]:
    text = scored.assessments[verdict.part or 0]
    where = "general text" if text.text == "general" else printable(text.source) or "the rows that were scored"
    where += WITH_PICTURES * text.pictures
    if text.export.kl.margin is None:
        spread = "from one sample"
    else:
        spread = f"between {verdict.low:.2g} and {verdict.high:.2g}"
    yield (
        f"On {where}, its KL from the original is {text.export.kl.value:.2g} ({spread}), and it picks "
        f"the same next token {text.export.top1.value:.1%} of the time, over {plural(text.tokens, 'token')}."
    )
    if not any(task.rows for task in scored.tasks):
        yield "No right answers were counted."


def task_title(task: TaskAssessment) -> str:
    return printable(task.source) + WITH_PICTURES * task.pictures


def task_row(task: TaskAssessment) -> list[str]:
    """The cells under TASK_HEADINGS."""
    counts = task.rows, task.original_correct, task.export_correct, task.lost, task.gained, task.same_answers
    return [task_title(task), KINDS[task.kind], *(f"{count:,}" for count in counts)]


def describe_task(task: TaskAssessment) -> str:
    text = (
        f"{KINDS[task.kind].capitalize()}: {task.export_correct:,} of {task.rows:,} right "
        f"(original {task.original_correct:,}), with the same answer on {task.same_answers:,}."
    )
    return f"{text} Not judged: {task.unjudged:,}." if task.unjudged else text


def flip_heading(row: FlippedRow) -> str:
    return f"{'Lost' if row.lost else 'Gained'}, {one_line(row.place)}: {one_line(row.question)}"


def flip_answers(row: FlippedRow) -> list[tuple[str, str]]:
    answers = ("Expected", row.expected), ("Original", row.original), ("Export", row.export)
    return [(name, one_line(text) or "(nothing)") for name, text in answers]


def describe_unjudged(row: UnjudgedRow) -> str:
    return f"Not judged, {one_line(row.place)}: {one_line(row.reason)}."


def unlisted(task: TaskAssessment, listed: int) -> int:
    return task.lost + task.gained - listed


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def terminal_lines(scored: Scored, details: bool = False) -> Iterator[str]:
    if scored.verdict:
        yield f"{TITLES[scored.verdict.outcome]}. {reasons(scored)}"
    for task in scored.tasks:
        yield f"{task_title(task)}. {describe_task(task)}"
        shown = task.flipped_rows if details else task.flipped_rows[:FLIPS_IN_TERMINAL]
        for row in shown:
            yield f"  {flip_heading(row)}"
            yield from (f"    {name + ':':<10}{text}" for name, text in flip_answers(row))
        if more := unlisted(task, len(shown)):
            yield f"  Rows that flipped, and are not listed: {more:,}."
        for left_out in task.unjudged_rows if details else ():
            yield f"  {describe_unjudged(left_out)}"


def card_section(scored: Scored) -> str:
    """Markdown that holds counts alone. `scored` is as it is published."""
    if scored.verdict is None:
        return ""
    named = []
    for number, task in enumerate(scored.tasks, 1):
        named.append(task if task.standard else task.model_copy(update={"source": f"the maker's task {number}"}))
    renamed = _Renamed(scored.assessments, named, scored.verdict)
    parts = ["## Verdict", f"**{TITLES[scored.verdict.outcome]}.** {reasons(renamed)}"]
    if named:
        rows = [TASK_HEADINGS, ["---"] * len(TASK_HEADINGS), *map(task_row, named)]
        parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in rows))
    return "\n\n".join(parts)


class _Renamed(NamedTuple):
    assessments: Sequence[TextAssessment]
    tasks: Sequence[TaskAssessment]
    verdict: Verdict
