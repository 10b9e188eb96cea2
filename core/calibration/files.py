"""The data files at a path, be it a file, an archive or a folder, and the rows in each."""

import bz2
import errno
import gzip
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, count
from pathlib import Path, PurePosixPath
from posixpath import dirname
from typing import IO, Any, NamedTuple

from bitlathe.core.calibration.archives import unpack_tar
from bitlathe.core.calibration.json_rows import is_json, read_json
from bitlathe.core.calibration.pictures.decoding import is_picture_name
from bitlathe.core.calibration.pictures.locations import InArchive, Location, OnDisk, read_limited
from bitlathe.core.calibration.pictures.picture import Picture
from bitlathe.core.calibration.records import FileRow, UnreadableFile
from bitlathe.core.calibration.tables import read_table
from bitlathe.core.calibration.text import read_passages
from bitlathe.core.errors import Refused
from bitlathe.core.settings import Sampling
from bitlathe.core.system.text import decode

_KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".raw"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
COLUMNAR = ("parquet", "arrow")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_CODECS = {b"\x1f\x8b": gzip, rb"BZh\d": bz2, b"\xfd7zXZ": lzma}
_DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".xls", ".xlsx", ".ods", ".epub", ".7z", ".rar")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")
_DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, UnicodeError)
_HEAD_CHARS = 1 << 18
_CAPTION_CHARS = 1 << 16
_Members = dict[str, Callable[[], Any]]  # what opens each file, by its name


class DataFile(NamedTuple):
    name: str
    stream: IO[bytes]
    location: Location  # of the pictures that its rows name


class PictureFile(NamedTuple):
    name: str
    picture: Picture
    caption: str = ""


