"""A sweep's result: the recommendation, the table, and the page with the plot."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from bitlathe.core.errors import RunFailed
from bitlathe.core.events import Finished
from bitlathe.core.project.sweeps import CandidateResult, SweepFinished
from bitlathe.core.report import verdict
from bitlathe.core.report.curves import FLOOR, MARGIN, error_ticks
from bitlathe.core.report.figures import own_kl, right_share
from bitlathe.core.system.disk import describe_bytes, write_atomically
from bitlathe.core.system.paths import refuse_users_file

SAME_SIZE = 1.03  # exports within this factor count as equally large
TITLE_END = b": bitlathe sweep</title>"
LEFT, WIDTH, HEIGHT = 70, 780, 220  # in SVG units: the labels' margin, and a panel's area
LETTER = 12  # the room for one character of a label, in both directions
_TIE = f"Sizes within {SAME_SIZE - 1:.0%} count as equal, and the lower KL then decides."
_RULES = {
    "as-good": f"It is the smallest that is as good as the original. {_TIE}",
    "slightly-worse": f"None is shown to be as good as the original; it is the smallest that is slightly worse. {_TIE}",
}
_CLOSEST = "None is shown to be as good as the original, or only slightly worse; it has the lowest KL."


class Point(NamedTuple):
    name: str
    size_bytes: int
    kl: float  # on general text
    right_share: float | None  # of all the tasks' rows, if there are any
    recommended: bool


def recommend(outcomes: Sequence[CandidateResult]) -> tuple[str | None, str]:
    """A candidate's name, and the rule by which it was chosen."""
    sound = {each.candidate.name: each.finished for each in outcomes if each.finished and not each.failed}
    serving = {name: each for name, each in sound.items() if each.loads is not False}
    if not serving:
        return None, "None is recommended, as each has an error or does not load."
    kls = {name: each.scores.kl for name, each in serving.items() if each.scores}
    if not kls:
        return None, "None is recommended, as none was scored by its KL."
    for outcome, rule in _RULES.items():
        judged = {name: serving[name].verdict for name in kls}
        sizes = {name: serving[name].size_bytes for name, each in judged.items() if each and each.outcome == outcome}
        if sizes:
            smallest = (name for name, size in sizes.items() if size <= SAME_SIZE * min(sizes.values()))
            return min(smallest, key=kls.__getitem__), rule
    return min(kls, key=kls.__getitem__), _CLOSEST


def recommended_of(result: SweepFinished) -> Finished | None:
    return next((each.finished for each in result.outcomes if each.candidate.name == result.recommended), None)


