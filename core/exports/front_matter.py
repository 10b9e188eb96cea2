"""The YAML at the top of a card, from which the Hub takes an export's task, licence and lineage."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from bitlathe.core.checkpoint.credits import Credit
from bitlathe.core.checkpoint.files.side_files import ADAPTER_LICENCES, linked_licence
from bitlathe.core.planning.plan import Plan

PIPELINES = {"generate": "text-generation", "classify": "text-classification", "embed": "feature-extraction"}
WITH_PICTURES = "image-text-to-text"
RELATIONS = ("adapter", "merge", "quantized", "finetune")  # all that the Hub knows


def front_matter(plan: Plan, made_from: Sequence[Credit], export: Path) -> str:
    """The licences must be in `export` already, so that the card can link to them."""
    model = made_from[0]
    task = plan.architecture.output.task
    licensed = next((each for each in made_from if each.stated("license")), model)
    licence = _licence(licensed, export, "" if licensed is model else f"{ADAPTER_LICENCES}/")
    has_towers = plan.tower_file if plan.scheme.container.joined_suffix else plan.architecture.towers
    takes_images = has_towers and "vision_config" in plan.architecture.document
    pipeline = WITH_PICTURES if takes_images and task == "generate" else PIPELINES[task]
    tags = ["bitlathe", plan.scheme.container.name]
    return _yaml(licence | _lineage(made_from) | {"pipeline_tag": pipeline, "tags": tags})


def repair_front_matter(source: Credit, export: Path) -> str:
    values = _licence(source, export) | _inherited_lineage(source, "quantized")
    tasks = [task for task in source.stated("pipeline_tag") if task in (*PIPELINES.values(), WITH_PICTURES)]
    return _yaml(values | {"pipeline_tag": _one_or_all(tasks), "tags": ["bitlathe"]})


def _yaml(values: dict[str, Any]) -> str:
    from huggingface_hub import ModelCardData  # slow to import

    return f"---\n{ModelCardData(**values).to_yaml()}\n---"


def _licence(credit: Credit, export: Path, within: str = "") -> dict[str, Any]:
    """A link is carried over if it leads to the web, or to a file that the export has."""
    values = {key: _one_or_all(credit.licence_names(key)) for key in ("license", "license_name")}
    for link in credit.stated("license_link")[:1]:
        copy = within + (linked_licence(credit.folder) or PureWindowsPath(link).name)
        if re.match("https?://", link):
            values["license_link"] = link
        elif copy in (path.relative_to(export).as_posix() for path in export.rglob("*")):
            values["license_link"] = copy
    return values


def _lineage(made_from: Sequence[Credit]) -> dict[str, Any]:
    """The relation is always stated, as the Hub would take any parent for the model that was quantized."""
    model, *merged = made_from
    if not model.hub_id:
        return {} if merged else _inherited_lineage(model, "merge" if len(model.parents) > 1 else "finetune")
    if not merged:
        return {"base_model": model.hub_id, "base_model_relation": "quantized"}
    parents = [each.hub_id for each in made_from if each.hub_id]
    return {"base_model": _one_or_all(parents), "base_model_relation": "merge" if len(parents) > 1 else "finetune"}


def _inherited_lineage(local: Credit, usual_relation: str) -> dict[str, Any]:
    """An export of a local model stands to that model's parents as the model does."""
    if not local.parents:
        return {}
    relation = next((each for each in local.stated("base_model_relation") if each in RELATIONS), usual_relation)
    return {"base_model": _one_or_all(local.parents), "base_model_relation": relation}


def _one_or_all(values: list[str]) -> str | list[str] | None:
    return values[0] if len(values) == 1 else values or None
