"""Writing a run's events to disk as they pass."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path

from bitlathe.core.errors import BitlatheError, Refused
from bitlathe.core.events import Event, Failed, Finished

INTERRUPTED = 130


def logged(events: Iterable[Event], path: Path) -> Generator[Event, None, None]:
    """Pass `events` on, each written as a line of JSON first. An error or an interrupt is written as the last."""
    try:
        file = path.open("wb", buffering=0)
    except OSError as error:
        raise Refused(f"Cannot write events to {path}: {error.strerror}. Choose another file.") from None

    def write(event: Event) -> None:
        file.write(f"{event.model_dump_json()}\n".encode())

    event = None
    with file:
        try:
            for event in events:
                write(event)
                yield event
        except (BitlatheError, KeyboardInterrupt, GeneratorExit) as error:
            if isinstance(event, Finished):
                raise
            status = error.exit_status if isinstance(error, BitlatheError) else INTERRUPTED
            with suppress(OSError):  # a full disk may be why the run ended
                write(Failed(status=status, message=str(error) or "Stopped."))
            raise
