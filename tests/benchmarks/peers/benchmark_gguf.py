"""Run bitlathe and llama-quantize on the same text, and let llama.cpp score both. See docs/benchmarks.md.

Alone, with no arguments, this rewrites that page's tables from the saved rows.
"""

import argparse
import json
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import report
from processes import HERE, ProcessFailed, Runner, processor
from tools import JOBS, METHODS

sys.path.insert(0, str(HERE.parents[1] / "support"))

from llama_cpp import program

RESULTS = HERE / "results-gguf.json"
START, END = "<!-- gguf results -->", "<!-- end of gguf results -->"
LENGTH = 512  # tokens in a window or a chunk
WINDOWS = {"dense": (32, 12), "moe": (16, 6)}  # to calibrate on, and to score
OTHER_TEXT = HERE.parents[2] / "resources" / "starter" / "scoring" / "mixed.txt"


def parse_arguments():
    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--calibration", type=path, required=True, help="plain text to calibrate on")
    add("--scoring", type=path, required=True, help="other plain text to score on")
    add("--job", choices=WINDOWS, default="dense")
    add("--peer", nargs="+", default=[], metavar="NAME", help="llama-quantize's rows, such as Q4_K_M")
    add("--quant", nargs="+", default=[], metavar="NAME", help="bitlathe's rows")
    add("--size", nargs="+", default=[], help="bitlathe's rows within a size, such as 91.7MB")
    add("--awq", action="store_true", help="time the awq format, for comparison")
    add("--method", choices=METHODS, default="awq+gptq")
    add("--other-text", action="store_true", help="also score on the starter's code, chat, maths and other languages")
    add("--decoded", action="store_true", help="score in transformers, which is quicker than a build with no AVX")
    add("--again", action="store_true", help="make the rows' files again, though they are there")
    add("--threads", type=int, default=1)
    add("--folder", type=path, default=HERE.parents[2] / ".venv-peers" / "gguf", help="for files and logs")
    add("--results", type=path, default=RESULTS, help="the docs follow the default file alone")
    arguments = parser.parse_args()
    for text in arguments.calibration, arguments.scoring:
        if not text.is_file():
            parser.error(f"there is no file {text}")
    return arguments


@dataclass(frozen=True)
class Bench:
    """One model's files. Each is made once, and what that took is saved beside it."""

    arguments: argparse.Namespace
    runner: Runner

    def once(self, name, command, again=False):
        """`command` is given the path to write. The result is that path, and the measurements."""
        made, record = self.runner.folder / name, self.runner.folder / f"{name}.measured.json"
        if again or not (record.exists() and made.exists()):
            record.unlink(missing_ok=True)
            for folder in made, f"{made}.work":  # or an interrupted run would be resumed, and look fast
                shutil.rmtree(folder, ignore_errors=True)
            record.write_text(json.dumps(self.runner.measure(name, list(map(str, command(made))))))
        return made, json.loads(record.read_text())

    def bitlathe(self, *options, again=False):
        arguments = self.arguments
        command = [sys.executable, "-m", "bitlathe", "quantize", JOBS[arguments.job].model, "--no-eval", *options]
        command += ["--device=cpu", f"--threads={arguments.threads}"]
        if "--quant=BF16" not in options:
            command += [f"--calibration={arguments.calibration}", "--no-shuffle"]
            command += [f"--samples={WINDOWS[arguments.job][0]}", f"--seq-len={LENGTH}"]
        name = "-".join(option.partition("=")[2] for option in options)
        return self.once(name, lambda output: [*command, f"--output={output}"], again)

    def reference(self):
        return file_in(self.bitlathe("--format=gguf", "--quant=BF16")[0])

    def over(self, name, file, text, chunks):
        """One of llama.cpp's programs that run a file over a text."""
        sizes = ["-c", LENGTH, "-b", LENGTH, "--chunks", chunks, "-t", self.arguments.threads]
        return [program(name), "-m", file, "-f", text, *sizes, "--offline"]

    def importance_matrix(self):
        """A build with no AVX is several times slower on experts in bfloat16, so it gets those in float32."""
        arguments, file = self.arguments, self.reference()
        if arguments.job == "moe":
            file, _ = self.once("float32.gguf", lambda output: [program("llama-quantize"), file, output, "F32", 1])
        measuring = self.over("llama-imatrix", file, arguments.calibration, WINDOWS[arguments.job][0])
        return self.once("imatrix.gguf", lambda output: [*measuring, "--no-ppl", "-o", output])

    def llama_quantize(self, quant):
        """Its time is that of the importance matrix and the quantizing. The 16-bit file is given to it."""
        arguments, reference = self.arguments, self.reference()
        matrix, first = self.importance_matrix()
        quantizing = [program("llama-quantize"), "--imatrix", matrix, reference]
        name = f"llama-quantize-{quant}.gguf"
        file, second = self.once(name, lambda output: [*quantizing, output, quant, arguments.threads], arguments.again)
        total = {key: first[key] + second[key] for key in ("cpu_seconds", "wall_seconds")}
        return file, total | {"peak_mib": max(first["peak_mib"], second["peak_mib"])}

    def scores(self, file):
        divergence = self._decoded_divergence if self.arguments.decoded else self._divergence
        found = divergence(file, self.arguments.scoring)
        if self.arguments.other_text:
            found["other_text_kl"] = divergence(file, OTHER_TEXT)["kl"]
        return found | {"bytes": file.stat().st_size}

    def _decoded_divergence(self, file, text):
        job = self.arguments.job
        task = {"model": JOBS[job].model, "chunks": WINDOWS[job][1], "length": LENGTH, "text": text, "file": file}
        return self.runner.script("scoring", "score_gguf.py", saved=self.runner.folder / f"{text.stem}.pt", **task)[1]

    def _divergence(self, file, text):
        chunks = WINDOWS[self.arguments.job][1]
        original = self.over("llama-perplexity", self.reference(), text, chunks)
        logits, _ = self.once(f"{text.stem}.logits", lambda output: [*original, "--kl-divergence-base", output])
        command = [
            *self.over("llama-perplexity", file, text, chunks),
            "--kl-divergence",
            "--kl-divergence-base",
            logits,
        ]
        self.runner.measure("scoring", list(map(str, command)))
        log = (self.runner.folder / "scoring.log").read_text(errors="replace")
        kl, perplexity, source = (
            re.search(rf"Mean +{label} *: *(\S+) ± +(\S+)", log) for label in ("KLD", r"PPL\(Q\)", r"PPL\(base\)")
        )
        if not (kl and perplexity and source):
            raise ProcessFailed(f"{shlex.join(map(str, command))} printed no KL.")
        figures = {"kl": kl[1], "kl_error": kl[2], "perplexity": perplexity[1], "source_perplexity": source[1]}
        return {name: float(digits) for name, digits in figures.items()}


