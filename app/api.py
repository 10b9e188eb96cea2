"""The Python interface, re-exported as `bitlathe`.

Settings have the names and defaults of a project file's keys.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from bitlathe.core.errors import BitlatheError, BitlatheWarning, Refused, RunFailed
from bitlathe.core.events import Event, Finding, Finished
from bitlathe.core.findings import fail_for_errors
from bitlathe.core.settings import SETTINGS, Job, Target, kinds
from bitlathe.core.system.text import printable

__all__ = [
    "BitlatheError",
    "BitlatheWarning",
    "Refused",
    "RunFailed",
    "check",
    "evaluate",
    "generate",
    "quantize",
    "repair",
    "serve",
    "verify",
]

Location = str | PathLike[str]
Listener = Callable[[dict[str, Any]], object]
_AUTOAWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size", "modules_to_not_convert": "skip"}


def quantize(
    model: Location,
    output: Location,
    *,
    quant_config: Mapping[str, Any] | None = None,
    on_event: Listener | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize `model` into the folder `output`, or resume doing so.

    Returns the `finished` event and `findings`.
    """
    job = Job.checked(model=fspath(model), output=output, **_settings(settings, quant_config))
    from bitlathe.core.run.pipeline import run

    return _follow(run(job), on_event)


def check(
    model: Location,
    *,
    quant_config: Mapping[str, Any] | None = None,
    as_is: bool = False,
    as_source: bool = False,
    revision: str | None = None,
    adapter: Location | None = None,
    **target: Any,
) -> dict[str, Any]:
    """What `bitlathe check --json` prints."""
    from bitlathe.core.repair.check import as_object, examine

    checked = Target.checked(**_settings(target, quant_config))
    merged = fspath(adapter) if adapter else None
    return as_object(examine(fspath(model), checked, as_is, revision, merged, as_source))


def repair(
    checkpoint: Location,
    output: Location,
    *,
    overwrite: bool = False,
    on_event: Listener | None = None,
    **target: Any,
) -> dict[str, Any]:
    """Write a copy of a quantized checkpoint that loads on `target`.

    Returns the `finished` event and `findings`.
    """
    checked = Target.checked(**_settings(target, None))
    from bitlathe.core.repair.repair import repair

    return _follow(repair(fspath(checkpoint), Path(output), checked, overwrite), on_event)


