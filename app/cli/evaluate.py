"""`bitlathe eval`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.app.cli.options import Details, with_settings
from bitlathe.core.events import Event
from bitlathe.core.report import verdict
from bitlathe.core.system.text import printable

_READING = (
    "column",
    "encoding",
    "chat_template",
    "pictures",
    "fetch_pictures",
    "skip_bad_rows",
    "trust_tokenizer_code",
)


@with_settings("eval_data", "task", "eval_rows", "revision", "adapter", "device", *_READING)
def evaluate(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="A quantized checkpoint: folder, GGUF or Hub id.")],
    reference: Annotated[str, typer.Option("--reference", metavar="MODEL", help="The model that it was made from.")],
    text: Annotated[Path | None, typer.Option("--text", metavar="FILE", help="Score on this text's start.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    details: Details = False,
    **settings: Any,
) -> None:
    """Say whether an export is as good as its original: by right answers on your rows, or else by KL.

    --revision and --adapter are the reference's. Classifiers are compared by their scores, embedding models by
    their vectors.
    """
    from bitlathe.app.cli.progress import follow, score_lines
    from bitlathe.core.evaluation import standalone
    from bitlathe.core.evaluation.assessment import Assessment

    assessment = Assessment()

    def events() -> Iterator[Event]:
        nonlocal assessment
        assessment = yield from standalone.evaluate(export, reference, text, **settings)

    follow(events())
    if as_json:
        print(json.dumps(assessment.as_dict()))
        return
    lines = [*verdict.terminal_lines(assessment, details), f"{assessment}.", *score_lines(assessment, details)]
    print(printable("\n".join(lines)))
