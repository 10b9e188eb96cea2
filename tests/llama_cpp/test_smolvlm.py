"""The real SmolVLM-256M-Instruct as a GGUF, shown a picture in llama.cpp."""

import base64
import json
import os
import shutil

import numpy as np
import pytest
import torch
from llama_cpp import BIN, ON_BLAS, PICTURE, Server, after_picture
from PIL import Image, ImageDraw
from runs import run_small

import bitlathe
from bitlathe.core.calibration.picture_samples import PictureSampler
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.files.gguf_files import find_gguf, find_projector
from bitlathe.core.checkpoint.files.locating import fetch_model
from bitlathe.core.checkpoint.gguf.reader import GgufFile
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.evaluation.generation_model import Decoder
from bitlathe.core.network.vision_encoder import VisionEncoder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = 512
QUESTION = "Describe this image."
ANSWER = ": The picture shows a large red circle on a white background."


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """With one tile. The model's own settings make seventeen of any square picture."""
    source = shutil.copytree(fetch_model(SMOLVLM), tmp_path_factory.mktemp("source") / "model")
    processor = source / "preprocessor_config.json"
    settings = json.loads(processor.read_text()) | {"do_image_splitting": False, "size": {"longest_edge": TILE}}
    processor.write_text(json.dumps(settings))
    output = tmp_path_factory.mktemp("smolvlm") / "out"
    run_small(source, output, quant="Q8_0", method="rtn")
    shutil.rmtree(source)
    return output


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    """Of a tile's size, so that neither side resizes it."""
    image, path = Image.new("RGB", (TILE, TILE), "white"), tmp_path_factory.mktemp("picture") / "drawn.png"
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill="red")
    image.save(path)
    return path


def test_the_served_export_describes_the_picture(export, picture, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    for name, value in ON_BLAS.items():
        monkeypatch.setenv(name, value)
    address = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": QUESTION}]
    asked = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 24}
    with bitlathe.serve(export, port=0, flags=["-t", "1", "--no-warmup", "-fa", "off"]) as url:
        (choice,) = Server(url.removesuffix("/v1"), {}, None).ask("/v1/chat/completions", asked)["choices"]
    answer = choice["message"]["content"].lower()
    assert "red" in answer and "circle" in answer


@torch.no_grad()
def test_its_log_probabilities_are_ours(export, picture):
    file = find_gguf(export)
    ours, tokenizer, cpu = GgufFile(file), source_tokenizer(file, None), torch.device("cpu")
    prompt = f"<|im_start|>User:{PICTURE}{QUESTION}<end_of_utterance>\nAssistant"
    answer = tokenizer.encode(ANSWER, add_special_tokens=False)
    shown, _, theirs = after_picture(file, find_projector(file), picture, prompt, answer)

    vision = ours.vision()
    encoder = VisionEncoder(vision.document, vision.processor_files, tokenizer)
    encoder.attach(vision, cpu, torch.float32)
    sampler = PictureSampler(Encoder(tokenizer, RowCounts()), lambda: encoder, TILE)
    text = prompt.replace(PICTURE, "\n\n<image>")  # llama.cpp ends the row of tiles, even where there are none
    expansion = sampler.expand(text, [Picture.from_bytes(picture.read_bytes())])
    ids = expansion.of(sampler.plain_ids(text))
    assert ids == [vision.document["image_token_id"] if each is None else each for each in shown]
    decoder = Decoder(ours, cpu, torch.float32, expansion.shown)
    cache = decoder.new_cache()
    decoder.next_logits(ids, cache)
    expected = torch.stack([decoder.next_logits([each], cache) for each in answer]).log_softmax(-1).numpy()
    kl = (np.exp(expected) * (expected - theirs)).sum(1)
    assert kl.mean() < 0.005
