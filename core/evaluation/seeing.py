"""Joining a checkpoint's processor and tower to the samples that have pictures."""

from collections.abc import Iterable
from pathlib import Path

import torch

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.picture_samples import PictureSampler
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.adapters.adapter import Adapter
from bitlathe.core.checkpoint.base import Checkpoint
from bitlathe.core.checkpoint.files.image_settings import processor_documents
from bitlathe.core.errors import Refused
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.vision_encoder import VisionEncoder
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.devices import fast_dtype


def picture_sampler(
    model: Architecture, folder: Path, adapter: Adapter | None, encoder: Encoder, context: int
) -> PictureSampler | None:
    """None for a model that takes no pictures. `folder` need not hold the weights yet."""

    def load() -> VisionEncoder:
        files = processor_documents(folder, adapter.folder if adapter else None)
        return VisionEncoder(model.document, files, encoder.tokenizer)

    return PictureSampler(encoder, load, context) if model.takes_pictures else None


def own_sampler(weights: Checkpoint, encoder: Encoder, device: torch.device) -> PictureSampler:
    """For prompts to one model, as a server would make them today, with that model's own tower."""
    vision = weights.vision()
    if vision is None:
        lacks = "has no projector file of bitlathe's beside it" if weights.path.is_file() else "has no vision tower"
        raise Refused(f"{weights.path} {lacks}, so it cannot be shown a picture. Leave the picture out.")
    tower = VisionEncoder(vision.document, vision.processor_files, encoder.tokenizer)
    tower.attach(vision, device, fast_dtype(device))
    context = weights.architecture.config.size("max_position_embeddings", 1 << 20)
    return PictureSampler(encoder, lambda: tower, context, day=None)


def encoders_of(samples: Iterable[Sample]) -> set[VisionEncoder]:
    found = {sample.shown.encoder for sample in samples if sample.shown}
    return {each for each in found if isinstance(each, VisionEncoder)}


def attach_tower(samples: Iterable[Sample], weights: Weights, device: torch.device) -> None:
    """Every model that reads these samples gets their pictures from this one's tower."""
    for encoder in encoders_of(samples):
        vision = weights.vision()
        assert vision
        encoder.attach(vision, device, fast_dtype(device))
