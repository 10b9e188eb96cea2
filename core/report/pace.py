"""How far a run is and how long it has to go, with the final check, which can be half of its time."""

from typing import NamedTuple

from bitlathe.core.report.summary import RunSummary


class TimeLeft(NamedTuple):
    seconds: float
    whole: bool  # False: the final check comes on top, and has no estimate


def time_left(summary: RunSummary) -> TimeLeft | None:
    """None where nothing can be said yet."""
    if not summary.blocks:
        return None
    last, check = summary.blocks[-1], _check_seconds(summary)
    if len(summary.blocks) >= last.blocks:
        tuning = last.tuning_seconds * (1 - _share_tuned(summary))
        if check is None:
            return TimeLeft(tuning, whole=False) if tuning else None
        return TimeLeft(tuning + check * (1 - _share_checked(summary)), whole=True)
    if last.eta_seconds is None:
        return None
    return TimeLeft(last.eta_seconds + last.tuning_seconds + (check or 0), whole=check is not None)


def share_done(summary: RunSummary) -> float:
    if not summary.blocks:
        return 0.0
    blocks = min(len(summary.blocks) / summary.blocks[-1].blocks, 1.0)
    quantizing = sum(each.seconds for each in summary.blocks) / blocks
    tuning, check = summary.blocks[-1].tuning_seconds, _check_seconds(summary) or 0.0
    if not tuning + check:
        return blocks
    done = blocks * quantizing + _share_tuned(summary) * tuning + _share_checked(summary) * check
    return done / (quantizing + tuning + check)


def _share_tuned(summary: RunSummary) -> float:
    phase = summary.phase
    if phase and phase.name == "tune":
        return phase.done / phase.total
    return 1.0 if phase and phase.name in ("export", "evaluate") else 0.0


def _check_seconds(summary: RunSummary) -> float | None:
    """A resumed run's earlier blocks may carry an estimate for a check that has since been turned off."""
    if summary.started and not summary.started.job.eval:
        return 0.0
    return summary.blocks[-1].check_seconds


def _share_checked(summary: RunSummary) -> float:
    """The check scores the texts and then asks the questions, and counts its progress anew for each."""
    phase, last = summary.phase, summary.blocks[-1]
    if not (phase and phase.name == "evaluate" and phase.total):
        return 0.0
    share = phase.done / phase.total
    asking = last.asking_seconds / last.check_seconds if last.check_seconds else 0.0
    return 1 - asking * (1 - share) if phase.asking else (1 - asking) * share
