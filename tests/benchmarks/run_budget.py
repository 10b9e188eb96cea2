"""The planner's estimate of a run's memory beside the real peak: `python tests/benchmarks/run_budget.py`.

Each case quantizes one block of a random model on the CPU, in a process of its own.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from tiny import tiny_model

from bitlathe.core.checkpoint.files.locating import read_config
from bitlathe.core.events import BlockDone, parse_event
from bitlathe.core.families.describe import describe
from bitlathe.core.planning.estimate import estimate_run
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.settings import Job, Sampling
from bitlathe.core.system.disk import describe_bytes

COMMON = {"num_hidden_layers": 1, "hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128}
SHORT, LONG = Sampling(samples=8, seq_len=128), Sampling(samples=2, seq_len=4096)
CASES = [
    ("llama", {"intermediate_size": 6144}, SHORT, "awq+gptq"),
    ("mixtral", {"intermediate_size": 1024, "num_local_experts": 16}, SHORT, "awq+gptq"),
    ("llama", {"intermediate_size": 1024}, LONG, "best"),
]


def peak(source, folder, sampling, method):
    events, text = folder / "events.jsonl", folder / "text.txt"
    text.write_text(" ".join(map(str, range(10_000))))  # the starter text's samples are too short for LONG
    sizes = f"--samples {sampling.sample_count} --seq-len {sampling.seq_len}"
    options = f"{sizes} --no-eval --device cpu --threads 1".split()
    command = [sys.executable, "-m", "bitlathe", "quantize", source, "-o", folder / "out", "--events", events, *options]
    subprocess.run([*command, "--method", method, "--calibration", text], check=True, capture_output=True)
    logged = map(parse_event, events.read_bytes().splitlines())
    return max(event.memory_bytes for event in logged if isinstance(event, BlockDone))


for family, sizes, sampling, method in CASES:
    with tempfile.TemporaryDirectory() as scratch:
        source = tiny_model(Path(scratch, "source"), family, **COMMON, **sizes)
        job = Job(model=str(source), output=scratch, method=method, **dict(sampling))
        estimate = estimate_run(make_plan(describe(read_config(job.model)), job)).memory_bytes
        measured = peak(source, Path(scratch), sampling, method)
        print(f"{family}, {method}: estimated {describe_bytes(estimate)}, measured {describe_bytes(measured)}")
