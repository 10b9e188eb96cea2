"""Telling a name on the Hugging Face Hub from a path."""

import os
import re

STARTER = "starter"  # as a calibration source: the text that ships with bitlathe
EXTENDED = "extended"  # and that text, followed by pinned files from the Hub
DATASET_PRESETS = {
    "wikitext": "Salesforce/wikitext:wikitext-2-raw-v1:train",
    "c4": "allenai/c4:en:train",
    "pileval": "mit-han-lab/pile-val-backup::validation",
    "ultrachat": "HuggingFaceH4/ultrachat_200k::train_sft",
}
_FILE_NAME = re.compile(r".*\.(txt|md|jsonl?|ndjson|csv|tsv|parquet|arrow|gz|bz2|xz|zst|zip|tar|tgz)", re.IGNORECASE)


def is_repo_id(name: str) -> bool:
    """Whether the Hub allows the name, as OWNER/NAME or as NAME alone."""
    from huggingface_hub import errors, utils  # slow to import, and local paths never need it

    try:
        utils.validate_repo_id(name)  # type: ignore[attr-defined]
    except errors.HFValidationError:
        return False
    return True


def could_be_hub_id(name: str) -> bool:
    """Whether it is spelt as OWNER/NAME[:CONFIG[:SPLIT]]. A file or folder of that name comes first."""
    repository, *parts = name.split(":")
    return repository.count("/") == 1 and len(parts) <= 2 and not _FILE_NAME.fullmatch(name) and is_repo_id(repository)


def could_be_named_data(name: str) -> bool:
    return name in (STARTER, EXTENDED) or name in DATASET_PRESETS or could_be_hub_id(name)


def is_local(name: str) -> bool:
    return bool(name) and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises on odd names)
