"""The command that starts an export's server.

An export may be anyone's, so no word of it comes from its card or its log. The log gives only settings, which are
checked as a user's are, and the planner works out the flags from those and from the weights' headers.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from bitlathe.core.checkpoint.files.gguf_files import find_gguf, is_gguf
from bitlathe.core.checkpoint.files.locating import download
from bitlathe.core.engines.engine import Engine
from bitlathe.core.engines.llama_cpp import LLAMA_CPP, OLLAMA, model_name, projector_flags, server_words
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding, Phase, Started, parse_event
from bitlathe.core.findings import errors_among, refuse_errors
from bitlathe.core.planning.verdicts import serve_flags
from bitlathe.core.project.contents import read_list
from bitlathe.core.project.log import LINE_BYTES
from bitlathe.core.project.output import LOG_NAME
from bitlathe.core.repair.audit import audit
from bitlathe.core.repair.check import findings_of
from bitlathe.core.repair.gguf_check import check_gguf
from bitlathe.core.serving.options import ServerOptions
from bitlathe.core.serving.process import LOOPBACK, ServerProcess, listener, url_of
from bitlathe.core.serving.programs import KEY_VARIABLE, LLAMA_SERVER, PROGRAMS, VLLM, Program
from bitlathe.core.settings import Target

OVERFLOW = "float16-overflow"
OWN_CODE = "--trust-remote-code"
_OUR_FLAGS = {
    "--host": "Use --listen before the --.",
    "--port": "Put it before the --.",
    "--api-key": f"Every user of the machine could read it there. Put the key in {KEY_VARIABLE}.",
}


@dataclass(frozen=True)
class Served:
    """An export on this machine, and what its own run planned for it."""

    folder: Path  # that of its card; for another tool's lone file, that file
    path: Path  # what a server is given
    target: Target
    is_ours: bool = False
    overflows: bool = False  # in float16

    @property
    def names(self) -> tuple[str, ...]:
        """What a server usually calls it."""
        return str(self.path), self.path.name, model_name(self.path)

    @property
    def key_variable(self) -> str:
        return (LLAMA_SERVER if self.path.is_file() else VLLM).key_variable


@dataclass(frozen=True)
class Launch:
    program: Program
    words: tuple[str, ...]  # without the address
    flags: tuple[str, ...]  # the user's
    target: Target

    def start(
        self, address: str = LOOPBACK, port: int | None = None, on_line: Callable[[str], object] | None = None
    ) -> ServerProcess:
        """With no port, the server's usual one if that is free.

        The port is tried first, or another program that listens there would pass for this server.
        """
        with listener(address, port, self.program.port) as free:
            port = int(free.getsockname()[1])
        words = [*self.words, "--host", address, "--port", str(port), *self.flags]
        return ServerProcess(self.program, words, url_of(address, port), on_line)


def find_export(export: str) -> Generator[Phase, None, Served]:
    """`export` is a folder, a file of weights or a Hub id."""
    if is_gguf(export):
        file = find_gguf(export).absolute()
        return _as_planned(file.parent if file.name in _listed(file.parent) else file, file)
    folder = (yield from download(export)).absolute()
    return _as_planned(folder, folder)


def _listed(folder: Path) -> list[str]:
    with suppress(Refused, OSError):
        return read_list(folder).files
    return []


def _as_planned(folder: Path, path: Path) -> Served:
    target, overflows = None, False
    if LOG_NAME in _listed(folder) and (folder / LOG_NAME).is_file():
        try:
            with (folder / LOG_NAME).open("rb") as log:
                for line in iter(partial(log.readline, LINE_BYTES), b""):
                    if line.startswith(b'{"type":"started"') or OVERFLOW.encode() in line:
                        event = parse_event(line)
                        if isinstance(event, Started):
                            target = Target(**event.job.model_dump(include=Target.model_fields.keys() - {"skip"}))
                        overflows |= isinstance(event, Finding) and event.code == OVERFLOW
        except (OSError, ValidationError):
            raise Refused(
                f"{folder / LOG_NAME}, which says how the export was planned, is damaged or of a newer bitlathe. "
                "Upgrade, or move it away and give --tp and --context yourself."
            ) from None
    return Served(folder, path, target or Target.checked(), target is not None, overflows)


def plan_launch(served: Served, options: ServerOptions) -> Launch:
    """Refuses what would not load, would load wrongly, or cannot be started on this machine."""
    for flag in options.flags:
        if advice := _OUR_FLAGS.get(name := flag.partition("=")[0].replace("_", "-")):
            raise Refused(f"{name} is not passed on to the server. {advice}")
    given = options.model_dump(include={"engine", "tp", "context"}, exclude_none=True)
    settings = served.target.model_dump() | {"allow": (*served.target.allow, *options.allow)}
    if settings["engine"] == OLLAMA.name:  # which would need a copy of the file
        settings["engine"] = LLAMA_CPP.name
    command = (_file_command if served.path.is_file() else _folder_command)(served, Target.checked(**settings | given))
    words, program = command.words, PROGRAMS.get(command.words[0])
    if program is None:
        raise Refused(
            f"{command.engine.title} is no server that bitlathe starts: those are vLLM, SGLang and llama.cpp. "
            "Choose one with --engine if it reads this format. An Ollama that runs is checked by `verify --url`.",
            "engine",
        )
    refuse_errors(errors_among(command.findings), ())
    if OWN_CODE in words and OWN_CODE not in options.flags:
        raise Refused(
            f"{program.title} loads this family only by running the Python files in {served.path}. "
            f"If you trust them, end the command with: -- {OWN_CODE}"
        )
    program.find()
    program.environment()
    at = words.index("--host")
    return Launch(program, (*words[:at], *words[at + 2 :]), options.flags, command.target)


class _Command(NamedTuple):
    words: list[str]
    engine: Engine
    target: Target
    findings: list[Finding]


def _folder_command(served: Served, target: Target) -> _Command:
    found = audit(served.path, target)
    flags = serve_flags(found.verdicts) + found.fit.flags
    if served.overflows and "--dtype" not in flags:
        flags += ("--dtype", "bfloat16")
    words = found.engine.serve_words(str(served.path), found.architecture, found.target, flags)
    return _Command(words, found.engine, found.target, findings_of(found))


def _file_command(served: Served, target: Target) -> _Command:
    """llama.cpp serves more families than we can read, and for those only the context is planned."""
    found = check_gguf(str(served.path), target)
    flags = found.fit.flags if found.fit else found.engine.limit_flags(target.context, None)
    if found.projector:
        flags = projector_flags(found.projector.path) + flags
    words = server_words(str(served.path), flags) if found.engine is LLAMA_CPP else [found.engine.name]
    return _Command(words, found.engine, target, found.findings)
