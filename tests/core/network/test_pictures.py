"""Samples with pictures go through the blocks one at a time as they do through transformers' whole model."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import stand_in_processors
import torch
from small import model_class
from streamed import gap
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from vision_models import FAMILIES, picture, sampler_for, seeing_model, two_pictures

from bitlathe.core.calibration.chat_template import Chat
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.generation_model import Decoder
from bitlathe.core.evaluation.tasks.batch_decoder import BatchDecoder
from bitlathe.core.evaluation.tasks.task import Prompt, Spelling
from bitlathe.core.network import vision_encoder
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.sample import Sample, vision_document
from bitlathe.core.network.states import advanced, embedded

CPU = torch.device("cpu")
USUAL = ("gemma3", "qwen3_vl")  # masks; positions and features within the blocks


def families(names):
    return [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in names]


def streamed(source, samples, folder):
    """Each sample's logits, from one padded batch whose states lie on disk between the blocks."""
    network = network_for(source, CPU, torch.float32, len(samples[0]), vision_document(samples))
    states = embedded(folder / "0", network, source, samples)
    for index in range(len(source.architecture.blocks)):
        states = advanced(network, index, network.load_block(index, source), states, folder / str(index + 1), 1 << 14)
    return [network.head(source)(batch.hidden)[0] for batch in states.batches(1, CPU)]


def own_inputs(sampler, chat):
    """As transformers' manual has them: the whole text and both pictures, in one call of the processor."""
    images, processor = [picture.open() for picture in chat.pictures], sampler.vision.processor
    if sampler.templated:
        return processor(sampler.text(chat), images)
    prompt = sampler.text(Chat(chat.messages[:1]))
    answer = chat.messages[1]["content"][0]
    inputs = processor._processor(text=[prompt], images=[images], suffix=answer, add_special_tokens=False)
    cut = ("input_ids", "token_type_ids", "attention_mask")  # it adds an EOS
    inputs = inputs.convert_to_tensors("pt")
    return {name: each[:, :-1] if name in cut else each for name, each in inputs.items() if name != "labels"}


@pytest.mark.parametrize("model_type", families([*FAMILIES, *stand_in_processors.FAMILIES]))
@torch.no_grad()
def test_logits_with_two_pictures_equal_transformers_own(model_type, tmp_path, monkeypatch):
    if family := stand_in_processors.FAMILIES.get(model_type):
        monkeypatch.setattr(vision_encoder, "Processor", stand_in_processors.StandInProcessor)
    source = Source(seeing_model(model_type, tmp_path / "model", family))
    sampler, chat = sampler_for(source, CPU, torch.float32), two_pictures()
    sample = sampler.sample(chat, 512)
    inputs = own_inputs(sampler, chat)
    assert sample.ids == inputs["input_ids"][0].tolist()
    answer = sampler.encoder.tokenizer.decode([sample.ids[place] for place in sample.scored], skip_special_tokens=True)
    assert answer == chat.messages[1]["content"][0]

    model = model_class(model_type).from_pretrained(source.folder, dtype=torch.float32).float()
    if model_type == "cosmos3_edge":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    expected = model(**inputs, use_cache=False).logits[0]
    text = Sample(sample.ids[-20:])
    with_pictures, without = streamed(source, [sample, text], tmp_path)
    assert gap(with_pictures, expected) < 1e-4
    causal = {"token_type_ids": torch.ones(1, len(text), dtype=torch.long)} if model_type == "paligemma" else {}
    assert gap(without, model(input_ids=torch.tensor([text.ids]), use_cache=False, **causal).logits[0]) < 1e-4
    assert gap(model(input_ids=inputs["input_ids"], use_cache=False).logits[0], expected) > 1e-2  # pictures matter

    decoder, start = Decoder(source, CPU, torch.float32, sample.shown), sample.scored[0]
    cache = decoder.new_cache()
    steps = [decoder.next_logits(ids, cache) for ids in (sample.ids[:start], *([each] for each in sample.ids[start:]))]
    assert gap(torch.stack(steps), expected[start - 1 :]) < 1e-4


