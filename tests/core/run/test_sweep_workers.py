"""A sweep among two Gloo ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter

import psutil
import pytest
from runs import of_type, run_small, small_job, weight_files

from bitlathe.app.jobs.candidates import parse_candidate
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.errors import RunFailed
from bitlathe.core.evaluation.passes import ModelPass
from bitlathe.core.run import launch
from bitlathe.core.run.block import calibrator
from bitlathe.core.run.stages import quantize
from bitlathe.core.run.sweep.sweep import sweep

pytestmark = pytest.mark.slow
SOUND = ("--format awq --group-size 64", "--format nvfp4-a16")

# The real worker. It fails for one candidate after its last exchange of block 0, and for another before any.
# In a third its batches have shrunk, so that it alone lacks the shared pass.
FAULTY_WORKER = """
from bitlathe.app.cli.quantize import rank
from bitlathe.core.errors import RunFailed
from bitlathe.core.run.stages.quantize import QuantizeStage
from bitlathe.core.run.sweep import workers

step, plan_job = QuantizeStage._step, workers.plan_job

def faulty_step(self, block):
    job = self.prepared.job
    if job.tp == 2 and block.index == 1:
        block.backoff.batching.tokens //= 2
    yield from step(self, block)
    if job.group_size == 32:
        raise RunFailed("Planted between blocks.")

def faulty_plan(job, *rest):
    if job.format == "fp8":
        raise RunFailed("Planted at the start.")
    return plan_job(job, *rest)

QuantizeStage._step, workers.plan_job = faulty_step, faulty_plan
rank(sweep=True)
"""


def start(model, folder, options, **settings):
    return sweep(small_job(model, folder, workers=2, **settings), [parse_candidate(each) for each in options])


@pytest.fixture(scope="module")
def model(shared_model):
    return shared_model("deepseek_v2")


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    """The weights of a run by two workers. In every sweep here, it takes the calibration of another."""
    folder = tmp_path_factory.mktemp("alone") / "out"
    run_small(model, folder, workers=2, format="nvfp4-a16")
    return weight_files(folder)


@pytest.mark.usefixtures("short_scoring")
def test_a_killed_worker_ends_it_and_it_resumes_sharing_its_passes(model, tmp_path, monkeypatch, alone):
    options, settings = (*SOUND, "--method best"), {"eval": True, "allow": ("poor-quality",)}
    before = set(psutil.Process().children())
    with pytest.raises(RunFailed, match="Worker 1 was killed by signal 9"):
        for each in start(model, tmp_path / "out", options, **settings):
            if each.type == "candidate" and each.name == "nvfp4-a16" and each.event.type == "block":
                (worker,) = set(psutil.Process().children()) - before
                worker.kill()

    passes, scored = Counter(), []
    calibrate, begin = calibrator.calibrate, ModelPass.__init__

    def counted(block, streams, *rest):
        passes[block.index] += not streams.refits
        return calibrate(block, streams, *rest)

    monkeypatch.setattr(calibrator, "calibrate", counted)
    monkeypatch.setattr(ModelPass, "__init__", lambda self, of, *rest: scored.append(of) or begin(self, of, *rest))
    messages = list(start(model, tmp_path / "out", options, **settings))
    assert passes[0] == 0 and max(passes.values()) == 1
    assert sum(isinstance(each, Source) for each in scored) == 1
    assert all(each.finished.scores for each in messages[-1].outcomes)
    assert {each.workers for each in of_type([m.event for m in of_type(messages, "candidate")], "started")} == {2}
    assert weight_files(tmp_path / "out" / "nvfp4-a16") == alone


def test_a_failure_on_either_worker_spares_the_rest(model, tmp_path, monkeypatch, alone):
    write_block, last = quantize.write_block, json.loads((model / "config.json").read_text())["num_hidden_layers"] - 1

    def faulty_write(folder, plan, index, *rest):
        if plan.target.format == "awq" and plan.target.tp == 1 and index == last:
            raise RunFailed("Planted in the last save.")
        return write_block(folder, plan, index, *rest)

    monkeypatch.setattr(quantize, "write_block", faulty_write)
    monkeypatch.setattr(launch, "own_command", lambda *_: [sys.executable, "-P", "-c", FAULTY_WORKER])
    options = ("--format gptq --group-size 32", "--format fp8", *SOUND, "--format nvfp4-a16 --tp 2", "--size 1MB")
    outcomes = list(start(model, tmp_path / "out", options))[-1].outcomes
    assert [each.failed and each.failed.message for each in outcomes[:5]] == [
        "Worker 1: Planted between blocks.",
        "Worker 1: Planted at the start.",
        "Planted in the last save.",
        None,
        None,
    ]
    assert "not shared among workers" in outcomes[5].failed.message
    assert weight_files(tmp_path / "out" / "nvfp4-a16") == alone


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_launcher_may_start_it(model, tmp_path, alone):
    """The ranks get the variables that torchrun sets."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    small = ["--samples", "8", "--seq-len", "64", "--threads", "1", "--no-eval", "--device", "cpu", "--json"]
    command = [sys.executable, "-P", "-m", "bitlathe", "sweep", model, "-o", tmp_path / "out", *small]
    command += [f"--candidate={each}" for each in SOUND]
    ranks = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    first, second = (each.communicate()[0] for each in ranks)
    assert [each.returncode for each in ranks] == [0, 0]
    assert len(json.loads(first)["outcomes"]) == 2 and not second
    assert weight_files(tmp_path / "out" / "nvfp4-a16") == alone
