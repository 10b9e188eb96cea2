"""A run's estimate for its final check, against the time that the scoring and the questions then take.

    python -P tests/benchmarks/time_left.py MODEL [QUESTIONS]

The run is timed by the CPU's clock and on one thread, so that a busy machine changes little.
"""

import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from right_answers import jsonl, questions

from bitlathe.core.events import BlockDone, Phase
from bitlathe.core.run.pipeline import run
from bitlathe.core.settings import Job


def main(model, count="40"):
    time.monotonic = time.process_time
    with tempfile.TemporaryDirectory() as name:
        rows = jsonl(Path(name, "questions.jsonl"), islice(questions(), int(count)))
        job = Job(model=model, output=Path(name, "out"), method="rtn", eval_data=(rows,), threads=1, device="cpu")
        times = {False: [], True: []}
        for event in run(job):
            if isinstance(event, BlockDone):
                last = event
            elif isinstance(event, Phase) and event.name == "evaluate":
                times[event.asking].append(time.process_time())
    scoring, asking = times[True][0] - times[False][0], times[True][-1] - times[True][0]
    print(f"scoring: {last.check_seconds - last.asking_seconds:.1f} s estimated, {scoring:.1f} s taken")
    print(f"{count} questions: {last.asking_seconds:.1f} s estimated, {asking:.1f} s taken")


if __name__ == "__main__":
    main(*sys.argv[1:])
