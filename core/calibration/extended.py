"""The files on the Hub that carry on where the starter text ends. Planning reads this, so it imports little."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from bitlathe.core.errors import Refused
from bitlathe.core.system.locations import EXTENDED, is_local


class PinnedFile(NamedTuple):
    repository: str
    revision: str
    name: str
    size: int
    sha256: str
    licence: str


FILES = (
    # Conversations: instructions, code, maths, rewriting and summaries.
    PinnedFile(
        "HuggingFaceTB/smol-smoltalk",
        "f73fe857d519ff6ac5af2ea67c4d3834da7b8bcc",
        "data/test-00000-of-00001.parquet",
        48_177_022,
        "be6773dcce145f3918ff14237b1f765affa427b0b13f6a02d397e665ac908b9a",
        "Apache 2.0",
    ),
    # Web pages.
    PinnedFile(
        "allenai/c4",
        "1588ec454efa1a09f29cd18ddd04fe05fc8653a2",
        "en/c4-validation.00000-of-00008.json.gz",
        40_471_190,
        "1f25b6af12da84115301d4ee93ea5246c8fea5bb4a2008472794d95b917cc97f",
        "ODC-By",
    ),
)


class Unavailable(Refused):
    """`reason` is a clause that says why."""

    def __init__(self, reason: str) -> None:
        advice = "Try again with the Hub in reach, or give --calibration other text."
        super().__init__(f"The extended calibration text cannot be had: {reason}. {advice}", "calibration")
        self.reason = reason


def names_extended(name: str) -> bool:
    """A file or folder of that name comes first."""
    return name == EXTENDED and not is_local(name)


def description() -> str:
    names = " and ".join(f"{file.repository} at {file.revision[:7]} ({file.licence})" for file in FILES)
    return f"{names}, {sum(file.size for file in FILES) / 1e6:.0f} MB in all"


def fetch_extended() -> list[Path]:
    """Return the files in the Hub's cache. Once they are there, the network is not used."""
    return [_fetch(file) for file in FILES]


def _fetch(file: PinnedFile) -> Path:
    from huggingface_hub import constants, hf_hub_download
    from tqdm import tqdm

    class NoBar(tqdm):  # type: ignore[misc]
        def __init__(self, **_style: object) -> None:
            super().__init__(disable=True)

    try:
        path = Path(
            hf_hub_download(file.repository, file.name, repo_type="dataset", revision=file.revision, tqdm_class=NoBar)
        )
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(error.__cause__ or error).__name__
        raise Unavailable(f"{file.repository} could not be fetched ({cause})") from None
    if digest != file.sha256:
        raise Unavailable(f"{path.resolve()} is not the pinned file of {file.repository}, and should be deleted")
    return path
