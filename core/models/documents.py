"""The JSON files of a model's folder, in whatever encoding an editor left them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from bitlathe.core.errors import Refused

MAX_BYTES = 16 << 20
MAX_DEPTH = 32


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        if not path.is_file():
            raise Refused(f"{path} is missing. Copy or download the model again.")
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    if len(data) > max_bytes:
        raise Refused(f"{path} is larger than the limit of {max_bytes >> 20} MiB. Restore the model's original file.")
    refuse_lfs_pointer(path, data)
    return parse_document(data, path)


def parse_document(data: bytes, path: Path) -> dict[str, Any]:
    too_deep = f"it is nested more than {MAX_DEPTH} levels deep"
    try:
        document = json.loads(data, object_pairs_hook=_without_conflicts)  # detects UTF-8, 16 and 32, and their BOMs
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 or UTF-16 text"
    except RecursionError:
        problem = too_deep
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(document, dict) and _is_shallow(document):
            return document
        problem = too_deep if isinstance(document, dict) else "it does not hold a JSON object"
    raise Refused(f"{path} cannot be read: {problem}. Correct it, or restore the model's original file.")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise Refused(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        for key, value in pairs:
            if counts[key] > 1 and document[key] != value:
                raise ValueError(f"it gives {key!r} twice, with different values")
    return document


def _is_shallow(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return not level
