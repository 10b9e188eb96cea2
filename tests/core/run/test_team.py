"""Two Gloo ranks on loopback."""

import json
import os
import pickle
import socket
import sys
from itertools import product
from statistics import fmean

import in_float32
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import findings, of_type, run_small, run_until_block, small_job, start_quantize, wait_for_line
from simulated_gpu import simulated_gpu
from tiny import tiny_model

import bitlathe
from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.formats.fp8.weights import Fp8Weight
from bitlathe.core.run.launch import _devices
from bitlathe.core.run.pipeline import run
from bitlathe.core.system.ranks import Ranks

BLOCKS = 6


def model_of(folder, family, blocks=BLOCKS):
    # With every expert chosen, a few flipped routes cannot swamp so small a model's KL.
    experts = {"num_experts_per_tok": 4, "n_routed_experts": 4} if family == "deepseek_v2" else {}
    return tiny_model(folder / "model", family, num_hidden_layers=blocks, **experts)


@pytest.fixture(scope="module", params=["llama", "deepseek_v2"])
def case(request, tmp_path_factory):
    """A model, and a test that an export is as good as one worker's."""
    folder = tmp_path_factory.mktemp("alone")
    model, settings = model_of(folder, request.param), {"samples": 48}
    if request.param == "llama":  # a learned rotation magnifies the order of sums, so it is compared over draws, below
        settings["skip"] = ("o_proj",)
    with in_float32.passes():
        alone = run_small(model, folder / "out", eval=True, **settings)

    def mean_error(export):
        events = map(json.loads, next(export.glob("*.jsonl")).read_text().splitlines())
        return fmean({each["module"]: each["error"] for each in events if each["type"] == "layer"}.values())

    def as_good(export):
        """The order of sums redraws some rounding. That moves the KL by up to 2%, and the layers' errors far less."""
        kl = bitlathe.evaluate(export, model)["kl"]
        print(f"KL {kl:.6f}; one worker's {alone[-1].scores.kl:.6f}")
        assert mean_error(export) == pytest.approx(mean_error(folder / "out"), rel=0.002)
        return kl == pytest.approx(alone[-1].scores.kl, rel=0.04)

    return model, settings, of_type(alone, "layer"), as_good


@in_float32.passes()
@pytest.mark.slow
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
    options = [f"--samples={settings['samples']}", *(f"--skip={name}" for name in settings.get("skip", ()))]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [[*f"{torchrun} --local-addr 127.0.0.1 --node-rank {rank}".split(), in_float32.__file__] for rank in (0, 1)]
    return [start_quantize(model, output, *options, program=each, env=environment) for each in nodes]


@pytest.mark.slow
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


@pytest.mark.slow
def test_two_workers_rotate_the_values_as_well_as_one(tmp_path):
    model, kls = model_of(tmp_path, "llama", blocks=3), {1: [], 2: []}
    for seed, workers in product(range(3), kls):
        settings = {"samples": 48, "seed": seed, "skip": ("mlp",), "eval": True, "workers": workers}
        kls[workers].append(run_small(model, tmp_path / f"{workers}-{seed}", **settings)[-1].scores.kl)
    assert sum(kls[2]) == pytest.approx(sum(kls[1]), rel=0.08), kls


@pytest.mark.slow
def test_best_is_as_good_by_two_workers_and_when_handed_over(tmp_path):
    """Sums in another order redraw the rounding, so this compares means over several draws, in the machine's dtype."""
    model, alone, shared = model_of(tmp_path, "deepseek_v2", blocks=3), [], []
    handovers = [(2, 2, ""), (2, 1, "back through block 2"), (1, 2, "forward through block 3"), (1, 2, ""), (2, 1, "")]
    for seed, (first, then, stop) in enumerate(handovers):
        settings, output = {"method": "best", "samples": 48, "seed": seed, "eval": True}, tmp_path / f"shared-{seed}"
        alone.append(run_small(model, tmp_path / f"alone-{seed}", **settings)[-1].scores.kl)
        job = small_job(model, output, workers=first, **settings)
        if stop:
            events = run(job)
            next(each for each in events if getattr(each, "detail", "") == stop)
            events.close()
        elif first != then:
            run_until_block(job, 0)
        events = run_small(model, output, workers=then, **settings)
        assert all(each.kl_estimate for each in of_type(events, "layer"))
        assert not stop or next(each.detail for each in of_type(events, "phase") if each.name == "measure") == stop
        shared.append(events[-1].scores.kl)
    print([f"{two / one - 1:+.1%}" for one, two in zip(alone, shared, strict=True)])
    assert sum(shared) == pytest.approx(sum(alone), rel=0.05)


@simulated_gpu()
def test_each_worker_gets_a_gpu_of_its_own(tmp_path):
    torch.cuda.device_count = lambda: 4  # undone with the rest of the simulation
    assert _devices(small_job("model", tmp_path, device="auto"), 2) == ["cuda:0", "cuda:1"]
    assert _devices(small_job("model", tmp_path, device="cuda:3, cuda:1"), 2) == ["cuda:3", "cuda:1"]
    for device, workers in [("auto", 5), ("cuda:1", 2), ("cuda:1,cuda:1", 2), ("cpu,cuda:0", 2)]:
        with pytest.raises(Refused, match="a different GPU each"):
            _devices(small_job("model", tmp_path, device=device), workers)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 8))
def test_tasks_are_shared_once_each_and_evenly(costs, size):
    shares = [Ranks(rank, size).my_share(costs) for rank in range(size)]
    assert sorted(task for share in shares for task in share) == [*range(len(costs))]
    loads = [sum(costs[task] for task in share) for share in shares]
    assert max(loads) - min(loads) <= min(costs[task] for task in shares[loads.index(max(loads))])


def test_fp8_values_survive_the_way_between_workers():
    weight = Fp8Weight(torch.randn(4, 8).to(torch.float8_e4m3fn), torch.rand(4, 1))
    arrived = pickle.loads(pickle.dumps(weight))
    assert arrived.codes.dtype == weight.codes.dtype and torch.equal(arrived.dequantize(), weight.dequantize())
