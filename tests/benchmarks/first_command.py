"""The CPU time, peak memory and KL of the README's first command, on one thread.

python tests/benchmarks/first_command.py ad8ccda .      # commits, or a dot for the working tree
"""

import json
import os
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from record import PACKAGE, ROOT, git

COMMAND = "quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-awq --tp 3 --device cpu --threads 1"


def measure(commit, folder):
    tree = ROOT
    if commit != ".":
        tree = folder / "tree"
        with tarfile.open(fileobj=BytesIO(git("archive", commit, *PACKAGE))) as archive:
            archive.extractall(tree, filter="data")
    variables = {"PYTHONPATH": tree / "packaging" / "src", "XDG_DATA_HOME": folder / "history", "OMP_NUM_THREADS": "1"}
    words = [sys.executable, "-P", "-m", "bitlathe", *COMMAND.split()]
    child = subprocess.Popen(words, cwd=folder, env=os.environ | variables, stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    (log,) = (folder / "smol-awq").glob("*.jsonl")
    scores = json.loads(log.read_bytes().splitlines()[-1])["scores"]
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{commit}: {seconds:.1f} CPU s, {usage.ru_maxrss >> 10} MiB, {scores}", flush=True)


for commit in sys.argv[1:]:
    with TemporaryDirectory() as scratch:
        measure(commit, Path(scratch))
