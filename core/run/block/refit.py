"""The further passes of `best`, which fit each linear to the original model's outputs.

The fit is on the inputs that the model really gives, as it is quantized so far.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from bitlathe.core.architecture.description import Block, Input, Residual
from bitlathe.core.families.experts import watching
from bitlathe.core.methods.correction import clip_drift
from bitlathe.core.methods.statistics import Accumulator
from bitlathe.core.network.network import Network
from bitlathe.core.network.states import Batch, States
from bitlathe.core.run.block.observe import columns_of, new_spill, reader_of, routed_experts
from bitlathe.core.run.block.routing import Spill, Spilling
from bitlathe.core.run.block.token_weights import TokenWeights


class _Silent(nn.Module):
    """Attention that adds nothing."""

    def forward(self, hidden_states: Tensor, *_args: object, **_kwargs: object) -> tuple[Tensor, None]:
        return hidden_states.new_zeros(()).expand_as(hidden_states), None


@dataclass(frozen=True)
class Measured:
    """One worker's part of what is known of an input."""

    sums: Accumulator | None  # where a linear other than a routed expert reads it
    spill: Spill | None  # where the routed experts' down projections do


@dataclass(frozen=True)
class Comparison:
    """Runs the partly quantized block on its own model's states, against what the original gave on the original's."""

    network: Network
    index: int
    scratch: Path  # how the names of its own files begin
    output: Path  # the original block's

    @property
    def _description(self) -> Block:
        return self.network.architecture.blocks[self.index]

    def writes_residual(self, input_: Input) -> bool:
        """Whether the input's reader is fitted to make up for all drift in the residual stream."""
        return self._residual(input_) is not None

    def covers(self, input_: Input) -> bool:
        """Not where routed experts alone read it: each has too few tokens to tell its input's drift from chance."""
        return bool(input_.readers) or self.writes_residual(input_)

    def to_save(self, inputs: Sequence[Input], original: nn.Module) -> dict[Path, nn.Module]:
        """The modules whose inputs calibration must save, so that the original runs only once."""
        marks = {}
        for input_ in filter(self.covers, inputs):
            if mark := self._mark(input_, original):
                marks[self._saved(input_)] = mark
        return marks

    def measure(self, input_: Input, block: nn.Module, states: States, weights: TokenWeights, tokens: int) -> Measured:
        """The quantized model's inputs at `input_`, with their drift: summed, and spilled where experts read them."""
        network, description = self.network, self._description
        residual, mark = self._residual(input_), self._mark(input_, block)
        columns = columns_of(description, input_)
        width = network.architecture.config.size("hidden_size") if residual else columns
        wanted = replace(states, path=self.output)
        if mark:
            wanted = replace(states, path=self._saved(input_), width=width)
        sums = Accumulator(columns, network.device, width, peaks=True) if input_.readers else None
        spill = new_spill(description, states) if input_.per_expert else None
        with wanted.reading(network.device) as read, Spilling(spill) if spill else nullcontext() as spilling:
            for batch in states.batches(tokens, network.device):
                (inputs, *routing), reached = self._run(input_, block, batch, mark)
                drift = read(len(reached)) - reached
                if not mark:
                    drift = network.hidden_states(drift).contiguous()
                # One-token samples come last. They are all sinks, so their drift has no median.
                longer = len(drift) - batch.lengths.count(1)
                drift[:longer] = clip_drift(drift[:longer])
                drift[longer:] = 0
                if residual:
                    drift /= residual.factor
                emphasis = weights.of(description, input_, states, batch)
                if sums:
                    sums.add(inputs, emphasis, drift)
                if spilling:
                    spilling.add(inputs, *routing, drift=drift, emphasis=emphasis)
        return Measured(sums, spill)

    def ends_attention(self, input_: Input) -> bool:
        """Whether its reader is the last of attention, after which the rest of the block reads only the residual."""
        residual = self._residual(input_)
        is_alone = self.network.width == self.network.architecture.config.size("hidden_size")  # no pictures' columns
        return bool(residual and residual.attention) and is_alone

    def after_attention(self, input_: Input, block: nn.Module, states: States, tokens: int) -> States:
        """The residual stream there. On it, a block with its attention silenced gives what it would on `states`."""
        halfway = states.following(self._file("halfway"))
        mark = self._mark(input_, block)
        batches = states.batches(tokens, self.network.device)
        halfway.write(self._until(mark, block, batch) for batch in batches)
        return halfway

    def silence(self, input_: Input, block: nn.Module) -> None:
        residual = self._residual(input_)
        assert residual and residual.attention
        block.set_submodule(residual.attention, _Silent())

    def _residual(self, input_: Input) -> Residual | None:
        """Shared experts leave the stream's drift to the routed ones, which are solved last."""
        reader = next(each for each in self._description.linears if each.name in input_.linears)
        return None if reader.kind == "shared" else reader.residual

    def _saved(self, input_: Input) -> Path:
        return self._file(f"saved-{self._description.inputs.index(input_)}")

    def _file(self, name: str) -> Path:
        return self.scratch.with_name(f"{self.scratch.name}.{name}")

    def _mark(self, input_: Input, block: nn.Module) -> nn.Module | None:
        """The module whose input is compared; None: the block's output is."""
        residual = self._residual(input_)
        if residual is None:
            return reader_of(self.network, block, input_)
        return block.get_submodule(residual.reader) if residual.reader else None

    def _run(
        self, input_: Input, block: nn.Module, batch: Batch, mark: nn.Module | None
    ) -> tuple[list[Tensor], Tensor]:
        """What the reader is given, or all that `watching` tells of routed experts; and what is compared."""
        arguments: list[Tensor] = []

        def note(*given: Tensor) -> None:
            arguments[:] = given

        hook: AbstractContextManager[object]
        if input_.per_expert:
            hook = watching(routed_experts(self.network, self.index, block), note)
        else:
            reader = reader_of(self.network, block, input_)
            hook = reader.register_forward_pre_hook(lambda _, given: note(given[0]))
        with hook:
            reached = self._until(mark, block, batch)
        return [batch.real(each) for each in arguments], reached

    def _until(self, last: nn.Module | None, block: nn.Module, batch: Batch) -> Tensor:
        return batch.real(self.network.run_until(self.index, block, batch.hidden, last))
