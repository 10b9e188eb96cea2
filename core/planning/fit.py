"""Whether the weights, the KV cache and the server's own needs fit on the target's GPUs. All of it is an estimate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, takewhile

from bitlathe.core.architecture.description import Cache
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.engines.engine import Engine, Needs, Reserve, ServerLimits
from bitlathe.core.engines.gpus import GIB, capabilities, memory_of
from bitlathe.core.engines.llama_cpp import DEFAULT_CONTEXT
from bitlathe.core.events import Finding, Severity
from bitlathe.core.formats.choices import PLAIN
from bitlathe.core.planning import llama_memory
from bitlathe.core.planning.footprint import Held
from bitlathe.core.planning.llama_memory import cache_bytes, can_narrow, compute_bytes, memory_for, window_of
from bitlathe.core.planning.overhead import server_needs
from bitlathe.core.settings import Target
from bitlathe.core.system.disk import describe_bytes

NO_ROOM, SPILLS = "does-not-fit", "does-not-fit-whole"
SHORTEST = 1024  # tokens; with no context given, a server that cannot hold this many is of no use
UNSTATED = 2048  # what a server takes of a model that states no limit, unless it is told another
PAGE = 16  # tokens


@dataclass(frozen=True)
class Fit:
    """Figures are for one GPU, of whichever stage is worst off."""

    weight_bytes: int
    kv_bytes_per_token: int | None  # of the layers whose cache grows without limit; None: the cache is not known
    memory_bytes: int | None = None  # None: no GPU is named, and nothing below is known
    overhead_bytes: int = 0  # with what the server leaves free
    request_bytes: int = 0
    context: int = 0
    requests: float = 0  # of that length, at once
    flags: tuple[str, ...] = ()  # without which the server would not start, or not as planned
    notes: tuple[Finding, ...] = ()
    partial: bool = False  # the weights leave out a tower whose size is not known
    spills: bool = False  # the server starts even if it does not fit, and is slow
    machine: str | None = None  # CPU or APPLE, if the memory is a machine's and not a card's
    detected: bool = False  # that machine is the one that plans, as no other was named
    shorter_context: int = 0  # one that does fit, if this does not

    @property
    def complete(self) -> bool:
        return self.kv_bytes_per_token is not None and not self.partial

    @property
    def fits(self) -> bool | None:
        """True only if every part was counted. What is too large without some part does not fit."""
        if self.memory_bytes is None:
            return None
        if self.requests < 1:
            return False
        return True if self.complete else None

    @property
    def max_tokens(self) -> int | None:
        return int(self.requests * self.context) if self.memory_bytes is not None and self.complete else None

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.overhead_bytes + self.request_bytes

    @property
    def findings(self) -> tuple[Finding, ...]:
        if self.fits is not False:
            return self.notes
        message = f"It does not fit, by an estimate. {self}"
        advice = "Checking the original model lists the exports that do fit."
        if self.shorter_context:
            advice = f"It fits with --context {self.shorter_context}."
        if self.spills:
            message += " The server would start all the same, but be far slower."
        code = SPILLS if self.spills else NO_ROOM
        severity: Severity = "warning" if self.detected else "error"  # it may well be meant for another machine
        return (Finding(code=code, severity=severity, message=message, advice=advice, setting="gpu"), *self.notes)

    def __str__(self) -> str:
        weights = f"{describe_bytes(self.weight_bytes)} of weights"
        if self.memory_bytes is None:
            return f"Each GPU holds {weights}."
        holder = "This machine" if self.detected else "The machine" if self.machine else "Each GPU"
        card = f"{holder} has {describe_bytes(self.memory_bytes)} ({self.memory_bytes / GIB:.4g} GiB)"
        server = f"{describe_bytes(self.overhead_bytes)} for the server{' and the system' if self.machine else ''}"
        if self.fits is False:
            request = f"{describe_bytes(self.request_bytes)} for one request of {self.context:,} tokens"
            return f"{card}, and needs {describe_bytes(self.needed_bytes)}: {weights}, {server} and {request}."
        if self.max_tokens is None:
            return f"{card}, for {weights}, {server}, and a cache of unknown size."
        if self.spills:  # it sets aside a cache for the context, and no more
            cache = f"{describe_bytes(self.request_bytes)} for a cache of {self.context:,} tokens"
            return f"{card}, and needs {describe_bytes(self.needed_bytes)}: {weights}, {server}, and {cache}."
        noun = "requests" if self.requests >= 2 else "request"
        requests = f"{int(self.requests):,} {noun} of {self.context:,}"
        return f"{card}: {weights}, {server}, and a cache of {self.max_tokens:,} tokens, or {requests} at once."


@dataclass(frozen=True)
class _PipelineStage:
    """One GPU's share of a run of blocks."""

    weights: int
    growing: float  # bytes for each token
    sliding: dict[int, int]  # by window, bytes for each token in it
    state: int
    overhead: int = 0

    def request(self, context: int, step: int) -> int:
        """A window also holds the tokens of the step that is being computed."""
        windows = sum(size * _paged(min(context, window + step)) for window, size in self.sliding.items())
        return max(1, math.ceil(self.growing * _paged(context)) + windows + self.state)


