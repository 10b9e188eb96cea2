"""What llama.cpp 9222 and Ollama 0.24 can load. docs/engines.md says what was tried in them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.engine import LOOPBACK, Engine, ServerLimits
from bitlathe.core.engines.rules import Kernel, Layers, Support
from bitlathe.core.formats.gguf.families import FAMILIES, architecture_name, metadata, refusal
from bitlathe.core.settings import Target
from bitlathe.core.system.program import shell_line

# Tokens. Left alone, llama-server sets aside a cache for the model's whole context, which may exceed its weights.
DEFAULT_CONTEXT = 4096
STEP_TOKENS = 512
LONGEST_NAME = 80  # characters in one part of an Ollama model's name
# Each tensor names its own type, and every backend has a kernel for each.
ANY_TYPE = Layers((Kernel("ggml", bits=tuple(range(1, 33))),))
GGUF = Support(ANY_TYPE, ANY_TYPE, ANY_TYPE, ANY_TYPE, mixes_bits=True, mixes_experts=True)
_SCALED_OTHERWISE = ("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "mistral3")  # by Ollama's own code
_refusal = lru_cache(maxsize=4)(refusal)  # it lists every tensor, and the advice asks for each of its plans
_metadata = lru_cache(maxsize=4)(metadata)


def server_words(file: str, flags: Sequence[str]) -> list[str]:
    return ["llama-server", "-m", file, *flags, *LOOPBACK, "--offline"]


def projector_flags(projector: Path) -> tuple[str, ...]:
    return "--mmproj", str(projector.absolute())


def model_name(file: Path) -> str:
    """What Ollama is told to call a file. Its names hold only letters, digits and a few marks."""
    return re.sub(r"[^a-z0-9_.]+", "-", file.stem.lower()).strip("-.")[:LONGEST_NAME] or "model"


def create_words(file: Path) -> list[str]:
    return ["ollama", "create", model_name(file), "-f", str(file.with_name("Modelfile"))]


@dataclass(frozen=True, eq=False)
class LlamaCpp(Engine):
    """The path that it is given is the .gguf file's, not its folder's."""

    sms: range = range(1000)
    formats: Mapping[str, Support] = field(default_factory=lambda: {"gguf": GGUF})
    families: frozenset[str] = frozenset()
    needs_gpu: bool = False
    own_tokenizer: bool = True
    without_tp: str = "gives each GPU a run of whole blocks, so an export is not planned for a TP size"
    card_note: str = "For llama.cpp and what is built on it, such as Ollama and LM Studio."
    slides: bool = False
    sliding_families: frozenset[str] = frozenset(name for name, family in FAMILIES.items() if family.has_windows)
    slots: int = 1  # requests at once, by default

    def serve_words(self, folder: str, architecture: Architecture, target: Target, flags: Sequence[str]) -> list[str]:
        return server_words(folder, flags)

    def other_commands(self, path: Path) -> tuple[tuple[str, str], ...]:
        file = path.absolute()
        return (("Or add it to Ollama", shell_line(create_words(file))), *_after_creating(file))

    def limit_flags(self, context: int | None, requests: int | None) -> tuple[str, ...]:
        return ("-c", str(context or DEFAULT_CONTEXT))

    def limits(self, memory_bytes: int, sm: int) -> ServerLimits:
        return ServerLimits(STEP_TOKENS, self.slots)

    def serves(self, architecture: Architecture) -> bool:
        return not _refusal(architecture)

    def why_unserved(self, architecture: Architecture) -> str:
        return _refusal(architecture)

    def context_limit(self, architecture: Architecture) -> int | None:
        """The file declares less than the model's, where llama.cpp would ignore a sliding window."""
        declared = None if _refusal(architecture) else _metadata(architecture)["context_length"]
        return declared if isinstance(declared, int) else architecture.context_limit


class Ollama(LlamaCpp):
    def doubt(self, architecture: Architecture) -> str:
        """It has code of its own for some families. tests/llama_cpp holds the others' results to llama.cpp's."""
        if _refusal(architecture):
            return ""
        name, keys = architecture_name(architecture), _metadata(architecture)
        if name == "deepseek2":
            return "its own code for this family passes over groups of experts, and it loads only some of the sizes"
        has_usual_windows = "attention.sliding_window_pattern" not in keys and keys.get("rope.freq_base_swa") == 1e4
        cases = {
            "with rope scaling": name in _SCALED_OTHERWISE and "rope.scaling.type" in keys,
            "with such sliding windows": name == "gemma3" and not has_usual_windows,
            "with experts behind a latent projection": bool(keys.get("moe_latent_size")),
        }
        case = next((words for words, holds in cases.items() if holds), "")
        return case and f"for a small model {case}, its results differed from llama.cpp's"

    def serve_words(self, folder: str, architecture: Architecture, target: Target, flags: Sequence[str]) -> list[str]:
        return create_words(Path(folder))

    def other_commands(self, path: Path) -> tuple[tuple[str, str], ...]:
        return _after_creating(path.absolute())


def _after_creating(file: Path) -> tuple[tuple[str, str], ...]:
    return (
        ("Then chat in Ollama", shell_line(["ollama", "run", model_name(file)])),
        ("Or copy it into LM Studio", shell_line(["lms", "import", "--copy", str(file)])),
    )


LLAMA_CPP = LlamaCpp(
    name="llama.cpp", title="llama.cpp", rank=50, slots=4, narrow_cache=("-ctk", "q8_0", "-ctv", "q8_0")
)
OLLAMA = Ollama(name="ollama", title="Ollama", rank=60)
ENGINES = (LLAMA_CPP, OLLAMA)
