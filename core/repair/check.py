"""`check`, for the command line and the Python interface: plan a source, or audit a quantized checkpoint."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from bitlathe.core.checkpoint.files.gguf_files import is_gguf
from bitlathe.core.checkpoint.files.locating import completed, fetch_side_files, fetch_tokenizer
from bitlathe.core.checkpoint.origin import Origin, find_origin
from bitlathe.core.checkpoint.side_findings import rules_before_download, side_file_findings
from bitlathe.core.engines.registry import ENGINES
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.findings import apply_allow, errors_among, loading_verdict
from bitlathe.core.planning.advice import Advice, advise, by_closeness
from bitlathe.core.planning.estimate import RunEstimate, estimate_run
from bitlathe.core.planning.fit import Fit
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.grid import PlanGrid, plan_grid
from bitlathe.core.planning.option_search import Option, Settings
from bitlathe.core.planning.options import BLANK, target_words
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.remedies import SERVING, least_change, plan_remedies, with_remedies
from bitlathe.core.planning.speed import TokenRate, plain_rate, plan_rate
from bitlathe.core.repair.audit import Audit, audit
from bitlathe.core.settings import Target

if TYPE_CHECKING:  # it imports NumPy, which other checks do without
    from bitlathe.core.repair.gguf_check import GgufReport

JSON_VERSION = 1
MOST_AUDITS = 12  # in the search for a remedy; each reads the headers and the scales again


@dataclass(frozen=True)
class Planned:
    plan: Plan
    estimate: RunEstimate
    grid: PlanGrid
    advice: Advice
    remedies: tuple[Settings, ...] = ()  # changes with which a plan that is refused passes
    fixes: tuple[Fix, ...] = ()  # those of the plan's with which it passes
    without_gpu: Plan | None = None  # the usual GGUF, beside a plan for GPUs that are not named

    @property
    def findings(self) -> list[Finding]:
        return with_remedies(self.plan.findings, self.plan.target, self.remedies)


def findings_of(result: Plan | Audit) -> list[Finding]:
    """Findings come gravest first. An error among them gives the exit status 2."""
    if isinstance(result, Plan):
        return list(result.findings)
    return list(result.advised) or apply_allow((*result.findings, *result.fit.findings), result.target.allow)


def verdict_of(result: Plan | Audit) -> bool | None:
    """Whether it loads; None if that is not known."""
    return loading_verdict(findings_of(result))


def is_refused(result: Plan | Audit) -> bool:
    return bool(errors_among(findings_of(result)))


def examine(
    model: str,
    target: Target,
    as_is: bool,
    revision: str | None = None,
    adapter: str | None = None,
    as_source: bool = False,
) -> "Planned | Audit | GgufReport":
    if is_gguf(model) and not (as_source or adapter or revision):
        from bitlathe.core.repair.gguf_check import check_gguf

        return check_gguf(model, target)
    origin = completed(find_origin(model, revision, adapter))
    if as_is and as_source:
        raise Refused("--as-is audits a checkpoint, and --as-source plans from it. Leave one out.")
    if as_is and origin.adapter:
        raise Refused("--as-is audits a quantized checkpoint, into which no adapter can be merged. Leave one out.")
    is_export = origin.is_export()
    if as_is or (is_export and not as_source and not origin.adapter):
        return audit_with_remedy(str(fetch_tokenizer(model, revision)) if revision else model, target)
    return _plan_source(origin, target)


def audit_with_remedy(model: str, target: Target) -> Audit:
    """Only the server's settings can mend a checkpoint that is already made."""

    def judge(there: Target) -> tuple[list[Finding], Fit, list[Settings]]:
        tried = first if there == target else audit(model, there)
        return errors_among(findings_of(tried)), tried.fit, []

    first = audit(model, target)
    change = least_change(first.architecture, target, judge, SERVING, MOST_AUDITS)
    if not change:
        return first
    findings = with_remedies(findings_of(first), target, [change])
    return replace(first, advised=tuple(findings))


