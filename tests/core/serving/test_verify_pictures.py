"""`verify --image` against a chat endpoint with transformers behind it."""

import json

import pytest
import torch
from mock_servers import answering
from PIL import Image
from small import model_class
from vision_models import picture, sampler_for, seeing_model

from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.checkpoint.files.locating import completed
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.serving import pictures
from bitlathe.core.serving.clients.vllm import VllmClient
from bitlathe.core.serving.connection import Connection
from bitlathe.core.serving.probes import Probes


@pytest.mark.slow
def test_a_server_that_sees_the_picture_agrees_and_one_that_sees_another_or_none_does_not(tmp_path):
    source = Source(seeing_model("qwen3_vl", tmp_path))
    sampler = sampler_for(source, torch.device("cpu"), torch.float32)
    tokenizer, model = sampler.encoder.tokenizer, model_class("qwen3_vl").from_pretrained(tmp_path)
    probes = Probes(tokenizer, 64)
    asked = completed(pictures.predict_for_pictures(source, probes, [picture(0).data_url()]))

    def checked(change):
        @torch.no_grad()
        def reply(_path, body, _headers):
            if change is None:
                return 400, {}, b"{}"
            shown, question = body["messages"][0]["content"]
            image = change(Picture.from_data_url(shown["image_url"]["url"]).open())
            chat = [{"role": "user", "content": [{"type": "image"}, question]}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            inputs = sampler.vision.processor(text, [image])
            values, tokens = model(**inputs).logits[0, -1].float().log_softmax(-1).topk(body["top_logprobs"])
            pieces = [tokenizer.decode([token]) for token in tokens]
            top = [{"token": piece, "logprob": value} for piece, value in zip(pieces, values.tolist(), strict=True)]
            choice = {"logprobs": {"content": [{"top_logprobs": top}]}}
            usage = {"prompt_tokens": inputs["input_ids"].shape[1]}
            return 200, {}, json.dumps({"choices": [choice], "usage": usage}).encode()

        with answering(reply) as url:
            return pictures.check_pictures(VllmClient(Connection(url), "model", {}), probes, asked)

    assert checked(lambda image: image).agrees
    assert checked(lambda image: image.transpose(Image.Transpose.ROTATE_180)).cause == pictures.OTHER_PICTURE
    larger = checked(lambda image: image.resize((192, 128)))
    assert larger.agrees is False and "in the server" in larger.evidence
    assert checked(None).cause == pictures.NOT_TAKEN