def table(result: SweepFinished) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each candidate, the smallest first. A column that no row fills is left out."""
    ordered = sorted(result.outcomes, key=lambda each: each.finished.size_bytes if each.finished else math.inf)
    rows = [_cells(each, result.recommended) for each in ordered]
    names = ("Candidate", "Size", "KL", "KL on your rows", "KL on pictures", "Right answers", "Verdict")
    headings = [name for name in names if any(row.get(name) for row in rows)]
    return headings, [[row.get(name, "") for name in headings] for row in rows]


def letter(place: int) -> str:
    """What stands for a row of the table in the plot, where names would run into each other."""
    laps, rest = divmod(place, len(ascii_uppercase))
    return ascii_uppercase[rest] * (laps + 1)


def _cells(outcome: CandidateResult, recommended: str | None) -> dict[str, str]:
    name, finished = outcome.candidate.name, outcome.finished
    cells = {"Candidate": name}
    if finished:
        cells["Size"] = describe_bytes(finished.size_bytes)
        if finished.scores:
            cells["KL"] = f"{finished.scores.kl:.4f}"
        for heading, pictures in (("KL on your rows", False), ("KL on pictures", True)):
            if (kl := own_kl(finished, pictures)) is not None:
                cells[heading] = f"{kl:.4f}"
        if finished.tasks:
            cells["Right answers"] = verdict.right_answers(finished)
        if finished.verdict:
            cells["Verdict"] = verdict.TITLES[finished.verdict.outcome]
    if outcome.failed:
        cells["Verdict"] = "Failed"
    elif name == recommended:
        cells["Verdict"] = f"{cells.get('Verdict', '')} (recommended)".lstrip()
    return cells


def failures(result: SweepFinished) -> list[str]:
    return [f"{each.candidate.name} failed: {each.failed.message}" for each in result.outcomes if each.failed]


def points(result: SweepFinished) -> list[Point]:
    found = []
    for outcome in result.outcomes:
        name, finished = outcome.candidate.name, outcome.finished
        if finished and finished.scores:
            right = right_share(finished)
            found.append(Point(name, finished.size_bytes, finished.scores.kl, right, name == result.recommended))
    return sorted(found, key=lambda point: point.size_bytes)


def refuse_other_page(path: Path) -> None:
    refuse_users_file(path, "an earlier sweep's page", lambda file: TITLE_END in file.read(2048))


def write_page(result: SweepFinished, path: Path) -> None:
    """The page has no scripts and fetches nothing."""
    from bitlathe.core.report.templates import render_page  # the window needs the table, but no template engine

    refuse_other_page(path)
    headings, rows = table(result)
    letters = {cells[0]: letter(place) for place, cells in enumerate(rows)}
    page = render_page(
        "sweep.html",
        name=path.parent.name,
        result=result,
        headings=headings,
        rows=rows,
        failures=failures(result),
        letters=letters,
        plot=_plot(points(result), letters, _originals_share(result)),
        size={"left": LEFT, "width": WIDTH, "height": HEIGHT},
    )
    try:
        write_atomically(path, page)
    except OSError as error:
        raise RunFailed(f"The exports are whole, but {path} cannot be written: {error.strerror}.") from None


def _originals_share(result: SweepFinished) -> float | None:
    """Of right answers."""
    tasks = next((each.finished.tasks for each in result.outcomes if each.finished and each.finished.tasks), ())
    rows = sum(task.rows for task in tasks)
    return sum(task.original_correct for task in tasks) / rows if rows else None


def _labels(marks: Sequence[tuple[float, float, Point]], letters: Mapping[str, str]) -> list[tuple[float, float, str]]:
    """The marks come from left to right. Those whose letters would touch share a label."""
    labels: list[tuple[float, float, str]] = []
    for x, y, point in marks:
        for place, (left, top, text) in enumerate(labels):
            if x - left < LETTER * len(text) and abs(y - top) < 2 * LETTER:
                labels[place] = left, min(top, y), f"{text} {letters[point.name]}"
                break
        else:
            labels.append((x, y, letters[point.name]))
    return labels


def _plot(drawn: Sequence[Point], letters: Mapping[str, str], original: float | None) -> dict[str, Any] | None:
    """Two panels over one axis of sizes: KL, and right answers where there are any."""
    if not drawn:
        return None
    least, most = 0.9 * drawn[0].size_bytes, 1.1 * drawn[-1].size_bytes

    def across(size: float) -> float:
        return round(LEFT + WIDTH * (size - least) / (most - least), 1)

    def panel(
        title: str, values: dict[Point, float], low: float, high: float, ticks: Any, line: float | None = None
    ) -> dict[str, Any]:
        def down(value: float) -> float:
            return round(HEIGHT * (high - value) / (high - low), 1)

        marks = [(across(point.size_bytes), down(value), point) for point, value in values.items()]
        return {
            "title": title,
            "marks": marks,
            "labels": _labels(marks, letters),
            "ticks": [(down(place), text) for place, text in ticks],
            "original": None if line is None else down(line),
        }

    logs = {point: math.log10(max(point.kl, FLOOR)) for point in drawn}
    low, high = min(logs.values()) - MARGIN, max(logs.values()) + MARGIN
    panels = [panel("KL from the original: lower is closer", logs, low, high, error_ticks(low, high))]
    if shares := {point: point.right_share for point in drawn if point.right_share is not None}:
        seen = [*shares.values(), *([] if original is None else [original])]
        low, high = min(seen) - 0.02, max(seen) + 0.02
        step = next(each for each in (1, 2, 5, 10, 20) if 100 * (high - low) <= 6 * each)
        ticks = [(percent / 100, f"{percent}%") for percent in range(0, 101, step) if low <= percent / 100 <= high]
        panels.append(panel("Right answers: higher is better", shares, low, high, ticks, original))
    sizes = (least + (most - least) * step / 4 for step in range(5))
    return {"panels": panels, "sizes": [(across(size), describe_bytes(size)) for size in sizes]}
