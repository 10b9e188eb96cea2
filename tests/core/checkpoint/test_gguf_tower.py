"""A GGUF export with its projector file reads back as the model that it was made from, pictures included."""

import json
import shutil

import pytest
import torch
from runs import run_small
from streamed import gap
from vision_models import FAMILIES, seeing_model, two_pictures

from bitlathe.core.calibration.picture_samples import PictureSampler
from bitlathe.core.calibration.row_counts import RowCounts
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.files.gguf_files import find_gguf, find_projector
from bitlathe.core.checkpoint.opening import open_checkpoint
from bitlathe.core.checkpoint.tokenizer.of_source import source_tokenizer
from bitlathe.core.errors import Refused
from bitlathe.core.evaluation.generation_model import Decoder
from bitlathe.core.formats.gguf.projectors.table import PROJECTORS
from bitlathe.core.network.vision_encoder import VisionEncoder

CPU = torch.device("cpu")
CHANGES = {"qwen2_5_vl": {"fullatt_block_indexes": []}}  # llama.cpp wants a window in some block


def exported(model_type, folder):
    source = seeing_model(model_type, folder / "model")
    config = json.loads((source / "config.json").read_text())
    config["vision_config"] |= CHANGES.get(model_type, {})
    (source / "config.json").write_text(json.dumps(config))
    run_small(source, folder / "out", quant="BF16")
    return source, folder / "out"


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return exported("gemma3", tmp_path_factory.mktemp("gemma3"))


@torch.no_grad()
def seen(folder):
    """The ids of a conversation with two pictures, and the logits after them."""
    checkpoint, tokenizer = open_checkpoint(folder), source_tokenizer(folder, None)
    vision = checkpoint.vision()
    encoder = VisionEncoder(vision.document, vision.processor_files, tokenizer)
    encoder.attach(vision, CPU, torch.float32)
    sample = PictureSampler(Encoder(tokenizer, RowCounts()), lambda: encoder, 4096).sample(two_pictures(), 64)
    decoder = Decoder(checkpoint, CPU, torch.float32, sample.shown)
    return sample.ids, decoder.next_logits(sample.ids, decoder.new_cache())


def assert_alike(source, export):
    (ids, expected), (read_ids, logits) = seen(source), seen(export)
    assert read_ids == ids and gap(logits, expected) < 1e-3


def test_gemma_3_sees_as_its_source(gemma3):
    assert_alike(*gemma3)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(PROJECTORS.keys() & FAMILIES.keys() - {"gemma3"}))
def test_each_other_family_sees_as_its_source(model_type, tmp_path):
    assert_alike(*exported(model_type, tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"bitlathe.settings", b"otherone.settings", "another tool's"),
        (b'{"version":1', b'{"version":2', "of a newer bitlathe"),
        (b'"config":{', b'"config":[', "not readable"),
        (b'"patch_size":16', b'"patch_size":-1', "make no model"),
        (b"v.blk.0.ln1.bias", b"v.blk.9.ln1.bias", "v.blk.0.ln1.bias is missing"),
    ],
)
def test_a_damaged_or_foreign_projector_is_refused_only_for_pictures(gemma3, tmp_path, old, new, cause):
    projector = find_projector(find_gguf(shutil.copytree(gemma3[1], tmp_path / "out")))
    projector.write_bytes(projector.read_bytes().replace(old, new))
    checkpoint = open_checkpoint(projector.parent)
    with pytest.raises(Refused, match=cause):
        checkpoint.vision()
