"""Dropping what may be private from an export's configs."""

import json
from contextlib import suppress
from pathlib import Path

from bitlathe.core.checkpoint.files.config_cleaner import QUANTIZATION, ConfigCleaner
from bitlathe.core.checkpoint.files.documents import read_document
from bitlathe.core.errors import Refused
from bitlathe.core.events import Finding
from bitlathe.core.system.disk import write_atomically

MOST_NAMED = 12


def clean_configs(folder: Path) -> list[Finding]:
    """A file from which nothing is dropped keeps its bytes. The finding, if any, names what was."""
    dropped, files = [], {path.name for path in folder.iterdir()}
    for path in sorted(folder.rglob("*config*.json")):
        # What no loader can read either is left to the loader to report.
        with suppress(Refused, RecursionError):
            document, cleaner = read_document(path), ConfigCleaner(files)
            cleaned = json.dumps(cleaner.section(document, bool(QUANTIZATION.fullmatch(path.name))), indent=2)
            if cleaned != json.dumps(document, indent=2):
                write_atomically(path, cleaned + "\n")
            dropped += [f"{key} in {path.name}" for key in cleaner.dropped]
    if not dropped:
        return []
    more = f" and {len(dropped) - MOST_NAMED:,} more" if len(dropped) > MOST_NAMED else ""
    message = f"Left out, as such text may be private: {', '.join(dropped[:MOST_NAMED])}{more}."
    return [Finding(code="config-text-left-out", severity="info", message=message)]
