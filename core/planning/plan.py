"""The planner's answer, which the rest of a run follows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bitlathe.core.architecture.description import Linear
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.engine import Engine
from bitlathe.core.engines.layers import head_paths, unit_paths
from bitlathe.core.engines.llama_cpp import projector_flags
from bitlathe.core.engines.units import Place
from bitlathe.core.events import Finding
from bitlathe.core.findings import apply_allow, errors_among, loading_verdict
from bitlathe.core.formats.choices import PLAIN
from bitlathe.core.formats.format import Scheme, file_bytes
from bitlathe.core.formats.tensor_types import LatentSplit
from bitlathe.core.formats.tower_file import TowerFile
from bitlathe.core.planning.carried import Carried
from bitlathe.core.planning.fit import Fit, find_fit
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.footprint import Held, head_parameters, other_bytes
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.transformers_loader import for_transformers
from bitlathe.core.planning.verdicts import Verdict, serve_flags
from bitlathe.core.settings import Target


@dataclass(frozen=True)
class Plan:
    """A budget is spread evenly, or left as room, until `allocation.allocate` spends it."""

    recipe: Recipe
    scheme: Scheme
    source: Architecture
    architecture: Architecture  # the source with `config_changes` applied
    config_changes: dict[str, int]  # zero-padded widths
    schemes: Mapping[Place, Scheme]  # of each quantized linear, by block and name, in the model's order
    loads: bool  # by the engine's rules for layers alone; `verdict` is the whole answer
    remarks: tuple[Finding, ...]  # all findings but those on the fit
    quantization_config: dict[str, Any]
    carried: Carried  # towers and draft layers
    held: Held  # on a serving GPU
    verdicts: tuple[Verdict, ...]  # with the fixes applied
    fixes: tuple[Fix, ...]  # the one applied, if any, and the alternatives
    head: Scheme | None = None  # None: it stays in 16 bit
    # Other quantized matrices, by their full names. No input of theirs is measured. A tied embedding is the head.
    rounded: Mapping[str, Scheme] = field(default_factory=dict)
    room_bytes: int = 0  # part of `size_bytes`, for wider units
    tower_file: TowerFile | None = None  # where a vision tower is written apart
    dropped_parameters: int = 0  # of towers and draft layers that the export leaves out

    @property
    def target(self) -> Target:
        return self.recipe.target

    @property
    def engine(self) -> Engine:
        return self.recipe.engine

    @property
    def head_bits(self) -> int:
        return self.head.weights.bits if self.head else 16

    @property
    def quant(self) -> str | None:
        """The name of its mix of types, in a format that has such names."""
        return self.recipe.quant

    @cached_property
    def size_bytes(self) -> int:
        """The size of the weight files."""
        model = self.architecture
        linears = sum(file_bytes(self.schemes.get((i, each.name)), each) for i, each in model.linears)
        return linears + other_bytes(model, self.head) + self.carried.size_bytes + self.room_bytes

    @property
    def original_bytes(self) -> int:
        """The whole source in 16 bit, with its towers and draft layers."""
        return PLAIN * (self.source.parameters + self.carried.parameters + self.dropped_parameters)

    @cached_property
    def quantized_share(self) -> float:
        """The quantized parameters, as a share of all that the export holds."""
        model = self.architecture
        quantized = sum(each.parameters for i, each in model.linears if (i, each.name) in self.schemes)
        head = head_parameters(model.untied()) if self.head else 0
        second_copy = head if model.tied else 0  # a quantized head lies beside the embedding
        return (quantized + head) / (model.parameters + self.carried.parameters + second_copy)

    @cached_property
    def fit(self) -> Fit:
        return find_fit(self.architecture, self.held, self.engine, self.target)

    @property
    def gpu_bytes(self) -> int:
        return self.fit.weight_bytes

    @property
    def passes(self) -> bool:
        """Whether it meets the engine's rules, or the user has allowed those that it breaks."""
        broken = (verdict.finding() for verdict in self.verdicts if verdict.speed == "fails")
        return not errors_among(apply_allow(broken, self.target.allow))

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """The gravest first. An error among them refuses the run."""
        found = (*self.remarks, *(self.fit.findings if self.passes else ()))
        return tuple(apply_allow(found, self.target.allow))

    @property
    def verdict(self) -> bool | None:
        """Whether the export loads on the target; None if that is not known. What cannot fit does not load."""
        return loading_verdict(self.findings)

    def with_findings(self, findings: Iterable[Finding]) -> "Plan":
        """The plan with what was found in its source's files."""
        if self.scheme.container.joined_suffix:
            findings = (finding for finding in findings if finding.code != "carried-over")
        return replace(self, remarks=(*self.remarks, *findings))

    @cached_property
    def kept(self) -> frozenset[Place]:
        """The units that stay in 16 bit."""
        linears = self.architecture.linears
        return frozenset((i, each.unit) for i, each in linears if (i, each.name) not in self.schemes)

    @property
    def eight_bit(self) -> frozenset[Place]:
        """The units that get 8 bits where their scheme has fewer."""
        found = set()
        for index, linear in self.architecture.linears:
            base = self.base_scheme(linear)
            if base.weights.bits < 8 and self.schemes.get((index, linear.name)) == base.widened:
                found.add((index, linear.unit))
        return frozenset(found)

    def scheme_of(self, block: int, linear: Linear) -> Scheme:
        """A quantized linear's scheme."""
        return self.schemes[block, linear.name]

    def stored_scheme(self, block: int | None, linear: Linear | None, name: str) -> Scheme | None:
        """The scheme of a linear, or else of the tensor with this full name. None: it is not quantized."""
        if linear and block is not None:
            return self.schemes.get((block, linear.name))
        return self.rounded.get(name)

    def column_order(self, block: int, linear: Linear) -> Sequence[int]:
        """For each stored column of a quantized linear, the model's. It is empty where they are in order."""
        return ()

    def latent_split(self, block: int, linear: Linear) -> LatentSplit | None:
        """How a quantized linear is stored, if that is as two."""
        return None

    def base_scheme(self, linear: Linear) -> Scheme:
        """A linear's scheme, unless it is kept or widened."""
        return (self.recipe.attention_scheme if linear.kind == "attention" else None) or self.scheme

    def bits_of(self, block: int, linear: Linear) -> float | None:
        """A quantized linear's bits, where they were chosen layer by layer."""
        scheme = self.scheme_of(block, linear)
        return scheme.format.bits_of(scheme, linear) if self.recipe.fitted else None

    def with_schemes(self, changes: Mapping[Place, Scheme | None]) -> "Plan":
        """The plan with other schemes for these linears. None leaves one in 16 bit."""
        changed = {**self.schemes, **changes}
        return replace(self, schemes={place: scheme for place, scheme in changed.items() if scheme})

    def declared(self, carried: Iterable[str]) -> dict[str, Any]:
        """The quantization_config. `carried` are the linears outside the blocks."""
        config = self.quantization_config | self.engine.config(self.architecture, self.scheme, self.kept, carried)
        container = self.scheme.container
        if paths := self._paths_by_scheme():
            config = container.with_schemes(config, paths)
        if self.target.kv_cache != "auto":
            config = container.with_cache_scales(config)
        return for_transformers(config, self.architecture, self.schemes)

    def _paths_by_scheme(self) -> dict[Scheme, list[str]]:
        """The layers of each scheme, the usual one first. It is empty if that is the only one."""
        units: dict[Scheme, set[Place]] = {self.scheme: set()}
        for index, linear in self.architecture.linears:
            if (index, linear.unit) not in self.kept:
                scheme = self.scheme_of(index, linear).with_weights(mix=())  # no config lists that
                units.setdefault(scheme, set()).add((index, linear.unit))
        if len(units) == 1 and not self.head:
            return {}
        model = self.architecture
        paths = {scheme: self.engine.spellings(model, unit_paths(model, places)) for scheme, places in units.items()}
        if self.head:
            paths.setdefault(self.head, []).extend(head_paths(model))
        return paths

    def serve_command(self, output: Path, dtype: str | None = None, projector: Path | None = None) -> str:
        """The line that serves the export as it was planned. A dtype that the kernels need wins over `dtype`."""
        flags = serve_flags(self.verdicts) + self.fit.flags
        if projector:
            flags = projector_flags(projector) + flags
        if dtype and "--dtype" not in flags:
            flags += ("--dtype", dtype)
        return self.engine.serve_line(output, self.architecture, self.target, flags)
