"""Settings and their values as people read them."""

from contextlib import suppress
from itertools import pairwise

from bitlathe.core.engines.gpus import GIB, gpu_label, memory_of
from bitlathe.core.errors import Refused
from bitlathe.core.planning.recipe import NAMED, Recipe
from bitlathe.core.planning.tuning import WORTHWHILE_BITS
from bitlathe.core.report.summary import RunSummary
from bitlathe.core.settings import SETTINGS, Job, option_words
from bitlathe.core.system.program import shell_line

LONGEST = "The model's longest"


def setting_label(name: str) -> str:
    return SETTINGS[name].label if name in SETTINGS else name.replace("_", " ").capitalize()


def setting_tip(name: str) -> str:
    return SETTINGS[name].help if name in SETTINGS else ""


def value_label(name: str, value: object) -> str:
    if value is None or value == "auto":
        return "None" if name == "adapter" else "Automatic"
    if name == "gpu":
        return gpu_label(str(value))
    if isinstance(value, bool):
        return "Yes" if value else "No"
    if isinstance(value, tuple):
        return ", ".join(value) or ("Starter text" if name == "calibration" else "None")
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return NAMED[name][text].title if text in NAMED.get(name, ()) else text


def setting_values(job: Job, run: RunSummary) -> dict[str, str]:
    """Every setting by its label. One that was left open gives what it came to."""
    values = {**dict.fromkeys(SETTINGS), **dict(job)}
    decided = _decided(job, run)
    for name, value in values.items():
        if value in (None, "auto", ()):
            values[name] = decided.get(name, "None" if value is None else value)
    return {setting_label(name): value_label(name, value) for name, value in values.items()}


def _decided(job: Job, run: RunSummary) -> dict[str, object]:
    recipe, memory = Recipe(job), None
    with suppress(Refused):  # a newer version may know more GPUs
        memory = memory_of(job.gpu)
    decided: dict[str, object] = {
        "engine": recipe.engine.name,
        "method": recipe.method.name,
        "attention_format": recipe.format.title,
        "bits": "Mixed to fit the size" if job.size else recipe.bits,
        "head_bits": recipe.head_bits,
        "kv_cache": "16 bit",
        "size": "No limit",
        "gpu_memory": f"{memory / GIB:.4g} GiB" if memory else "Not planned for",
        "context": "The longest that fits" if memory or job.gpu_memory else LONGEST,
        "column": "The one that holds text",
        "threads": "All cores",
        "tune": f"Under {WORTHWHILE_BITS} bits" if recipe.method.refits else "No",
        "eval_data": SETTINGS["eval_data"].hint if job.calibration else "General text only",
    }
    if started := run.started:
        decided |= {
            "method": started.method,
            "device": started.device,
            "group_size": started.group_size or "None",
        }
        decided |= {"revision": started.commits.get(job.model, "None")}
    if run.finished:  # the serve line names the context only if it is less than the model's
        words = run.finished.serve_command.split()
        flags = recipe.engine.limit_flags(1, None)
        decided["context"] = next((value for flag, value in pairwise(words) if flag in flags[:1]), LONGEST)
    return decided


def quantize_command(job: Job) -> str:
    """The same run on the command line, quoted for this system's shell."""
    words = ["bitlathe", "quantize", "-o", str(job.output)]
    for name, value in job.model_dump(exclude_defaults=True, exclude={"model", "output"}).items():
        words += option_words(name, value)
    if job.model.startswith("-"):
        words += ["--", job.model]
    else:
        words.insert(2, job.model)
    return shell_line(words)
