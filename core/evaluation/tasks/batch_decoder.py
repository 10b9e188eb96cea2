"""Greedy answers to many prompts at once, from a model that need not fit in memory."""

import gc
import inspect
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bitlathe.core.calibration.tokens import shared_length
from bitlathe.core.evaluation.generation_layers import load_block, runs_packed
from bitlathe.core.evaluation.generation_model import whole_model
from bitlathe.core.evaluation.tasks.task import Prompt, Spelling
from bitlathe.core.network.attention import SDPA
from bitlathe.core.network.network import Network
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.sample import Shown, run_tower
from bitlathe.core.network.weights import Weights
from bitlathe.core.system.devices import free_memory, scoring_dtype, total_memory
from bitlathe.kernels.memory import out_of_memory

RESIDENT_BLOCKS = 0.5  # of the free memory
CACHES = 0.1  # of all the memory. Batches do not go by what is free, so that the answers repeat
MOST_ROWS = {"cpu": 64, "cuda": 256}
MOST_ROWS_OF_A_LARGE_MODEL = 1024  # each step may have to read it, so it takes as few steps as it can
PROMPT_TOKENS_AT_ONCE = 8192
Ended = dict[Prompt, str | None]  # None: the logits were not finite


class BatchDecoder:
    """Blocks stay on the device as far as they fit. The others are read each time that they run."""

    def __init__(self, weights: Weights, device: torch.device, prompts: Sequence[Prompt] = ()) -> None:
        """Those of the coming `prompts` that have pictures must be given here."""
        self._device = device
        vision = run_tower([prompt.shown for prompt in prompts if prompt.shown])
        self._network = network = network_for(weights, device, scoring_dtype(device), vision=vision)
        architecture, size = weights.architecture, network.dtype.itemsize
        count = len(architecture.blocks)
        sizes = [size * sum(map(math.prod, architecture.block_shapes(index).values())) for index in range(count)]
        outer = size * sum(map(math.prod, architecture.outer_shapes().values()))
        room = RESIDENT_BLOCKS * free_memory(device) - outer
        blocks, self.streamed = [], 0
        for index in range(count):
            room -= sizes[index]
            if room >= 0:
                blocks.append(_resident_block(network, weights, index))
            else:
                blocks.append(network.deferred_block(index, partial(_passing_block, network, weights, index)))
                self.streamed += 1
        self._model = whole_model(network, weights, blocks)
        is_large = outer + sum(sizes) > RESIDENT_BLOCKS * total_memory(device)
        self._most_rows = MOST_ROWS_OF_A_LARGE_MODEL if is_large else MOST_ROWS[device.type]
        self._traits = _Traits(self._model, device, network.windows_in_cache)

    def answers(self, prompts: Sequence[Prompt], spelling: Spelling) -> Iterator[tuple[int, Ended]]:
        """After each step, yields its number within its batch, and the answers that it has ended."""
        waiting = sorted(prompts, key=lambda prompt: (-prompt.limit, -len(prompt.ids)))
        while waiting:
            batch = self._next_batch(waiting)
            done: set[Prompt] = set()
            try:
                for step, ended in enumerate(self._decode(batch, spelling)):
                    done |= ended.keys()
                    yield step, ended
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or len(batch) == 1:
                    raise
                self._most_rows = len(batch) // 2
            if len(done) < len(batch):
                gc.collect()  # only now has the error let go of its tensors
                torch.cuda.empty_cache()
            waiting = [prompt for prompt in waiting if prompt not in done]

    def _next_batch(self, waiting: Sequence[Prompt]) -> list[Prompt]:
        """The longest prompt, and those that need little padding beside it."""
        traits, longest = self._traits, max(len(prompt.ids) for prompt in waiting)
        shortest = longest // 2 - 32 if traits.pads else longest
        alike = [prompt for prompt in waiting if len(prompt.ids) >= shortest]
        row_bytes = traits.row_bytes + traits.token_bytes * (longest + alike[0].limit)
        most = max(1, min(self._most_rows, int(CACHES * total_memory(self._device) / max(row_bytes, 1))))
        if alike[0].shown:  # a picture cannot be fed in parts
            most = min(most, max(1, 2 * PROMPT_TOKENS_AT_ONCE // longest))
        return alike[: math.ceil(len(alike) / math.ceil(len(alike) / most))]  # so that the last is not small

    def _decode(self, prompts: Sequence[Prompt], spelling: Spelling) -> Iterator[Ended]:
        batch = _Batch(self._model, self._traits, self._network)
        logits = batch.begin(prompts)
        rows = list(prompts)
        written: dict[Prompt, list[int]] = {prompt: [] for prompt in prompts}  # those that have not ended
        while True:
            best, tokens = logits.max(-1)
            ended: Ended = {}
            for prompt, token, is_finite in zip(rows, tokens.tolist(), best.isfinite().tolist(), strict=True):
                if prompt in written:
                    text, has_ended = _extended(prompt, written[prompt], token, spelling)
                    if has_ended or not is_finite:
                        ended[prompt] = text if is_finite else None
                        del written[prompt]
            yield ended
            if not written:
                return
            if self._traits.pads and 8 * len(written) <= 7 * len(rows):  # dropping rows copies the cache
                going = [place for place, prompt in enumerate(rows) if prompt in written]
                tokens, rows = tokens[going], [rows[place] for place in going]
                batch.select(going)
            logits = batch.feed(tokens[:, None])


def _extended(prompt: Prompt, written: list[int], token: int, spelling: Spelling) -> tuple[str, bool]:
    """Add a token to an answer. Return whether that ends it, and if so its text."""
    is_stop = token in spelling.stops
    if not is_stop:
        written.append(token)
    has_ended = is_stop or len(written) >= prompt.limit
    if not (has_ended or prompt.until):
        return "", False
    text, is_cut = prompt.cut(spelling.decode(written))
    return text, has_ended or is_cut


class _Traits:
    """What a model's cache allows, as one token through it shows."""

    def __init__(self, model: Any, device: torch.device, windows_in_cache: bool) -> None:
        with torch.no_grad():
            outputs = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=True)
        layers = [layer for cache in _caches(outputs).values() for layer in getattr(cache, "layers", ())]
        self.token_bytes = sum(_bytes([getattr(each, name, None) for name in ("keys", "values")]) for each in layers)
        self.row_bytes = sum(_bytes(vars(each)) for each in layers) - self.token_bytes
        # A recurrent state would take the padding in, and so would a model that counts positions itself.
        attends = bool(layers) and all(type(each) in (DynamicLayer, DynamicSlidingWindowLayer) for each in layers)
        masks = model.config.get_text_config()._attn_implementation in (SDPA, "sdpa", "eager")
        self.pads = attends and masks and "position_ids" in inspect.signature(model.forward).parameters
        # Padding after a shared beginning would count towards a window.
        windows = [getattr(each, "sliding_window", math.inf) for each in layers]
        self.shares_within: float = min(windows) if self.pads and windows_in_cache else 0


class _Batch:
    """Rows that go through a model together, each padded on the left of what is its own."""

    def __init__(self, model: Any, traits: _Traits, network: Network) -> None:
        device = network.device
        self._model, self._traits, self._network, self._device = model, traits, network, device
        self._pictures: list[tuple[Shown, int]] = []  # each row's, with its padding
        self._caches: dict[str, Cache] = {}
        self._ids = self._mask = torch.zeros(1, 0, dtype=torch.long, device=device)  # [rows, tokens so far]

    def begin(self, prompts: Sequence[Prompt]) -> Tensor:
        """Return the logits [rows, vocabulary] of each answer's first token."""
        longest = max(len(prompt.ids) for prompt in prompts)
        shared, reach = 0, longest + max(prompt.limit for prompt in prompts)
        if len(prompts) > 1 and reach <= self._traits.shares_within and not prompts[0].shown:
            # A system prompt and tools are often most of a row, so they run once for all.
            shared = min(shared_length(prompts[0].ids, prompt.ids[:-1]) for prompt in prompts)
        if shared:
            self.feed(self._tensor([prompts[0].ids[:shared]]))
        self.select([0] * len(prompts))
        gaps = [longest - len(prompt.ids) for prompt in prompts]
        ids = self._tensor([(0,) * gap + prompt.ids[shared:] for gap, prompt in zip(gaps, prompts, strict=True)])
        real = self._tensor([[0] * gap + [1] * (longest - shared - gap) for gap in gaps])
        self._pictures = [(prompt.shown, gap) for gap, prompt in zip(gaps, prompts, strict=True) if prompt.shown]
        width = max(1, PROMPT_TOKENS_AT_ONCE // len(prompts)) if self._traits.pads and not self._pictures else longest
        for part, mask in zip(ids.split(width, 1), real.split(width, 1), strict=True):
            logits = self.feed(part, mask)
        return logits

    def select(self, rows: Sequence[int]) -> None:
        chosen = self._tensor(rows)
        self._ids, self._mask = self._ids[chosen], self._mask[chosen]
        self._pictures = self._pictures and [self._pictures[row] for row in rows]
        for cache in self._caches.values():
            cache.reorder_cache(chosen)  # type: ignore[arg-type]

    @torch.no_grad()
    def feed(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """[rows, tokens] -> the logits [rows, vocabulary] after the last of them."""
        self._ids = torch.cat([self._ids, ids], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(ids) if mask is None else mask], 1)
        arguments: dict[str, Any] = {"input_ids": ids if self._caches else self._ids}  # some models keep no cache
        if self._traits.pads:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            arguments |= {"attention_mask": self._mask, "position_ids": positions[:, -ids.shape[1] :]}
        count = arguments["input_ids"].shape[1]
        start = self._ids.shape[1] - count
        with self._network.showing([(shown, start - gap) for shown, gap in self._pictures], count):
            outputs = self._model(**arguments, **self._caches, use_cache=True, logits_to_keep=1)
        self._caches = _caches(outputs)
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _caches(outputs: Any) -> dict[str, Cache]:
    """A model makes a cache of its own kind, and gives it back under the name of its argument."""
    return {name: each for name, each in outputs.items() if isinstance(each, Cache)}


def _bytes(values: object) -> int:
    return sum(each.nbytes for each in tree_leaves(values) if isinstance(each, Tensor))


def _passing_block(network: Network, weights: Weights, index: int) -> nn.Module:
    """An expert is read only if a token reaches it."""
    if runs_packed(weights, network.device):
        return load_block(network, weights, index)
    return network.build_block(index, weights.block_for(index, network.device))


def _resident_block(network: Network, weights: Weights, index: int) -> nn.Module:
    if runs_packed(weights, network.device):
        return load_block(network, weights, index)
    return network.resident_block(index, weights)
