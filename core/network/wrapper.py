"""transformers' class for a whole vision-language model: a tower, and a language model to which it hands on."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from bitlathe.core.families.derived.meta_model import meta_model, read_config
from bitlathe.core.network.processor import TYPE_NAMES

AXES = 3  # of a multimodal rotation: time, height and width
_TEXT_TYPES = {"paligemma": 1}  # the token type of causal text, where it is not 0


class _Reached(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


def picture_token(document: dict[str, Any]) -> int | None:
    """The id at whose places the tower's outputs go."""
    return getattr(read_config(document), "image_token_id", None)


class Wrapper:
    """What a family's pictures add to its language model's arguments."""

    def __init__(self, document: dict[str, Any]) -> None:
        """`document` is a config.json. The model has no memory behind its parameters."""
        self.model = model = meta_model(read_config(document))
        paths = (path for path, _ in model.named_modules() if path.endswith(("language_model", "text_model")))
        self.path = next(paths)
        self.language: nn.Module = model.get_submodule(self.path)
        self.hidden: int = model.config.get_text_config().hidden_size
        self.has_axes = hasattr(model.base_model, "get_rope_index")
        # How many blocks' outputs get features from inside the tower added.
        self.deep = 0
        if "deepstack_visual_embeds" in inspect.signature(self.language.forward).parameters:
            self.deep = len(model.config.vision_config.deepstack_visual_indexes)
        accepted = inspect.signature(model.forward).parameters
        self.types_name = next((name for name in TYPE_NAMES if name in accepted), None)
        self.text_type = _TEXT_TYPES.get(model.config.model_type, 0)

    def handed_on(self, run: Callable[[], object]) -> dict[str, Any]:
        """The arguments with which `run` reaches the language model. It goes no further."""

        def stop(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
            raise _Reached(kwargs)

        try:
            with self.language.register_forward_pre_hook(stop, with_kwargs=True):
                run()
        except _Reached as reached:
            return reached.arguments
        raise AssertionError("the model never calls its language model")
