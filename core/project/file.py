"""Project files: a job's settings and the logs of its runs, as flat TOML with paths relative to the file."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import tomlkit

from bitlathe.core.errors import Refused
from bitlathe.core.planning.recipe import NAMED, Recipe
from bitlathe.core.project.hosts import checked_host, host_path
from bitlathe.core.project.toml_text import read_toml, write_toml
from bitlathe.core.settings import PATH_SETTINGS, SETTINGS, USUAL_SAMPLES, Job, kinds, listed_values
from bitlathe.core.system.locations import could_be_hub_id, could_be_named_data, is_local
from bitlathe.core.system.text import printable

VERSION = 2
SUFFIX = ".bitlathe"
_LISTS = ("runs", *(name for name in SETTINGS if tuple in kinds(name)))
_CHOICES = (*NAMED, *filter(listed_values, SETTINGS))
_WHOLE_NUMBERS = ("version", *(name for name in SETTINGS if int in kinds(name)))
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_PATHS = ("runs", *PATH_SETTINGS)


@dataclass(frozen=True)
class Project:
    """A loaded project's paths are absolute.

    With a host, all but its data and its logs are the host's, as written.
    """

    job: Job
    runs: tuple[Path, ...] = ()  # event logs, oldest first
    host: str | None = None
    # Anyone may have written the file, so it can only ask. A loaded job never has `trust_tokenizer_code`.
    asks_to_run_code: bool = False

    @property
    def code_owners(self) -> str:
        """Whose code would run, for the person who is asked."""
        names = " with the adapter ".join(filter(None, (self.job.model, self.job.adapter)))
        return printable(f"{names}, on {self.host}" if self.host else names)


def load_project(path: Path) -> Project:
    with _about(path):
        return _project(read_toml(path), _folder(path))


def save_project(project: Project, path: Path) -> None:
    """Changes only the lines whose settings changed.

    A file there that does not load is refused, untouched.
    """
    folder = _folder(path)
    with _about(path):
        if is_local(str(path)) and path.stat().st_size:
            document = read_toml(path)
            before = _written(_project(document, folder), folder)
        else:
            document = tomlkit.parse(f"version = {VERSION}\n")
            before = {name: field.default for name, field in Job.model_fields.items()}
            before |= {"runs": (), "host": None}
        spelt = {_setting_name(key): key for key in document}
        after = _written(project, folder)
        changes = {name: value for name, value in after.items() if value != before[name]}
        if changes.get("samples", USUAL_SAMPLES) is None:  # version 1 cannot leave them to the model
            document[spelt["version"]] = VERSION
        for name, value in changes.items():
            if value is None:
                document.pop(spelt.get(name, name), None)
            elif isinstance(value, tuple):
                _update_list(document, spelt.get(name, name), before[name], value)
            else:
                document[spelt.get(name, name)] = value
        if changes:
            write_toml(document, path)


def new_run_log(path: Path) -> Path:
    """An unused name for a run's event log, in the folder NAME.runs beside the project.

    Creates nothing.
    """
    folder = _folder(path) / f"{path.stem}.runs"
    now = f"{datetime.now():%Y%m%d-%H%M%S}"
    log, number = folder / f"{now}.jsonl", 1
    while log.exists():
        number += 1
        log = folder / f"{now}-{number}.jsonl"
    return log


def add_run(path: Path, log: Path) -> None:
    """Name a run in the project as it is on disk now, keeping whatever was edited meanwhile."""
    project = load_project(path)
    save_project(replace(project, runs=tuple(dict.fromkeys((*project.runs, log)))), path)


@contextmanager
def _about(path: Path) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"{path}: {error}") from None


def _folder(path: Path) -> Path:
    return path.absolute().parent.resolve()


def _setting_name(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def _project(document: tomlkit.TOMLDocument, folder: Path) -> Project:
    typed = document.unwrap()
    versions = [value for key, value in typed.items() if _setting_name(key) == "version"]
    _check_version(_value("version", versions[0]) if versions else None)
    values: dict[str, Any] = {}
    for key, value in typed.items():
        name = _setting_name(key)
        if name in values:
            raise Refused(f"The setting {name!r} is given twice. Remove one.")
        values[name] = _value(name, value)
    host = checked_host(values.pop("host")) if "host" in values else None
    for name in _PATHS:
        if name in values:
            values[name] = _map_paths(_locate, name, values[name], host, folder)
    runs = values.pop("runs", ())
    if values.pop("version") == 1:  # which had the same default for every model
        values.setdefault("samples", USUAL_SAMPLES)
    job = Job.checked(**values)
    Recipe(job)  # refuses an unknown format, engine or method
    return Project(job.without_consent(), tuple(map(Path, runs)), host, job.trust_tokenizer_code)


def _check_version(version: Any) -> None:
    if version is None:
        raise Refused(f"It has no version. A project file begins with the line: version = {VERSION}")
    if type(version) is int and version > VERSION:
        raise Refused(f"It is of version {version}, from a newer bitlathe; this one reads {VERSION}. Upgrade bitlathe.")
    if version not in (1, VERSION):
        raise Refused(f"There is no version {version!r}. Write: version = {VERSION}")


def _value(name: str, value: Any) -> Any:
    """A setting's value, with the spellings forgiven that can mean only one thing."""
    if isinstance(value, dict):
        raise Refused(f"A project file has no sections. Remove the [{name}] line, and keep the settings under it.")
    if name in _LISTS:
        if isinstance(value, list):
            return value
        return [] if value == "" else [value]
    if name in _CHOICES and isinstance(value, str):
        value = value.strip().lower()
    is_a_word = isinstance(value, str) and name in SETTINGS and value in listed_values(name)
    if name in _WHOLE_NUMBERS and not is_a_word:
        digits = str(value).strip()
        # 1.024 may be a thousand, and true is no 1.
        if not (digits.removeprefix("-").isdecimal() and len(digits) < 40):
            raise Refused(f"{name} cannot be {value!r}: it should be a whole number, in digits alone.")
        return int(digits)
    return value


