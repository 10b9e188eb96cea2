"""The original's marks on a task beside an export's, row by row."""

from collections.abc import Iterator, Sequence

from bitlathe.core.calibration.eval_rows import NAMED_ROWS, UnjudgedRows
from bitlathe.core.errors import RunFailed
from bitlathe.core.evaluation.limits import NOT_FINITE
from bitlathe.core.evaluation.tasks.task import ORIGINAL_FAILS, Marked, Task
from bitlathe.core.events import Finding, FlippedRow, TaskAssessment

SHOWN_CHARACTERS = 300
NAMED_IN_A_FINDING = 5


def compare_marks(task: Task, original: Sequence[Marked | str], export: Sequence[Marked | str]) -> TaskAssessment:
    unjudged, pairs = task.unjudged + UnjudgedRows(), []
    for theirs, ours in zip(original, export, strict=True):
        if isinstance(theirs, str):
            unjudged.add(theirs, ORIGINAL_FAILS)
        elif isinstance(ours, str):
            raise RunFailed(NOT_FINITE)
        elif theirs.finished or ours.finished:  # to leave a row out for one model's sake would favour that model
            pairs.append((theirs, ours))
        else:
            unjudged.add(theirs.place, "both models were still reasoning at the limit of tokens")
    lost = [_flipped(theirs, ours) for theirs, ours in pairs if theirs.right and not ours.right]
    gained = [_flipped(theirs, ours) for theirs, ours in pairs if ours.right and not theirs.right]
    return TaskAssessment(
        source=task.source,
        kind=task.kind,
        rows=len(pairs),
        original_correct=sum(theirs.right for theirs, _ in pairs),
        export_correct=sum(ours.right for _, ours in pairs),
        same_answers=sum(theirs.meaning == ours.meaning for theirs, ours in pairs),
        lost=len(lost),
        gained=len(gained),
        unjudged=unjudged.count,
        standard=task.standard,
        pictures=task.pictures,
        flipped_rows=tuple([*lost, *gained][:NAMED_ROWS]),
        unjudged_rows=tuple(unjudged.named),
    )


def _flipped(original: Marked, export: Marked) -> FlippedRow:
    return FlippedRow(
        place=original.place,
        question=_shortened(original.question),
        expected=_shortened(original.expected),
        original=_shortened(original.text),
        export=_shortened(export.text),
        lost=original.right,
    )


def _shortened(text: str) -> str:
    """The middle goes, since both a question and an answer may come last."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def unjudged_findings(source: str, rows: UnjudgedRows) -> Iterator[Finding]:
    if not rows.count:
        return
    places: dict[str, list[str]] = {}
    for row in rows.named[:NAMED_IN_A_FINDING]:
        places.setdefault(row.reason, []).append(row.place)
    named = "; ".join(f"{', '.join(each)}: {reason}" for reason, each in places.items())
    more = f"; and {rows.count - NAMED_IN_A_FINDING:,} more" if rows.count > NAMED_IN_A_FINDING else ""
    yield Finding(
        code="rows-unjudged",
        severity="warning",
        message=f"Rows of {source} that count as neither right nor wrong: {named}{more}.",
        setting="eval_data",
    )