def file_in(export):
    (file,) = export.glob("*.gguf")
    return file


def measured_rows(bench):
    arguments = bench.arguments
    for quant in arguments.peer:
        file, measured = bench.llama_quantize(quant)
        yield {"tool": f"llama-quantize, {quant}"} | measured | bench.scores(file)
    method = f"--method={arguments.method}"
    for option, values in ("quant", arguments.quant), ("size", arguments.size):
        for value in values:
            export, measured = bench.bitlathe("--format=gguf", f"--{option}={value}", method, again=arguments.again)
            tool = f"bitlathe {arguments.method}, {'--size ' * (option == 'size')}{value}"
            yield {"tool": tool} | measured | bench.scores(file_in(export))
    if arguments.awq:
        _, measured = bench.bitlathe("--format=awq", method, again=arguments.again)
        yield {"tool": f"bitlathe {arguments.method}, awq format"} | measured


def table(setting, rows):
    columns = {
        "Tool": lambda row: row["tool"],
        "MB": lambda row: f"{row['bytes'] / 1e6:.2f}" if "bytes" in row else "",
        "KL": lambda row: f"{row['kl']:.4f} ± {row['kl_error']:.4f}" if "kl" in row else "",
        "KL, other text": lambda row: f"{row['other_text_kl']:.4f}" if "other_text_kl" in row else "",
        "Perplexity": lambda row: f"{row['perplexity']:#.4g}" if "perplexity" in row else "",
        "CPU s": lambda row: f"{row['cpu_seconds']:.0f}",
        "Peak MiB": lambda row: str(row.get("peak_mib", "")),
    }
    columns = {title: cell for title, cell in columns.items() if any(map(cell, rows))}
    lines = [list(columns), ["---", *["---:"] * (len(columns) - 1)]]
    lines += [[cell(row) for cell in columns.values()] for row in rows]
    caption = (
        "Calibrated on {samples} windows of {calibration}, scored on {chunks} chunks of {scoring}. "
        "{hardware}, threads: {threads}."
    ).format(**setting)
    title = f"### {setting['model'].partition('/')[2]} as GGUF{', scored in transformers' * setting['decoded']}"
    return "\n".join([title, "", caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def tables(results):
    return "\n\n".join(table(setting, rows) for setting, rows in report.by_setting(report.read(results)))


def write_docs():
    page, section = report.DOCS / "benchmarks.md", f"{START}\n\n{tables(RESULTS)}\n\n{END}"
    text = re.sub(f"{START}.*{END}", lambda _: section, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def main():
    arguments = parse_arguments()
    folder = arguments.folder / f"{arguments.job}-{arguments.calibration.stem}"
    folder.mkdir(parents=True, exist_ok=True)
    setting = {
        "model": JOBS[arguments.job].model,
        "decoded": arguments.decoded,
        "samples": WINDOWS[arguments.job][0],
        "chunks": WINDOWS[arguments.job][1],
        "calibration": arguments.calibration.name,
        "scoring": arguments.scoring.name,
        "hardware": processor(),
        "threads": arguments.threads,
    }
    for row in measured_rows(Bench(arguments, Runner(folder, arguments.threads, {"device": "cpu"}))):
        report.record(arguments.results, row | {"setting": setting, "date": str(date.today())})
        print(json.dumps(row), flush=True)
    print(f"\n{tables(arguments.results)}")
    if arguments.results == RESULTS:
        write_docs()


if __name__ == "__main__":
    try:
        main() if sys.argv[1:] else write_docs()
    except ProcessFailed as failure:
        sys.exit(str(failure))
