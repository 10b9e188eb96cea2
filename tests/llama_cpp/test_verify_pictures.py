"""`verify --image` in the real llama-server, on a small random Qwen3-VL with its projector file."""

import os

from exports import quantized
from llama_cpp import BIN, ON_BLAS, llama_server
from vision_models import picture_bytes, seeing_model

import bitlathe
from bitlathe.core.checkpoint.files.gguf_files import find_gguf
from bitlathe.core.serving.pictures import NOT_TAKEN


def test_it_sees_as_we_do_but_not_without_the_projector_file(tmp_path, monkeypatch):
    for name, value in (ON_BLAS | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    export = quantized(seeing_model("qwen3_vl", tmp_path / "model"), tmp_path / "export", format="gguf", quant="Q8_0")
    (tmp_path / "private.png").write_bytes(picture_bytes(0, (128, 96)))
    options = {"images": [tmp_path / "private.png"], "tokens": 64}

    outcome = bitlathe.verify(export, context=512, **options)
    assert {check["name"]: check["agrees"] for check in outcome["checks"]}["pictures"] and outcome["agrees"]
    card = (export / "README.md").read_text()
    assert "log-probabilities, pictures" in card and "private" not in card

    with llama_server(find_gguf(export)) as blind:
        assert bitlathe.verify(export, url=blind.url, **options)["cause"] == NOT_TAKEN
