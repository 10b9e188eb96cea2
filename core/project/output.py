"""The output folder: what may be replaced, who may write to it, and moving an export into it."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from bitlathe.core.checkpoint.files.digests import whole_digest
from bitlathe.core.checkpoint.files.documents import CONFIG
from bitlathe.core.checkpoint.files.gguf_files import PROJECTOR_PREFIX
from bitlathe.core.errors import Refused, RunFailed
from bitlathe.core.project.contents import (
    INCOMING_NAME,
    LIST_NAME,
    LITTER,
    added,
    edited,
    entries,
    read_list,
    write_list,
)
from bitlathe.core.system.disk import flush_to_disk, remove
from bitlathe.core.system.paths import real_path, usable_path
from bitlathe.core.system.text import printable

LOG_NAME = "bitlathe-run.jsonl"
LOCK_NAME = "bitlathe.lock"
STAGED_NAME = "export"
JOINED_NAME = "joined"  # the export, in a format that joins the staged shards into one file
PROGRESS_NAME = "progress.json"
MEASURING_NAME, SCORING_NAME, REPLACED_NAME = "measuring", "scoring", "replaced"
TOWER_NAME = "tower-outputs"
TUNING_NAME = "tuning"
# All that is ours to delete in a work folder.
WORK_NAMES = (
    *(PROGRESS_NAME, LOG_NAME, STAGED_NAME, JOINED_NAME, MEASURING_NAME, SCORING_NAME, REPLACED_NAME, TOWER_NAME),
    *(TUNING_NAME, "states-[0-9]*", "events-[0-9]*", "*.partial", *LITTER),
    *("before", "before.[0-9]*", "after", "after.[0-9]*"),  # version 1 scored here
)


def work_folder(output: Path) -> Path:
    """Beside the output, so that the finished export moves into place by a rename."""
    output = real_path(output)
    return output.parent / f"{output.name}.work"


def outgoing_folder(work: Path) -> Path:
    """The folder that becomes the output."""
    return work / JOINED_NAME if (work / JOINED_NAME).is_dir() else work / STAGED_NAME


def holds_model(folder: Path) -> bool:
    """Whether it has the file by which loaders take a folder for a model. An export gets that last."""
    return (folder / CONFIG).exists() or any(map(_marks_model, folder.glob("*.gguf")))


def _marks_model(path: Path) -> bool:
    return path.name == CONFIG or (path.suffix == ".gguf" and not path.name.startswith(PROJECTOR_PREFIX))


def find_log(folder: Path) -> Path:
    """The log of the latest run into `folder`, which may also be its work folder."""
    for log in (work_folder(folder) / LOG_NAME, folder / LOG_NAME):
        if os.path.isfile(log):  # noqa: PTH113 (pathlib raises on odd names)
            return log
    raise Refused(f"{folder} holds no {LOG_NAME}. Choose a run's output folder, or the .work folder beside it.")


def moved_log(log: Path) -> Path:
    """A work folder's log moves into the export when the run ends."""
    return log if log.exists() else log.parent.with_name(log.parent.name.removesuffix(".work")) / log.name


def usable_output(output: Path) -> Path:
    """The output's real path, if it and its work folder can have their names."""
    output = usable_path(output, "output")
    shown = printable(str(output))
    if shown != str(output):  # it would go into the lines that people paste into a shell
        message = f"The output {shown} has a control character in its name. Choose another name."
        raise Refused(message, "output")
    usable_path(work_folder(output), "output")
    return output


def check_output(output: Path, source_folder: Path | None, overwrite: bool, *, thorough: bool = False) -> None:
    """Refuse an output that cannot be written without a loss. `thorough` reads its weights too."""
    output, work = usable_output(output), work_folder(output)
    if source_folder is not None:
        source = source_folder.resolve()
        holds_source = source.is_relative_to(output) or source.is_relative_to(work)
        if holds_source or output.is_relative_to(source):
            raise Refused(f"The output {output} overlaps the source model {source}. Choose a folder outside it.")
    try:
        _check_replaceable(output, overwrite, thorough)
        if work.exists() and not _is_ours(work):
            raise Refused(f"{work} is needed as the work folder, but is not ours. Move it, or choose another output.")
    except OSError as error:
        raise Refused(f"Cannot use {output} as the output: {error.strerror}. Choose another folder.") from None


def _is_ours(work: Path) -> bool:
    if (work / LOCK_NAME).exists() or (work.is_dir() and not any(work.iterdir())):
        return True
    progress = work / PROGRESS_NAME
    return progress.is_file() and b'"batching"' in progress.read_bytes()  # a key of every version


