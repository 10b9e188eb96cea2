"""Try one block accounts for all of a run's time. The clock here counts the tokens that blocks are given."""

import threading
import time

import pytest
from runs import of_type, run_small, small_job
from task_rows import jsonl
from tiny import tiny_model

from bitlathe.core.network.direct_network import DirectNetwork
from bitlathe.core.run.pipeline import run
from bitlathe.core.run.trial import try_block


@pytest.fixture
def tokens(monkeypatch):
    tokens, run_block = [0], DirectNetwork.run_block

    def counting(self, index, block, hidden, *more, **named):
        tokens[0] += hidden.shape[:-1].numel()
        return run_block(self, index, block, hidden, *more, **named)

    def clock():
        """Reading takes no time, though its thread may be at it while a block runs."""
        return float(tokens[0]) if threading.current_thread() is threading.main_thread() else 0.0

    monkeypatch.setattr(DirectNetwork, "run_block", counting)
    monkeypatch.setattr(time, "monotonic", clock)
    return tokens


@pytest.mark.parametrize("settings", [{"method": "best"}, {"format": "exl2"}], ids=["best", "exl2"])
def test_the_estimate_has_the_backward_pass_and_the_final_check(tmp_path, tokens, short_scoring, settings):
    model = tiny_model(tmp_path / "model", "llama", num_hidden_layers=2)
    job = small_job(model, tmp_path / "out", **settings, eval=True)
    (tried,) = of_type(list(try_block(job)), "block")
    (finished,) = of_type(run_small(model, tmp_path / "out", **settings, eval=False), "finished")
    assert tried.seconds + tried.eta_seconds == pytest.approx(finished.seconds, rel=0.1)
    assert tried.seconds * tried.blocks < 0.85 * finished.seconds  # the blocks alone fall short
    assert tried.check_seconds > 0


def test_the_estimate_for_the_check_has_the_questions(tmp_path, tokens, short_scoring):
    model = tiny_model(tmp_path / "model", "llama", num_hidden_layers=2)
    rows = [{"question": f"Which is item {row}?", "choices": ["tea", "a stone"], "answer": "tea"} for row in range(12)]
    settings = {"method": "rtn", "eval": True, "eval_data": (jsonl(tmp_path / "rows.jsonl", rows),)}
    for event in run(small_job(model, tmp_path / "out", **settings)):
        if event.type == "block":
            last = event
        elif event.type == "phase" and not event.asking:
            before = tokens[0]
    assert 0 < last.asking_seconds < last.check_seconds
    assert last.asking_seconds == pytest.approx(tokens[0] - before, rel=0.25)
