"""Peak memory of a run with 10 pictures and with 100: `python tests/benchmarks/picture_memory.py`.

The model is a small random Gemma 3, so that its own weights hide nothing. Each picture has 2 million pixels, and 49
tokens. Both runs have the same 16 samples of text. Exits 1 if the second takes more than 1.1 times the memory.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path += [str(Path(__file__).parents[1] / name) for name in ("support", "families")]
from vision_models import picture, seeing_model

SIZE, TEXTS = (1632, 1224), 16


def peak_mib(folder, count):
    pictures = folder / f"pictures-{count}"
    pictures.mkdir()
    for number in range(count):
        picture(number, (64, 48)).open().resize(SIZE).save(pictures / f"{number}.jpg")
    command = [sys.executable, "-m", "bitlathe", "quantize", folder / "model", "-o", folder / f"out-{count}"]
    command += ["--calibration", pictures, "--calibration", folder / "text.jsonl", "--samples", str(count + TEXTS)]
    process = subprocess.Popen([*command, "--no-eval", "--device", "cpu"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss >> 10


def main():
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seeing_model("gemma3", folder / "model")
        rows = (" ".join(str(row * each) for each in range(128)) for row in range(100, 100 + TEXTS))
        (folder / "text.jsonl").write_text("".join(f'{{"text": "{row[:500]}"}}\n' for row in rows))
        few, many = peak_mib(folder, 10), peak_mib(folder, 100)
    print(f"10 pictures: {few} MiB. 100 pictures: {many} MiB, {many / few:.3f} times as much.")
    sys.exit(many > 1.1 * few)


if __name__ == "__main__":
    main()
