"""With each family's projector file, llama.cpp sees a picture as transformers does: in the tower's output, and in the
log-probabilities of the text that follows."""

import base64
import functools
import json
import math
import re
import shutil
import string
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from llama_cpp import PICTURE, after_picture, llama_server, log_probabilities, ollama_server, run
from PIL import Image
from projector_models import MODELS, TOKENS, projector_model
from runs import findings, run_small
from small import model_class

from bitlathe.core.checkpoint.files.gguf_files import find_gguf, find_projector
from bitlathe.core.exports.gguf.file import Entry, add_keys, write_file
from bitlathe.core.formats.gguf.projectors.planning import tower_file
from bitlathe.core.formats.gguf.projectors.table import PROJECTORS, layout_of, processor_keys

PROMPT = f"Look: {PICTURE} What is it?"
IDS = torch.randint(3, 380, (24,), generator=torch.Generator().manual_seed(0)).tolist()
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def get(name):
        folder = tmp_path_factory.mktemp("seeing")
        source = projector_model(name, folder / "source")
        events = run_small(source, folder / "out", quant="BF16")
        file = find_gguf(folder / "out")
        run("llama-quantize", file, folder / "float32.gguf", "F32", 1)  # whose kernels do not round activations
        paths = {"source": source, "picture": source.with_suffix(".png"), "projector": find_projector(file)}
        return SimpleNamespace(file=folder / "float32.gguf", events=events, **paths)

    return get


def picture_inputs(name, export):
    settings = json.loads((export.source / "preprocessor_config.json").read_text())
    processor = getattr(transformers, f"{MODELS[name].processor}ImageProcessorPil").from_dict(settings)
    inputs = dict(processor(Image.open(export.picture), return_tensors="pt"))
    return {key: each for key, each in inputs.items() if key not in ("num_crops", "num_soft_tokens_per_image")}


def as_in_build_9222(model, is_picture):
    """Gemma 4's two faults there, which `pictures-differ` names. Gives the masks."""
    embedder = model.model.embed_vision
    embedder.forward = lambda inputs_embeds: embedder.embedding_pre_projection_norm(
        embedder.embedding_projection(inputs_embeds)
    )
    sees = torch.ones(len(is_picture), len(is_picture), dtype=torch.bool).tril() | is_picture[:, None] & is_picture
    return dict.fromkeys(("full_attention", "sliding_attention"), sees[None, None])


@torch.no_grad()
def in_transformers(name, export, shown):
    """The picture's rows of the language model's input, and the logits after each of IDS."""
    model = model_class(MODELS[name].model_type).from_pretrained(export.source, dtype=torch.float32).float()
    ids = torch.tensor([[model.config.image_token_id if each is None else each for each in shown] + IDS])
    is_picture, inputs = ids[0] == model.config.image_token_id, picture_inputs(name, export)
    if name == "mistral3":  # llama.cpp's tower gives the marks between rows too
        columns = MODELS[name].picture[0] // 28
        ids[0, is_picture.nonzero()[columns :: columns + 1, 0]] = TOKENS["[IMG_BREAK]"]
    elif name == "gemma3":
        inputs["token_type_ids"] = is_picture[None].long()
    elif name.startswith("gemma4"):
        inputs["attention_mask"] = as_in_build_9222(model, is_picture)
    elif name.startswith("qwen"):
        inputs["mm_token_type_ids"] = is_picture[None].long()
    given = {}
    language = getattr(model.model, "language_model", None) or model.model.text_model
    language.register_forward_pre_hook(lambda _module, _args, kwargs: given.update(kwargs), with_kwargs=True)
    logits = model(input_ids=ids, **inputs, use_cache=False).logits[0, -len(IDS) :]
    rows = [given["inputs_embeds"][0, is_picture], *(given.get("deepstack_visual_embeds") or ())]
    return torch.cat(rows, 1).numpy(), logits.numpy()


def errors(name, export, file=None, projector=None):
    """Of the tower's output, and of the log-probabilities, relative to their spread. A near tie may flip a router."""
    shown, *theirs = after_picture(file or export.file, projector or export.projector, export.picture, PROMPT, IDS)
    ours = in_transformers(name, export, shown)
    return [np.quantile((one - other).std(1) / other.std(1), 0.9) for one, other in zip(theirs, ours, strict=True)]


def test_every_projector_has_a_model():
    assert {model.model_type for model in MODELS.values()} == set(PROJECTORS)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_sees_what_transformers_sees(exported, name):
    assert max(errors(name, exported(name))) < TOLERANCE


def transposed_kernel(reader):
    kernel = next(each for each in reader.tensors if each.name == "v.patch_embd.weight").data
    kernel[...] = kernel.swapaxes(-1, -2).copy()


