"""A model's tower, run by transformers' own forward pass as far as the language model. Its outputs are saved."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.network.processor import TYPE_NAMES, Documents, Processor
from bitlathe.core.network.sample import Picture, Shown
from bitlathe.core.network.skeleton import put_tensor
from bitlathe.core.network.weights import Vision
from bitlathe.core.network.wrapper import AXES, Wrapper, picture_token

# The language model's arguments that are saved here, or that the model makes again from a sample's ids and types.
_KNOWN = {
    *("inputs_embeds", "position_ids", "deepstack_visual_embeds", "visual_pos_masks"),
    *("attention_mask", "per_layer_inputs", "ple_input_ids"),
}
_OF_TEXT = ("input_ids", "attention_mask", "labels", *TYPE_NAMES)
_WITHOUT = "Leave the pictures out."


class VisionEncoder:
    """Samples are made before the weights are at hand, so the tower comes later, through `attach`.

    One sample's pixels are in memory at a time, and the tower only from its first use until `unload`.
    """

    def __init__(self, document: dict[str, Any], files: Documents, tokenizer: Any) -> None:
        self.document = document
        self.processor = Processor(str(document.get("model_type")), files, tokenizer)
        self.folder: Path | None = None  # where outputs are saved; by default a temporary one
        self._load: Callable[[], Wrapper] | None = None
        self._wrapper: Wrapper | None = None
        self._latest: tuple[Shown, dict[str, Tensor]] | None = None

    def attach(self, vision: Vision, device: torch.device, dtype: torch.dtype) -> None:
        self._load, self._device, self._dtype = partial(_with_tower, vision, device, dtype), device, dtype

    def unload(self) -> None:
        self._wrapper = None

    def encode(self, text: str, pictures: Sequence[Picture]) -> tuple[list[int], list[int], list[int]]:
        """The ids of a text that has a mark for each picture, their types, and the places that the tower fills."""
        inputs = self.processor(text, [picture.open() for picture in pictures])
        ids: list[int] = inputs["input_ids"][0].tolist()
        types: list[int] = next((inputs[name][0].tolist() for name in TYPE_NAMES if name in inputs), [])
        return ids, types, [place for place, token in enumerate(ids) if token == self._picture_token]

    def features(self, shown: Shown) -> dict[str, Tensor]:
        """On the host: `embeddings` [places, 1 + deep, hidden], and in some families `positions` [ids, AXES]."""
        if self._latest is None or self._latest[0] != shown:  # each token of an answer asks again
            self._latest = shown, self._saved_or_new(shown)
        return self._latest[1]

    def _saved_or_new(self, shown: Shown) -> dict[str, Tensor]:
        name = hashlib.sha256(json.dumps([shown.digests, shown.ids]).encode()).hexdigest()
        path = (self.folder or Path(self._scratch.name)) / f"{name}.safetensors"
        with suppress(OSError, SafetensorError):
            return load_file(path)
        found = self._run(shown)
        with suppress(OSError, SafetensorError):  # they can be computed again
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}")  # other workers may be reading
            save_file(found, unfinished)
            unfinished.replace(path)
        return found

    @cached_property
    def _picture_token(self) -> int | None:
        return picture_token(self.document)

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="bitlathe-")

    @torch.no_grad()
    def _run(self, shown: Shown) -> dict[str, Tensor]:
        assert self._load, "no tower is attached"
        wrapper = self._wrapper = self._wrapper or self._load()
        given = wrapper.handed_on(partial(wrapper.model, **self._inputs(wrapper, shown), use_cache=False))
        places = torch.tensor(shown.places, device=self._device)
        embeddings = given["inputs_embeds"][0]
        unknown = [name for name in given.keys() - _KNOWN if isinstance(given[name], Tensor | list | tuple | dict)]
        if unknown or embeddings.index_fill(0, places, 0).any():  # text is embedded as zeros here
            family = self.document["model_type"]
            raise Refused(f"{family} hands pictures to its blocks in a way that bitlathe does not follow. {_WITHOUT}")
        deep = given.get("deepstack_visual_embeds") or ()
        found = {"embeddings": torch.stack([embeddings[places], *deep], 1).cpu()}
        if not found["embeddings"].isfinite().all():
            raise RunFailed(f"The model's tower gives NaN or infinite values. Check its weights. {_WITHOUT}")
        if wrapper.has_axes:
            found["positions"] = given["position_ids"][-AXES:, 0].T.cpu().contiguous()
        return found

    def _inputs(self, wrapper: Wrapper, shown: Shown) -> dict[str, Any]:
        images = [picture.open() for picture in shown.pictures]
        inputs = self.processor(self.processor.mark * len(images), images)
        inputs = {name: each for name, each in inputs.items() if name not in _OF_TEXT}
        inputs["input_ids"] = torch.tensor([shown.ids], device="cpu")
        if shown.types and wrapper.types_name:
            inputs[wrapper.types_name] = torch.tensor([shown.types], device="cpu")
        elif wrapper.has_axes and wrapper.types_name:  # not every processor gives them unasked
            inputs[wrapper.types_name] = (inputs["input_ids"] == self._picture_token).long()
        for name, each in inputs.items():
            if isinstance(each, Tensor):
                inputs[name] = each.to(self._device, self._dtype if each.is_floating_point() else each.dtype)
        return inputs


def _with_tower(vision: Vision, device: torch.device, dtype: torch.dtype) -> Wrapper:
    """The whole model, in which only the tower has weights."""
    wrapper = Wrapper(vision.document)
    model = wrapper.model
    for name, parameter in model.named_parameters():  # it loads each tensor in its parameter's dtype
        put_tensor(model, name, parameter.to(dtype))
    tensors = {name: vision.tensors[name] for name in vision.tensors if not _hears(name)}
    # transformers would take 8-bit codes for the weights, without their scales.
    tensors = {name: each for name, each in tensors.items() if each.dtype.itemsize > 1 or each.dim() < 2}
    conversions: Any = get_model_conversion_mapping(model)
    settings = LoadStateDictConfig(dtype=dtype, weight_mapping=conversions)
    with torch.device("cpu"), _no_progress_bar():
        report, _ = convert_and_load_state_dict_in_model(model, tensors, settings)
    lacking = [*report.missing_keys, *(name for name, *_ in report.mismatched_keys)]
    if lacking := [name for name in lacking if _is_of_tower(wrapper, name)]:
        raise Refused(
            f"The model's tower is incomplete or quantized: it lacks {min(lacking)}. "
            f"Use a copy whose tower is whole. {_WITHOUT}"
        )
    zero = torch.zeros((), device=device, dtype=dtype)
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.is_meta:
            module.forward = partial(_zeros, zero, module.embedding_dim)  # type: ignore[method-assign]
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]:
        put_tensor(model, name, zero.expand(tensor.shape) if tensor.is_meta else tensor.to(device))
    return wrapper


def _is_of_tower(wrapper: Wrapper, name: str) -> bool:
    optional = wrapper.model._keys_to_ignore_on_load_missing or ()
    is_optional = any(re.search(pattern, name) for pattern in optional)
    return not (name.startswith((f"{wrapper.path}.", "lm_head.")) or _hears(name) or is_optional)


def _hears(name: str) -> bool:
    return "audio" in name


def _zeros(zero: Tensor, width: int, ids: Tensor) -> Tensor:
    return zero.new_zeros(*ids.shape, width)


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    """transformers' own, which would break into the run's."""
    earlier = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)
