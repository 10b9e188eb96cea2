"""What a run saves after every block, so that it can go on after any kind of death."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bitlathe.core.checkpoint.files.digests import whole_digest
from bitlathe.core.events import Event, Finished, Started, parse_event
from bitlathe.core.project.output import (
    LOG_NAME,
    MEASURING_NAME,
    PROGRESS_NAME,
    STAGED_NAME,
    TUNING_NAME,
    empty_work_folder,
    holds_model,
    outgoing_folder,
    work_folder,
)
from bitlathe.core.project.progress import Progress
from bitlathe.core.system.disk import flush_to_disk, free_disk, remove, write_atomically

READERS = 4  # files that are hashed at once


class WorkFolder:
    """A file counts only once `progress.json` holds its digest. Resuming makes any other again."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self.path = path
        self.staged = path / STAGED_NAME
        self.measuring = path / MEASURING_NAME
        self.tuning = path / TUNING_NAME
        self.progress = progress

    @property
    def outgoing(self) -> Path:
        return outgoing_folder(self.path)

    def start(self, fresh: Progress) -> None:
        empty_work_folder(self.path)
        self.staged.mkdir()
        self.progress = fresh

    def tidy(self) -> None:
        """Save the progress, and delete what it does not list, lest that reach the export."""
        self.save()
        for pattern in (f"{STAGED_NAME}/*", f"{MEASURING_NAME}/*", f"{TUNING_NAME}/*", "states-[0-9]*"):
            for path in list(self.path.glob(pattern)):
                if self.name_of(path) not in self.progress.digests:
                    remove(path)

    def save(self, progress: Progress | None = None) -> None:
        """From the first call on, this folder stays if the run dies."""
        progress = progress or self.progress
        write_atomically(self.path / PROGRESS_NAME, progress.model_dump_json())
        self.progress = progress

    def record(self, progress: Progress, written: Iterable[Path], spent: Collection[Path]) -> None:
        """Save `progress` with files that are safely on disk, then delete those that are spent."""
        gone = {self.name_of(path) for path in spent}
        digests = {name: each for name, each in progress.digests.items() if name not in gone}
        self.save(progress.changed(digests=digests | self.digests_of(written)))
        for path in spent:
            remove(path)

    def replace(self, shard: Path, write: Callable[[Path], object], progress: Progress) -> None:
        """Put a new shard in a recorded one's place. Whenever the run is killed, the record names one that is whole."""
        waiting = self.tuning / shard.name
        write(waiting)
        self.save(progress.changed(digests=progress.digests | {self.name_of(shard): whole_digest(waiting)}))
        self._move_in(waiting)

    def finish_replacing(self) -> None:
        """A run may have died between recording a new shard and moving it."""
        for waiting in list(self.tuning.glob("*.safetensors")):
            if whole_digest(waiting) == self.progress.digests.get(self.name_of(self.staged / waiting.name)):
                self._move_in(waiting)

    def _move_in(self, waiting: Path) -> None:
        waiting.replace(self.staged / waiting.name)
        flush_to_disk(self.staged)

    def blame_model(self) -> None:
        if (self.path / PROGRESS_NAME).exists():
            self.save(self.progress.changed(blames_model=True))

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def digests_of(self, paths: Iterable[Path]) -> dict[str, str]:
        return {self.name_of(path): whole_digest(path) for path in paths}

    def damaged_files(self) -> list[str]:
        """The names of the files that are not as they were recorded."""

        def is_sound(name: str) -> bool:
            with suppress(OSError):
                return whole_digest(self.path / name) == self.progress.digests[name]
            return False

        names = sorted(self.progress.digests)
        with ThreadPoolExecutor(READERS) as readers:
            verdicts = readers.map(is_sound, names)
            return [name for name, sound in zip(names, verdicts, strict=True) if not sound]

    def events_path(self, block: int) -> Path:
        return self.path / f"events-{block}.jsonl"

    def write_events(self, block: int, events: Sequence[Event]) -> Path:
        lines = "".join(f"{event.model_dump_json()}\n" for event in events)
        return write_atomically(self.events_path(block), lines)

    def events_of(self, block: int) -> Iterator[Event]:
        return map(parse_event, self.events_path(block).read_bytes().splitlines())

    def finished_events(self) -> Iterator[Event]:
        for block in range(self.progress.blocks_done):
            yield from self.events_of(block)

    def close(self) -> None:
        """The export is in place, and nothing is left to resume."""
        (self.path / PROGRESS_NAME).unlink(missing_ok=True)


def states_path(work: Path, block: int, rank: int, size: int) -> Path:
    """One of `size` workers' share of the hidden states that enter `block`."""
    return work / f"states-{block}.{rank}-of-{size}"


def held_out_path(work: Path, block: int, rank: int = 0) -> Path:
    """The held-out states that enter `block`. Every worker has them all; the leader's are saved."""
    return work / f"states-{block}.held-out-{rank}"


def sensitivity_path(work: Path, block: int) -> Path:
    """What the backward pass found for `block`."""
    return work / MEASURING_NAME / f"sensitivity-{block}"


def comparison_path(work: Path) -> Path:
    """What the comparison of mixes found."""
    return work / "comparison.json"


def logged_start(folder: Path) -> Started | None:
    """The first event in the log of a work folder or an export."""
    with suppress(OSError, ValueError), (folder / LOG_NAME).open("rb") as file:
        first = parse_event(file.readline())
        if isinstance(first, Started):
            return first
    return None


def published_events(output: Path) -> list[Event]:
    """The events of a run that died with its export in place but its work folder still there."""
    work = work_folder(output)
    ours, exports = logged_start(work), logged_start(output)
    if ours and exports and ours.time == exports.time and holds_model(output):
        with suppress(OSError, ValueError):
            events = [parse_event(line) for line in (work / LOG_NAME).read_bytes().splitlines()]
            return events if isinstance(events[-1], Finished) else []
    return []


def pinned_commit(output: Path, model: str) -> str | None:
    """The Hub commit of `model` that an unfinished run into `output` began with."""
    with suppress(OSError, ValueError):  # a damaged work folder is reported when it is opened
        document = (work_folder(output) / PROGRESS_NAME).read_bytes()
        return Progress.model_validate_json(document).commits.get(model)
    return None


def room_for_run(output: Path) -> int:
    """The bytes that a run into `output` can fill: those that are free, and those it has filled."""
    work, filled = work_folder(output), 0
    with suppress(OSError, ValueError):
        for path in work.rglob("*"):
            with suppress(OSError):  # the run may be under way
                filled += path.stat().st_size
    return free_disk(work) + filled
