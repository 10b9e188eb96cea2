"""A sweep from the window, with the real worker."""

from pathlib import Path

import pytest
from tiny import tiny_model

from bitlathe.app.window.closing import LEAVE
from bitlathe.core.project.sweeps import SweepFinished

SAMPLE = Path(__file__).parents[2] / "samples/window-sweep-1.json"


def choose_two(desk, model):
    """In place of the advice's."""
    desk.choose_model(model)
    desk.session.change(samples=4, seq_len=32, threads=1, device="cpu", allow=("poor-quality",))
    page = desk.go("sweep")
    desk.until(lambda: page.planned)
    assert len(page.planned) > 1 and page.start.isEnabled()
    while page.planned:
        page._remove(page.planned[0].candidate)
        desk.until(lambda: page.planned is not None)
    assert not page.start.isEnabled()
    for count, title in enumerate(("AWQ, group size 32", "AWQ, group size 128"), 1):
        page.offers.activated.emit(page.offers.findText(title))
        desk.until(lambda count=count: len(page.planned or ()) == count)
    return page


def test_a_candidate_that_cannot_be_made_says_why_and_blocks_the_start(desk, shared_model):
    desk.open()
    page = choose_two(desk, shared_model("llama"))
    desk.session.change(zero_points=True, format="fp8")
    desk.until(page.add_own.isEnabled)
    desk.click(page.add_own)
    desk.until(lambda: len(page.planned or ()) == 3)
    assert [bool(each.problem) for each in page.planned] == [False, False, True] and not page.start.isEnabled()


@pytest.mark.slow
def test_a_sweep_outlives_its_window_and_ends_in_a_table_a_plot_and_a_recommendation(desk, shared_model):
    desk.open()
    page = choose_two(desk, shared_model("llama"))
    planned = sorted(each.size_bytes for each in page.planned)
    desk.click(page.start)
    desk.session.change(method="rtn")
    desk.session.start()
    assert desk.runner.active is None and len(desk.runner.queued) == 1  # it waits for the sweep
    desk.runner.remove(desk.runner.queued[0].id)
    desk.answers += [LEAVE, "Don't save"]
    assert desk.window.close()

    desk.open()
    desk.until(lambda: desk.window.step == "sweep" and desk.session.sweeper.worker is None)
    result, shown = desk.session.sweeper.sweep.ending, desk.page.result
    assert isinstance(result, SweepFinished), result
    exports = sorted((each.finished.size_bytes, each.finished.scores.kl) for each in result.outcomes)
    assert [size for size, _ in exports] == pytest.approx(planned, rel=0.02)
    assert [point[1] for point in shown.plot.kl.points] == [kl for _, kl in exports]
    assert [shown.table.topLevelItem(row).text(3) for row in range(2)] == [f"{kl:.4f}" for _, kl in exports]
    assert shown.verdict.title.text().startswith("Recommended: AWQ") and shown.chosen == result.recommended
    assert [each.state for each in desk.runner.records.values()] == ["finished"] * 2
    desk.click(desk.page.open)
    assert (desk.window.step, desk.session.shown_record.name) == ("result", result.recommended)
    desk.until(lambda: desk.runner.summary(desk.session.shown).layers)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_stored_sweep_is_offered_to_resume_unless_it_is_damaged(desk, damaged):
    (data := desk.folder / "home/data").mkdir(parents=True)
    (data / "sweep.json").write_bytes(SAMPLE.read_bytes()[: 99 if damaged else None])
    desk.open()
    page = desk.go("sweep")
    assert page.resume.isVisible() != damaged
    assert page.result.table.topLevelItemCount() == (0 if damaged else 2)


@pytest.mark.slow
def test_a_sweep_that_is_stopped_resumes_in_the_next_window_with_its_finished_blocks(desk, tmp_path):
    desk.open()
    page = choose_two(desk, tiny_model(tmp_path / "model", "llama", num_hidden_layers=10))
    desk.click(page.start)
    sweeper = desk.session.sweeper
    desk.until(lambda: len(sweeper.progress) == 2 and all(each.blocks for each in sweeper.progress.values()))
    desk.click(page.stop)
    assert page.result.verdict.title.text() == "Stopping the sweep…" and not page.stop.isEnabled()
    desk.until(page.resume.isVisible)
    assert page.result.verdict.title.text() == "The sweep was stopped" and not desk.runner.held
    done = {name: len(each.blocks) for name, each in sweeper.progress.items()}
    rows = [f"{count} of 10 blocks" for count in done.values()]
    desk.answers += ["Don't save"]
    assert desk.window.close()

    desk.open()
    page, sweeper = desk.go("sweep"), desk.session.sweeper
    desk.until(lambda: [page.result.table.topLevelItem(row).text(2) for row in range(2)] == rows)
    desk.click(desk.go("start").resume)
    desk.until(lambda: desk.window.step == "sweep" and sweeper.worker is None)
    assert isinstance(sweeper.sweep.ending, SweepFinished), sweeper.sweep.ending
    assert all(each.started.resumed_blocks >= done[name] for name, each in sweeper.progress.items())
    assert sorted((each.name, each.state) for each in desk.runner.records.values()) == [
        (name, "finished") for name in sorted(done)
    ]


def test_a_new_sweep_does_not_take_an_unfinished_ones_place_unasked(desk, shared_model):
    (data := desk.folder / "home/data").mkdir(parents=True)
    (data / "sweep.json").write_bytes(SAMPLE.read_bytes())
    desk.open()
    page = choose_two(desk, shared_model("llama"))
    desk.answers += ["Cancel"]
    desk.click(page.start)
    assert desk.session.sweeper.worker is None and (data / "sweep.json").read_bytes() == SAMPLE.read_bytes()
