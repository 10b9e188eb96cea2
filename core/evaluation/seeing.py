"""Joining a checkpoint's processor and tower to the samples that have pictures."""

from collections.abc import Iterable
from pathlib import Path

import torch

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration.picture_samples import PictureSampler
from bitlathe.core.calibration.tokens import Encoder
from bitlathe.core.checkpoint.vision import processor_files
from bitlathe.core.network.sample import Sample
from bitlathe.core.network.vision_encoder import VisionEncoder
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.devices import fast_dtype


def picture_sampler(model: Architecture, folder: Path, encoder: Encoder, context: int) -> PictureSampler | None:
    """None for a model that takes no pictures. `folder` need not hold the weights yet."""

    def load() -> VisionEncoder:
        return VisionEncoder(model.document, processor_files(folder), encoder.tokenizer)

    return PictureSampler(encoder, load, context) if model.takes_pictures else None


def encoders_of(samples: Iterable[Sample]) -> set[VisionEncoder]:
    found = {sample.shown.encoder for sample in samples if sample.shown}
    return {each for each in found if isinstance(each, VisionEncoder)}


def attach_tower(samples: Iterable[Sample], weights: Weights, device: torch.device) -> None:
    """Every model that reads these samples gets their pictures from this one's tower."""
    for encoder in encoders_of(samples):
        vision = weights.vision()
        assert vision
        encoder.attach(vision, device, fast_dtype(device))
