"""The core's messages in the window's words: its fields where they name flags, its screens for commands. No Qt."""

import re

from bitlathe.core.planning.recipe import NAMED
from bitlathe.core.report.settings import setting_label, value_label
from bitlathe.core.settings import SETTINGS, kinds, listed_values

_NAMES = "|".join(sorted((name.replace("_", "-") for name in SETTINGS), key=len, reverse=True))
_FLAG = rf"(?<![\w/.-])--(?P<off>no-)?(?P<name>{_NAMES})(?![\w/=-])"
# A command between backticks is for a terminal, and stays as it is.
_MENTION = re.compile(
    rf"`[^`]*`|(?:\b(?P<verb>[Aa]dd|[Ll]eave out|[Ll]eave) )?{_FLAG}(?: (?P<word>[\w.:+*-]*\w))?",
)
_PHRASES = {
    r"\badd(?: --allow [\w-]+)+": "tick Allow beside each problem on Review",
    r"A run with(?: --allow [\w-]+)+": "A run that allows this",
    r"`bitlathe check` lists": "Review lists",
    r"`bitlathe check` and `bitlathe repair`": "Repair",
    r"`bitlathe (?:check|repair)`(?: with these options)?": "Repair",
    r"`verify`": "Verify",
    r"\b([Rr])un the same command again": r"\1esume the run",
    r"\bScore on \(--eval-data\)": "--eval-data",
}
_VALUE = re.compile(r"[0-9].*|cpu|cuda.*|.*[_.].*")


def in_window_words(text: str) -> str:
    for pattern, words in _PHRASES.items():
        text = re.sub(pattern, words, text)
    return _MENTION.sub(_field, text)


def _field(mention: re.Match[str]) -> str:
    if not mention["name"]:
        return mention[0]
    name, verb, word = mention["name"].replace("-", "_"), mention["verb"] or "", mention["word"] or ""
    is_tick, field = bool in kinds(name), setting_label(name)
    if word and not is_tick and _is_value(name, word):
        field, word = f"{field}: {value_label(name, word)}", ""
    if verb.lower() == "leave" and word == "out":
        verb, word = f"{verb} out", ""
    field = f"“{field}”"
    adds = {"add": True, "leave out": False}.get(verb.lower())
    if adds is None:
        parts = [verb, f"unticking {field}" if mention["off"] else field, word]
    else:
        if is_tick:
            action = "tick" if adds != bool(mention["off"]) else "untick"
        else:
            action = "set" if adds else "reset"
        parts = [action.capitalize() if verb[0].isupper() else action, field, word]
    return " ".join(filter(None, parts))


def _is_value(name: str, word: str) -> bool:
    return word in NAMED.get(name, ()) or word in map(str, listed_values(name)) or bool(_VALUE.fullmatch(word))
