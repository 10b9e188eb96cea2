"""The verdict, and each task's right answers with the rows that flipped."""

from collections.abc import Iterator

from bitlathe.app.window.widgets.marked_text import MarkedText, TextSpan
from bitlathe.app.window.widgets.notices import Banner
from bitlathe.core.events import TaskAssessment
from bitlathe.core.report import verdict
from bitlathe.core.report.verdict import Scored


class VerdictBanner(Banner):
    def set(self, scored: Scored) -> None:
        if scored.verdict is None:
            self.hide()
            return
        outcome = scored.verdict.outcome
        self.say(verdict.TONES[outcome], verdict.TITLES[outcome], verdict.reasons(scored))


class RightAnswers(MarkedText):
    def __init__(self) -> None:
        super().__init__("Right answers, and the rows that flipped")

    def show_tasks(self, scored: Scored) -> None:
        """All the counts come first, since one task's rows can fill many screens."""
        pieces = []
        for task in scored.tasks:
            pieces.append(TextSpan(f"{verdict.one_line(verdict.task_title(task))}\n", bold=True))
            pieces.append(TextSpan(f"{verdict.describe_task(task)}\n\n"))
        for task in scored.tasks:
            if len(scored.tasks) > 1 and (task.flipped_rows or task.unjudged_rows):
                pieces.append(TextSpan(f"In {verdict.one_line(verdict.task_title(task))}\n", bold=True))
            pieces += _rows(task)
        self.verticalScrollBar().setValue(0)
        self.set(pieces)


def _rows(task: TaskAssessment) -> Iterator[TextSpan]:
    for row in task.flipped_rows:
        yield TextSpan(f"{verdict.flip_heading(row)}\n", "error" if row.lost else "good")
        for name, text in verdict.flip_answers(row):
            yield TextSpan(f"{name}:\t", "muted")
            yield TextSpan(f"{text}\n")
        yield TextSpan("\n")
    if more := verdict.unlisted(task, len(task.flipped_rows)):
        yield TextSpan(f"Rows that flipped, and are not listed: {more:,}.\n\n", "muted")
    for left_out in task.unjudged_rows:
        yield TextSpan(f"{verdict.describe_unjudged(left_out)}\n", "muted")
    if task.unjudged_rows:
        yield TextSpan("\n")