@pytest.mark.parametrize("model_type", families([*USUAL, "gemma4", "qwen3_5"]))
@torch.no_grad()
def test_a_padded_batch_answers_as_transformers_does_for_each_prompt_alone(model_type, tmp_path):
    source = Source(seeing_model(model_type, tmp_path))
    sampler = sampler_for(source, CPU, torch.float32)
    model = model_class(model_type).from_pretrained(source.folder, dtype=torch.float32).float()
    expected = {}
    for seed, words in enumerate(("What is it?", "Tell me all about the old stone bridge.", "And this?")):
        chat = Chat([{"role": "user", "content": [picture(seed, (64 + 32 * seed, 64)), words]}])
        sample, limit = sampler.sample(chat, 64), 3 + seed  # so that rows leave the batch
        whole = model.generate(**own_inputs(sampler, chat), max_new_tokens=limit, do_sample=False, eos_token_id=None)
        expected[Prompt(tuple(sample.ids), limit, shown=sample.shown)] = str(whole[0, len(sample) :].tolist())
    answers = {}
    for _, ended in BatchDecoder(source, CPU, list(expected)).answers(list(expected), Spelling(str, frozenset())):
        answers |= ended
    assert answers == expected


def test_every_verified_vision_family_is_tested():
    lines = (Path(__file__).parents[3] / "docs/families.md").read_text(encoding="utf-8").splitlines()
    verified = set(re.findall(r"`([\w-]+)`", next(line for line in lines if line.startswith("`afmoe`"))))
    assert verified & MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() == {*FAMILIES, *stand_in_processors.FAMILIES}


def test_a_tower_in_8_bits_is_refused_and_no_repositorys_processor_runs(tmp_path):
    folder = seeing_model("llava", tmp_path)
    (folder / "own.py").write_text("raise SystemExit")
    settings = json.loads((folder / "processor_config.json").read_text())
    settings |= {"processor_class": "OwnProcessor", "auto_map": {"AutoProcessor": "own.OwnProcessor"}}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    shown = sampler_for(Source(folder), CPU, torch.float32).sample(two_pictures(), 8).shown
    vision, name = Source(folder).vision(), "multi_modal_projector.linear_1.weight"
    tensors = {**vision.tensors, name: vision.tensors[name].to(torch.float8_e4m3fn)}
    shown.encoder.attach(replace(vision, tensors=tensors), CPU, torch.float32)
    with pytest.raises(Refused, match=r"tower is incomplete or quantized: it lacks .*linear_1\.weight"):
        shown.encoder.features(shown)


@pytest.mark.slow
def test_smolvlms_processor_gives_what_the_one_in_its_place_does(tmp_path, monkeypatch):
    source = Source(seeing_model("smolvlm", tmp_path))
    ours = own_inputs(sampler_for(source, CPU, torch.float32), two_pictures())
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    monkeypatch.setattr("bitlathe.core.network.processor._SAME_FOR_PICTURES", {})
    sampler = sampler_for(source, CPU, torch.float32)
    assert type(sampler.vision.processor._processor).__name__ == "SmolVLMProcessor"
    theirs = own_inputs(sampler, two_pictures())
    assert all(torch.equal(ours[name], theirs[name]) for name in ("input_ids", "pixel_values", "pixel_attention_mask"))


def test_a_processor_that_needs_torchvision_says_so(monkeypatch):
    monkeypatch.setattr("bitlathe.core.network.processor.is_torchvision_available", lambda: False)
    with pytest.raises(Refused, match="needs torchvision for the pictures of llama4"):
        vision_encoder.Processor("llama4", {"preprocessor_config.json": {"do_resize": True}}, None)


@pytest.mark.parametrize("model_type", families(["gemma3", "gemma4", "paligemma"]))  # whose pictures attend both ways
@torch.no_grad()
def test_a_run_on_text_alone_sees_no_later_token(model_type, tmp_path):
    source = Source(seeing_model(model_type, tmp_path / "model"))
    ids = list(range(20, 40))
    whole, start = (streamed(source, [Sample(each)], tmp_path)[0] for each in (ids, ids[:10]))
    assert gap(whole[:10], start) < 1e-4
