"""The source's sampling defaults reach both servers."""

import json

import pytest
from llama_cpp import llama_server, ollama_server
from runs import run_small
from tiny import tiny_model

from bitlathe.core.checkpoint.files.gguf_files import find_gguf

STATED = {"temperature": 0.625, "top_k": 17, "top_p": 0.75, "repetition_penalty": 1.125, "min_p": "high"}
EXPECTED = {"temperature": 0.625, "top_k": 17, "top_p": 0.75, "repeat_penalty": 1.125}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    model = tiny_model(folder / "model", "llama")
    (model / "generation_config.json").write_text(json.dumps(STATED))
    run_small(model, folder / "out", quant="BF16")
    return find_gguf(folder / "out")


def test_llama_server_takes_them_from_the_file(file):
    with llama_server(file) as server:
        settings = server.ask("/props")["default_generation_settings"]["params"]
    assert {name: settings[name] for name in EXPECTED} == EXPECTED and settings["min_p"] == pytest.approx(0.05)


def test_ollama_takes_them_from_the_modelfile(file):
    with ollama_server() as server:
        server.ollama("create", "small", "-f", file.with_name("Modelfile"))
        shown = dict(map(str.split, server.ask("/api/show", {"model": "small"})["parameters"].splitlines()))
    assert {name: float(value) for name, value in shown.items() if name != "stop"} == EXPECTED
