"""Sending this machine's data files to a host. It caches them by digest, so each is sent once."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

import platformdirs
from filelock import FileLock

from bitlathe.app.jobs.messages import Evaluate, FollowRun, Preview, Request, Run, Upload
from bitlathe.core.errors import Refused
from bitlathe.core.project.hosts import host_path
from bitlathe.core.settings import SETTINGS, Sampling
from bitlathe.core.system.locations import is_local
from bitlathe.core.system.paths import require_unicode

CHUNK_BYTES = 1 << 20
CACHED_SECONDS = 30 * 24 * 3600  # after an upload was last asked for
DATA_SETTINGS = [name for name, setting in SETTINGS.items() if setting.hub == "data"]


def local_sources(request: Request, host: str) -> list[str]:
    settings = _settings(request)
    sources: list[str] = []
    for name in DATA_SETTINGS:
        sources += getattr(settings, name, ())
    here = [source for source in sources if host_path(host, source) is None and is_local(source)]
    return list(dict.fromkeys(here))


def pack_sources(request: Request, host: str, tick: Callable[[], None]) -> list["Packed"]:
    sampling = _settings(request)
    return [pack(source, sampling, tick) for source in local_sources(request, host)] if sampling else []


def as_on_host(request: Request, host: str, copies: Mapping[str, str]) -> Request:
    """The request, naming each source as the host knows it."""
    settings = _settings(request)
    if settings is None:
        return request

    def there(source: str) -> str:
        return copies.get(source) or host_path(host, source) or source

    changes = {}
    for name in DATA_SETTINGS:
        if hasattr(settings, name):
            changes[name] = tuple(map(there, getattr(settings, name)))
    field = "sampling" if isinstance(request, Preview) else "job"
    return request.model_copy(update={field: settings.model_copy(update=changes)})


def _settings(request: Request) -> Sampling | None:
    if isinstance(request, Preview):
        return request.sampling
    return request.job if isinstance(request, Run | Evaluate | FollowRun) else None


class Packed(NamedTuple):
    source: str
    upload: Upload
    pictures: dict[str, Path]  # where they lie here, by their names in the upload, which need not be the same

    def contents(self) -> Iterator[bytes]:
        for name, size in self.upload.sizes.items():
            if size:
                path = self.pictures.get(name) or _absolute(self.source).parent / name
                with _reading(self.source), path.open("rb") as file:
                    yield from _chunks(file, size)


def pack(source: str, sampling: Sampling, tick: Callable[[], None] = lambda: None) -> Packed:
    """Describe a file or a folder for a host, with the pictures that its rows name.

    `tick` is called as the files are read, and may raise to stop that.
    """
    from bitlathe.core.calibration.sent_pictures import pictures_to_send

    path = _absolute(source)
    pictures = {}
    with _reading(source):
        if path.is_dir():
            sizes = _folder_sizes(path)
        elif path.is_file():
            sizes = {path.name: path.stat().st_size}
        else:
            raise Refused(f"{source} is not a file or a folder, so it cannot be sent. Save it in a file first.")
        for there, here in pictures_to_send(path, sampling, tick).items():
            name = there.relative_to(path.parent).as_posix()
            sizes[name] = here.stat().st_size if here else 0
            if here:
                pictures[name] = here
    if not sizes:
        raise Refused(f"{source} holds no files. Give a file, or a folder with data in it.")
    for name in sizes:
        require_unicode(name)
    digest = hashlib.sha256(_listing(sizes))
    packed = Packed(source, Upload(digest=digest.hexdigest(), name=path.name, sizes=sizes), pictures)
    for chunk in packed.contents():
        digest.update(chunk)
        tick()
    return packed._replace(upload=packed.upload.model_copy(update={"digest": digest.hexdigest()}))


def _folder_sizes(folder: Path) -> dict[str, int]:
    """Hidden files stay here.

    Of those that are not data only the name goes, for the run to list.
    """
    from bitlathe.core.calibration.files import kind_of

    sizes = {}
    for path in sorted(folder.rglob("*")):
        within = path.relative_to(folder)
        if path.is_file() and not any(part.startswith(".") for part in within.parts):
            name = within.as_posix()
            sizes[f"{folder.name}/{name}"] = path.stat().st_size if kind_of(name) else 0
    return sizes


def _absolute(source: str) -> Path:
    path = Path(source).expanduser().absolute()
    return path.resolve() if path.name == ".." else path


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "it changed while it was being read"
        raise Refused(f"{source} cannot be sent: {cause}. Check it, then try again.") from None


class UploadCache:
    """Where a host stores uploads. Only its user can read what lies here."""

    def __init__(self) -> None:
        self.folder = platformdirs.user_cache_path("bitlathe", appauthor=False) / "received"

    def path(self, upload: Upload) -> Path:
        return self.folder / upload.digest / upload.name

    def holds(self, upload: Upload) -> bool:
        folder = self.folder / upload.digest
        with suppress(OSError):
            if all((folder / name).stat().st_size == size for name, size in upload.sizes.items()):
                folder.touch()
                return True
        return False

    def take(self, upload: Upload, stream: IO[bytes]) -> None:
        """Store an upload, whole or not at all."""
        digest = hashlib.sha256(_listing(upload.sizes))
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._clear_old()
            with TemporaryDirectory(dir=self.folder) as incoming:
                for name, size in upload.sizes.items():
                    path = Path(incoming, *_parts(name))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("xb") as file:
                        for chunk in _chunks(stream, size):
                            digest.update(chunk)
                            file.write(chunk)
                if digest.hexdigest() != upload.digest:
                    raise Refused(f"{upload.name} changed while it was being sent. Try again.")
                self._move_in(upload, Path(incoming))
        except EOFError:
            raise Refused(f"{upload.name} did not arrive whole. Try again.") from None
        except OSError as error:
            message = f"{upload.name} cannot be stored in the host's {self.folder}: {error.strerror}."
            raise Refused(f"{message} Make room there, or give a file that is on the host.") from None

    def _move_in(self, upload: Upload, incoming: Path) -> None:
        # A preview and a run may bring the same upload at once.
        with FileLock(self.folder / "lock"):
            if not self.holds(upload):
                shutil.rmtree(self.folder / upload.digest, ignore_errors=True)
                incoming.rename(self.folder / upload.digest)

    def _clear_old(self) -> None:
        for folder in self.folder.iterdir():
            with suppress(OSError):
                if folder.is_dir() and time.time() - folder.stat().st_mtime > CACHED_SECONDS:
                    shutil.rmtree(folder)


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise Refused(f"{name!r} is not a name within a folder, so it was not stored.")
    return path.parts


def _listing(sizes: Mapping[str, int]) -> bytes:
    return "".join(f"{name}\0{size}\0" for name, size in sizes.items()).encode()


def _chunks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        chunk = stream.read(min(size, CHUNK_BYTES))
        if not chunk:
            raise EOFError
        size -= len(chunk)
        yield chunk
