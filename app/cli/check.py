"""`bitlathe check`: whether a model will load on a server, before any work."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitlathe.app.cli.options import TARGET, with_settings
from bitlathe.core.errors import Refused
from bitlathe.core.project.settings import Sampling, Target

if TYPE_CHECKING:
    from bitlathe.core.planning.budget import RunBudget
    from bitlathe.core.planning.plan import Plan
    from bitlathe.core.repair.audit import Audit

JSON_VERSION = 1


@with_settings(*TARGET)
def check(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a config.json or a Hub id.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    as_is: Annotated[bool, typer.Option("--as-is", help="Audit a block-FP8 checkpoint; do not plan from it.")] = False,
    **settings: Any,
) -> None:
    """Say whether an export will load, from config.json alone; audit a checkpoint that is already quantized.

    The exit status is 0 if it loads and 2 if it does not.
    """
    from bitlathe.core.formats.inventory import with_side_config
    from bitlathe.core.formats.layout import is_quantized
    from bitlathe.core.models.source import read_config

    target = Target.checked(**settings)
    document = read_config(model)
    if as_is or is_quantized(with_side_config(document, Path(model).expanduser())):
        loads = _check_checkpoint(model, target, as_json)
    else:
        loads = _check_source(model, document, target, as_json)
    if not loads:
        raise typer.Exit(Refused.exit_status)


def _check_source(model: str, document: dict[str, Any], target: Target, as_json: bool) -> bool:
    from bitlathe.app.cli import check_view
    from bitlathe.core.models.architecture import describe
    from bitlathe.core.models.source import refuse_quantized
    from bitlathe.core.planning.budget import run_budget
    from bitlathe.core.planning.carried import local_headers
    from bitlathe.core.planning.grid import plan_grid
    from bitlathe.core.planning.planner import make_plan

    refuse_quantized(document)  # by a tool that declares it under another key
    architecture = describe(document)
    headers = local_headers(model, architecture)
    plan = make_plan(architecture, target, headers)
    calibrated = plan.scheme.grid is not None or plan.scheme.static_activations
    budget = run_budget(plan, Sampling.checked() if calibrated else None)
    if as_json:
        print(json.dumps(_plan_object(plan, budget), indent=2))
    else:
        check_view.show_plan(model, plan, budget, plan_grid(architecture, target, headers))
    return plan.loads


def _check_checkpoint(model: str, target: Target, as_json: bool) -> bool:
    from bitlathe.app.cli import check_view
    from bitlathe.core.repair.audit import audit

    result = audit(model, target)
    if as_json:
        extras = {"audited": True, "tp_sizes": result.tp_sizes, "tensors_checked": result.has_weights}
        print(json.dumps(_common_object(result) | extras, indent=2))
    else:
        check_view.show_audit(model, result)
    return result.loads


def _common_object(result: "Plan | Audit") -> dict[str, Any]:
    grid = result.scheme.grid
    layer_keys = ("module", "speed", "kernels", "kept", "reason")
    return {
        "version": JSON_VERSION,
        "loads": result.loads,
        "audited": False,
        "engine": result.engine,
        "format": result.scheme.format,
        "tp": result.target.tp,
        "group_size": grid.group_size if grid else None,
        "config_changes": {},
        "size_bytes": result.size_bytes,
        "findings": [finding.model_dump(exclude={"type", "block"}) for finding in result.findings],
        "layers": [{key: getattr(verdict, key) for key in layer_keys} for verdict in result.verdicts if verdict.unit],
        "quantization_config": result.quantization_config,
    }


def _plan_object(plan: "Plan", budget: "RunBudget") -> dict[str, Any]:
    answer = _common_object(plan)
    answer["findings"] += [finding.model_dump(exclude={"type", "block"}) for finding in plan.source.findings]
    return answer | {
        "config_changes": plan.config_changes,
        "quantized_share": plan.quantized_share,
        "gpu_bytes": plan.gpu_bytes,
        "run": asdict(budget),
        "fixes": [
            {key: getattr(fix, key) for key in ("title", "extra_bytes", "speed", "options", "applied")}
            for fix in plan.fixes
        ],
    }
