"""The results file, and the tables and plot made from it. Run alone, this rewrites them in docs/."""

import json
import re
from pathlib import Path

from filelock import FileLock

RESULTS = Path(__file__).resolve().with_name("results.json")
DOCS = RESULTS.parents[3] / "docs"
VERSION = 1
FLOOR = "One forward pass"
START, END = "<!-- results -->", "<!-- end of results -->"


def read(path):
    if not path.exists():
        return []
    results = json.loads(path.read_text(encoding="utf-8"))
    if results["version"] != VERSION:
        raise SystemExit(f"{path} has version {results['version']}, not {VERSION}. Choose another file.")
    return results["rows"]


def record(path, row):
    """Add the row, in place of an earlier one for the same tool and setting."""
    with FileLock(path.with_suffix(".lock")):
        rows = [each for each in read(path) if (each["setting"], each["tool"]) != (row["setting"], row["tool"])]
        text = json.dumps({"version": VERSION, "rows": [*rows, row]})
        rounded = json.loads(text, parse_float=lambda digits: round(float(digits), 5))
        path.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")


def by_setting(rows):
    """Each setting with its rows: the forward pass, the peers, then bitlathe."""
    groups = {}
    for row in sorted(rows, key=lambda row: (row["tool"] != FLOOR, is_ours(row), row["tool"].lower())):
        groups.setdefault(tuple(row["setting"].items()), []).append(row)
    return [(dict(setting), groups[setting]) for setting in sorted(groups)]


def is_ours(row):
    return row["tool"].startswith("bitlathe")


def forward_passes(row):
    clock = "cpu_seconds" if row["setting"]["device"] == "cpu" else "wall_seconds"
    return row[clock] / row["floor"][clock]


def title(setting):
    return f"{setting['model'].partition('/')[2]}, {setting['blocks']} block{'s' * (setting['blocks'] > 1)}"


def numbers(setting):
    return "NVFP4" if setting["group_size"] == 16 else f"4 bit, group {setting['group_size']}"


def tables(rows):
    return "\n\n".join(table(setting, some) for setting, some in by_setting(rows))


def table(setting, rows):
    def figure(key, form):
        return lambda row: format(row[key], form) if key in row else ""

    columns = {
        "Tool": figure("tool", ""),
        "KL": figure("kl", ".4f"),
        "Worst window": figure("worst_window_kl", ".3f"),
        "Perplexity": figure("perplexity", "#.4g"),
        "Quantized": figure("quantized_share", ".0%"),
        "CPU s": figure("cpu_seconds", ".0f"),
        "Wall s": figure("wall_seconds", ".0f"),
        "Forward passes": lambda row: f"{forward_passes(row):.1f}",
        "s a block": lambda row: f"{row['blocks_seconds'] / setting['blocks']:.1f}",
        "Peak MiB": figure("peak_mib", "d"),
    } | ({} if setting["device"] == "cpu" else {"GPU MiB": figure("gpu_mib", "d")})
    lines = [list(columns), ["---", *["---:"] * (len(columns) - 1)]]
    lines += [[cell(row) for cell in columns.values()] for row in rows]
    caption = (
        "{numbers}. Calibrated on {samples} windows of {seq_len} tokens of {calibration}, "
        "scored on {windows} of {scoring}. {hardware}, {threads} thread"
    ).format(numbers=numbers(setting), **setting) + ("s." if setting["threads"] > 1 else ".")
    if "source_perplexity" in rows[-1]:
        caption += f" The original's perplexity is {rows[-1]['source_perplexity']:#.4g}."
    return "\n".join([f"### {title(setting)}", "", caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def plot(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    groups = by_setting([row for row in rows if "kl" in row])
    figure = Figure(figsize=(7.5, 3.6 * len(groups)), layout="constrained")
    for axes, (setting, some) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        for place, row in enumerate(some):
            marker = "o" if is_ours(row) else "s^Dv"[place % 4]
            axes.plot(forward_passes(row), row["kl"], marker, markersize=8, label=row["tool"])
        axes.set(xscale="log", xlabel="Time, in forward passes", ylabel="KL from the original")
        axes.set(xlim=(0.8, 1.5 * max(map(forward_passes, some))), ylim=(0, 1.15 * max(row["kl"] for row in some)))
        axes.set_title(f"{title(setting)}, {numbers(setting)}, {setting['hardware']}", loc="left", fontsize="medium")
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "bitlathe", "svg.fonttype": "none"}):  # the same rows, the same file
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def write_docs(rows):
    page = DOCS / "benchmarks.md"
    section = f"{START}\n\n{tables(rows)}\n\n{END}"
    text = re.sub(f"{START}.*{END}", lambda _: section, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")
    if any("kl" in row for row in rows):
        plot(rows, DOCS / "benchmarks.svg")


if __name__ == "__main__":
    write_docs(read(RESULTS))