def _map_paths(
    convert: Callable[[str, Any, Path], str],
    name: str,
    value: Any,
    host: str | None,
    folder: Path,
) -> Any:
    """A setting with each of its paths converted, but for those that are the host's."""
    entries = []
    for entry in value if name in _LISTS else [value]:
        if isinstance(entry, Path):
            entry = entry.as_posix()
        entries.append(entry if _is_hosts(name, entry, host) else convert(name, entry, folder))
    return tuple(entries) if name in _LISTS else entries[0]


def _could_be_name(name: str, entry: str) -> bool:
    """Whether this spelling may name something other than a path, such as a model on the Hub."""
    hub = SETTINGS[name].hub if name in SETTINGS else None
    if hub == "model":
        return could_be_hub_id(entry)
    return hub == "data" and could_be_named_data(entry)


def _is_hosts(name: str, entry: Any, host: str | None) -> bool:
    if not (host and isinstance(entry, str) and entry.strip()) or name == "runs":
        return False
    return SETTINGS[name].hub != "data" or host_path(host, entry) is not None


def _locate(name: str, entry: Any, folder: Path) -> str:
    """An absolute path, or else the Hub id or preset as it is."""
    # "data\train" holds a tab.
    if not isinstance(entry, str) or not entry.strip() or min(entry.strip()) < " ":
        raise Refused(f"{name} cannot be {entry!r}: it should be a path or a name, in quotes, with / between folders.")
    if not is_local(str(folder / entry)):
        entry = entry.strip()
        if _could_be_name(name, entry):
            return str(entry)
        if os.name != "nt" and _WINDOWS_ROOT.match(entry):
            raise Refused(
                f"{name} is the Windows path {entry}. Give a path on this machine, or one relative to the file."
            )
        entry = entry.replace("\\", "/")
    return os.path.normpath(folder / os.path.expanduser(str(entry)))  # noqa: PTH111 (pathlib raises for an unknown user)


def _written(project: Project, folder: Path) -> dict[str, Any]:
    """Every setting as the file would hold it."""
    values: dict[str, Any] = {"host": project.host, "model": None, "output": None}
    values |= project.job.model_dump()
    values["runs"] = project.runs
    values["trust_tokenizer_code"] |= project.asks_to_run_code
    values["fetch_pictures"] = False  # it would not be believed
    for name in _PATHS:
        if values[name] is not None:
            values[name] = _map_paths(_relative, name, values[name], project.host, folder)
    return values


def _relative(name: str, entry: str, folder: Path) -> str:
    if _could_be_name(name, entry) and not is_local(entry):
        return entry
    path = Path(os.path.expanduser(entry))  # noqa: PTH111
    path = _folder(path) / path.name
    if path.anchor != folder.anchor:  # another drive
        return path.as_posix()
    relative = Path(os.path.relpath(path, folder)).as_posix()
    return f"./{relative}" if _could_be_name(name, relative) or relative.startswith("~") else relative


def _update_list(
    document: tomlkit.TOMLDocument,
    key: str,
    before: tuple[str, ...],
    after: tuple[str, ...],
) -> None:
    """In place where it can, so that comments on the entries that stay are kept."""
    array = document.get(key)
    staying = tuple(entry for entry in before if entry in after)
    if isinstance(array, list) and after[: len(staying)] == staying:
        for index in reversed(range(len(before))):
            if before[index] not in after:
                del array[index]
        array.extend(after[len(staying) :])
    else:
        document[key] = tomlkit.item(list(after)).multiline(key == "runs")