def stages(blocks: int, count: int) -> list[range]:
    """As vLLM deals the blocks out: those left over go to the stages before the last, which has the head."""
    each, extra = divmod(blocks, count)
    sizes = [each + (count - 1 - extra <= stage < count - 1) for stage in range(count)]
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def token_bytes(cache: Cache, target: Target) -> int:
    """A block's keys and values for one token on one GPU."""
    return math.ceil(cache.heads / target.tp) * cache.head_values * (PLAIN if target.kv_cache == "auto" else 1)


def find_fit(architecture: Architecture, held: Held, engine: Engine, target: Target) -> Fit:
    """The fit with the server's defaults or, if they leave no room, with the flags that make some."""
    fit = tightest_fit(architecture, held, engine, target)
    if fit.fits is not False:
        return fit

    def fits_at(context: int) -> bool:
        return bool(tightest_fit(architecture, held, engine, target.model_copy(update={"context": context})).fits)

    shorter = list(_lengths(fit.context))[:0:-1]  # rising
    return replace(fit, shorter_context=max(takewhile(fits_at, shorter), default=0))


def tightest_fit(architecture: Architecture, held: Held, engine: Engine, target: Target) -> Fit:
    """`find_fit`, without the search for a shorter context."""
    if not engine.needs_gpu:
        fit = _llama_fit(architecture, held, engine, target)
        # The serve line is published, so it may not depend on the machine that happened to plan it.
        if fit.fits is False and engine.narrow_cache and not fit.detected and can_narrow(architecture.caches or ()):
            narrowed = _llama_fit(architecture, held, engine, target, narrow=True)
            return narrowed if narrowed.fits else fit
        return fit
    fit = _fit(architecture, held, engine, target)
    if fit.fits is False and engine.few_requests:
        return _fit(architecture, held, engine, target, engine.few_requests)
    return fit


def _llama_fit(architecture: Architecture, held: Held, engine: Engine, target: Target, narrow: bool = False) -> Fit:
    """llama.cpp sets aside one cache of the context's length. `narrow`: that cache is in 8 bit."""
    memory, limits, caches = memory_for(target), engine.limits(0, 0), architecture.caches
    limit = engine.context_limit(architecture) or target.context or DEFAULT_CONTEXT
    context = min(target.context or DEFAULT_CONTEXT, limit)
    notes = list(_notes(target, limit, caches is None, partial=False))
    if narrow:
        message = "With the KV cache in 16 bit it would not fit, so the serve line keeps that cache in 8 bit."
        notes.append(Finding(code="cache-8-bit", severity="info", message=message, setting="context"))
    if not (memory and memory.machine):  # the embedding stays in main memory, so a tied head is a second copy
        held = replace(held, first=0, tied=False)
    picture_bytes, picture_flags = llama_memory.for_pictures(held.tower, context)
    fits = []
    for run in filter(None, stages(len(architecture.blocks), target.pp)):
        windows = [(cache, window_of(architecture, engine, cache)) for cache in (caches or ())[run.start : run.stop]]
        growing = sum(llama_memory.token_bytes(cache, narrow) for cache, window in windows if not window)
        flags = engine.limit_flags(context, None) + (engine.narrow_cache if narrow else ()) + picture_flags
        fit = Fit(held.on(run), None if caches is None else growing, flags=flags, notes=tuple(notes), spills=True)
        if memory:
            overhead = memory.reserved_bytes + compute_bytes(architecture, run, context, limits)
            overhead += picture_bytes if run.start == 0 else 0
            request = max(1, sum(cache_bytes(cache, window, context, limits, narrow) for cache, window in windows))
            room = max(0, memory.size_bytes - overhead - fit.weight_bytes)
            fit = replace(
                fit,
                memory_bytes=memory.size_bytes,
                overhead_bytes=overhead,
                request_bytes=request,
                context=context,
                requests=min(room / request, limit / context),  # so `max_tokens` is the longest context
                machine=memory.machine,
                detected=memory.detected,
            )
        fits.append(fit)
    return min(fits, key=lambda fit: (fit.requests, -fit.needed_bytes))


