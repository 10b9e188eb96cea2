"""Export a small model of each type in resources/vllm-layers.json, load it in vLLM at TP 2, and note the verdict there.

A type is verified if the default method beats plain rounding, `best` runs, and on both ranks every tensor is placed,
every parameter is filled, and the values are right. The other formats are then tried too, and docs/families.md is
brought up to date.
"""

import sys
import tempfile
from pathlib import Path

import workshop
from listing import write_page

# isort: split
from exports import QUICK, write_decoded
from methods import block_structures, method_losses, shortfall, write_result

from bitlathe.app import api
from bitlathe.core.checkpoint.sources.source import Source

FORMATS = ("awq", "gptq", "compressed-tensors", "fp8", "fp8-channel", "fp8-block", "int8", "nvfp4", "nvfp4-a16")
OPTIONS = {
    "--head-bits": {"format": "compressed-tensors", "head_bits": 8},
    "--kv-cache": {"format": "compressed-tensors", "kv_cache": "fp8"},
    "--zero-points": {"format": "compressed-tensors", "zero_points": True},
    "--attention-format": {"format": "compressed-tensors", "attention_format": "fp8-channel"},
    "--pp": {},
}
TRIALS = {form: {"format": form} for form in FORMATS} | OPTIONS
METHODS = "methods"
OLD_VERDICT = ("family-unverified",)  # the table's own, which must not stop a new trial
TRIALS["nvfp4"]["gpu"] = "sm90"  # or a small model's kv_b_proj is too large a share to be left in 16 bit


def fault(ask, export, source=None, ranks=(0, 1)):
    """Give the `source` only of an export made by plain rounding."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = ask("load", export, write_decoded(Path(export), Path(scratch)), source, ranks)
    return answer.get("error", "")


def repeated_block(source):
    """A --skip pattern for a block that has a twin, so that a skip list is tried and every kind is still quantized."""
    architecture = Source(source).architecture
    blocks = architecture.blocks
    twins = (index for index, block in enumerate(blocks) if block.linears and blocks.count(block) > 1)
    return [architecture.block_path(index) for index in twins][:1]


def reason_against(ask, source, form, skips=True):
    """AWQ is compared on both ranks and with the source. The other formats are loaded on the second rank."""
    if form == "--pp":  # vLLM's config refuses a class that cannot be cut into stages
        error = ask("stages", source).get("error")
        return f"vLLM refuses it ({workshop.brief(error)})" if error else ""
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch) / "export"
        try:
            skip = repeated_block(source) if skips else []
            settings = TRIALS[form] | {"tp": 2, "engine": "vllm-0.35", "skip": skip, "allow": OLD_VERDICT}
            if form in OPTIONS and api.check(source, **settings)["refused"]:
                return ""  # the planner says why
            api.quantize(source, export, **QUICK, **settings)
            error = fault(ask, export, source) if form == "awq" else fault(ask, export, ranks=[1])
            findings = api.check(export, tp=2, gpu=settings.get("gpu", "any"), allow=OLD_VERDICT)["findings"]
        except Exception as refusal:  # one type must not end the survey
            return f"bitlathe does not export a small model of it ({workshop.brief(refusal)})"
        if error:
            return f"vLLM does not load a small export ({workshop.brief(error)})"
        errors = (each["message"] for each in findings if each["severity"] == "error")
        return next((f"`check` fails a small export that vLLM loads ({workshop.brief(each)})" for each in errors), "")


def reason_against_methods(ask, model_type, source):
    """The losses are noted in methods.json, under the checkpoint's name. vLLM loads the default method's export."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            losses = method_losses(source, Path(scratch))
            error = fault(ask, Path(scratch, "default"), ranks=[1])
        except Exception as failure:  # one type must not end the survey
            return f"a method fails on a small model of it ({workshop.brief(failure)})"
    write_result(source.name, model_type, losses, block_structures(source))
    return f"vLLM does not load a small export ({workshop.brief(error)})" if error else shortfall(losses)


def verdict(ask, work, model_type, entry, only=None):
    """The entry, with `verified` or `reason`. One that table.py could not fill keeps its reason."""
    if "linears" not in entry or (only and "verified" not in entry):
        return entry
    sources = [workshop.checkpoint(work, model_type, kind) for kind in [None, *workshop.kinds(model_type)]]

    def reason(form, skips):
        return next(filter(None, (reason_against(ask, source, form, skips) for source in sources)), "")

    found = {"verified": True}
    for key in ("unloaded", "unskippable") if only else ():
        if others := {form: why for form, why in entry.get(key, {}).items() if form not in only}:
            found[key] = others
    for form in only or [METHODS, *TRIALS]:
        if form == METHODS:
            for source in sources:
                if against := reason_against_methods(ask, model_type, source):
                    return workshop.facts(entry) | {"reason": against}
        elif with_skips := reason(form, True):
            against = reason(form, False)
            if against and form == "awq":
                return workshop.facts(entry) | {"reason": against}
            found.setdefault("unloaded" if against else "unskippable", {})[form] = against or with_skips
    return workshop.facts(entry) | found


def main():
    with workshop.session(__doc__, [METHODS, *TRIALS]) as (ask, work, named, only):
        types = workshop.read_table()
        if unknown := set(named) - types.keys():
            sys.exit(f"The table lacks {', '.join(sorted(unknown))}. Run table.py first.")
        for model_type in named or types:
            entry = verdict(ask, work, model_type, types[model_type], only)
            workshop.write_entry(model_type, entry)
            but = [f"{key}: {entry[key]}" for key in ("unloaded", "unskippable") if key in entry]
            print(f"{model_type}: {entry.get('reason', 'verified')}", *but, flush=True)
    write_page(types := workshop.read_table())
    print(f"{sum('verified' in entry for entry in types.values())} of {len(types)} types are verified.")
    sys.exit(any("verified" not in types[model_type] for model_type in named))


if __name__ == "__main__":
    main()
