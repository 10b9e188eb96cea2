"""Two Gloo ranks on loopback."""

import os
import socket
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import findings, of_type, run_small, run_until_block, small_job, start_quantize, wait_for_line
from tiny import tiny_model

import bitlathe
from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.launch import _devices
from bitlathe.core.pipeline import run
from bitlathe.core.team import Team

BLOCKS = 6


@pytest.fixture(scope="module", params=[("llama", "awq+gptq"), ("deepseek_v2", "best")], ids=lambda pair: pair[0])
def case(request, tmp_path_factory):
    """A model, a method, and a test that an export is as good as one worker's."""
    (family, method), folder = request.param, tmp_path_factory.mktemp("alone")
    # With every expert chosen, a few flipped routes cannot swamp so small a model's KL.
    experts = {"num_experts_per_tok": 4, "n_routed_experts": 4} if family == "deepseek_v2" else {}
    model = tiny_model(folder / "model", family, num_hidden_layers=BLOCKS, **experts)
    settings = {"method": method, "samples": 48}
    alone = run_small(model, folder / "out", eval=True, **settings)

    def as_good(export):
        kl = bitlathe.evaluate(export, model)["kl"]
        print(f"KL {kl:.6f}; one worker's {alone[-1].scores.kl:.6f}")
        return kl == pytest.approx(alone[-1].scores.kl, rel=0.05)

    return model, settings, of_type(alone, "layer"), as_good


def test_two_workers_survive_a_killed_one_and_end_as_good_as_one(case, tmp_path):
    model, settings, layers, as_good = case
    before = set(psutil.Process().children())
    run_until_block(small_job(model, tmp_path / "out", **settings), 0)  # so that one worker's states are shared out
    with pytest.raises(RunFailed, match="Worker 1 was killed by signal 9"):
        for event in run(small_job(model, tmp_path / "out", workers=2, **settings)):
            if event.type == "block" and event.block == BLOCKS - 3:
                (worker,) = set(psutil.Process().children()) - before
                worker.kill()
    events = run_small(model, tmp_path / "out", **settings)
    assert of_type(events, "started")[0].resumed_blocks >= BLOCKS - 2 and findings(events, "resumed-elsewhere")
    assert sorted(event.module for event in of_type(events, "layer")) == sorted(event.module for event in layers)
    dense_tokens = {event.tokens for event in of_type(events, "layer") if event.expert is None}
    assert dense_tokens == {layers[0].tokens}
    assert as_good(tmp_path / "out") and set(psutil.Process().children()) <= before


def start_nodes(model, output, settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    options = [f"--{name}={value}" for name, value in settings.items()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    launchers = [f"{torchrun} --local-addr 127.0.0.1 --node-rank {rank}".split() for rank in range(2)]
    return [start_quantize(model, output, *options, launcher=each, env=environment) for each in launchers]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_torchrun_nodes_survive_a_killed_rank_and_end_as_good_as_one(case, tmp_path):
    model, settings, _, as_good = case
    first, second = start_nodes(model, tmp_path / "out", settings)
    with first, second:
        wait_for_line(first, "block 2/")
        psutil.Process(second.pid).children()[0].kill()
        assert "Another worker died" in first.stdout.read() and first.wait() != 0
    first, second = start_nodes(model, tmp_path / "out", settings)
    with first, second:
        assert "with 2 workers. Resuming after block" in first.stdout.read()
        assert (first.wait(), second.wait()) == (0, 0)
    assert as_good(tmp_path / "out")


def test_each_worker_gets_a_gpu_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    assert _devices(small_job("model", tmp_path, device="auto"), 2) == ["cuda:0", "cuda:1"]
    assert _devices(small_job("model", tmp_path, device="cuda:3, cuda:1"), 2) == ["cuda:3", "cuda:1"]
    for device, workers in [("auto", 5), ("cuda:1", 2), ("cuda:1,cuda:1", 2), ("cpu,cuda:0", 2)]:
        with pytest.raises(Refused, match="a different GPU each"):
            _devices(small_job("model", tmp_path, device=device), workers)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 8))
def test_tasks_are_shared_once_each_and_evenly(costs, size):
    shares = [Team(rank, size).my_share(costs) for rank in range(size)]
    assert sorted(task for share in shares for task in share) == [*range(len(costs))]
    loads = [sum(costs[task] for task in share) for share in shares]
    assert max(loads) - min(loads) <= min(costs[task] for task in shares[loads.index(max(loads))])
