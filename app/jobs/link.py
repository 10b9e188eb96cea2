"""One request to one worker: a child of this process, or the far end of an ssh connection."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from io import BufferedReader, FileIO
from pathlib import PurePath
from typing import IO, Any, cast

import psutil
from pydantic import ValidationError

from bitlathe.app.jobs import failures, messages, uploads
from bitlathe.app.jobs.messages import (
    Greeting,
    Message,
    OfferedUploads,
    Request,
    WantedUploads,
    parse_message,
    read_batches,
)
from bitlathe.app.jobs.ssh import ssh_command
from bitlathe.core.errors import BitlatheError, Refused, RunFailed
from bitlathe.core.events import Failed, Finding, Phase, Record
from bitlathe.core.project.sweeps import CandidateEvent
from bitlathe.core.system.disk import describe_bytes
from bitlathe.core.system.program import own_command

DIAGNOSTIC_BYTES = 4000
PROGRESS_SECONDS = 0.1
# No signal from this terminal reaches such a process, and it cannot prompt there.
OWN_SESSION: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    OWN_SESSION = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}


class UploadProgress(Phase):
    """This side's own progress with files, which is no event of a run."""


class Link:
    """One thread reads `ask`. Any other may call `tell`, `hang_up` and `kill`."""

    def __init__(self, host: str | None) -> None:
        self.host = host
        self.asked = False  # from now on the request may take effect
        self.diagnostics = ""  # the end of what the child printed
        self._greeting: Greeting | None = None
        self._copies: dict[str, str] = {}  # where the host has each source that was sent
        command = ssh_command(host, messages.HOST_COMMAND) if host else own_command(messages.COMMAND)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  closed when `ask` ends
        try:
            # Unbuffered, so that hanging up never waits for a write that is stuck.
            self.child = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                **OWN_SESSION,
            )
        except OSError as error:
            self._stderr.close()
            remedy = "Install OpenSSH's client." if host else "Close other programs, then try again."
            raise failures.HostRefused(f"{command[0]} cannot be started: {error.strerror}. {remedy}") from None
        self._in = cast(FileIO, self.child.stdin)
        self._out: BufferedReader = BufferedReader(cast(FileIO, self.child.stdout))

    def ask(self, request: Request) -> Generator[list[Message], None, None]:
        """The answers, in batches.

        Unless the last is a Failed, an error says why the worker ended badly.
        """
        answered = False
        try:
            with suppress(EOFError):  # the exit status tells why
                if self.host:
                    self._await_greeting(self.host)
                    yield from self._send_files(request, self.host)
                    request = uploads.as_on_host(request, self.host, self._copies)
                self.asked = True
                self.tell(request)
                for _, batch in read_batches(self._out):
                    yield [self._in_our_names(message) for message in batch] if self._copies else batch
                    answered = isinstance(batch[-1], Failed)
            status = self.child.wait()
        except ValidationError:
            raise self._other_version() from None
        finally:
            self._close()
        if self.host and not self._greeting:
            raise failures.before_greeting(self.host, status, self.diagnostics)
        if status and not answered:
            if self.host:
                raise failures.after_greeting(self.host, status, self.diagnostics)
            raise RunFailed(failures.describe_exit(status, self.diagnostics))

    def tell(self, message: Record) -> None:
        """A Windows machine's paths go with forward slashes, which every system reads."""
        self._write(json.dumps(message.model_dump(), default=PurePath.as_posix).encode() + b"\n")

    def hang_up(self) -> None:
        with suppress(OSError):
            self._in.close()

    def kill(self, descendants: bool = True) -> None:
        if descendants and self.child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                kill_all(process_tree(psutil.Process(self.child.pid)))
        self.child.kill()

    def _write(self, data: bytes) -> bool:
        with suppress(OSError, ValueError):  # it is gone, or was hung up on
            while data:
                data = data[self._in.write(data) :]
        return not data

    def _await_greeting(self, host: str) -> None:
        """A shell's start-up files may print anything before it."""
        for line in self._out:
            start = line.find(b'{"type":"greeting"')
            if start >= 0:
                self._greeting = Greeting.model_validate_json(line[start:])
                if self._greeting.protocol != messages.PROTOCOL:
                    raise failures.other_version(host, self._greeting.release)
                return
        raise EOFError

    def _send_files(self, request: Request, host: str) -> Iterator[list[Message]]:
        offered = uploads.pack_sources(request, host, self._require_child)
        self.tell(OfferedUploads(parcels=tuple(each.upload for each in offered)))
        wanted = self._next()
        self._copies = dict(zip((each.source for each in offered), wanted.paths, strict=True))
        for index in wanted.missing:
            yield from self._send_upload(offered[index], host)
            self._next()

    def _send_upload(self, packed: uploads.Packed, host: str) -> Iterator[list[Message]]:
        upload = packed.upload
        total = sum(upload.sizes.values())
        detail = f"sending {upload.name} ({describe_bytes(total)}) to {host}"
        done, told_at = 0, 0.0
        for chunk in packed.contents():
            if time.monotonic() - told_at >= PROGRESS_SECONDS:
                told_at = time.monotonic()
                yield [UploadProgress(name="prepare", detail=detail, done=done, total=total)]
            if not self._write(chunk):
                break
            done += len(chunk)

    def _require_child(self) -> None:
        if self.child.poll() is not None:
            raise EOFError

    def _next(self) -> WantedUploads:
        line = self._out.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        message = parse_message(line)
        if isinstance(message, Failed):
            raise error_of(message)
        assert isinstance(message, WantedUploads)
        return message

    def _in_our_names(self, message: Message) -> Message:
        """A row is to be mended in the user's file, not in the host's copy."""
        if isinstance(message, CandidateEvent):
            return message.model_copy(update={"event": self._in_our_names(message.event)})
        if not isinstance(message, Failed | Finding):
            return message
        text = message.message
        for source, copy in self._copies.items():
            text = text.replace(copy, source)
        return message.model_copy(update={"message": text})

    def _other_version(self) -> BitlatheError:
        if self.host:
            return failures.other_version(self.host, self._greeting.release if self._greeting else "")
        return RunFailed("The worker's answer cannot be read. If bitlathe was upgraded meanwhile, start it again.")

    def _close(self) -> None:
        self.hang_up()
        # A run that this child began is not its to end.
        self.kill(descendants=self.host is not None)
        self.child.wait()
        self._out.close()
        with self._stderr:
            self.diagnostics = last_printed(self._stderr)


def error_of(failed: Failed) -> BitlatheError:
    """The error that a Failed event tells of."""
    if failed.status == Refused.exit_status:
        return Refused(failed.message, failed.setting)
    return RunFailed(failed.message)


def process_tree(process: psutil.Process) -> list[psutil.Process]:
    """A process and its descendants, as where several workers share a run."""
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def last_printed(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, 2) - DIAGNOSTIC_BYTES))
    return file.read().decode(errors="replace").strip()
