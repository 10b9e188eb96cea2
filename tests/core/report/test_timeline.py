"""The time left, and the story of a run."""

import shutil
from pathlib import Path

import pytest
from made_up_run import made_up_run

from bitlathe.core.events import Phase
from bitlathe.core.project.journal import Entry, add_to_journal, read_journal
from bitlathe.core.report.pace import share_done, time_left
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.report.timeline import timeline

SAMPLE = Path(__file__).parents[2] / "samples/journal-1.json"


def paced(**changes):
    """The time left and the share done after each block, and after each quarter of the check."""
    summary, seen = RunSummary(), []
    *events, _ = made_up_run(Path("out"), **changes)
    for event in [*events, *(Phase(name="evaluate", done=done, total=4) for done in range(1, 4))]:
        summary.add(event)
        if event.type in ("block", "phase"):
            seen.append((time_left(summary), share_done(summary)))
    return zip(*seen, strict=True)


def test_the_time_left_includes_the_final_check():
    left, shares = paced()
    assert left == tuple((seconds, True) for seconds in (44, 42, 40, 30, 20, 10))
    assert shares == pytest.approx([1 - each.seconds / 46 for each in left])


def test_the_time_left_goes_on_falling_through_the_questions():
    summary, left = RunSummary(), []
    *events, _ = made_up_run(Path("out"))
    for event in events:
        summary.add(event.model_copy(update={"asking_seconds": 30.0}) if event.type == "block" else event)
    for asking, done in ((False, 0), (False, 5), (True, 0), (True, 5), (True, 10)):
        summary.add(Phase(name="evaluate", done=done, total=10, asking=asking))
        left.append(time_left(summary).seconds)
    assert left == pytest.approx([40, 35, 30, 15, 0])


def test_with_no_estimate_for_the_check_it_says_so_and_with_no_check_it_adds_none():
    assert next(paced(older=True))[:3] == ((4, False), (2, False), None)
    assert next(paced(eval=False))[:3] == ((4, True), (2, True), (0, True))


def test_a_stored_journal_puts_each_block_in_the_attempt_that_made_it():
    summary = RunSummary()
    for event in made_up_run(Path("out")):
        summary.add(event.model_copy(update={"resumed_blocks": 1}) if event.type == "started" else event)
    lines = timeline(summary, read_journal(SAMPLE), summary.finished)
    assert [" ".join(line[17:].split()[:2]) for line in lines] == [
        "Started: awq+gptq", "Block 1", "Paused after", "Continued", "Failed after", "Resumed after",
        "Block 2", "Block 3", "Finished after",
    ]  # fmt: skip
    assert [line[13:15] for line in lines[-4:]] == ["20", "22", "24", "24"]  # the clock's seconds


def test_a_journal_of_a_newer_version_is_left_as_it_is(tmp_path):
    entry = Entry(time=1.0, what="stopped", blocks=2)
    add_to_journal(path := Path(shutil.copy(SAMPLE, tmp_path)), entry)
    assert read_journal(path) == [*read_journal(SAMPLE), entry]
    path.write_text(newer := '{"version": 2}')
    add_to_journal(path, entry)
    assert read_journal(path) is None and path.read_text() == newer
