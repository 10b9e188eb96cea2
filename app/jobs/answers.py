"""What the child does for each request.

Each answer imports only what it needs, so that light requests never load torch.
"""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout
from functools import singledispatch

from bitlathe.app.jobs import folders, messages
from bitlathe.app.jobs.inspection import inspect_model
from bitlathe.app.jobs.messages import Message
from bitlathe.core.checkpoint.files.finding_models import models_on_disk, search_hub
from bitlathe.core.checkpoint.files.gguf_files import is_gguf
from bitlathe.core.checkpoint.files.locating import completed, fetch_model
from bitlathe.core.checkpoint.origin import find_origin
from bitlathe.core.errors import Refused
from bitlathe.core.events import Phase
from bitlathe.core.system.cards import may_have_cards

Send = Callable[[Message], None]
PROGRESS_SECONDS = 0.1


@singledispatch
def answer(request: object, send: Send) -> None:
    raise NotImplementedError


@answer.register
def _inspect(request: messages.Inspect, send: Send) -> None:
    origin = completed(find_origin(request.model, request.revision, request.adapter), _downloading(send))
    if request.download:
        fetch_model(origin.model, _downloading(send), origin.fetched_at)
    send(inspect_model(origin))


@answer.register
def _preview(request: messages.Preview, send: Send) -> None:
    from bitlathe.app.jobs.preview import preview

    preview(request, send, _now_and_then(send))


@answer.register
def _run(request: messages.Run, send: Send) -> None:
    from bitlathe.core.run.pipeline import run
    from bitlathe.core.run.sweep.sweep import sweep
    from bitlathe.core.run.trial import try_block

    events: Iterator[Message]
    if request.candidates is not None:
        events = sweep(request.job, request.candidates)
    else:
        events = (try_block if request.one_block else run)(request.job)
    for event in events:
        send(event)


@answer.register
def _generate(request: messages.Generate, send: Send) -> None:
    from bitlathe.core.evaluation.generation import generate

    for index, model in enumerate(request.models):
        revision = adapter = None
        if model == request.models[-1]:
            revision, adapter = request.revision, request.adapter
        if not is_gguf(model):  # downloaded here, so that its progress is shown
            origin = completed(find_origin(model, revision, adapter), _downloading(send))
            model = str(fetch_model(origin.model, _downloading(send), origin.fetched_at))
            revision, adapter = None, str(origin.adapter.folder) if origin.adapter else None
        for text in generate(
            model,
            request.prompt,
            request.max_tokens,
            history=request.history,
            chat_template=request.chat_template,
            device=request.device,
            trust_tokenizer_code=request.trust_tokenizer_code,
            revision=revision,
            adapter=adapter,
            on_finding=send,
        ):
            send(messages.GeneratedText(model=index, text=text))


@answer.register
def _serving(request: messages.Serve | messages.Verify | messages.AskServer, send: Send) -> None:
    from bitlathe.app.jobs.serving import answers_to

    with closing(answers_to(request)) as answers:
        for message in answers:
            send(message)


@answer.register
def _evaluate(request: messages.Evaluate, send: Send) -> None:
    from bitlathe.core.evaluation.standalone import SETTINGS, evaluate

    def steps() -> Iterator[Message]:
        settings = request.job.model_dump(include=set(SETTINGS))
        found = yield from evaluate(request.export, request.job.model, None, **settings)
        if found.outputs:
            yield found.outputs.finding()
        yield messages.Evaluated(assessments=found.texts, tasks=found.tasks, verdict=found.verdict)

    for message in steps():
        send(message)


@answer.register
def _check(request: messages.Check, send: Send) -> None:
    from bitlathe.app.jobs.check_view import show_check

    with redirect_stdout(io.StringIO()) as printed:
        serves = show_check(request)
    send(messages.Checked(printed=printed.getvalue(), serves=serves))


@answer.register
def _survey(request: messages.SurveyHost, send: Send) -> None:
    send(folders.survey(request))


@answer.register
def _browse(request: messages.Browse, send: Send) -> None:
    send(folders.listing(request.folder))


@answer.register
def _find_models(request: messages.FindModels, send: Send) -> None:
    send(messages.ModelsFound(models=tuple(search_hub(request.words) if request.words else models_on_disk())))


@answer.register
def _audit(request: messages.AuditCheckpoint, send: Send) -> None:
    from bitlathe.core.planning.grid import LARGEST_SHOWN
    from bitlathe.core.planning.verdicts import possible_tp_sizes
    from bitlathe.core.repair.check import audit_with_remedy, findings_of, verdict_of
    from bitlathe.core.repair.plan import plan_repair
    from bitlathe.core.report.kernels import kernel_rows

    def estimate(tp: int) -> messages.RepairEstimate:
        try:
            planned = plan_repair(found, request.target.model_copy(update={"tp": tp}))
        except Refused as error:
            return messages.RepairEstimate(tp=tp, refusal=str(error))
        return messages.RepairEstimate(tp=tp, steps=planned.steps, size_bytes=planned.size_bytes)

    found = audit_with_remedy(request.checkpoint, request.target)
    usual = (tp for tp in possible_tp_sizes(found.architecture) if tp <= LARGEST_SHOWN)
    send(
        messages.Audited(
            family=found.architecture.family.title,
            format=found.scheme.format.name,
            bits=found.scheme.weights.bits,
            group_size=found.scheme.group_size,
            size_bytes=found.size_bytes,
            loads=verdict_of(found),
            tp_sizes=found.tp_sizes,
            layers=tuple(kernel_rows(found.verdicts)),
            estimates=tuple(map(estimate, sorted({request.target.tp, *usual}))),
            findings=tuple(findings_of(found)),
            fits=found.fit.fits,
            settings=dict(found.quantization_config),
        )
    )


@answer.register
def _repair(request: messages.Repair, send: Send) -> None:
    from bitlathe.core.repair.repair import repair

    for event in repair(request.checkpoint, request.output, request.target, False):
        send(event)


@answer.register
def _find_gpus(request: messages.FindGpus, send: Send) -> None:
    if request.if_any_card and not may_have_cards():
        send(messages.GpusFound())
        return
    import torch

    from bitlathe.core.system.devices import fallback_findings, free_memory, usable_gpus

    gpus = [
        messages.Gpu(device=str(each), name=torch.cuda.get_device_name(each), free_bytes=free_memory(each))
        for each in usable_gpus()
    ]
    send(messages.GpusFound(gpus=tuple(gpus), fallback=tuple(fallback_findings("auto"))))


@answer.register
def _self_test(request: messages.SelfTest, send: Send) -> None:
    from bitlathe.app.jobs.self_test.checks import self_test

    for event in self_test(request.device):
        send(event)


def _downloading(send: Send) -> Callable[[int, int], None]:
    tell = _now_and_then(send)
    return lambda done, total: tell(Phase(name="download", done=done, total=total))


def _now_and_then(send: Send) -> Send:
    last = 0.0

    def tell(message: Message) -> None:
        nonlocal last
        if time.monotonic() - last >= PROGRESS_SECONDS:
            last = time.monotonic()
            send(message)

    return tell