def evaluate(
    export: Location,
    reference: Location,
    *,
    text: Location | None = None,
    eval_data: Location | Sequence[Location] = (),
    task: str | Sequence[str] = (),
    encoding: str | None = None,
    device: str = "auto",
    revision: str | None = None,
    adapter: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """What `bitlathe eval --json` prints, and `findings`. `settings` are that command's other options."""
    from bitlathe.core.evaluation.standalone import evaluate

    steps = evaluate(
        fspath(export),
        fspath(reference),
        Path(text) if text else None,
        device,
        revision=revision,
        adapter=fspath(adapter) if adapter else None,
        encoding=encoding,
        **_settings(settings | {"eval_data": eval_data, "task": task}, None),
    )
    findings: list[Finding] = []
    while True:
        try:
            event = next(steps)
        except StopIteration as end:
            return dict(end.value.as_dict()) | {"findings": _plain(findings)}
        _note(event, findings)


def generate(
    model: Location,
    prompt: str,
    *,
    images: Sequence[Location] = (),
    system: str = "",
    max_tokens: int = 128,
    device: str = "auto",
    revision: str | None = None,
    adapter: Location | None = None,
) -> Iterator[str]:
    """The greedy answer to `prompt`, in pieces as they are made. `images` are files, shown before it."""
    from bitlathe.core.calibration.pictures.picture import Picture
    from bitlathe.core.evaluation.generation import generate

    merged = fspath(adapter) if adapter else None
    history = [("system", system)] if system else []
    return generate(
        fspath(model),
        [*map(Picture.from_file, _as_list(images)), prompt],
        max_tokens,
        history=history,
        device=device,
        revision=revision,
        adapter=merged,
        on_finding=partial(_note, findings=[]),
    )


@contextmanager
def serve(
    export: Location, *, port: int | None = None, listen: str = "127.0.0.1", host: str | None = None, **options: Any
) -> Iterator[str]:
    """`with serve(export) as url:` starts the export's server, waits until it answers, and stops it afterwards."""
    from bitlathe.app.jobs import serving
    from bitlathe.app.jobs.messages import Serve, ServerReady
    from bitlathe.core.serving.options import ServerOptions

    request = Serve(
        export=fspath(export), options=ServerOptions.checked(**options), listen=listen, port=port, host=host
    )
    with closing(serving.serve(request)) as messages:
        yield next(message.url for message in messages if isinstance(message, ServerReady))


def verify(
    export: Location, *, images: Sequence[Location] = (), host: str | None = None, **options: Any
) -> dict[str, Any]:
    """What `bitlathe verify --json` prints. A disagreement raises nothing: look at `agrees`."""
    from bitlathe.app.jobs import serving
    from bitlathe.app.jobs.messages import Verify
    from bitlathe.core.serving.given_pictures import data_urls
    from bitlathe.core.serving.options import ServerOptions, VerifyOptions
    from bitlathe.core.serving.outcome import Verification

    options["pictures"] = data_urls(_as_list(images))
    own = VerifyOptions.checked(**{name: options.pop(name) for name in options.keys() & VerifyOptions.model_fields})
    request = Verify(export=fspath(export), server=ServerOptions.checked(**options), options=own, host=host)
    (outcome,) = (message for message in serving.verify(request) if isinstance(message, Verification))
    return outcome.as_dict()


def _settings(given: dict[str, Any], quant_config: Mapping[str, Any] | None) -> dict[str, Any]:
    settings = _from_autoawq(quant_config or {})
    for name, value in given.items():
        if settings.setdefault(name, value) != value:
            raise Refused(f"{name} is {value!r}, but quant_config makes it {settings[name]!r}. Give only one of them.")
    for name in SETTINGS:
        if name in settings and tuple in kinds(name):
            settings[name] = _as_list(settings[name])
    if isinstance(settings.get("adapter"), PathLike):
        settings["adapter"] = fspath(settings["adapter"])
    return settings


def _as_list(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    given = [each for each in values if each is not None]
    return [fspath(each) if isinstance(each, PathLike) else each for each in given]


def _from_autoawq(config: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(config.keys() - {*_AUTOAWQ_KEYS, "zero_point", "version"}):
        keys = ", ".join([*_AUTOAWQ_KEYS, "zero_point", "version"])
        raise Refused(f"quant_config has no key {unknown[0]!r}. Its keys: {keys}.")
    if str(config.get("version", "gemm")).lower() != "gemm":
        raise Refused(
            f"quant_config's version is {config['version']!r}, but vLLM reads only the GEMM layout. Use 'GEMM'."
        )
    if not config.get("zero_point", True):
        raise Refused("AWQ's GEMM layout needs zero_point True. For symmetric weights, use format='gptq' instead.")
    return {ours: config[theirs] for theirs, ours in _AUTOAWQ_KEYS.items() if config.get(theirs) is not None}


def _follow(events: Iterable[Event], on_event: Listener | None) -> dict[str, Any]:
    findings: list[Finding] = []
    event = None
    for event in events:
        _note(event, findings)
        if on_event:
            on_event(event.model_dump(mode="json"))
    if not isinstance(event, Finished):  # under torchrun, only the first rank has events
        return {}
    fail_for_errors(findings, event.output)
    return event.model_dump(mode="json") | {"findings": _plain(findings)}


def _note(event: Event, findings: list[Finding]) -> None:
    """Collect a finding once, and raise it as a Python warning unless it is a mere note."""
    if isinstance(event, Finding) and event not in findings:
        findings.append(event)
        if event.severity != "info":
            warnings.warn(BitlatheWarning(printable(str(event)), event.code), stacklevel=4)


def _plain(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [finding.model_dump(mode="json") for finding in findings]
