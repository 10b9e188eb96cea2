"""The part of docs/families.md that is made from the table. verify.py rewrites it."""

import re
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "families.md"
PART = re.compile(r"(?<=<!-- types -->\n\n).*(?=\n<!-- end of types -->)", re.DOTALL)


def listing(types):
    verified = [name for name, entry in types.items() if entry.get("verified")]
    partly = {name: forms for name, entry in types.items() if (forms := _doubtful_formats(entry))}
    lines = [
        f"{len(verified)} of the {len(types)} model types that transformers and vLLM 0.35 share are verified:",
        "",
        f"{_code(verified)}.",
        "",
        "Of those, these have formats in which no small export loads:",
        "",
        "| Formats | Types |",
        "|---|---|",
        *(f"| {forms} | {_code(n for n in partly if partly[n] == forms)} |" for forms in sorted(set(partly.values()))),
        "",
        f"Not verified: {_code(name for name in types if name not in verified)}.",
    ]
    return "\n".join(lines) + "\n"


def write_page(types):
    PAGE.write_text(PART.sub(lambda _: listing(types), PAGE.read_text()))


def _doubtful_formats(entry):
    skipping = [f"with `--skip`, {_code(entry['unskippable'])}"] if "unskippable" in entry else []
    return "; ".join(filter(None, [_code(entry.get("unloaded", ())), *skipping]))


def _code(names):
    return ", ".join(f"`{name}`" for name in names)
