"""Small whole runs, and what they leave."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import gguf
import torch
from safetensors.torch import load_file, save_file

from bitlathe.core.run.pipeline import run
from bitlathe.core.settings import Job

SMALL = {"samples": 8, "seq_len": 64, "threads": 1, "eval": False, "device": "cpu"}


def small_job(model, output, **settings):
    """A test may calibrate on a few words, without allowing that itself."""
    settings = SMALL | settings
    if settings.get("calibration") or settings["samples"] * settings["seq_len"] < 100:
        settings["allow"] = (*settings.get("allow", ()), "calibration-few-tokens")
    return Job(model=str(model), output=output, **settings)


def run_small(model, output, **settings):
    return list(run(small_job(model, output, **settings)))


def run_until_block(job, block):
    """Abandon a run once this block is on disk."""
    events = run(job)
    next(event for event in events if event.type == "block" and event.block == block)
    events.close()


def run_and_die(job, countdown):
    """Be killed just before the countdown-th operation on a file beside the output. Exits 0 if there are fewer."""

    def hook(event, arguments):
        nonlocal countdown
        changes = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
        if changes and str(job.output) in str(arguments[0]):
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    list(run(job))


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def findings(events, code):
    return [event for event in of_type(events, "finding") if event.code == code]


def weight_files(folder):
    files = {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
    assert files
    return files


def all_finite(folder):
    tensors = [tensor for path in folder.glob("*.safetensors") for tensor in load_file(path).values()]
    for path in folder.glob("*.gguf"):
        stored = gguf.GGUFReader(path).tensors
        tensors += [torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in stored]
    return bool(tensors) and all(torch.isfinite(tensor.float()).all() for tensor in tensors)


def edit_weights(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file, {"format": "pt"})
    return folder


def start_quantize(model, output, *options, program=("-m", "bitlathe"), **popen):
    """The real command in a process of its own, with its progress on a pipe."""
    small = ["--samples", "8", "--seq-len", "64", "--threads", "1", "--no-eval", "--device", "cpu"]
    command = [sys.executable, *program, "quantize", str(model), "-o", str(output), *small, *options]
    popen["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job's is ignored
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **popen)


def wait_for_line(process, start):
    seen = []
    for line in process.stdout:
        if line.startswith(start):
            return
        seen.append(line)
    raise AssertionError("".join(seen))


def calibrate_on(monkeypatch, samples):
    """Runs get these token ids, whatever their settings."""
    drawn = SimpleNamespace(ids=samples, with_pictures=[], findings=(), used=set(), unused=())
    monkeypatch.setattr("bitlathe.core.run.texts.draw_samples", lambda *_, **__: drawn)
