"""Models by a few words of their names: those in the Hub's cache on this machine, and those on the Hub."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bitlathe.core.checkpoint.files.documents import CONFIG, read_document
from bitlathe.core.checkpoint.files.listing import weight_files
from bitlathe.core.errors import Refused
from bitlathe.core.events import Record

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

ASKED_FOR = 60  # of the Hub, the most downloaded first. Many turn out to be quantized copies
TIMEOUT_SECONDS = 10
TASKS = (None, "text-generation", "image-text-to-text")
WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "F8_E4M3": 1}  # bytes; other types are packed codes
WITHOUT_SEARCH = "Choose a model on this disk, or type its whole name and press Enter."


class FoundModel(Record):
    name: str  # a Hub id, or a folder
    size_bytes: int  # of its weights
    on_disk: bool
    gated: bool = False  # its terms must be accepted on the Hub


def matches(name: str, words: str) -> bool:
    return all(word in name.casefold() for word in words.casefold().split())


def models_on_disk(folders: Iterable[str] = (), quantized: bool = False) -> list[FoundModel]:
    """Those of `folders`, and of the cache, whose weights are all there: the originals, or the `quantized` ones."""
    from huggingface_hub import constants

    places = {name: Path(name) for name in folders}
    for ref in sorted(Path(constants.HF_HUB_CACHE).glob("models--*/refs/main")):
        repository = ref.parents[1]
        name = repository.name.removeprefix("models--").replace("--", "/")
        with suppress(OSError, ValueError):
            places[name] = repository / "snapshots" / ref.read_text("ascii").strip()
    found = []
    for name, folder in places.items():
        with suppress(Refused, OSError, ValueError):
            if ("quantization_config" in read_document(folder / CONFIG)) == quantized:
                size = sum(path.stat().st_size for path in weight_files(folder)[0])
                found.append(FoundModel(name=name, size_bytes=size, on_disk=True))
    return found


def search_hub(words: str) -> list[FoundModel]:
    """Language models with unquantized weights in safetensors."""
    from huggingface_hub import ModelInfo, constants, errors, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    query = {"search": words, "filter": "safetensors", "sort": "downloads", "limit": str(ASKED_FOR)}
    try:  # `list_models` sends the same, but with no network it tries again for half a minute
        response = get_session().get(
            f"{constants.ENDPOINT}/api/models",
            params={**query, "expand": ["safetensors", "gated", "pipeline_tag"]},
            headers=build_hf_headers(),
            timeout=TIMEOUT_SECONDS,
        )
        hf_raise_for_status(response)
        listed = [ModelInfo(**item) for item in response.json()]  # type: ignore[no-untyped-call]
    except errors.OfflineModeIsEnabled:
        raise Refused(f"The Hub is not searched, as HF_HUB_OFFLINE is set. {WITHOUT_SEARCH}") from None
    except errors.HfHubHTTPError as error:
        raise Refused(f"The Hub's search answered with status {error.response.status_code}. {WITHOUT_SEARCH}") from None
    except Exception:  # the HTTP client's errors share no base with the Hub's
        raise Refused(f"The Hub cannot be reached, so it is not searched. {WITHOUT_SEARCH}") from None
    found = []
    for info in listed:
        if info.pipeline_tag in TASKS and (size := _unquantized_bytes(info)):
            found.append(FoundModel(name=info.id, size_bytes=size, on_disk=False, gated=bool(info.gated)))
    return found


def _unquantized_bytes(info: "ModelInfo") -> int:
    """0 if the Hub does not say, or if a good part of the weights are integer codes."""
    counts = info.safetensors.parameters if info.safetensors else {}
    floats = {dtype: count for dtype, count in counts.items() if dtype in WIDTHS}
    if sum(floats.values()) < 0.95 * sum(counts.values()):
        return 0
    return sum(WIDTHS[dtype] * count for dtype, count in floats.items())
