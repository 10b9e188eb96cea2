"""What the benchmark tells each of its processes, and what they tell it back. Only the standard library and torch."""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

TASK = SimpleNamespace(**json.loads(sys.argv[1]))


def tokens():
    return json.loads(Path(TASK.tokens).read_text(encoding="utf-8"))


def answer(**figures):
    Path(TASK.answer).write_text(json.dumps(figures), encoding="utf-8")


@contextmanager
def quantizing():
    """Time the blocks alone, without imports, loading and saving."""
    import torch

    wall, cpu = time.monotonic(), time.process_time()
    yield
    on_gpu = TASK.device != "cpu"
    if on_gpu:
        torch.cuda.synchronize()
    answer(
        blocks_seconds=time.monotonic() - wall if on_gpu else time.process_time() - cpu,
        gpu_mib=torch.cuda.max_memory_allocated() >> 20 if on_gpu else None,
    )