def _fit(architecture: Architecture, held: Held, engine: Engine, target: Target, most_requests: int = 0) -> Fit:
    caches = architecture.caches
    runs = [run for run in stages(len(architecture.blocks), target.pp) if run]
    parts = [_stage(held.on(run), (caches or ())[run.start : run.stop], engine, target) for run in runs]
    weights = max(part.weights for part in parts)
    per_token = None if caches is None else math.ceil(max(part.growing for part in parts))
    limit = architecture.context_limit or target.context or UNSTATED
    wanted = target.context and min(target.context, limit)
    notes = tuple(_notes(target, limit, caches is None, held.partial))
    memory = target.gpu_memory_bytes or memory_of(target.gpu)
    if memory is None:
        return Fit(weights, per_token, flags=engine.limit_flags(wanted, None), notes=notes, partial=held.partial)

    usual = engine.limits(memory, max(capabilities(target.gpu)))
    limits = ServerLimits(usual.tokens, most_requests or usual.requests)
    needs = [server_needs(architecture, engine, target, limits, wanted or limit, run) for run in runs]
    least = [part.weights + part.request(wanted or min(SHORTEST, limit), limits.tokens) for part in parts]
    reserves = _reserves(engine, memory, target.tp * target.pp, needs, least)
    parts = [replace(part, overhead=reserve.size_bytes) for part, reserve in zip(parts, reserves, strict=True)]

    def room(part: _PipelineStage) -> int:
        return max(0, memory - part.overhead - part.weights)

    def requests(context: int) -> float:
        return min(room(part) / part.request(context, limits.tokens) for part in parts)

    context = wanted or next((each for each in _lengths(limit) if requests(each) >= 1), min(SHORTEST, limit))
    worst = min(parts, key=lambda part: (room(part) / part.request(context, limits.tokens), -part.weights))
    # A recurrent state is set aside for every request that a step may hold.
    most_states = min([limits.requests, *(room(part) // part.state for part in parts if part.state)])
    is_default = not wanted and context == architecture.context_limit
    flags = engine.limit_flags(
        None if is_default else context, most_states if 0 < most_states < usual.requests else None
    )
    return Fit(
        weight_bytes=worst.weights,
        kv_bytes_per_token=per_token,
        memory_bytes=memory,
        overhead_bytes=worst.overhead,
        request_bytes=worst.request(context, limits.tokens),
        context=context,
        requests=requests(context),
        flags=flags + reserves[0].flags,
        notes=notes,
        partial=held.partial,
    )


def _reserves(engine: Engine, memory: int, gpus: int, needs: list[Needs], least: list[int]) -> list[Reserve]:
    """Each stage's reserve: the default, unless only a flag leaves every stage its `least` bytes."""
    choices = [engine.reserves(memory, gpus, each) for each in needs]
    usual = [each[0] for each in choices]
    if all(size + reserve.size_bytes <= memory for size, reserve in zip(least, usual, strict=True)):
        return usual
    tight = max((each[-1] for each in choices), key=lambda reserve: reserve.size_bytes)
    return [tight] * len(usual) if tight.flags else usual


def _stage(weights: int, caches: Sequence[Cache], engine: Engine, target: Target) -> _PipelineStage:
    sizes: dict[int, int] = {}
    for cache in caches:
        window = cache.window if engine.slides else 0
        sizes[window] = sizes.get(window, 0) + token_bytes(cache, target)
    growing = sizes.pop(0, 0) + sum(cache.index_bytes for cache in caches)
    return _PipelineStage(weights, growing, sizes, sum(cache.state_bytes for cache in caches) // target.tp)


def _lengths(limit: int) -> Iterator[int]:
    """The model's own limit, and then ever shorter round ones."""
    yield limit
    for power in range(20, 0, -1):
        if SHORTEST <= 2**power < limit:
            yield 2**power


def _paged(tokens: int) -> int:
    return math.ceil(tokens / PAGE) * PAGE


def _notes(target: Target, limit: int, cache_unknown: bool, partial: bool) -> Iterator[Finding]:
    if target.context and target.context > limit:
        message = f"The model takes at most {limit:,} tokens, and not {target.context:,}. The fit is for {limit:,}."
        advice = f"Use --context {limit} or less."
        yield Finding(code="context-too-long", severity="error", message=message, advice=advice, setting="context")
    if cache_unknown:
        message = "What this model caches could not be worked out, so the fit counts only its weights and the server."
        yield Finding(code="cache-unknown", severity="warning", message=message, setting="model")
    if partial:
        message = "The sizes leave out a tower for pictures or sound, whose sizes config.json does not give in full."
        advice = "It is counted once the weights are on this machine."
        yield Finding(code="size-partial", severity="info", message=message, advice=advice)