def unpaired_queries(reader):
    rows = next(each for each in reader.tensors if each.name == "v.blk.0.attn_q.weight").data
    rows[...] = rows.reshape(2, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape).copy()


def with_key(key, *values):
    def plant(reader):
        field = reader.fields[key]
        for place, value in zip(field.data, values, strict=True):
            field.parts[place][0] = value

    return plant


@pytest.mark.parametrize(
    ("name", "which", "plant"),
    [
        ("lfm2-vl", "projector", transposed_kernel),
        ("mistral3", "projector", unpaired_queries),
        ("gemma3", "projector", with_key("clip.vision.image_mean", 0.5, 0.5, 0.5)),
        ("qwen2.5-vl", "projector", with_key("clip.vision.n_wa_pattern", 3)),
        ("qwen2-vl", "file", with_key("qwen2vl.rope.dimension_sections", 12, 12, 8, 0)),
    ],
)
def test_a_mistake_would_show_in_the_log_probabilities(exported, tmp_path, name, which, plant):
    wrong = shutil.copy(getattr(exported(name), which), tmp_path / "wrong.gguf")
    reader = gguf.GGUFReader(wrong, "r+")
    plant(reader)
    reader.data.flush()
    assert errors(name, exported(name), **{which: wrong})[1] > 2 * TOLERANCE


@pytest.fixture(scope="module")
def ollama():
    with ollama_server() as server:
        yield server


@pytest.mark.parametrize(
    ("name", "sees"),
    [("idefics3-tiled", True), ("mistral3", True), *((name, False) for name in ("lfm2-vl", "qwen2.5-vl", "qwen3-vl"))],
)
def test_the_modelfile_runs_in_ollama_with_pictures_or_says_that_it_does_not(exported, ollama, name, sees):
    export = exported(name)
    assert bool(findings(export.events, "ollama-text-only")) != sees
    ollama.ollama("create", "small", "-f", export.projector.with_name("Modelfile"))
    options = {"num_predict": 1, "temperature": 0, "num_ctx": 512, "num_thread": 1}
    asked = {"model": "small", "raw": True, "stream": False, "logprobs": True, "top_logprobs": 20, "options": options}
    asked["images"] = [base64.b64encode(export.picture.read_bytes()).decode()] * sees
    for text in (f"quickbrownfox{letter}" for letter in string.ascii_lowercase):
        answer = ollama.ask("/api/generate", asked | {"prompt": "[img-0]" * sees + text})
        if answer.get("logprobs"):  # a token that ends mid-character gets none
            break
    ollama.ask("/api/generate", {"model": "small", "keep_alive": 0})
    ids = json.loads(run("llama-tokenize", "-m", export.file, "-p", text, "--ids", "--log-disable").stdout)
    if sees:  # Ollama puts a BOS before each picture too
        expected = after_picture(export.file, export.projector, export.picture, f"<s><s>{PICTURE}", ids[1:])[2]
    else:
        expected = log_probabilities(export.file, ids)
    found = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    assert np.abs(np.sort(expected[-1])[::-1][:20] - found).max() < 0.05


@pytest.mark.parametrize(
    ("name", "vision", "tokens"),  # those of the picture that llama.cpp sets its buffer aside for at the start
    [
        ("smolvlm", {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}, 256),
        ("mistral3", {"patch_size": 14}, 256),
        ("gemma4-edge", {"position_embedding_size": 64}, 256),
        ("qwen3.5", {"depth": 2}, 46 * 46),
    ],
)
def test_the_planned_buffer_is_near_the_servers_at_true_widths(exported, tmp_path, name, vision, tokens):
    document = {"model_type": MODELS[name].model_type, "vision_config": vision | {"num_hidden_layers": 2}}
    projector, layout = PROJECTORS[document["model_type"]], layout_of(document, 256)
    writer = gguf.GGUFWriter(None, "clip")
    add_keys(writer, layout.keys | processor_keys(projector, {}))
    shapes = {each.name: each.shape for each in layout.tensors} | dict.fromkeys(projector.token_rows, (256,))
    entries = []
    for tensor, shape in shapes.items():
        zeros = torch.zeros(4 * math.prod(shape), dtype=torch.uint8)
        entries.append(
            Entry(tensor, shape, gguf.GGMLQuantizationType.F32, len(zeros), functools.partial(list, [zeros]))
        )
    write_file(tmp_path / "mmproj.gguf", writer, entries)
    with llama_server(exported(name).file, "--mmproj", tmp_path / "mmproj.gguf", "--warmup", "-lv", 4) as server:
        logged = re.findall(r"alloc_compute_meta: +CPU compute buffer size = +([\d.]+) MiB", server.log.read_text())
    ratio = tokens * tower_file(layout.keys, 0, 0, 0).token_bytes / (float(logged[-1]) * 2**20)
    assert 1 <= ratio < 1.35
