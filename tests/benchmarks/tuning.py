"""What tuning gains after `best`, and its CPU time, with integers of some bits in groups of 64.

    python tests/benchmarks/tuning.py MODEL TEXT BITS SAMPLES OUT

SmolLM2's rows are too short for GGUF's types of under 4 bits, so fewer levels are stored in the 4-bit AWQ format.
OUT/tuned and OUT/plain come from one solve. Set OMP_NUM_THREADS=1.
"""

import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

from bitlathe.core.methods.quantizers.integer import IntQuantizer
from bitlathe.core.project.output import work_folder
from bitlathe.core.run.pipeline import run
from bitlathe.core.settings import Job


def round_to(bits):
    make, stack = IntQuantizer.__init__, IntQuantizer.stack
    IntQuantizer.__init__ = lambda self, numbers: make(self, replace(numbers, bits=bits))
    IntQuantizer.stack = lambda self, solved: replace(stack(self, solved), bits=4)


def main(model, text, bits, samples, output):
    round_to(int(bits))
    tuned, plain = Path(output, "tuned").absolute(), Path(output, "plain").absolute()
    sampling = {"calibration": (text,), "samples": int(samples), "seq_len": 512, "shuffle": False}
    job = Job(model=model, output=tuned, method="best", tune="always", group_size=64, eval=False, **sampling)
    solved = None
    for event in run(job):
        if event.type == "phase" and event.name == "tune" and solved is None:
            solved = time.process_time()
            shutil.copytree(work_folder(tuned), work_folder(plain))
        if event.type == "finding" and event.setting == "tune":
            print(event)
    print(f"CPU seconds: {solved:.0f} to solve, {time.process_time() - solved:.0f} to tune")
    list(run(job.model_copy(update={"output": plain, "tune": "never"})))


if __name__ == "__main__":
    main(*sys.argv[1:])
