"""One figure for all of a run's texts, or all its tasks, by which runs are compared."""

from statistics import fmean

from bitlathe.core.events import Finished


def right_share(finished: Finished) -> float | None:
    rows = sum(task.rows for task in finished.tasks)
    return sum(task.export_correct for task in finished.tasks) / rows if rows else None


def own_kl(finished: Finished, pictures: bool = False) -> float | None:
    """On the user's own rows with pictures, or on those without, if any were scored. Each text counts by its tokens."""
    own = [each for each in finished.assessments if each.text != "general" and each.pictures == pictures]
    tokens = [each.tokens for each in own]
    return fmean([each.export.kl.value for each in own], tokens) if any(tokens) else None
