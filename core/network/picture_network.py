"""The network for samples with pictures. Each block runs within the whole vision-language model's forward pass.

What the tower gave lies in further columns of each token's row, and a hook hands it to the language model. So states
with pictures are stored, batched, shared among workers and resumed like any others, with no tower in memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlathe.core.architecture.derivation import BATCH, DIGITS, LENGTH, Passing, Slot
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.families.derived.replay import from_digits, to_digits
from bitlathe.core.network.direct_network import written_path
from bitlathe.core.network.network import Pass
from bitlathe.core.network.replay_network import Layout, ReplayNetwork
from bitlathe.core.network.sample import Sample, Shown
from bitlathe.core.network.weights import Weights
from bitlathe.core.network.wrapper import AXES, Wrapper
from bitlathe.core.system.transfers import upload

_SIZES = ("vocab_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")


class _Columns(NamedTuple):
    """Each has a row for every token."""

    embeddings: Tensor
    deep: Tensor  # what is added to the first blocks' outputs, side by side
    positions: Tensor  # in digits, where they have several axes
    is_picture: Tensor
    is_marked: Tensor  # its token type is not that of causal text


class PictureNetwork(ReplayNetwork):
    """Before the first block, a row's embedding stands in the place of its hidden state."""

    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype, longest: int, vision: dict[str, Any]
    ) -> None:
        self._wrapper = wrapper = Wrapper(_document(weights.architecture, vision))
        model = wrapper.model
        super().__init__(weights, device, dtype, longest, model, _layout(weights.architecture, wrapper))
        self._widths = [wrapper.hidden, wrapper.deep * wrapper.hidden, wrapper.has_axes * AXES * DIGITS, 1, 1]
        self.width += sum(self._widths)
        self._given: _Columns | None = None
        self._embeds_text = False  # the model embeds the text itself, and is given only the pictures
        self._with_types = False
        self._shifts: dict[Shown, int] = {}  # from the places of the text after the pictures to its positions
        model.register_forward_pre_hook(self._add_types, with_kwargs=True)
        wrapper.language.register_forward_pre_hook(self._add_pictures, with_kwargs=True)

    def embedder(self, weights: Weights) -> Pass:
        return partial(self._embed, None)

    def embed_samples(self, weights: Weights, samples: Sequence[Sample]) -> Iterator[Tensor]:
        try:
            for shown, group in groupby(samples, lambda sample: sample.shown):
                if shown is None:
                    yield from super().embed_samples(weights, list(group))
                else:
                    yield from (self._embed(shown, torch.tensor([each.ids], device="cpu"))[0] for each in group)
        finally:
            for encoder in {sample.shown.encoder for sample in samples if sample.shown}:
                encoder.unload()

    def run_block(self, index: int, block: nn.Module, hidden: Tensor) -> Tensor:
        rows, columns = self._split(hidden)
        if index == 0:
            columns = columns._replace(embeddings=self.hidden_states(rows)[..., : self._wrapper.hidden])
        with self._giving(columns):
            return torch.cat([super().run_block(index, block, rows), *columns], -1)

    @contextmanager
    def showing(self, rows: Sequence[tuple[Shown, int]], count: int) -> Iterator[None]:
        has_pictures = any(start < len(shown.ids) for shown, start in rows)
        columns = self._columns(rows, count) if rows and (has_pictures or self._wrapper.has_axes) else None
        with self._giving(columns, embeds_text=True, with_types=has_pictures):
            yield

    def picture_tokens(self, rows: Tensor) -> Tensor:
        return self._split(rows)[1].is_picture[..., 0] > 0

    def _logits(self, postlude: Any, rows: Tensor) -> Tensor:
        rows, columns = self._split(rows)
        with self._giving(columns):
            return super()._logits(postlude, rows)

    def _split(self, rows: Tensor) -> tuple[Tensor, _Columns]:
        own, *columns = rows.split([self._replay.width, *self._widths], -1)
        return own, _Columns(*columns)

    @torch.no_grad()
    def _embed(self, shown: Shown | None, ids: Tensor) -> Tensor:
        ids = ids.to(self.device)
        columns = self._columns([(shown, 0)] * len(ids), ids.shape[1])
        with self._giving(columns, embeds_text=True, with_types=False):
            given = self._wrapper.handed_on(partial(self._model, input_ids=ids, use_cache=False))
        rows = self._replay.start(ids, self.dtype)
        self.hidden_states(rows)[..., : self._wrapper.hidden] = given["inputs_embeds"]
        return torch.cat([rows, torch.zeros_like(columns.embeddings), *columns[1:]], -1)

    def _columns(self, rows: Sequence[tuple[Shown | None, int]], count: int) -> _Columns:
        """As for `showing`. Text has no embeddings yet."""
        table = torch.zeros(len(rows), count, sum(self._widths), dtype=self.dtype, device="cpu")
        for row, (shown, start) in zip(table, rows, strict=True):
            columns = _Columns(*row[max(-start, 0) :].split(self._widths, -1))
            places = range(max(start, 0), start + count)
            if shown and places.start < len(shown.ids):
                self._fill_pictures(columns, shown, places)
            if self._wrapper.has_axes:
                columns.positions[:] = to_digits(self._positions(shown, places), AXES)
        return _Columns(*upload(table, self.device).split(self._widths, -1))

    def _fill_pictures(self, columns: _Columns, shown: Shown, places: range) -> None:
        filled = torch.tensor(shown.places, device="cpu") - places.start
        within = (filled >= 0) & (filled < len(places))
        filled, embeddings = filled[within], shown.encoder.features(shown)["embeddings"][within].to(self.dtype)
        columns.embeddings[filled], columns.deep[filled] = embeddings[:, 0], embeddings[:, 1:].flatten(1)
        columns.is_picture[filled] = 1
        types = torch.tensor(shown.types[places.start : places.stop], device="cpu")
        columns.is_marked[: len(types), 0] = types != self._wrapper.text_type

    def _positions(self, shown: Shown | None, places: range) -> Tensor:
        """[places, AXES]. Text goes on from the highest position before it."""
        positions = torch.arange(places.start, places.stop, device="cpu")[:, None].repeat(1, AXES)
        if shown is None:
            return positions
        if shown not in self._shifts:
            self._shifts[shown] = int(shown.encoder.features(shown)["positions"].max()) + 1 - len(shown.ids)
        positions += self._shifts[shown]
        if places.start < len(shown.ids):
            own = shown.encoder.features(shown)["positions"][places.start : places.stop]
            positions[: len(own)] = own
        return positions

    @contextmanager
    def _giving(self, columns: _Columns | None, embeds_text: bool = False, with_types: bool = True) -> Iterator[None]:
        self._given, self._embeds_text, self._with_types = columns, embeds_text, with_types
        try:
            yield
        finally:
            self._given = None

    def _add_types(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """From these a model makes the masks that let a picture's tokens all see each other."""
        wrapper = self._wrapper
        if self._given is None or not (self._with_types and wrapper.types_name) or wrapper.has_axes:
            return args, kwargs
        return args, kwargs | {wrapper.types_name: self._given.is_marked[..., 0].detach().long() ^ wrapper.text_type}

    def _add_pictures(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given, wrapper = self._given, self._wrapper
        if given is None:
            return args, kwargs
        is_picture = given.is_picture > 0
        added: dict[str, Any] = {"inputs_embeds": given.embeddings.contiguous()}
        if self._embeds_text:
            added["inputs_embeds"] = given.embeddings.where(is_picture, kwargs["inputs_embeds"])
        if wrapper.has_axes:
            added["position_ids"] = from_digits(given.positions).clamp(min=0).movedim(-1, 0)
        if wrapper.deep:
            added["visual_pos_masks"] = is_picture[..., 0]
            added["deepstack_visual_embeds"] = list(given.deep[is_picture[..., 0]].split(wrapper.hidden, -1))
        return args, kwargs | added


def _document(architecture: Architecture, vision: dict[str, Any]) -> dict[str, Any]:
    """A GGUF describes its language model alone, and may have other sizes than the model that it was made from."""
    if "vision_config" in architecture.document:
        return architecture.document
    text = vision.get("text_config") or vision
    sizes = {key: architecture.config[key] for key in _SIZES if text.get(key) and key in architecture.config}
    return vision | ({"text_config": text | sizes} if text is not vision else sizes)


def _layout(architecture: Architecture, wrapper: Wrapper) -> Layout:
    if architecture.derivation and "vision_config" in architecture.document:
        return Layout.derived(architecture.derivation)
    alone = Layout.derived(architecture.derivation) if architecture.derivation else _written_layout(architecture)
    holds_head = hasattr(wrapper.language, "lm_head")

    def within(name: str) -> str:
        if holds_head:
            return f"{wrapper.path}.{name}"
        return f"{wrapper.path}.{name.removeprefix('model.')}" if name.startswith("model.") else name

    outer = {within(name): ours for name, ours in alone.outer.items()}
    return replace(alone, blocks_path=within(alone.blocks_path), outer=outer, prelude=[*map(within, alone.prelude)])


def _written_layout(architecture: Architecture) -> Layout:
    """That of the language model's own class."""
    embedding = "model.embed_tokens.weight"
    outer = {embedding: architecture.embedding, "model.norm.weight": architecture.final_norm}
    outer["lm_head.weight"] = f"{architecture.head}.weight"
    hidden = Slot((0,), (BATCH, LENGTH, architecture.config.size("hidden_size")))
    passing = Passing((hidden,), (0,) * len(architecture.blocks))
    return Layout("model.layers", passing, outer, [embedding], partial(written_path, architecture))
