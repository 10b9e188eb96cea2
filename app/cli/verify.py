"""`bitlathe verify`."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.app.cli.options import with_settings
from bitlathe.app.cli.serve import Allow, Context, Engine, Export, Flags, Host, Tp, Wait, stopped_by_signals
from bitlathe.app.jobs.messages import Verify
from bitlathe.core.errors import RunFailed
from bitlathe.core.events import Event, Phase
from bitlathe.core.serving.options import START_SECONDS, TOKENS, ServerOptions, VerifyOptions
from bitlathe.core.serving.outcome import Verification
from bitlathe.core.system.text import printable


@with_settings("trust_tokenizer_code")
def verify(
    export: Export,
    flags: Flags = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Ask the server that runs there, and start none.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The export's name in a server that has several models.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    tokens: Annotated[
        int, typer.Option(metavar="N", help="The longest prompt. Faults of rope scaling show only in long ones.")
    ] = TOKENS,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Also compare its answers about this picture, or about the first four in these rows or this folder.",
        ),
    ] = None,
    as_is: Annotated[
        bool,
        typer.Option("--as-is", help="Take an export that you have edited as it is now, and leave its card alone."),
    ] = False,
    host: Host = None,
    engine: Engine = None,
    tp: Tp = None,
    context: Context = None,
    allow: Allow = None,
    wait: Wait = START_SECONDS,
    **settings: Any,
) -> None:
    """Check that a real server gives what was scored, and measure its speed.

    It compares token ids, the chat template, stopping and log-probabilities with bitlathe's own, in vLLM, SGLang,
    llama-server or Ollama. A key is read from BITLATHE_API_KEY. The exit status is 1 if they disagree.
    """
    from bitlathe.app.cli.progress import follow
    from bitlathe.app.jobs import serving
    from bitlathe.core.serving.given_pictures import data_urls

    server = ServerOptions.checked(
        engine=engine, tp=tp, context=context, allow=allow or (), flags=flags or (), wait=wait
    )
    pictures = data_urls(image or ())
    options = VerifyOptions.checked(url=url, model=model, tokens=tokens, pictures=pictures, as_is=as_is, **settings)
    outcomes: list[Verification] = []

    def events() -> Iterator[Event]:
        for message in messages:
            if isinstance(message, Verification):
                outcomes.append(message)
            elif isinstance(message, Phase):
                yield message

    request = Verify(export=export, server=server, options=options, host=host)
    with stopped_by_signals(), closing(serving.verify(request)) as messages:
        follow(events())
    (outcome,) = outcomes
    print(json.dumps(outcome.as_dict()) if as_json else printable("\n".join(outcome.lines())))
    if not outcome.agrees:
        if as_json:
            typer.echo(printable(outcome.lines()[0]), err=True)
        raise typer.Exit(RunFailed.exit_status)
