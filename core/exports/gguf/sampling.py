"""The source's sampling defaults, which vLLM would take from generation_config.json, for llama.cpp and Ollama."""

from collections.abc import Mapping
from typing import NamedTuple

from gguf import GGUFWriter

from bitlathe.core.checkpoint.files.documents import GENERATION_CONFIG, read_if_sound
from bitlathe.core.checkpoint.sources.padding import Padded
from bitlathe.core.checkpoint.tokenizer.files import tokenizer_files


class _Setting(NamedTuple):
    key: str  # under `general.sampling`
    parameter: str  # in a Modelfile
    least: float
    most: float


_SETTINGS = {
    "temperature": _Setting("temp", "temperature", 0, 100),
    "top_k": _Setting("top_k", "top_k", 0, 1 << 30),
    "top_p": _Setting("top_p", "top_p", 1e-6, 1),
    "min_p": _Setting("min_p", "min_p", 0, 1),
    "repetition_penalty": _Setting("penalty_repeat", "repeat_penalty", 1e-6, 100),
}
Sampling = Mapping[str, float]  # by transformers' names


def source_sampling(source: Padded) -> Sampling:
    """What is no number within its range is left to the server."""
    path = tokenizer_files(source.folder, source.adapter).get(GENERATION_CONFIG, source.folder / GENERATION_CONFIG)
    stated, found = read_if_sound(path), {}
    for name, setting in _SETTINGS.items():
        if type(stated.get(name)) in (int, float) and setting.least <= stated[name] <= setting.most:
            found[name] = int(stated[name]) if name == "top_k" else stated[name]
    return found


def add_sampling(writer: GGUFWriter, sampling: Sampling) -> None:
    for name, value in sampling.items():
        key = f"general.sampling.{_SETTINGS[name].key}"
        if name == "top_k":
            writer.add_int32(key, int(value))
        else:
            writer.add_float32(key, value)


def parameter_lines(sampling: Sampling) -> list[str]:
    return [f"PARAMETER {_SETTINGS[name].parameter} {value}" for name, value in sampling.items()]
