"""One random block at a large model's true sizes, by the default method on 128 x 512 tokens.

python tests/benchmarks/true_size.py [--write docs/gpu.md]     times on a GPU, beside a plain forward pass
python tests/benchmarks/true_size.py --simulated [COLUMN...]   peak memory, launches and host waits, with no GPU
"""

import argparse
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from bitlathe.core.network.direct_network import DirectNetwork
from bitlathe.core.network.sample import Sample

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from meta_sources import meta_source
from real_models import real_config
from simulated_gpu import simulated_gpu
from source_traffic import watching_source

from bitlathe.app.jobs.self_test.random_model import random_weights
from bitlathe.core.evaluation.passes import ModelPass
from bitlathe.core.evaluation.rounded import PlainlyRounded
from bitlathe.core.evaluation.windows import SCORING_LENGTH, SCORING_WINDOWS, ScoringText
from bitlathe.core.exports import files
from bitlathe.core.exports.writer import write_block
from bitlathe.core.families.describe import describe
from bitlathe.core.formats.weights import QuantizedWeight
from bitlathe.core.network.loaded import LoadedBlock
from bitlathe.core.network.states import States, Streams, advanced
from bitlathe.core.planning.estimate import Machine, block_bytes
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.run.block import calibrate, linears
from bitlathe.core.run.block.held_out import hold_out
from bitlathe.core.run.block.quantize import RunContext, quantize_block
from bitlathe.core.run.block.routing import RoutedTokens
from bitlathe.core.run.block.scales import ScaleSearch
from bitlathe.core.run.block.token_weights import TokenWeights
from bitlathe.core.run.preparation import first_batching
from bitlathe.core.settings import Target
from bitlathe.core.system.devices import choose_device, fast_dtype, tuned, warm_up
from bitlathe.core.system.ranks import Ranks

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MODELS = {
    "DeepSeek-V2": real_config("DeepSeek-V2", num_hidden_layers=1, first_k_dense_replace=0),
    "Llama-70B": real_config("Llama-3.1-8B", num_hidden_layers=1, **LLAMA_70B),
}
AWQ = Target(format="awq")
TIMED = {
    "DeepSeek-V2, AWQ": (MODELS["DeepSeek-V2"], AWQ),
    "Llama-70B, AWQ": (MODELS["Llama-70B"], AWQ),
    "DeepSeek-V2, IQ2_M": (MODELS["DeepSeek-V2"], Target(quant="IQ2_M")),
}
ONE_MIXTURE = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
V3 = real_config("DeepSeek-V3", **ONE_MIXTURE)
KIMI = V3 | {"n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
SIMULATED = {  # with the card's GiB, and how the source is quantized
    "DeepSeek-V2": (MODELS["DeepSeek-V2"], 80, None),
    "Llama-70B": (MODELS["Llama-70B"], 16, None),
    "V3": (V3, 80, None),
    "V3 FP8": (V3, 80, "FP8"),
    "V3 FP8, small card": (V3, 24, "FP8"),
    "Kimi": (KIMI, 80, None),
    "Kimi int4": (KIMI, 80, "int4"),
}
HELD_OUT = [512] * 2
LENGTHS = [512] * 128
HOST_ROOM = 24 << 30
SOURCE_ROWS = "Peak in scoring, GiB", "Matrices decoded on the host", "Most uploads of a stored byte"
STAGES = {
    "Calibration pass": (calibrate, "observe"),
    "Experts' statistics": (RoutedTokens, "statistics"),
    "Scale search": (ScaleSearch, "search"),
    "GPTQ": (linears.LinearSolver, "_solve_batch"),
    "Errors": (linears, "results_of"),
}


class Block:
    """A block with its hidden states, in a folder."""

    def __init__(self, config, device, folder, lengths, meta=False, target=AWQ):
        self.device, self.folder, self.plan = device, folder, make_plan(describe(config), target)
        self.network = DirectNetwork(self.plan.architecture, device, fast_dtype(device))
        self.states = States.of(self.network, folder / "states", lengths, range(len(lengths)))
        self.held_out = States.of(self.network, folder / "held-out", HELD_OUT)
        shapes = self.plan.architecture.block_shapes(0)
        if meta:
            self.weights = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        else:
            self.weights = {name: each.pin_memory() for name, each in random_weights(shapes, device).items()}
        for states in self.states, self.held_out:
            states.write(torch.randn(length, states.width, device=device) for length in states.lengths)
        self.batching = first_batching(device, torch.get_num_threads())

    def forward(self):
        block = self.network.build_block(0, self.network.on_device(0, self.weights))
        advanced(self.network, 0, block, self.states, self.folder / "next", self.batching.tokens)

    def quantize(self):
        token_weights = TokenWeights.expected([Sample([0] * length) for length in self.states.lengths])
        context = RunContext(self.plan, self.network, self.batching, torch.bfloat16, Ranks(), token_weights)
        copies = 2 if self.plan.recipe.method.refits else 1
        block = LoadedBlock(self.network, 0, self.weights, self.batching, Ranks(), copies)

        def steps():
            held = yield from hold_out(block, self.held_out, self.folder / "held-out-next")
            yield from quantize_block(context, block, Streams(self.states), self.folder / "next", held_out=held)

        *events, self.result = steps()
        self.retries = sum(event.type == "finding" and event.code == "out-of-memory" for event in events)

    def write(self):
        write_block(self.folder, self.plan, 0, self.result.plain, self.result.quantized, self.device)

    def score(self, source):
        """The final check's way through the block, for the source and for its plain rounding."""
        texts = [ScoringText("general", [Sample([0] * SCORING_LENGTH)] * SCORING_WINDOWS)]
        original = ModelPass(source, texts, self.folder / "original", self.device)
        rounded = PlainlyRounded(source, self.plan, self.device)
        list(original.run([0], [ModelPass(rounded, texts, self.folder / "rounded", self.device)]))


def seconds(action, device):
    torch.cuda.synchronize(device)
    began = time.perf_counter()
    action()
    torch.cuda.synchronize(device)
    return time.perf_counter() - began


@contextmanager
def profiled(device):
    """Seconds by stage. The host waits at each stage's ends, so the sum exceeds an unprofiled run's time."""
    totals = Counter()

    def timed(stage, function):
        def call(*args, **kwargs):
            results = []
            totals[stage] += seconds(lambda: results.append(function(*args, **kwargs)), device)
            return results[0]

        return call

    with ExitStack() as patches:
        for stage, (owner, name) in STAGES.items():
            patches.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        yield totals


def times(config, device, lengths=LENGTHS, target=AWQ):
    with TemporaryDirectory() as folder, tuned(torch.get_num_threads()):
        block = Block(config, device, Path(folder), lengths, target=target)
        block.forward()
        forward = seconds(block.forward, device)
        first = seconds(block.quantize, device)
        torch.cuda.reset_peak_memory_stats(device)
        whole = seconds(block.quantize, device)
        with profiled(device) as stages:
            rest = seconds(block.quantize, device) - stages.total()
        writing = seconds(block.write, device)
    return {
        "Plain forward pass, s": f"{forward:.2f}",
        "Quantizing, s": f"{whole:.1f}",
        "The same in forward passes": f"{whole / forward:.1f}",
        "A run's first block, which compiles kernels and pins memory, s": f"{first:.1f}",
        **{f"Profile: {stage}, s": f"{stages[stage]:.1f}" for stage in STAGES},
        "Profile: the rest, s": f"{rest:.1f}",
        "Packing and writing, which a run overlaps, s": f"{writing:.1f}",
        "Peak memory, GiB": f"{torch.cuda.max_memory_allocated(device) / 2**30:.1f}",
    }


def counts(config, gib=80, lengths=LENGTHS, kind=None):
    """A source of a quantized `kind` is read as a run reads it, and then scored beside its plain rounding."""

    def invent(operation, args, kwargs):
        """What the host reads of a card that holds no values: every number is finite, and routing is even."""
        aten, first = torch.ops.aten, args[0]
        experts = config.get("n_routed_experts", 1)
        if operation is aten._local_scalar_dense.default:
            return 1.0 if first.is_floating_point() else 1
        if first.dtype == torch.int32 and first.dim() == 1:  # no factorisation fails
            return torch.zeros(first.shape, dtype=first.dtype)
        if first.dtype == torch.int64 and first.shape == (experts + 1,):  # where each expert's tokens begin
            return torch.arange(experts + 1) * slots[-1] // experts
        if first.dtype == torch.int64:
            return torch.arange(first.numel()).view(first.shape) % experts
        return (torch.ones if first.is_floating_point() else torch.empty)(first.shape, dtype=first.dtype)

    def noting_slots(chosen, *rest, search=torch.searchsorted):
        slots.append(len(chosen))
        return search(chosen, *rest)

    slots = []
    with (
        TemporaryDirectory() as folder,
        simulated_gpu(invent=invent, total_bytes=gib << 30) as card,
        patch.object(torch, "searchsorted", noting_slots),
        patch.object(QuantizedWeight, "entry", lambda stack, e: stack.with_tensors(each[e] for each in stack.tensors)),
        patch.object(files, "write_shard"),  # with the line above, so that the host's memory is never touched
        ExitStack() as watchers,
    ):
        block = Block(config, card.device, Path(folder), lengths, meta=True)
        if kind:
            source = watchers.enter_context(meta_source(Path(folder, "source"), config, kind))
            traffic = watchers.enter_context(watching_source(card, source))
            block.weights = source.block_for(0, card.device, HOST_ROOM)
        card.reset_counts()
        block.quantize()
        block.write()
        peak = card.peak_bytes
        figures = {"Launches": card.launches, "Of them Triton's": card.triton_launches, "Host waits": card.waits}
        figures["Times out of memory"] = block.retries
        of_source = ["", "", ""]
        if kind:
            card.reset_counts()
            block.score(source)
            sent = traffic.times(traffic.sent).values()
            of_source = [f"{card.peak_bytes / 2**30:.1f}", str(traffic.decoded_on_host), f"{max(sent):g}"]
    sizes = {
        "Card": gib << 30,
        "Peak memory": peak,
        "Estimate": block_bytes(block.plan, Machine(card=gib << 30)),
    }
    sizes = {f"{name}, GiB": f"{size / 2**30:.1f}" for name, size in sizes.items()}
    figures = {name: f"{count:,}" for name, count in figures.items()}
    return sizes | figures | dict(zip(SOURCE_ROWS, of_source, strict=True))


def table(columns):
    rows = [["", *columns], ["---", *["---:"] * len(columns)]]
    rows += [[name, *(column[name] for column in columns.values())] for name in next(iter(columns.values()))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_into(page, text):
    between_marks = re.compile(r"(?<=<!-- timings -->\n).*(?=\n<!-- /timings -->)", re.DOTALL)
    changed, found = between_marks.subn(lambda _: text, page.read_text())
    assert found, f"{page} has no place for the table"
    page.write_text(changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", nargs="*", choices=SIMULATED, metavar="COLUMN")
    parser.add_argument("--write", type=Path, metavar="PAGE")
    options = parser.parse_args()
    if options.simulated is not None:
        columns = {}
        for name in options.simulated or SIMULATED:
            config, gib, kind = SIMULATED[name]
            columns[name] = counts(config, gib, kind=kind)
        return print(table(columns))
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch finds none. --simulated gives what can be counted without one.")
    warm_up(device := choose_device("cuda"))
    heading, columns = f"On {torch.cuda.get_device_name(device)}, with torch {torch.__version__}:", {}
    for name, (config, target) in TIMED.items():
        columns[name] = times(config, device, target=target)
        print(text := f"{heading}\n\n{table(columns)}", flush=True)
        if options.write:
            write_into(options.write, text)


if __name__ == "__main__":
    main()
