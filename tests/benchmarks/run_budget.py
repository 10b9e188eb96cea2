"""The planner's estimate of a run's memory beside the real peak: `python tests/benchmarks/run_budget.py`.

Each case quantizes one block of a random model on the CPU, in a process of its own.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from tiny import tiny_model

from bitlathe.core.events import BlockDone, parse_event
from bitlathe.core.models.architecture import describe
from bitlathe.core.models.source import read_config
from bitlathe.core.planning.budget import describe_bytes, run_budget
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.project.settings import Sampling, Target

COMMON = {"num_hidden_layers": 1, "hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128}
CASES = {
    "llama": {"intermediate_size": 6144},
    "mixtral": {"intermediate_size": 1024, "num_local_experts": 16},
}
SAMPLING = Sampling(samples=8, seq_len=128)


def peak(source, folder):
    events = folder / "events.jsonl"
    options = f"--samples {SAMPLING.samples} --seq-len {SAMPLING.seq_len} --no-eval --device cpu --threads 1".split()
    command = [sys.executable, "-m", "bitlathe", "quantize", source, "-o", folder / "out", "--events", events, *options]
    subprocess.run(command, check=True, capture_output=True)
    logged = map(parse_event, events.read_bytes().splitlines())
    return max(event.memory_bytes for event in logged if isinstance(event, BlockDone))


for family, sizes in CASES.items():
    with tempfile.TemporaryDirectory() as scratch:
        source = tiny_model(Path(scratch, "source"), family, **COMMON, **sizes)
        estimate = run_budget(make_plan(describe(read_config(str(source))), Target()), SAMPLING).memory_bytes
        print(f"{family}: estimated {describe_bytes(estimate)}, measured {describe_bytes(peak(source, Path(scratch)))}")
