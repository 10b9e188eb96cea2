"""The mixes that a run compares, at several sizes, from one measuring pass.

    python tests/benchmarks/sizes.py CALIBRATION.txt FOLDER gguf:91.7MB exl2:2.5 exl2:4.25 gptq:140MB

Each run ends once it has chosen, unless --scoring names a text on which to score its export. Put a gguf row first,
as only its measurements serve every format.
"""

import argparse
import shutil
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import bitlathe
from bitlathe.core.planning.measurements import MEASUREMENTS_NAME
from bitlathe.core.planning.mixes import Comparison
from bitlathe.core.project.output import STAGED_NAME, work_folder
from bitlathe.core.project.workfolder import comparison_path
from bitlathe.core.run.pipeline import run
from bitlathe.core.settings import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE = {"seq_len": 512, "shuffle": False, "eval": False, "threads": 1, "device": "cpu"}
COMPARING = "trying mixes", "back through quantized"


def compared(job, measurements, finishes):
    """The comparison, and the CPU seconds of the run's parts. Its measurements are saved for the next rows."""
    seconds, part, last, work = Counter(), "prepare", time.process_time(), work_folder(job.output)
    with closing(run(job)) as events:
        for event in events:
            seconds[part] += time.process_time() - last
            last = time.process_time()
            if event.type == "phase":
                part = "compare" if event.detail.startswith(COMPARING) else event.name
            if event.type == "finding" and event.code == "allocated":
                print(event.message)
                path = comparison_path(work)
                comparison = Comparison.model_validate_json(path.read_bytes()) if path.exists() else Comparison()
                shutil.copyfile(work / STAGED_NAME / MEASUREMENTS_NAME, measurements)
                job.output.with_name(f"{job.output.name}.json").write_text(comparison.model_dump_json())
                if not finishes:
                    break
    return comparison, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="+", metavar="FORMAT:SIZE", help="a size with no unit is EXL2's bits")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--scoring", type=Path)
    given = parser.parse_args()
    measurements = given.folder / MEASUREMENTS_NAME
    print("| Size | Even | Alone | Among neighbours | Measuring, CPU s | Comparing, CPU s |")
    for row in given.rows:
        form, size = row.split(":")
        settings = {"size": size} if size.endswith("B") else {"bits": float(size)}
        settings |= {"format": form, "samples": given.samples, "calibration": (given.calibration,)}
        output, earlier = given.folder / f"{form}-{size}", measurements if measurements.exists() else None
        job = Job(model=given.model, output=output, measurements=earlier, **settings, **REFERENCE)
        comparison, seconds = compared(job, measurements, finishes=bool(given.scoring))
        figures = [
            f"{comparison.kl[mix]:.4g}" if mix in comparison.kl else "" for mix in ("even", "alone", "neighbours")
        ]
        print(f"| {row} | {' | '.join(figures)} | {seconds['measure']:.0f} | {seconds['compare']:.0f} |", flush=True)
        if given.scoring:
            print(
                f"The export's KL: {bitlathe.evaluate(output, given.model, text=given.scoring, device='cpu')['kl']:.4f}"
            )


if __name__ == "__main__":
    main()
