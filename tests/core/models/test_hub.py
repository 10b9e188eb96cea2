"""The real huggingface_hub client, against a small stand-in for the Hub that the tests serve on localhost."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from bitlathe.core.errors import Refused
from bitlathe.core.models.checkpoint import Checkpoint
from bitlathe.core.models.source import cached_model, fetch_model, fetch_tokenizer, read_config

MODEL = "owner/tiny"
COMMIT = "c0" * 20
TOKEN = "hf_only_for_this_test"
UNWANTED = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "model.gguf", "training_args.bin"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        if f"/{MODEL}" not in path:
            return self.answer(404, error="RepoNotFound")
        if hub.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, error="GatedRepo")
        if path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            return self.answer(200, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": siblings}).encode())
        if name not in hub.files:
            return self.answer(404, error="EntryNotFound")
        if self.command == "GET":
            hub.sent.append(name)
            if name == hub.stalled:
                hub.release.wait(30)
        return self.answer(200, hub.files[name])

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "X-Error-Code": error}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(make_source, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in make_source().save(shards=2).iterdir()}
    server.wanted = set(server.files)
    server.files |= dict.fromkeys(UNWANTED, b"unwanted")
    server.sent, server.gated, server.stalled, server.release = [], False, None, threading.Event()
    address = f"http://127.0.0.1:{server.server_port}"
    for key, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.release.set()
    finish_downloads()
    unplug(server)


def unplug(server):
    server.shutdown()
    server.server_close()


def finish_downloads():
    for thread in threading.enumerate():
        if thread.name == "download":
            thread.join()


def test_only_what_each_step_needs_is_fetched(hub):
    assert read_config(MODEL)["model_type"] == "llama"
    assert hub.sent == ["config.json"]
    assert (fetch_tokenizer(MODEL) / "tokenizer.json").is_file()
    assert not any("safetensors" in name for name in hub.sent)
    assert cached_model(MODEL) is None
    reports = []
    folder = fetch_model(MODEL, lambda done, total: reports.append((done, total)))
    assert sorted(hub.sent) == sorted(hub.wanted)
    assert cached_model(MODEL) == folder
    assert reports == sorted(reports)
    assert reports[-1] == (Checkpoint(folder).size_bytes,) * 2


def test_a_cached_model_needs_no_network_and_a_partial_one_says_so(hub, monkeypatch):
    folder = fetch_model(MODEL)
    unplug(hub)
    monkeypatch.setattr("time.sleep", lambda _seconds: None)  # between the client's retries
    assert fetch_model(MODEL) == folder
    assert read_config(MODEL)["model_type"] == "llama"
    next(folder.glob("*.safetensors")).unlink()
    for model in (MODEL, "owner/other"):
        with pytest.raises(Refused, match="Hub could not be reached"):
            fetch_model(model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refused, match="HF_HUB_OFFLINE"):
        read_config("owner/other")


def test_a_gated_model_explains_itself_and_the_token_is_not_stored(hub, tmp_path, monkeypatch):
    hub.gated = True
    with pytest.raises(Refused, match=r"is gated.*hf auth login"):
        read_config(MODEL)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    Checkpoint(fetch_model(MODEL))
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("model", "removed", "message"),
    [
        ("owner/misspelt", (), "no such model on the Hub"),
        (MODEL, ("config.json",), "has no config.json"),
        (MODEL, ("model.safetensors.index.json", "pytorch_model.bin"), "no safetensors or PyTorch weights"),
        (MODEL, ("model-00002-of-00002.safetensors",), "lacks model-00002"),
    ],
)
def test_a_wrong_repository_gets_a_plain_message(hub, model, removed, message):
    for name in removed:
        del hub.files[name]
    with pytest.raises(Refused, match=message):
        fetch_model(model)


def test_a_full_disk_is_refused_before_the_weights(hub, monkeypatch):
    read_config(MODEL)
    monkeypatch.setattr("shutil.disk_usage", lambda _path: SimpleNamespace(free=100_000))
    with pytest.raises(Refused, match="set HF_HOME"):
        fetch_model(MODEL)
    assert not any(name.endswith(".safetensors") for name in hub.sent)


def test_a_stalled_download_can_be_cancelled_and_taken_up_again(hub):
    hub.stalled = "model-00002-of-00002.safetensors"

    def cancel(_done, _total):
        if hub.stalled in hub.sent:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        fetch_model(MODEL, cancel)
    hub.release.set()
    finish_downloads()
    assert cached_model(MODEL) is None
    Checkpoint(fetch_model(MODEL))
    assert hub.sent.count("model-00001-of-00002.safetensors") == 1
