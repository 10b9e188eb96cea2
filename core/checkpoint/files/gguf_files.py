"""Which GGUF a path names: a file, the one in a folder, or the parts of a split one."""

import re
from pathlib import Path

from bitlathe.core.checkpoint.files.listing import has_weight_files
from bitlathe.core.errors import Refused
from bitlathe.core.system.text import printable

MAGIC = b"GGUF"
MOST_LISTED = 20
PROJECTOR_PREFIX = "mmproj-"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_PROJECTOR_WORD = re.compile(r"^mmproj[-.]|[-.]mmproj", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)  # a vision projector, or an importance matrix


def is_gguf(model: str | Path) -> bool:
    """Whether this is a GGUF on this machine, or a folder whose only weights are GGUFs."""
    try:
        path = Path(model).expanduser()
        if str(model) and path.is_dir():
            return bool(_models_in(path)) and not has_weight_files(path)
        if not path.is_file():
            return False
        if path.suffix.lower() == ".gguf":
            return True
        with path.open("rb") as file:  # Ollama keeps them under their digests, with no suffix
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, RuntimeError, ValueError):  # whoever opens it next says why it cannot be
        return False


def find_gguf(model: str | Path) -> Path:
    """The file that holds the metadata, which of a split GGUF is the first part."""
    path = Path(model).expanduser()
    if not path.is_dir():
        return _first_part(path)
    found = _models_in(path)
    if not found:
        raise Refused(f"{path} holds no .gguf file. Give the file's own path.")
    if len(found) > 1:
        names = printable(", ".join(each.name for each in found[:MOST_LISTED]))
        more = f" and {len(found) - MOST_LISTED} more" if len(found) > MOST_LISTED else ""
        raise Refused(f"{path} holds {len(found)} GGUF models: {names}{more}. Give the path of one.")
    return found[0]


def find_projector(model: Path) -> Path | None:
    """The projector beside a model's file: one that is named after it, or any if no other model lies there.

    Of several, one in 16 bits.
    """
    try:
        found = [path for path in _ggufs_in(model.parent) if "mmproj" in path.name.lower() and path != model]
        part = _PART.fullmatch(model.name)
        name = _without_type(part["stem"] if part else model.stem)
        named = [path for path in found if _without_type(_PROJECTOR_WORD.sub("", path.stem)) == name]
        found = named or (found if _models_in(model.parent) == [model] else [])
        return min(found, key=lambda path: ("f16" not in path.name.lower(), path.name), default=None)
    except OSError:  # a file may be readable in a folder that cannot be listed
        return None


def _without_type(stem: str) -> str:
    return re.sub(r"[-.](i?q[0-9]\w*|b?f16|f32)$", "", stem.lower())


def parts_of(first: Path, count: int) -> list[Path]:
    """The files of a GGUF whose metadata says that it has `count`."""
    match = _PART.fullmatch(first.name)
    if not match or int(match["count"]) != count:
        raise Refused(
            f"{first} is one of {count} parts, which are found by names that end like -00001-of-{count:05}.gguf. "
            "Give the parts their names back."
        )
    return [_part(first, match, number) for number in range(1, count + 1)]


def _ggufs_in(folder: Path) -> list[Path]:
    files = [path for path in folder.glob("[!.]*") if path.suffix.lower() == ".gguf" and path.is_file()]
    return sorted(set(map(_first_part, files)))


def _models_in(folder: Path) -> list[Path]:
    found = _ggufs_in(folder)
    return [path for path in found if not _COMPANION.search(path.name)] or found


def _first_part(path: Path) -> Path:
    match = _PART.fullmatch(path.name)
    return _part(path, match, 1) if match else path


def _part(path: Path, match: re.Match[str], number: int) -> Path:
    return path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}")
