"""Data sets on the Hugging Face Hub, streamed so that only the rows read are downloaded."""

import re
from collections.abc import Iterator
from itertools import islice

from bitlathe.core.calibration.cells import without_nulls
from bitlathe.core.calibration.records import FileRow
from bitlathe.core.errors import Refused
from bitlathe.core.system.locations import DATASET_PRESETS

_TOKEN = re.compile(r"hf_\w{20,}")


def repository_of(name: str) -> str:
    return DATASET_PRESETS.get(name, name).partition(":")[0]


def read_hub(name: str, limit: int) -> Iterator[FileRow]:
    """Yield the first `limit` rows of a preset or of OWNER/NAME[:CONFIG[:SPLIT]]."""
    import datasets

    repository, config, split, *_ = [*DATASET_PRESETS.get(name, name).split(":"), "", ""]
    try:
        splits = datasets.load_dataset(repository, config or None, streaming=True)
        training = [each for each in splits if each.startswith("train")]
        split = split or next(iter(training or splits))
        if split not in splits:
            raise Refused(f"The data set {name} has no split {split!r}. Choose one of: {', '.join(splits)}.")
        for number, row in enumerate(islice(splits[split].decode(False), limit), 1):
            yield FileRow(number, without_nulls(row))
    except Refused:
        raise
    except Exception as error:  # the library lets through whatever its transports and parsers raise
        first_line = str(error).strip().partition("\n")[0]
        reason = _TOKEN.sub("hf_...", first_line).rstrip(".") or type(error).__name__
        raise Refused(
            f"{name} is not a file or folder here, and cannot be read as a Hub data set: {reason}. "
            "Check the name and the network, log in with `hf auth login` if it is gated, or give a local file."
        ) from None
