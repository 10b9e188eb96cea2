"""`bitlathe generate`."""

import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.app.cli.hosts import HostOption, answers
from bitlathe.app.cli.options import with_settings
from bitlathe.app.jobs.messages import Generate, GeneratedText
from bitlathe.core.calibration.pictures.parts import content_parts
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.system.text import find_damage, printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_settings("revision", "adapter", "chat_template", "device", "trust_tokenizer_code")
def generate(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="A folder, a Hub id or a GGUF, quantized or not.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="A question, or a text to continue.")],
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A picture, shown before the prompt. Repeat it for more.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens in the answer.")] = 128,
    system: Annotated[str, typer.Option(metavar="TEXT", help="A system prompt, which comes first.")] = "",
    host: HostOption = None,
    **settings: Any,
) -> None:
    """Answer a prompt from an export's packed weights."""
    history = (("system", system),) if system else ()
    if find_damage(system + prompt) is not None:
        raise Refused("The prompt holds bytes that are not text. Type it again.")
    pictures = [Picture.from_file(path) for path in image or ()]
    if host is not None:
        request = Generate(
            models=(export,),
            prompt=content_parts((each.data_url() for each in pictures), prompt) if pictures else prompt,
            history=history,
            max_tokens=max_tokens,
            **settings,
        )
        pieces = _hosted(request, host)
    else:
        from bitlathe.core.evaluation import generation

        pieces = generation.generate(
            export,
            [*pictures, prompt],
            max_tokens,
            history=history,
            on_finding=_tell,
            **settings,
        )
    on_terminal = sys.stdout.isatty()
    if isinstance(sys.stdout, io.TextIOWrapper) and not on_terminal:
        sys.stdout.reconfigure(encoding="utf-8")
    for piece in pieces:
        print(_CONTROLS.sub("\ufffd", piece) if on_terminal else piece, end="", flush=True)
    print()


def _hosted(request: Generate, host: str) -> Iterator[str]:
    for message in answers(request, host):
        if isinstance(message, GeneratedText):
            yield message.text
        elif isinstance(message, Finding):
            _tell(message)


def _tell(finding: Finding) -> None:
    print(printable(f"{finding.severity}: {finding}"), file=sys.stderr)