def kind_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    return _KINDS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what a damaged or forbidden file raises into a message that names it."""
    try:
        yield
    except _DAMAGED as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise Refused(
                f"There is no room to unpack {name} in {tempfile.gettempdir()}. Set TMPDIR to a larger disk, "
                "or unpack it yourself and give the folder."
            ) from None
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise Refused(f"{name} cannot be read: {reason}. Check the file, or copy it again.") from None
    except UnreadableFile as error:
        raise Refused(f"{name} cannot be read: {error}.") from None


def is_archive(path: Path) -> bool:
    return not path.is_dir() and (path.suffix.lower() in (".zip", ".tgz") or ".tar" in path.suffixes[-2:])


def open_files(
    path: Path, on_ignore: Callable[[str], None], pictures: bool = False
) -> Iterator[DataFile | PictureFile]:
    """Yield the files in an order that is the same on every system. Each is open until the next is taken.

    If `pictures` are wanted, those that lie loose come too.
    """
    with reading(str(path)), ExitStack() as stack:
        members: _Members
        not_unpacked: list[str] = []
        if path.is_dir():
            path = _training_split(path)
            members = _files_in(path)
        elif path.suffix.lower() in _DOCUMENTS:
            raise Refused(f"{path} is not a kind of file that can be read. Save it as plain text, CSV or JSONL.")
        elif path.suffix.lower() == ".zip":
            zipped = stack.enter_context(zipfile.ZipFile(path))
            names = [name for name in zipped.namelist() if not name.endswith("/")]
            members = {name: partial(zipped.open, name) for name in names}
        elif is_archive(path):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bitlathe-")))
            not_unpacked = unpack_tar(path, folder, lambda name: kind_of(name) or (pictures and is_picture_name(name)))
            members = _files_in(folder)
        elif is_picture_name(path.name):
            if pictures:
                yield PictureFile(str(path), Picture.from_file(path))
            else:
                on_ignore(path.name)
            return
        else:
            yield DataFile(str(path), stack.enter_context(path.open("rb")), OnDisk(path.absolute().parent))
            return
        try:
            yield from _members(path, members, not_unpacked, on_ignore, pictures)
        except RuntimeError:
            raise Refused(f"{path} has a password or an unusual compression. Unpack it first.") from None


def _members(
    path: Path, members: _Members, not_unpacked: list[str], on_ignore: Callable[[str], None], pictures: bool
) -> Iterator[DataFile | PictureFile]:
    visible = [name for name in sorted({*members, *not_unpacked}) if not _is_hidden(name)]
    loose = _loose_pictures([name for name in visible if name in members]) if pictures else {}
    if loose or any(kind_of(name) not in (None, "text") for name in visible):
        visible = [name for name in visible if not _is_about_the_data(name)]
    captions = set(loose.values())
    chosen = []
    for name in visible:
        if name in loose or (name in members and kind_of(name) in (("text",) if loose else _KINDS.values())):
            chosen.append(name)
        else:
            on_ignore(name)
    in_folder = path.is_dir()
    for name in chosen:
        whole_name = str(path / name)
        if name in loose:
            source = (path / name).absolute() if in_folder else partial(read_limited, members[name])
            caption = _caption(str(path / loose[name]), members[loose[name]]) if loose[name] else ""
            yield PictureFile(whole_name, Picture(source, whole_name), caption)
        elif name not in captions:
            location = OnDisk((path / name).absolute().parent) if in_folder else InArchive(members, dirname(name))
            with reading(whole_name), members[name]() as stream:
                yield DataFile(whole_name, stream, location)


def _loose_pictures(names: list[str]) -> dict[str, str]:
    """Return the pictures that are rows themselves, each with the file of its caption, or "".

    Beside files of rows there are none, since the rows name theirs. A JSON file for each picture,
    as downloaders and photo services write, holds no rows.
    """
    stems = {name: name.rpartition(".")[0] for name in names}
    pictures = [name for name in names if is_picture_name(name)]
    with_rows = [name for name in names if kind_of(name) not in (None, "text") and not _is_about_the_data(name)]
    described = {*pictures, *map(stems.get, pictures)}
    are_notes = len(with_rows) > 1 and all(name.endswith(".json") and stems[name] in described for name in with_rows)
    if with_rows and not are_notes:
        return {}
    return {name: f"{stems[name]}.txt" if f"{stems[name]}.txt" in stems else "" for name in pictures}


def _caption(name: str, opener: Callable[[], Any]) -> str:
    with reading(name), opener() as stream:
        return next(decode(stream, lambda _: None, None), "")[:_CAPTION_CHARS].strip()


def _files_in(folder: Path) -> _Members:
    files = (each for each in folder.rglob("*") if not each.is_dir())
    return {each.relative_to(folder).as_posix(): partial(each.open, "rb") for each in files}


def _training_split(folder: Path) -> Path:
    """A saved DatasetDict has a folder for each split."""
    if not (folder / "dataset_dict.json").is_file():
        return folder
    splits = sorted(each for each in folder.iterdir() if each.is_dir())
    if folder / "train" not in splits and len(splits) > 1:
        raise Refused(f"{folder} has no train split. Name the folder of one: {', '.join(map(str, splits))}.")
    return folder / "train" if folder / "train" in splits else next(iter(splits), folder)


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX", "~$")) for part in PurePosixPath(name).parts)


def _is_about_the_data(name: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(PurePosixPath(name).name.lower()))


def read_rows(
    name: str, stream: IO[bytes], passage_chars: int, sampling: Sampling, on_guess: Callable[[str], None]
) -> Iterator[FileRow]:
    kind = kind_of(name)
    stream = decompressed(stream)
    if kind in COLUMNAR:
        from bitlathe.core.calibration.columnar import read_columnar

        return map(FileRow, count(1), read_columnar(stream, parquet=kind == "parquet"))
    rest = decode(stream, on_guess, sampling.encoding)
    start = ""
    for block in rest:
        start += block
        if len(start) >= _HEAD_CHARS:
            break
    blocks = chain([start], rest)
    head = start[:_HEAD_CHARS]
    if head.startswith("version https://git-lfs"):
        raise Refused(f"{name} is only a Git LFS pointer. Fetch the data with `git lfs pull`.")
    if head.count("\0") > max(1, len(head) // 100):
        raise Refused(f"{name} is not text. Give a text, JSON, JSONL, CSV, TSV or Parquet file.")
    if kind == "json" or is_json(head):
        return read_json(head, blocks, sampling.column)
    if kind == "table" and head.strip():
        return read_table(head, blocks, sampling.column)
    return read_passages(blocks, passage_chars)


def decompressed(stream: Any) -> Any:
    """Go by the first bytes, since browsers unpack a download and keep its name."""
    start = stream.peek(10)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow  # unlike zstandard, it notices a file that was cut short

        return pyarrow.CompressedInputStream(stream, "zstd")
    for magic, codec in _CODECS.items():
        if re.match(magic, start):
            return codec.open(stream)
    return stream
