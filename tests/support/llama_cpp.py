"""llama.cpp and Ollama for the tests: their programs, servers on loopback, and llama.cpp's own log-probabilities."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("BITLATHE_LLAMA_BIN") or ROOT / ".venv-llama" / "bin")
PATIENCE = 600  # seconds
PICTURE = "<__media__>"
# conda-forge's build has only SSE3, with which a real tower takes minutes. It takes this backend for a GPU.
ON_BLAS = {"MTMD_BACKEND_DEVICE": "BLAS"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    path = BIN / name
    assert path.exists(), f"{path} is missing. Run tests/llama_cpp/install, or set BITLATHE_LLAMA_BIN."
    return path


def library(name):
    """A shared library, such as "ggml-base". conda puts them beside bin/, and a build from source within it."""
    found = [path for folder in (BIN.parent / "lib", BIN) if (path := folder / f"lib{name}.so").exists()]
    assert found, f"lib{name}.so is missing. Run tests/llama_cpp/install, or set BITLATHE_LLAMA_BIN."
    return found[0]


def run(name, *arguments, check=True, environment=None):
    """The finished process, with its `stdout` and `stderr` as text."""
    return _run([program(name), *arguments], check, environment)


def _run(words, check=True, environment=None):
    done = subprocess.run(
        list(map(str, words)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        env=environment,
        timeout=PATIENCE,
    )
    assert done.returncode == 0 or not check, f"{words[0]} ended with {done.returncode}:\n{done.stderr[-3000:]}"
    return done


def log_probabilities(file, ids, picture=None):
    """[tokens, vocabulary]: what llama.cpp predicts after each of the ids, with its cache in float32."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "logits"
        request = Path(scratch) / "request.json"
        asked = {"library": str(library("llama")), "model": str(file), "ids": list(map(int, ids)), "out": str(out)}
        request.write_text(json.dumps(asked | {"picture": picture}))
        # In a process of its own, as llama.cpp aborts on a bad file, and brings another MKL than torch's.
        _run(
            [sys.executable, "-I", "-S", Path(__file__).with_name("llama_logits.py"), request],
            environment=os.environ | ON_BLAS,
        )
        logits = np.fromfile(out, np.float32).reshape(len(ids), -1).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def after_picture(file, projector, picture, prompt, ids, context=512):
    """For a prompt with PICTURE in it: its ids, with None for a picture's tokens; the tower's output for those;
    and the log-probabilities after each of the `ids` that follow."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "embeddings"
        paths = {"library": library("mtmd"), "projector": projector, "file": picture, "out": out}
        asked = {name: str(path) for name, path in paths.items()} | {"prompt": prompt, "context": context}
        predicted = log_probabilities(file, ids, asked)
        shown = json.loads(out.with_suffix(".json").read_text())
        return shown, np.fromfile(out, np.float32).reshape(shown.count(None), -1), predicted


@dataclass(frozen=True)
class Server:
    url: str
    environment: dict
    log: Path

    def ask(self, path, body=None):
        """GET, or POST if there is a body. Both ways are JSON."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=PATIENCE) as answer:
            return json.load(answer)

    def ollama(self, *arguments, check=True):
        """Ollama's command line, which talks to this server."""
        return run("ollama", *arguments, check=check, environment=self.environment)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def llama_server(file, *flags, context=512):
    port = free_port()
    words = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", port, "-c", context]
    words += ["-np", 1, "-t", 1, "--cache-ram", 0, "--no-ui", "--offline", "--no-warmup", *flags]
    with tempfile.TemporaryDirectory() as home, _serving(words, port, "/health", Path(home), {}) as server:
        yield server


@contextmanager
def ollama_server():
    """An Ollama with no models, and a home of its own."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": f"{home}/models"}
        with _serving([program("ollama"), "serve"], port, "/api/version", Path(home), settings) as server:
            yield server


@contextmanager
def _serving(words, port, ready, home, settings):
    server = Server(f"http://127.0.0.1:{port}", os.environ | settings | {"HOME": str(home)}, home / "server.log")
    with server.log.open("w") as log:
        process = subprocess.Popen(
            list(map(str, words)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=server.environment
        )
    try:
        _wait_for(server, ready, process)
        yield server
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _wait_for(server, path, process):
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.ask(path)
            return
        except OSError:
            time.sleep(0.1)
    raise AssertionError(f"The server did not start:\n{server.log.read_text(errors='replace')[-3000:]}")