def _plan_source(origin: Origin, target: Target) -> Planned:
    survey = origin.survey()
    architecture, headers = survey.architecture, survey.carried_headers
    plan = make_plan(architecture, target, headers)
    fetch_side_files(origin.model, origin.folder)

    @cache
    def source(engine: str) -> list[Finding]:
        side = side_file_findings(origin.folder, origin.adapter, ENGINES[engine])
        return [*survey.findings, *side, *rules_before_download(origin, ENGINES[engine])]

    def passing(settings: Settings) -> Plan | None:
        with suppress(Refused):
            tried = make_plan(architecture, target.model_copy(update=settings), headers)
            return None if errors_among(tried.findings) else tried
        return None

    found = source(plan.engine.name)
    plan = plan.with_findings(found)
    advice = advise(architecture, target, headers, source) if plan.fit.memory_bytes else Advice()
    remedies = plan_remedies(plan, headers, source, advice if plan.fit.memory_bytes else None)
    on_a_computer = BLANK | {"format": "gguf", "gpu": "any", "gpu_memory": None}
    return Planned(
        plan=plan,
        estimate=estimate_run(plan),
        grid=plan_grid(architecture, target, headers, found),
        advice=advice,
        remedies=tuple(remedies),
        fixes=tuple(fix for fix in plan.fixes if passing(fix.settings)),
        without_gpu=passing(on_a_computer) if plan.engine.needs_gpu and not plan.fit.memory_bytes else None,
    )


def as_object(result: "Planned | Audit | GgufReport") -> dict[str, Any]:
    if isinstance(result, Planned):
        return _plan_object(result) | _advice_objects(result)
    if not isinstance(result, Audit):
        return {"version": JSON_VERSION, **result.figures(), "findings": _finding_objects(result.findings)}
    extras = {"audited": True, "tp_sizes": list(result.tp_sizes), "tensors_checked": result.has_weights}
    if result.unread:
        extras |= {"gpu_bytes": None, "size_bytes": result.size_bytes or None}
    return _common_object(result) | extras


def _common_object(result: Plan | Audit) -> dict[str, Any]:
    layer_keys = ("module", "speed", "kernels", "kept", "reason")
    return {
        "version": JSON_VERSION,
        "loads": verdict_of(result),
        "refused": is_refused(result),
        "fits": result.fit.fits,
        "gpu_bytes": result.fit.weight_bytes,
        "kv_bytes_per_token": result.fit.kv_bytes_per_token,
        "max_tokens": result.fit.max_tokens,
        "audited": False,
        "engine": result.engine.name,
        "format": result.scheme.format.name,
        "tp": result.target.tp,
        "group_size": result.scheme.group_size,
        "config_changes": {},
        "size_bytes": result.size_bytes,
        "findings": _finding_objects(findings_of(result)),
        "layers": [{key: getattr(verdict, key) for key in layer_keys} for verdict in result.verdicts if verdict.unit],
        "quantization_config": result.quantization_config,
    }


def _finding_objects(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [finding.model_dump(exclude={"type", "block"}) for finding in findings]


def _plan_object(planned: Planned) -> dict[str, Any]:
    plan = planned.plan
    return _common_object(plan) | {
        "findings": _finding_objects(planned.findings),
        "quant": plan.quant,
        "config_changes": plan.config_changes,
        "quantized_share": plan.quantized_share,
        "run": asdict(planned.estimate),
        "fixes": [
            {key: getattr(fix, key) for key in ("title", "extra_bytes", "speed", "options", "applied")}
            | {"passes": fix in planned.fixes}
            for fix in plan.fixes
        ],
    }


def _advice_objects(planned: Planned) -> dict[str, Any]:
    """The closest alternative comes first."""
    advice, plan = planned.advice, planned.plan
    rate = plan_rate(plan)
    return {
        "tokens_per_second": _rate_object(rate) if rate else None,
        "remedies": [target_words(plan.target.model_copy(update=each)) for each in planned.remedies],
        "advice": [_option_object(plan, each) for each in sorted(advice.options, key=by_closeness)],
        "other_engines": [_option_object(plan, each) for each in advice.others],
    }


def _option_object(plan: Plan, option: Option) -> dict[str, Any]:
    plain = plain_rate(plan.source, option.fit, option.target)
    return {
        "options": option.options,
        "arguments": target_words(option.target),
        "engine": option.engine.name,
        "copies": option.copies,
        "loads": option.loads,
        "fits": option.fit.fits,
        "size_bytes": option.size_bytes,
        "estimated_loss": round(option.loss, 3),
        "estimated_speed": {
            "alone": round(option.rate.alone / plain.alone, 2),
            "batched": round(option.rate.batched / plain.batched, 2),
        },
        "tokens_per_second": _rate_object(option.rate),
        "max_tokens": option.fit.max_tokens,
    }


def _rate_object(rate: TokenRate) -> dict[str, Any]:
    return {"alone": round(rate.alone, 1), "batched": round(rate.batched, 1), "measured": rate.measured}
