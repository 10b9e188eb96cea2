"""How long the rest of a run will take, from how long its blocks have taken."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from bitlathe.core.evaluation.tasks.workload import workload
from bitlathe.core.events import BlockDone
from bitlathe.core.planning.duration import active_parameters
from bitlathe.core.planning.tuning import PASSES, READS
from bitlathe.core.run.preparation import Prepared
from bitlathe.core.run.reading import block_sizes
from bitlathe.core.run.tuning.reasons import why_not_tuned

Part = Literal["block", "read", "held out"]


class Pace:
    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._blocks = prepared.plan.architecture.blocks
        self._sizes = block_sizes(prepared)
        self._asked = workload(prepared.texts.tasks, prepared.network.device.type)
        self._seconds: dict[Part, dict[int, float]] = defaultdict(dict)

    @contextmanager
    def timing(self, part: Part, index: int) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.add(part, index, time.monotonic() - began)

    def add(self, part: Part, index: int, seconds: float) -> None:
        self._seconds[part][index] = seconds

    def block_done(self, index: int, seconds: float, memory: int) -> BlockDone:
        self._seconds["block"][index] = seconds
        done = BlockDone(block=index, blocks=len(self._blocks), seconds=seconds, eta_seconds=None, memory_bytes=memory)
        if len(self._seconds["block"]) == 1:
            return done
        eta = self._rate("block") * sum(self._sizes[index + 1 :])
        return self.with_check(done.model_copy(update={"eta_seconds": eta, "tuning_seconds": self._tuning()}))

    def with_check(self, done: BlockDone) -> BlockDone:
        """The event with an estimate for the final check, in which each model is read and then run."""
        texts = self._prepared.texts
        if not texts.scoring:
            return done
        samples = [sample for text in texts.scoring for sample in text.samples]
        running = self._running(sum(map(len, samples)), sum(len(sample.scored) for sample in samples))
        reading = self._rate("read") * sum(self._sizes)
        scoring = 2 * reading + (2 + len(self._prepared.baselines)) * running
        asked = self._asked
        asking = 2 * (asked.reads * reading + self._running(asked.tokens, asked.predictions))
        return done.model_copy(update={"check_seconds": scoring + asking, "asking_seconds": asking})

    def _tuning(self) -> float:
        tokens = sum(map(len, self._prepared.texts.tuning))
        if not tokens or why_not_tuned(self._prepared):
            return 0.0
        return READS * self._rate("read") * sum(self._sizes) + self._running(PASSES * tokens, PASSES * tokens)

    def _rate(self, part: Part) -> float:
        """Seconds for each parameter. The first block pays for warming up, so it is left out of several."""
        timed = list(self._seconds[part].items())
        timed = timed[1:] or timed
        return sum(seconds for _, seconds in timed) / sum(self._sizes[index] for index, _ in timed)

    def _running(self, tokens: float, predictions: float) -> float:
        """Seconds for one model, which runs as fast as the held-out samples do. `predictions` pass the head too."""
        config = self._prepared.plan.architecture.config
        head_share = config.size("hidden_size") * config.size("vocab_size") / sum(map(active_parameters, self._blocks))
        held_out = sum(map(len, self._prepared.texts.held_out))
        return self._rate("held out") * sum(self._sizes) * (tokens + head_share * predictions) / held_out
