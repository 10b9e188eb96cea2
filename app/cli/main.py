"""The `bitlathe` command. Commands import what they need when they run, so that start-up stays quick."""

import sys

import typer

from bitlathe.core.errors import BitlatheError

INTERRUPTED = 130

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def main() -> None:
    try:
        app(prog_name="bitlathe")
    except BitlatheError as error:
        print(f"bitlathe: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
