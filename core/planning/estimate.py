"""The memory and the disk that a run will need. tests/benchmarks/true_size.py and run_budget.py hold it to account."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from bitlathe.core.architecture.description import Block, Linear
from bitlathe.core.events import Finding
from bitlathe.core.formats.choices import PLAIN
from bitlathe.core.methods.catalog import GENERAL_SHARE, SAMPLES_FOR_A_MADE_UP
from bitlathe.core.planning.footprint import FLOAT32
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.recipe import worker_count
from bitlathe.core.planning.sample_count import sample_count, sampling_of
from bitlathe.core.planning.tuning import tuning_disk, tuning_memory
from bitlathe.core.settings import Job, Sampling
from bitlathe.core.system.disk import describe_bytes
from bitlathe.core.system.shares import CPU_SOLVE_BYTES, GPU_SOLVE, READ_AHEAD, RESIDENT_EXPERTS, TILE, pinned_bytes

LIBRARIES = 600 << 20  # torch and transformers, before any weight is read
MEASURED_TOKENS, MEASURED_LENGTH = 8192, 512  # for a size: in all, and of a sample
STARTER_TOKENS = 80_000  # about, as it goes by the tokenizer
COMPARED_TOKENS = 4096  # with fewer in all, chance would decide between mixes
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 16384  # of a micro-batch; a GPU halves its own until they fit
SCORE_COPIES = 3  # of the attention matrices: their values, and the gradients on both sides of the softmax
BAND_COPIES = 4  # float32 copies of the rows that are being solved
EXPERT_COPIES = 3.5  # the same of an expert's H and weights
FACTOR_COPIES = 2  # of an H that is being factored, beside the sums that it is made from


@dataclass(frozen=True)
class Machine:
    """The memory in bytes by which a run sizes its batches. Unknown memory counts as ample."""

    host: float = math.inf
    card: int = 0  # 0: the run is on the CPU


AMPLE = Machine()


@dataclass(frozen=True)
class RunEstimate:
    memory_bytes: int  # the peak, on the device that computes
    disk_bytes: int  # free space needed beside the output, the export included
    host_memory_bytes: int = 0  # what a run on GPUs needs beside them, for all the workers

    def shortages(self, memory: float, disk: float, host_memory: float = math.inf) -> Iterator[Finding]:
        """A finding for each need that exceeds what is free. Batches can shrink, but a full disk ends a run."""
        for what, needed, free in (
            ("memory", self.memory_bytes, memory),
            ("the host's memory", self.host_memory_bytes, host_memory),
        ):
            if needed > free:
                message, advice = _shortage(what, needed, free), "Close other programs, or use a larger machine."
                yield Finding(code="low-memory", severity="warning", message=message, advice=advice, setting="device")
        if self.disk_bytes > disk:
            yield Finding(
                code="low-disk",
                severity="error",
                message=_shortage("disk", self.disk_bytes, disk),
                advice="Make room, or choose an output on another disk.",
                setting="output",
            )

    def __str__(self) -> str:
        memory, disk = describe_bytes(self.memory_bytes), describe_bytes(self.disk_bytes)
        if self.host_memory_bytes:
            return f"about {memory} on each GPU, {describe_bytes(self.host_memory_bytes)} of memory and {disk} of disk"
        return f"about {memory} of memory and {disk} of disk"


def _shortage(what: str, needed: int, free: float) -> str:
    return f"The run needs about {describe_bytes(needed)} of {what}, and {describe_bytes(free)} is free."


def estimate_run(plan: Plan, machine: Machine = AMPLE, tokens: int | None = None, tower: int = 0) -> RunEstimate:
    """A plan that was made for a target alone, as `check` makes it, is taken to have the default samples.

    `tokens` are those of the samples, once they are drawn. Short data gives fewer than the settings ask for.
    `tower` has the parameters of a tower that pictures will pass, which leaves before the first block comes.
    """
    architecture = plan.architecture
    workers = worker_count(plan.target) if isinstance(plan.target, Job) else 1
    table = PLAIN * architecture.config.size("hidden_size") * architecture.config.size("vocab_size")
    held = [shape for name, shape in architecture.outer.items() if name in architecture.prelude]
    prelude = PLAIN * sum(map(math.prod, held))
    results = max(_results(plan, block, workers) for block in _kinds(plan))
    disk = _disk(plan, tokens)
    gains = tuning_memory(plan)  # on the host, for each worker
    if not machine.card:
        each = max(
            2 * table + gains,
            table + (PLAIN + FLOAT32) * tower,
            block_bytes(plan, Machine(machine.host / workers)) + results // workers,
        )
        return RunEstimate(workers * (LIBRARIES + prelude + each), disk)
    waiting = max(_pinned(block, workers, machine) for block in _kinds(plan))
    blocks = 2 * (waiting + results)  # two of each
    host = workers * (LIBRARIES + prelude) + max(2 * table + workers * gains, workers * PLAIN * tower, blocks)
    return RunEstimate(LIBRARIES + max(2 * table, PLAIN * tower, block_bytes(plan, machine)), disk, host)


def compares_mixes(plan: Plan) -> bool:
    """By the settings. The data may turn out too short for it."""
    sampling, is_wanted = _sampling(plan), not isinstance(plan.target, Job) or plan.target.compare_mixes
    return (
        plan.recipe.fitted
        and is_wanted
        and sample_count(plan.source, sampling) * min(sampling.seq_len, MEASURED_LENGTH) >= COMPARED_TOKENS
    )


def block_bytes(plan: Plan, machine: Machine) -> int:
    """The most that one worker holds on its device for any block."""
    return max(_block_bytes(plan, block, machine) for block in _kinds(plan))


def row_work(columns: int) -> int:
    """The bytes that a solve works in for each row of a dense linear."""
    return FLOAT32 * BAND_COPIES * columns


def expert_work(down: Linear) -> int:
    """The bytes that a solve works in for each expert of a batch."""
    return int(FLOAT32 * EXPERT_COPIES * (down.rows + down.columns) ** 2)


def _block_bytes(plan: Plan, block: Block, machine: Machine) -> int:
    """A block's weights, and the most that its passes, dense solves or batches of experts work in."""
    refits, calibrated = plan.recipe.method.refits, plan.recipe.calibrated
    copies = 2 if refits or compares_mixes(plan) else 1  # the block as it is quantized so far
    weights = copies * _dense(block) + min(copies * _routed(block), RESIDENT_EXPERTS * (machine.card or machine.host))
    room = int(GPU_SOLVE * machine.card) or CPU_SOLVE_BYTES
    dense = {linear.name: linear for linear in block.linears if not linear.routed}
    shapes = []  # of each input's dense readers together
    for input_ in block.inputs:
        if readers := [dense[name] for name in input_.readers]:
            shapes.append((sum(linear.rows for linear in readers), readers[0].columns))
    hessians = [FLOAT32 * columns**2 if calibrated else 0 for _, columns in shapes]
    work = [sum(hessians) + _activations(plan, block, machine)] if calibrated else []
    bands = [min(room, rows * row_work(columns)) for rows, columns in shapes]
    cached = 0 if machine.card else max(bands, default=0)  # glibc cannot reuse a band's memory for an H
    for (rows, columns), hessian, band in zip(shapes, hessians, bands, strict=True):
        solving = hessian + FLOAT32 * rows * columns + band
        work.append(sum(hessians) + refits * hessian + max(FACTOR_COPIES * hessian + cached, solving))
    if down := block.down:
        work.append(expert_work(down) * min(down.count, max(1, room // expert_work(down))))
    return int(weights) + max(work, default=0)


def _activations(plan: Plan, block: Block, machine: Machine) -> int:
    """A micro-batch holds about twice the outputs of attention or of the MLP, and all on the way back."""
    sampling, config = _sampling(plan), plan.architecture.config
    tokens = max(sampling.seq_len, GPU_BATCH_TOKENS if machine.card else CPU_BATCH_TOKENS)
    attention, others = 0, 0
    for linear in block.linears:
        if linear.kind == "attention":
            attention += linear.rows
        else:
            others += linear.rows * (block.experts.per_token if linear.routed and block.experts else 1)
    if not plan.recipe.measures:
        return 2 * PLAIN * tokens * max(attention, others)
    length = sampling.seq_len if plan.recipe.method.refits else min(sampling.seq_len, MEASURED_LENGTH)
    tokens = max(length, CPU_BATCH_TOKENS)  # a GPU takes more only if they fit
    scores = FLOAT32 * config.size("num_attention_heads") * length
    return tokens * (2 * PLAIN * (attention + others) + SCORE_COPIES * scores)


def _pinned(block: Block, workers: int, machine: Machine) -> int:
    """What all the workers hold of a block that waits for their GPUs. A quantized source takes less."""
    routed, dense = 0, sum(pinned_bytes(PLAIN * math.prod(shape)) for _, shape in block.plain)
    for linear in block.linears:
        size = linear.count * pinned_bytes(PLAIN * linear.rows * linear.columns)
        if linear.routed:
            routed += size
        else:
            dense += size
    return int(min(workers * routed, READ_AHEAD * machine.host)) + workers * dense


def _results(plan: Plan, block: Block, workers: int) -> int:
    """A byte for each code, which every worker needs if the block is refitted, and the packed shard."""
    packed = sum(linear.count * plan.scheme.nbytes(linear.rows, linear.columns) for linear in block.linears)
    codes = sum(linear.parameters for linear in block.linears)
    return packed + codes * (workers if plan.recipe.method.refits else min(workers, 2))


def _disk(plan: Plan, tokens: int | None) -> int:
    sampling, architecture = _sampling(plan), plan.architecture
    refits = plan.recipe.method.refits
    if tokens is None:
        samples = sample_count(plan.source, sampling)
        tokens = samples * sampling.seq_len if plan.recipe.calibrated else 0
        if refits:
            general = min(int(GENERAL_SHARE * tokens), STARTER_TOKENS) if sampling.calibration else 0
            tokens += max(general, samples // SAMPLES_FOR_A_MADE_UP * sampling.seq_len)
    width = architecture.state_width(sampling.seq_len)

    def row(block: Block) -> int:
        """The states before and after it; what a refit keeps of each input; and the routed tokens."""
        found = (4 + len(block.inputs)) * width if refits else 2 * width
        if block.experts and (down := block.down):
            found += (2 if refits else 1) * width + block.experts.per_token * down.columns
        return found

    scratch = PLAIN * tokens * max(map(row, _kinds(plan)))
    export = plan.size_bytes * (2 if plan.scheme.container.joined_suffix else 1)  # the shards stay until the end
    if not plan.recipe.measures:
        return export + scratch
    export = max(export, plan.size_bytes + tuning_disk(plan, tokens, width))
    # The backward pass keeps every block's input, but is over before the export grows. Its tiles of G go as it does.
    inputs = (len(architecture.blocks) + 2) * PLAIN * width * (tokens if refits else min(MEASURED_TOKENS, tokens))
    tiled = [each for _, each in architecture.linears if not each.routed or each.split == "columns"]
    tiles = PLAIN * sum(each.rows * min(each.rows, TILE) for each in tiled)
    errors = sum(each.parameters for _, each in architecture.linears) if compares_mixes(plan) else 0  # a byte each
    return max(export, tiles + errors, inputs + errors) + scratch


def _sampling(plan: Plan) -> Sampling:
    return sampling_of(plan.target)


def _kinds(plan: Plan) -> list[Block]:
    return [*{id(block): block for block in plan.architecture.blocks}.values()]


def _routed(block: Block) -> int:
    return PLAIN * sum(linear.parameters for linear in block.linears if linear.routed)


def _dense(block: Block) -> int:
    linears = sum(linear.parameters for linear in block.linears if not linear.routed)
    return PLAIN * (linears + sum(math.prod(shape) for _, shape in block.plain))
