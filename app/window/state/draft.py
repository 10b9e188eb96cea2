"""The job being set up, and everything that follows from it without reading a weight. No Qt."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bitlathe.app.jobs.failures import HOST
from bitlathe.app.jobs.messages import (
    Gpu,
    GpusFound,
    HostRoom,
    Inspect,
    Inspected,
    Preview,
    Previewed,
    Reply,
    SurveyHost,
)
from bitlathe.app.window.state.naming import absolute
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.calibration import extended
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.families.describe import describe
from bitlathe.core.findings import apply_allow
from bitlathe.core.formats.published import is_decodable
from bitlathe.core.formats.registry import is_quantized
from bitlathe.core.planning.estimate import Machine, RunEstimate, estimate_run
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.recipe import Recipe, device_names, worker_count, worker_devices
from bitlathe.core.planning.sample_count import needs_extended, sample_count
from bitlathe.core.planning.sizes import fitting_sizes
from bitlathe.core.project.output import check_output
from bitlathe.core.project.runs import RunRecord
from bitlathe.core.project.workfolder import room_for_run
from bitlathe.core.settings import Job, Sampling
from bitlathe.core.system import limits

BLANK = Job.model_construct(model="", output=Path())
DECODED = "It can be decoded and quantized again, at some further loss. Repair makes it load elsewhere as it is."
HOST_EXPORTS = Path("~/bitlathe-exports")
NO_WEIGHTS = "Only its config is there, which is enough to plan. To run, give a folder with the weights, or a Hub id."
OWN_RUN = {
    "queued": "This job is in the queue. Change a setting to make another.",
    "running": "This job is running. Change a setting to make another.",
    "finished": "This job is done, and Result shows its export. Change a setting to make another.",
}
# These may differ between a job and the record of its run.
NOT_OF_THE_JOB = {"output", "trust_tokenizer_code", "fetch_pictures", "restart", "overwrite"}
NO_GPUS = GpusFound()
ALREADY_QUANTIZED = "This model is already quantized. Repair can tell where it loads, and make it load elsewhere."


@dataclass(frozen=True)
class Draft:
    """A change makes a new draft, so that each answer is worked out once, when it is first wanted."""

    job: Job = BLANK
    model: Inspected | None = None
    model_failure: str = ""
    host: str | None = None  # where the model lies and the run goes
    machine: GpusFound = NO_GPUS
    preview: Reply | None = None
    scoring: Reply | None = None  # a preview of `eval_data`
    survey: Reply | None = None  # of a host
    neighbours: tuple[RunRecord, ...] = ()  # the runs that go, or went, to the same output

    def changed(self, **parts: Any) -> "Draft":
        """What follows from the model and the job alone is not worked out again while those stay."""
        draft = replace(self, **parts)
        if self.model is not None and draft.model is self.model:
            names = ("_described", "_planned", "sizes") if draft.job == self.job else ("_described",)
            vars(draft).update({name: vars(self)[name] for name in names if name in vars(self)})
        return draft

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(self.job)

    @property
    def output(self) -> Path:
        """A host reads a relative path from its home folder."""
        return self.job.output if self.host else absolute(self.job.output)

    @property
    def preview_request(self) -> Preview:
        job = self.job
        sampling = Sampling(**job.model_dump(include=set(Sampling.model_fields)))
        return Preview(
            model=job.model,
            revision=job.revision,
            adapter=job.adapter,
            sampling=sampling,
        )

    @property
    def inspect_request(self) -> Inspect:
        return Inspect(model=self.job.model, revision=self.job.revision, adapter=self.job.adapter)

    @property
    def scoring_request(self) -> Preview | None:
        """Drawing from the rows to score on shows whether they can be read."""
        if not (self.job.eval and self.job.eval_data):
            return None
        request = self.preview_request
        sampling = request.sampling.model_copy(update={"calibration": self.job.eval_data})
        return request.model_copy(update={"sampling": sampling, "scoring": True})

    @property
    def survey_request(self) -> SurveyHost:
        output = self.job.output if self.job.model else HOST_EXPORTS / "export"
        return SurveyHost(
            output=output,
            source=self.model.folder if self.model else None,
            overwrite=self.job.overwrite,
        )

    @property
    def previewed(self) -> Reply | None:
        """The preview, while it still holds."""
        holds = self.preview and self.recipe.calibrated and self.preview.request == self.preview_request
        return self.preview if holds else None

    @property
    def samples(self) -> Previewed | None:
        return self.previewed.answer(Previewed) if self.previewed else None

    @cached_property
    def sample_count(self) -> int:
        return sample_count(self.architecture, self.job) if self.architecture else self.job.sample_count

    @cached_property
    def fetched_text(self) -> str:
        """What the run will download to calibrate on, with its size, where the starter text is too short."""
        is_needed = self.recipe.calibrated and self.architecture and needs_extended(self.architecture, self.job)
        return extended.description() if is_needed else ""

    @property
    def room(self) -> HostRoom | None:
        """The host's, as it last answered."""
        return self.survey.answer(HostRoom) if self.survey else None

    @property
    def host_problem(self) -> str:
        return self.survey.failure.message if self.survey and self.survey.failure else ""

    @property
    def quantized(self) -> bool:
        return self.model is not None and is_quantized(self.model.document)

    @property
    def is_source(self) -> bool:
        """Whether it can be quantized, or decoded and quantized again."""
        return self.model is not None and (not self.quantized or is_decodable(self.model.document))

    @cached_property
    def _described(self) -> Architecture | str:
        if self.model is None:
            return self.model_failure
        if self.model.refusal:
            return self.model.refusal
        try:
            architecture = describe(self.model.document, self.model.derivation)
            architecture.parameters  # noqa: B018  reads every size, so that a bad one is refused here
        except Refused as error:
            return str(error)
        return architecture

    @property
    def architecture(self) -> Architecture | None:
        return self._described if isinstance(self._described, Architecture) else None

    @property
    def model_problem(self) -> str:
        """Why the model cannot even be planned."""
        if isinstance(self._described, str):
            return self._described
        return "" if self.is_source else ALREADY_QUANTIZED

    @cached_property
    def _planned(self) -> Plan | Refused | None:
        if self.model is None or self.architecture is None or not self.is_source:
            return None
        try:
            plan = make_plan(self.architecture, Job.checked(**dict(self.job)), self.model.headers)
        except Refused as error:
            return error
        return plan.with_findings(self.model.findings_for(plan.engine.name))

    @property
    def plan(self) -> Plan | None:
        return self._planned if isinstance(self._planned, Plan) else None

    @property
    def target_problem(self) -> Refused | None:
        """Why the settings make no sense together."""
        return self._planned if isinstance(self._planned, Refused) else None

    @cached_property
    def sizes(self) -> range:
        """The sizes that wider layers can give the export."""
        unfitted = self
        if self.job.size:
            job = self.job.model_copy(update={"size": None, "measurements": None})
            unfitted = replace(self, job=job)
        return fitting_sizes(unfitted.plan) if unfitted.plan else range(0)

    @cached_property
    def estimate(self) -> RunEstimate | None:
        machine = Machine(self.free_host_memory or math.inf, self.gpu.free_bytes if self.gpu else 0)
        return estimate_run(self.plan, machine) if self.plan else None

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that the run would use."""
        first = device_names(self.job)[0]
        return next((gpu for gpu in self.machine.gpus if first in ("auto", "cuda", gpu.device)), None)

    @cached_property
    def free_memory(self) -> int | None:
        """This and the disk are not known until a host has answered."""
        return self.gpu.free_bytes if self.gpu else self.free_host_memory

    @cached_property
    def free_host_memory(self) -> int | None:
        if self.host:
            return self.room.free_memory if self.room else None
        return limits.free_host_memory()

    @cached_property
    def free_disk(self) -> int | None:
        if self.host:
            return self.room.free_disk if self.room else None
        return room_for_run(self.job.output)

    @cached_property
    def findings(self) -> list[Finding]:
        return apply_allow(self._findings(), self.job.allow)

    @property
    def can_run(self) -> bool:
        if self.model and self.model.config_only:
            return False
        return (
            self.plan is not None and not self.own_run and all(finding.severity != "error" for finding in self.findings)
        )

    def _device_findings(self) -> Iterator[Finding]:
        """A warning where the run would fall back on the CPU, and an error where it would be refused."""
        falls_back = self.job.device == "auto" and self.job.workers == 1
        if self.job.device != "cpu" and not self.gpu:
            for finding in self.machine.fallback:
                yield finding if falls_back else finding.model_copy(update={"severity": "error"})
        if not self.machine.fallback:
            try:
                worker_devices(self.job, worker_count(self.job), [gpu.device for gpu in self.machine.gpus])
            except Refused as error:
                yield _refusal("device", error)

    def _findings(self) -> Iterator[Finding]:
        if self.host_problem:
            yield Finding(code="host", severity="error", message=self.host_problem, setting=HOST)
        elif problem := self.model_problem or (self.model and self.model.problem):
            yield Finding(code="model", severity="error", message=problem, setting="model")
        if self.target_problem:
            yield _refusal("target", self.target_problem, "format")
        if self.model and self.plan and self.estimate:
            yield from self._device_findings()
            yield from self.plan.findings
            yield from self.samples.findings if self.samples else ()
            if self.model.config_only:
                yield Finding(code="planned-only", severity="info", message=NO_WEIGHTS, setting="model")
            else:
                yield from _unreadable("calibration", self.previewed)
                if self.scoring and self.scoring.request == self.scoring_request:
                    yield from _unreadable("eval-data", self.scoring)
            if self.free_memory is not None and self.free_disk is not None and not self.own_run:
                yield from self.estimate.shortages(self.free_memory, self.free_disk, self.free_host_memory or math.inf)
            if not self.own_run:
                yield from self._output_findings()

    @cached_property
    def own_run(self) -> RunRecord | None:
        """The run of this very job that holds the output. That is no problem, but leaves nothing to start."""
        settings = self.job.model_dump(exclude=NOT_OF_THE_JOB)
        for record in reversed(self.neighbours):
            holds = record.is_pending or (record.finished and self._output_problem and not self.job.overwrite)
            if holds and record.job.model_dump(exclude=NOT_OF_THE_JOB) == settings:
                return record
        return None

    @cached_property
    def _output_problem(self) -> Refused | None:
        if not self.host:
            try:
                check_output(self.job.output, self.model.folder if self.model else None, self.job.overwrite)
            except Refused as error:
                return error
        elif self.survey and self.survey.request == self.survey_request and self.room and self.room.problem:
            return Refused(self.room.problem)
        return None

    def _output_findings(self) -> Iterator[Finding]:
        if any(record.is_pending for record in self.neighbours):
            yield _refusal("output", taken_output(self.output))
        elif self._output_problem:
            yield _refusal("output", self._output_problem, "output")


def taken_output(output: Path) -> Refused:
    return Refused(f"Another run is already going to {output}. Choose another output folder.", "output")


def _unreadable(code: str, reply: Reply | None) -> Iterator[Finding]:
    """The run would be refused in the same words. Any other failure says nothing of the data."""
    failure = reply.failure if reply else None
    if failure and failure.status == Refused.exit_status and failure.setting != HOST:
        yield _refusal(code, Refused(failure.message, failure.setting), code.replace("-", "_"))


def _refusal(code: str, error: Refused, setting: str = "") -> Finding:
    return Finding(
        code=code,
        severity="error",
        message=str(error),
        setting=error.setting or setting,
    )
