"""Everything that can refuse a job, done before anything is written."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from bitlathe.core.architecture.vision_tower import read_vision_tower
from bitlathe.core.checkpoint.files.image_settings import processor_documents
from bitlathe.core.checkpoint.files.locating import download, fetch_model, fetch_tokenizer
from bitlathe.core.checkpoint.origin import Origin, find_origin, pin_name
from bitlathe.core.checkpoint.side_findings import side_file_findings
from bitlathe.core.checkpoint.sources.padding import Padded
from bitlathe.core.checkpoint.sources.source import Source
from bitlathe.core.evaluation.rounded import PlainlyRounded
from bitlathe.core.evaluation.seeing import attach_tower, encoders_of
from bitlathe.core.evaluation.windows import check_vocabulary
from bitlathe.core.events import Event, Finding, Phase
from bitlathe.core.findings import NO_TOKENIZER, apply_allow, refuse_errors
from bitlathe.core.network.batching import Batching
from bitlathe.core.network.network import Network
from bitlathe.core.network.networks import network_for
from bitlathe.core.network.sample import Sample, vision_document
from bitlathe.core.planning.estimate import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS, Machine, RunEstimate, estimate_run
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.planner import make_plan
from bitlathe.core.planning.recipe import Recipe
from bitlathe.core.planning.remedies import followable_findings
from bitlathe.core.planning.tuning import may_tune
from bitlathe.core.project.output import TOWER_NAME
from bitlathe.core.project.progress import Inputs, Progress
from bitlathe.core.project.workfolder import pinned_commit, room_for_run
from bitlathe.core.run.block.memo import Memo
from bitlathe.core.run.sampling import settle_samples
from bitlathe.core.run.texts import Texts, read_texts
from bitlathe.core.settings import FIXED, Job, Sampling
from bitlathe.core.system.devices import (
    HOST,
    choose_device,
    default_threads,
    dtype_name,
    fallback_findings,
    fast_dtype,
    free_memory,
    total_memory,
    warm_up,
)
from bitlathe.core.system.locations import is_local
from bitlathe.core.system.shares import CPU_SOLVE_BYTES, GPU_SOLVE


@dataclass(frozen=True)
class Prepared:
    job: Job  # where an adapter was given as the model, this names its base and the adapter
    checkpoint: Source
    plan: Plan
    network: Network
    texts: Texts
    findings: list[Finding]
    commit: str | None  # of a model from the Hub
    adapter_commits: dict[str, str]  # of an adapter from the Hub, by its `pin_name`

    @property
    def samples(self) -> list[Sample]:
        return self.texts.samples

    @property
    def weights(self) -> Padded:
        return Padded(self.checkpoint, self.plan.architecture)

    @property
    def baselines(self) -> list[PlainlyRounded]:
        """The export is scored beside plain rounding, unless it is that or predicts no tokens."""
        if not self.plan.recipe.method.needs_data or self.plan.source.task != "generate":
            return []
        return [PlainlyRounded(self.weights, self.plan, self.network.device)]

    @property
    def plain_dtype(self) -> torch.dtype:
        """The dtype of what stays unquantized. Servers run a float32 model in 16 bit anyway."""
        half = self.plan.source.dtype == "float16" or self.plan.scheme.format.float16_only
        return torch.float16 if half else torch.bfloat16

    def resuming(self, progress: Progress) -> "Prepared":
        """The same job, computed in the dtype of the hidden states that it goes on from."""
        dtype = getattr(torch, progress.dtype)
        if dtype == self.network.dtype:
            return self
        network = _network(self.job, self.weights, self.texts, self.network.device, dtype)
        return replace(self, network=network)

    def save_features_in(self, work: Path) -> None:
        """All workers and stages then share what the tower gives, and a resumed run finds it."""
        for encoder in encoders_of(self.texts.all_samples):
            encoder.folder = work / TOWER_NAME

    def fresh_progress(self, workers: int = 1) -> Progress:
        device = self.network.device
        commits = {pin_name(self.job.model, self.job.revision): self.commit} if self.commit else {}
        lengths = [len(sample) for sample in self.samples]
        return Progress(
            inputs=self._inputs(),
            batching=first_batching(device, self.job.threads or default_threads()),
            commits=commits | self.adapter_commits,
            stamps=digest(self.checkpoint.stamps),
            device=device.type,
            dtype=dtype_name(self.network.dtype),
            lengths=[lengths[rank::workers] for rank in range(workers)],
        )

    def _inputs(self) -> Inputs:
        """Everything that decides the result. Work folders store these names."""
        job, plan = self.job, self.plan
        unused = {"adapter"} if self.samples else {"adapter", *Sampling.model_fields}
        inputs: Inputs = job.model_dump(mode="json", include=set(FIXED) - unused)
        inputs["method"] = plan.recipe.method.name
        inputs["engine"] = plan.engine.name
        inputs["group size"] = plan.scheme.group_size
        inputs["bits"] = plan.scheme.weights.bits if plan.scheme.weights.integer else None
        if plan.head:
            inputs["head bits"] = plan.head_bits
        padded = json.dumps(plan.config_changes, sort_keys=True)
        inputs["the padded widths (from TP and group size)"] = padded
        inputs["the layers kept in 16 bit"] = digest(sorted(self.plan.kept))
        if plan.recipe.fitted:
            inputs |= {"bits": job.bits, "size": job.size_bytes, "head bits": self.plan.head_bits}
        if adapter := self.checkpoint.adapter:  # by its files, so that it may be moved
            inputs["adapter"] = digest([adapter.fingerprint()])
        if self.samples:
            inputs["the calibration tokens"] = samples_digest(self.samples)
        if pictures := [sample.shown.digests for sample in self.samples if sample.shown]:
            inputs["the calibration pictures"] = digest(pictures)
            files = processor_documents(self.checkpoint.folder, adapter.folder if adapter else None)
            inputs["the model's processor"] = digest([files])
        for name, file_digest in self.checkpoint.fingerprint().items():
            inputs[f"the model's {name}"] = file_digest
        return inputs


def first_batching(device: torch.device, threads: int) -> Batching:
    """Batches go by a GPU's size, not by what is free now, so that a job's bytes repeat."""
    if device.type != "cuda":
        return Batching(tokens=CPU_BATCH_TOKENS, expert_bytes=CPU_SOLVE_BYTES, threads=threads)
    solve_bytes = int(GPU_SOLVE * total_memory(device))
    return Batching(tokens=GPU_BATCH_TOKENS, expert_bytes=solve_bytes, threads=threads)


@dataclass(frozen=True)
class Planned:
    """A job that nothing has refused so far. The weights of a model from the Hub are not fetched yet."""

    job: Job
    origin: Origin
    folder: Path  # with the tokenizer
    plan: Plan
    device: torch.device
    texts: Texts
    fallback: list[Finding]
    side_findings: list[Finding]
    text_findings: list[Finding]

    @property
    def estimate(self) -> RunEstimate:
        return _estimate(self.plan, self.device, self.texts)


def prepare(job: Job) -> Generator[Event, None, Prepared]:
    memo = Memo()
    planned = yield from plan_job(job, partial(pinned_commit, job.output), memo)
    return (yield from open_source(planned, memo))


def plan_job(job: Job, pinned: Callable[[str], str | None], memo: Memo) -> Generator[Event, None, Planned]:
    """Jobs that differ only in their targets may share a `memo`. `pinned` is as for `find_origin`."""
    recipe = Recipe(job).checked()
    device = choose_device(job.device)
    fallback = fallback_findings(job.device)
    yield from fallback  # now, since a download may take hours; and again for the log
    warm_up(device)
    origin = yield from memo.get("origin", partial(find_origin, job.model, job.revision, job.adapter, pinned))
    named = {"model": origin.model, "revision": origin.revision, "adapter": origin.adapter_name}
    job = job.model_copy(update=named)
    survey = memo.value("survey", origin.survey)
    source = survey.architecture
    plan = make_plan(source, job, survey.carried_headers).with_findings(survey.findings)
    refuse_errors(followable_findings(plan, survey.carried_headers, survey.findings), job.allow)

    if is_local(job.model):
        folder = memo.value("source", lambda: Source(fetch_model(job.model), origin.adapter)).folder
    else:
        folder = memo.value("tokenizer", partial(fetch_tokenizer, job.model, origin.fetched_at))
    side_findings = list(side_file_findings(folder, origin.adapter, plan.engine))
    refuse_errors(side_findings, job.allow)
    settled = yield from memo.get(("samples", recipe.calibrated), partial(settle_samples, job, source))
    job = job.model_copy(update=settled.settings)
    detail = "reading the calibration data" if recipe.calibrated else "reading the model"
    yield Phase(name="prepare", detail=detail)
    key = "texts", recipe.calibrated, recipe.method.refits, may_tune(recipe)
    texts, text_findings = memo.value(key, partial(read_texts, job, source, folder, origin.adapter))
    text_findings = [*settled.findings, *text_findings]
    if not origin.adapter:  # which may add tokens, as only the weights' headers show
        check_vocabulary(source, texts.all_samples)
    return Planned(job, origin, folder, plan, device, texts, fallback, side_findings, text_findings)


def open_source(planned: Planned, memo: Memo) -> Generator[Event, None, Prepared]:
    """Weights are fetched last, once nothing else can refuse the job."""
    job, origin, device, texts = planned.job, planned.origin, planned.device, planned.texts
    folder, commit = planned.folder, None
    if not is_local(job.model):
        shortages = list(_short_of_room(job, planned.plan, device, texts))
        refuse_errors([*planned.text_findings, *shortages], job.allow)
        message = f"The run will need {planned.estimate}."
        yield Finding(code="run-estimate", severity="info", message=message)
        yield from apply_allow(shortages, job.allow)  # likewise now, and again for the log
        commit = folder.name
        folder = yield from download(job.model, commit)
    checkpoint = memo.value("source", partial(Source, folder, origin.adapter))

    # Again, as the files may have shown it to be another kind of model.
    plan = make_plan(checkpoint.architecture, job, checkpoint.survey.carried_headers)
    unservable = [finding for finding in planned.text_findings if finding.code == NO_TOKENIZER]
    plan = plan.with_findings([*checkpoint.findings, *planned.side_findings, *unservable])
    shortages = list(_short_of_room(job, plan, device, texts))
    findings = apply_allow([*planned.fallback, *plan.findings, *planned.text_findings, *shortages], job.allow)
    refuse_errors(findings, job.allow)
    check_vocabulary(plan.source, texts.all_samples)
    weights = Padded(checkpoint, plan.architecture)
    attach_tower(texts.all_samples, checkpoint, device)
    network = _network(job, weights, texts, device, fast_dtype(device))
    return Prepared(job, checkpoint, plan, network, texts, findings, commit, origin.adapter_commits)


def _network(job: Job, weights: Padded, texts: Texts, device: torch.device, dtype: torch.dtype) -> Network:
    """A sample with pictures is never split, and so may be longer than the others."""
    longest = max([job.seq_len, *(len(sample) for sample in texts.samples if sample.shown)])
    return network_for(weights, device, dtype, longest, vision_document(texts.samples))


def _estimate(plan: Plan, device: torch.device, texts: Texts) -> RunEstimate:
    machine = Machine(total_memory(HOST), total_memory(device) if device.type == "cuda" else 0)
    tokens = sum(map(len, texts.samples))
    document = vision_document(texts.all_samples)
    tower = read_vision_tower(document) if document else None
    if vision_document(texts.samples):  # each row of states then also holds what the tower gives
        tokens *= 1 + (tower.projections if tower else 1)
    parameters = tower.parameters(plan.source.config.size("hidden_size")) if tower else 0
    return estimate_run(plan, machine, tokens, parameters)


def _short_of_room(job: Job, plan: Plan, device: torch.device, texts: Texts) -> Iterator[Finding]:
    estimate = _estimate(plan, device, texts)
    return estimate.shortages(free_memory(device), room_for_run(job.output), free_memory(HOST))


def samples_digest(samples: Sequence[Sample]) -> str:
    """Work folders store this, and it covers the ids alone."""
    return digest([sample.ids for sample in samples])


def digest(values: Sequence[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value).encode())
    return total.hexdigest()
