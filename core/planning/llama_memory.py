"""The buffers that llama.cpp sets aside besides the weights, and the memory that it has for them.

tests/llama_cpp/test_memory.py holds them to what llama-server logs.
"""

import math
import platform
import sys
from typing import NamedTuple

from bitlathe.core.architecture.description import Block, Cache
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.engine import Engine, ServerLimits
from bitlathe.core.engines.gpus import APPLE, CPU, GIB, machine_kind, memory_of
from bitlathe.core.formats.choices import PLAIN
from bitlathe.core.formats.gguf.types import TYPES
from bitlathe.core.formats.tower_file import TowerFile
from bitlathe.core.planning.footprint import FLOAT32
from bitlathe.core.planning.overhead import CUDA_CONTEXT
from bitlathe.core.settings import Target
from bitlathe.core.system.limits import host_memory

CELLS = 256  # a cache's length is a multiple of this
NARROW = TYPES["Q8_0"]  # of an 8-bit cache
CARD_MARGIN = GIB  # llama-server moves blocks to the CPU rather than leave less free
SYSTEM_SHARE, MOST_FOR_SYSTEM = 0.25, 4 * GIB  # of main memory, for everything else that runs
SMALL_MAC = 32 * GIB  # up to here Metal may use two thirds of the memory, and above it three quarters
HIDDEN_COPIES = 4


class Memory(NamedTuple):
    """One card's, or a machine's."""

    size_bytes: int
    reserved_bytes: int  # not for llama.cpp's buffers
    machine: str | None = None  # CPU or APPLE; None: it is a card's
    detected: bool = False  # nobody stated it, so it is that of the machine that plans


def this_machine() -> str:
    return APPLE if sys.platform == "darwin" and platform.machine() == "arm64" else CPU


def memory_for(target: Target) -> Memory | None:
    """With no card named it is this machine's. None: a card is named, but not its size."""
    stated, machine = target.gpu_memory_bytes or memory_of(target.gpu), machine_kind(target.gpu)
    if target.gpu == "any" and stated is None and target.pp == 1:
        machine = this_machine()
    if machine is None:
        return Memory(stated, CUDA_CONTEXT + CARD_MARGIN) if stated else None
    size = stated or host_memory()
    reserved = min(MOST_FOR_SYSTEM, round(SYSTEM_SHARE * size))
    if machine == APPLE:
        reserved = size // (3 if size <= SMALL_MAC else 4)
    return Memory(size, reserved, machine, detected=stated is None)


def can_narrow(caches: tuple[Cache, ...]) -> bool:
    """Whether each head's keys and values are whole blocks of the 8-bit type."""
    attending = [cache for cache in caches if cache.heads]
    return bool(attending) and all(cache.head_values % (2 * NARROW.block) == 0 for cache in attending)


def token_bytes(cache: Cache, narrow: bool) -> int:
    values = cache.heads * cache.head_values
    return NARROW.row_bytes(values) if narrow else PLAIN * values


def window_of(architecture: Architecture, engine: Engine, cache: Cache) -> int:
    """In most families it keeps every token, whatever window the config gives."""
    return cache.window if architecture.model_type in engine.sliding_families else 0


def cache_bytes(cache: Cache, window: int, context: int, limits: ServerLimits, narrow: bool = False) -> int:
    """One block's. The requests share the context, but each has its own window and its own recurrent state."""
    tokens = min(context, window * limits.requests + limits.tokens) if window else context
    return _padded(tokens) * token_bytes(cache, narrow) + FLOAT32 * cache.state_values * limits.requests


def compute_bytes(architecture: Architecture, blocks: range, context: int, limits: ServerLimits) -> int:
    """The activations of one step, in float32. The blocks and the head run in turn, and share this buffer."""
    hidden, tokens = architecture.config.size("hidden_size"), min(limits.tokens, _padded(context))
    kinds = {id(architecture.blocks[index]): architecture.blocks[index] for index in blocks}.values()
    mask = (FLOAT32 + PLAIN) * _padded(context)  # flash attention takes a 16-bit copy
    peak = mask + FLOAT32 * (HIDDEN_COPIES * hidden + max(_block_values(block, hidden) for block in kinds))
    if blocks.stop == len(architecture.blocks):
        peak = max(peak, FLOAT32 * (architecture.config.size("vocab_size") + 2 * hidden))
    return tokens * peak


def for_pictures(tower: TowerFile | None, context: int) -> tuple[int, tuple[str, ...]]:
    """A tower's own buffer, and the flags that keep a picture within the context."""
    if tower is None:
        return 0, ()
    tokens = tower.tokens_within(context)
    return tokens * tower.token_bytes, ("--image-max-tokens", str(tokens)) if tokens < tower.picture_tokens else ()


def _block_values(block: Block, hidden: int) -> int:
    """For one token: an MLP's gate, up and their product, or those of each expert that it chose, with their outputs."""
    dense = 3 * max((linear.columns for linear in block.linears if not linear.routed), default=0)
    if not (block.experts and block.down):
        return dense
    return max(dense, block.experts.per_token * (3 * block.down.columns + hidden))


def _padded(tokens: int) -> int:
    return math.ceil(tokens / CELLS) * CELLS
