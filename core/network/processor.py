"""A model's own processor, which turns pictures into its tower's inputs and their marks into tokens.

Only transformers' classes are built, never a repository's, and Pillow's backends wherever there is one.
"""

import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import transformers
from PIL.Image import Image
from transformers.models.auto import image_processing_auto, processing_auto
from transformers.utils.import_utils import is_torchvision_available

from bitlathe.core.errors import Refused

PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
TOKENIZER = "tokenizer_config.json"
TYPE_NAMES = ("mm_token_type_ids", "token_type_ids")
_SAME_FOR_PICTURES = {"SmolVLMProcessor": "Idefics3Processor"}  # the first needs another package, for its videos
_COPY_FILES = f"Copy the base model's {IMAGE_PROCESSOR} and {PROCESSOR} beside it."
_IMAGE_PROCESSORS = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
_PROCESSORS = processing_auto.PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
Documents = Mapping[str, Mapping[str, Any]]


class Processor:
    """`files` are the processor's JSON files, by name."""

    def __init__(self, model_type: str, files: Documents, tokenizer: Any) -> None:
        settings = dict(files.get(PROCESSOR, {}))
        of_images = settings.get("image_processor") or files.get(IMAGE_PROCESSOR)
        if not isinstance(of_images, Mapping):
            raise Refused(f"The model has no {IMAGE_PROCESSOR}, so it cannot be shown pictures. {_COPY_FILES}")
        named = settings.get("processor_class") or of_images.get("processor_class")
        try:
            images = _image_processor(model_type, of_images)
            kind = _processor_class(str(named), model_type)
            # Videos and sound are never given, and their processors need torchvision or torchaudio.
            parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images}
            parts |= {"video_processor": images} if "video_processor" in parts else {}
            parts["tokenizer"] = tokenizer = deepcopy(tokenizer)  # some processors add tokens
            if isinstance(named := files.get(TOKENIZER, {}).get("extra_special_tokens"), dict):  # a GGUF's lacks them
                tokenizer._set_model_specific_special_tokens(named)
            accepted = inspect.signature(kind.__init__).parameters.keys() - {"self", "kwargs", "audio_tokenizer"}
            lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
            self._processor = lenient(**{key: value for key, value in settings.items() if key in accepted} | parts)
            self.mark = str(self._processor.image_token)
        except Refused:
            raise
        except ImportError:  # not every processor has a Pillow backend, and in older releases fewer do
            raise Refused(
                f"transformers {transformers.__version__} needs torchvision for the pictures of {model_type}. Install "
                "the torchvision that goes with your torch, try a newer transformers, or leave the pictures out."
            ) from None
        except Exception as error:  # transformers raises many kinds for settings that it dislikes
            cause = f"The model's processor cannot be loaded ({type(error).__name__}: {error})."
            raise Refused(f"{cause} {_COPY_FILES}") from None

    def __call__(self, text: str, images: Sequence[Image]) -> dict[str, Any]:
        """The model's arguments for a batch of one text, which has a mark for each picture."""
        return dict(self._processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"))


def _image_processor(model_type: str, settings: Mapping[str, Any]) -> Any:
    usual = _IMAGE_PROCESSORS.get(model_type) or {}
    names = [str(settings.get("image_processor_type")).removesuffix("Fast"), usual.get("torchvision", "")]
    for name in (each.removesuffix("Pil") for each in names if "ImageProcessor" in each):
        if hasattr(transformers, f"{name}Pil"):
            return getattr(transformers, f"{name}Pil").from_dict(dict(settings))
        if hasattr(transformers, name):
            if not is_torchvision_available():
                raise ImportError
            return getattr(transformers, name).from_dict(dict(settings))
    raise Refused(f"transformers has no image processor for {model_type}. Upgrade it, or leave the pictures out.")


def _processor_class(named: str, model_type: str) -> Any:
    """A class that transformers does not list is a repository's own, and the family's stands in for it."""
    name = named if named in _PROCESSORS.values() else _PROCESSORS.get(model_type)
    if not name:
        raise Refused(f"transformers has no processor for {model_type}. Upgrade it, or leave the pictures out.")
    if name == "PixtralProcessor" and not is_torchvision_available():
        return _pixtral()
    return getattr(transformers, _SAME_FOR_PICTURES.get(name, name))


def _pixtral() -> Any:
    """Its module imports one function from the torchvision backend's. The Pillow backend has the same."""
    package = "transformers.models.pixtral"
    backend = f"{package}.image_processing_pixtral"
    sys.modules[backend] = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[backend]