def _check_replaceable(output: Path, overwrite: bool, thorough: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise Refused(f"The output {output} is a file. Choose a new or empty folder.")
    if output == Path.cwd():
        raise Refused(f"The output {output} is the working folder. Choose a new folder inside it.")
    if not os.access(output, os.R_OK | os.W_OK | os.X_OK):
        raise Refused(f"The output {output} cannot be written. Allow that, or choose another folder.")
    if not entries(output):
        return
    listed = read_list(output)
    half_filled = (output / INCOMING_NAME).exists() and not holds_model(output)
    if not overwrite and not half_filled:
        raise Refused(f"{output} already holds a finished export. Choose another folder, or add --overwrite.")
    if names := added(output, listed):
        raise Refused(
            f"{output} holds files that bitlathe did not write ({', '.join(names[:3])}), "
            "which --overwrite would delete. Move them away, or choose another folder."
        )
    if names := edited(output, listed, thorough):
        raise Refused(
            f"{output} holds files that have changed since bitlathe wrote them "
            f"({', '.join(names[:3])}), which --overwrite would delete. "
            "Move them away, or choose another folder."
        )


@contextmanager
def claimed_work_folder(output: Path) -> Iterator[Path]:
    """Lock the work folder. It is removed afterwards, unless it has progress to resume."""
    work = work_folder(output)
    lock = FileLock(work / LOCK_NAME, blocking=False, thread_local=False)
    try:
        # It is as private as the output.
        mode = output.stat().st_mode | 0o700 if output.is_dir() else 0o777
        work.mkdir(mode & 0o777, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise Refused(f"Another run is writing to {output}. Wait for it, stop it, or choose another output.") from None
    except OSError as error:
        raise Refused(f"Cannot create {work}: {error.strerror}. Choose an output in a folder you can write.") from None
    try:
        yield work
    finally:
        spent = not (work / PROGRESS_NAME).exists()
        if spent:
            empty_work_folder(work)
        lock.release()
        with suppress(OSError):
            if spent:
                (work / LOCK_NAME).unlink(missing_ok=True)
                work.rmdir()
            else:
                # Some kinds of lock delete their file, which also marks the folder as ours.
                (work / LOCK_NAME).touch()


def empty_work_folder(work: Path) -> None:
    """Anything that the user has put there stays."""
    (work / PROGRESS_NAME).unlink(missing_ok=True)
    for path in work.iterdir():
        if any(fnmatchcase(path.name, pattern) for pattern in WORK_NAMES):
            remove(path)


def publish(work: Path, output: Path, overwrite: bool, recorded: Mapping[str, str] | None = None) -> None:
    """Move the staged export into place, and any earlier export into the work folder.

    `recorded` has the files' digests from when they were written, by path in the work folder.
    """
    output, staged = real_path(output), outgoing_folder(work)
    digests = {f"{staged.name}/{name}": digest for name, digest in write_list(staged).sha256.items()}
    for name, digest in (recorded or {}).items():
        # A shard that was joined into another file is checked too, though it stays behind.
        if name.startswith(f"{STAGED_NAME}/") and digest != (digests.get(name) or whole_digest(work / name)):
            raise RunFailed(f"{work / name} was damaged during the run. Run the same command again to redo it.")
    for name in digests:
        flush_to_disk(work / name)
    _check_replaceable(output, overwrite, thorough=True)  # hours may have passed since the first check
    try:
        if output.exists():
            _copy_permissions(output, staged)
            remove(work / REPLACED_NAME)
            output.rename(work / REPLACED_NAME)
        staged.rename(output)
    except OSError as error:
        # Only a rename tells a bind mount from a folder.
        if error.errno not in (errno.EBUSY, errno.EXDEV):
            raise
        _fill(output, staged)
    flush_to_disk(output.parent)


def _copy_permissions(source: Path, folder: Path) -> None:
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may give a folder away
            os.chown(folder, -1, status.st_gid)
            os.chown(folder, status.st_uid, -1)
    shutil.copystat(source, folder)  # the mode, and access lists


def _fill(output: Path, staged: Path) -> None:
    """A mount point cannot be renamed, so its files are replaced.

    At every moment its list covers what it holds. config.json or the .gguf goes first and comes last, so that
    no loader takes half an export for a whole one.
    """
    incoming = output / INCOMING_NAME
    output.mkdir(exist_ok=True)
    incoming.mkdir(exist_ok=True)
    for path in incoming.iterdir():
        remove(path)
    shutil.copytree(staged, incoming, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in incoming.rglob("*"):
        flush_to_disk(path)
    for path in sorted(output.iterdir(), key=lambda path: not _marks_model(path)):
        if path.name not in (LIST_NAME, INCOMING_NAME):
            remove(path)
    for path in sorted(incoming.iterdir(), key=lambda path: (path.name != LIST_NAME, _marks_model(path))):
        path.replace(output / path.name)
    incoming.rmdir()
    flush_to_disk(output)


@contextmanager
def staged_output(output: Path, source_folder: Path | None, overwrite: bool) -> Iterator[Path]:
    """A folder that becomes `output` if no error occurs, for work that is never resumed."""
    check_output(output, source_folder, overwrite, thorough=True)
    with claimed_work_folder(output) as work:
        if (work / PROGRESS_NAME).exists():
            raise Refused(f"{work} holds an unfinished run. Finish it, delete that folder, or choose another output.")
        empty_work_folder(work)
        (work / STAGED_NAME).mkdir()
        yield work / STAGED_NAME
        publish(work, output, overwrite)
