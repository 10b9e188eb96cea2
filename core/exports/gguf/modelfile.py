"""The Modelfile that imports a GGUF into Ollama. Ollama 0.24 runs no Jinja, so the chat template is put into Go's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bitlathe.core.calibration.chat_template import TemplateFailed
from bitlathe.core.events import Finding, Severity
from bitlathe.core.exports.gguf.tokenizer import Vocabulary
from bitlathe.core.exports.gguf.turns import ASSISTANT, DATE, END, START, SYSTEM, THINK_TAGS, USER, Turns, learn_turns

# `calendar` would give the names in this machine's language.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_IN_DATE = {"Y": (0, 4), "y": (2, 4), "m": (5, 7), "d": (8, 10)}  # where Ollama's `currentDate` has each
_ELSEWHERE = "llama.cpp and LM Studio run the model's own template, which is in the file, and so can Ollama from 0.30."
_BLIND = Finding(
    code="ollama-text-only",
    severity="warning",
    message="Ollama 0.24 fails or sees wrongly with this family's projector file, so there the model takes only text.",
    advice="llama.cpp takes pictures. In a newer Ollama, try the Modelfile's second FROM line, which is a comment.",
)


@dataclass(frozen=True)
class Modelfile:
    text: str
    caveat: str = ""  # how Ollama's prompts differ from the model's own; nothing of the user's
    findings: tuple[Finding, ...] = ()


class TowerLine(NamedTuple):
    file: str
    works: bool  # in Ollama 0.24


def modelfile(
    gguf_name: str,
    vocabulary: Vocabulary,
    context: int | None = None,
    tower: TowerLine | None = None,
    parameters: Sequence[str] = (),
) -> Modelfile:
    """With no `context`, Ollama chooses one."""
    commands: list[str] = []
    caveat, is_lost = "", False
    if vocabulary.tokenizer.chat_template:
        commands, caveat, is_lost = _chat_commands(vocabulary)
    for token in vocabulary.stops:
        if (word := vocabulary.tokens[token]).isprintable() and not word.startswith('"'):
            commands.append(f'PARAMETER stop "{word}"')
    commands += parameters
    if context:
        commands.append(f"PARAMETER num_ctx {context}")
    comment = [f"# {caveat}"] if caveat else []
    files = [f"FROM ./{gguf_name}"]
    if tower:
        files += [f"FROM ./{tower.file}"] if tower.works else [f"# {_BLIND.message}", f"# FROM ./{tower.file}"]
    text = "\n".join([*comment, *files, *commands, ""])
    severity: Severity = "warning" if is_lost else "info"
    finding = Finding(code="ollama-template", severity=severity, message=caveat, advice=_ELSEWHERE)
    findings = [finding] * bool(caveat) + [_BLIND] * bool(tower and not tower.works)
    return Modelfile(text, caveat, tuple(findings))


def _chat_commands(vocabulary: Vocabulary) -> tuple[list[str], str, bool]:
    """The commands, what they do not keep, and whether plain chats may be wrong."""
    if vocabulary.model_type.startswith(("gemma4", "nemotron_h")):
        return _built_in(vocabulary)
    try:
        turns = learn_turns(vocabulary.tokenizer)
        template = _go_template(turns, _added_bos(vocabulary))
    except TemplateFailed:
        caveat = (
            "The chat template could not be put into Ollama's language, so the Modelfile has none. "
            "Ollama 0.24 will guess one or send messages bare: add a TEMPLATE before you chat there."
        )
        return [], caveat, True
    commands = [f'TEMPLATE """{template}"""']
    # The template has it too, which serves where a Modelfile cannot quote it or it holds the date.
    system = turns.default_system
    if system and system.replace("\n", "").isprintable() and '"""' not in system and not system.endswith('"'):
        commands.append(f'SYSTEM """{system}"""')
    gaps = list(_gaps(turns, vocabulary))
    return commands, f"With this Modelfile, Ollama 0.24 {', and '.join(gaps)}." if gaps else "", False


def _built_in(vocabulary: Vocabulary) -> tuple[list[str], str, bool]:
    """Ollama passes over a TEMPLATE for these families."""
    is_gemma = vocabulary.model_type.startswith("gemma4")
    commands = []
    if is_gemma:
        # Ollama would guess from the model's name. Only the larger models begin an answer with an empty thought.
        is_large = "<|channel>thought\\n<channel|>" in str(vocabulary.tokenizer.chat_template)
        commands.append(f"RENDERER gemma4-{'large' if is_large else 'small'}")
    caveat = (
        f"Ollama 0.24 builds prompts with its own code for {'Gemma 4' if is_gemma else 'Nemotron 3 Nano'}, whatever "
        "the Modelfile says. They are wrong if this model was trained with another chat template."
    )
    return commands, caveat, True


def _added_bos(vocabulary: Vocabulary) -> str:
    """What Ollama itself puts before a prompt."""
    return vocabulary.tokens[vocabulary.bos] if vocabulary.adds_bos and vocabulary.bos is not None else ""


def _gaps(turns: Turns, vocabulary: Vocabulary) -> Iterator[str]:
    if "tools" in str(vocabulary.tokenizer.chat_template):
        yield "offers no tools"
    if (START, SYSTEM) not in turns.between and not turns.late_system:
        yield "sends a system prompt as the user's words, since the model takes none"
    if turns.trims:
        yield "keeps white space around a message that the model's template would drop"
    if not turns.between[START, USER].startswith(_added_bos(vocabulary)):
        yield "begins with the tokenizer's BOS token, which the model's template leaves out"


def _go_template(turns: Turns, bos: str) -> str:
    """`$last` and `$role` are the roles on either side of a text. All texts are Go strings, so none is code."""
    between = _with_every_pair(turns)
    lines = [f'$last := "{START}"', "range $i, $_ := .Messages", f'$role := "{USER}"']
    kept = f'eq .Role "{ASSISTANT}"'
    if (USER, SYSTEM) in between:
        kept = f'eq .Role "{ASSISTANT}" "{SYSTEM}"'
    elif (START, SYSTEM) in between:
        kept = f'or ({kept}) (and (eq .Role "{SYSTEM}") (eq $i 0))'
    rows = [*([line] for line in lines), [f"if {kept}", "$role = .Role", "end"]]
    if turns.late_system:
        rows.append([f'if ne .Role "{SYSTEM}"'])
    for (last, role), text in between.items():
        if role != END:
            text = text.removeprefix(bos) if last == START else text
            rows.append([f'if and (eq $last "{last}") (eq $role "{role}")', *_printed(text), "end"])
    if turns.late_system:
        before, after = map(_printed, turns.late_system)
        is_last = "eq (len (slice $.Messages $i)) 1"
        rows.append([f'if and $.System (eq $role "{USER}") ({is_last})', *before, "$.System", *after, "end"])
    rows += [[".Content"], ["$last = $role"], *([["end"]] if turns.late_system else [])]
    body = "\n".join(map(_actions, rows))
    if turns.thinks:
        # Never printed. From these tags Ollama learns to keep reasoning out of an answer, and so of later prompts.
        body += "\n{{- if false }}" + "{{ .Thinking }}".join(THINK_TAGS) + "{{ end }}"
    asking = _printed(between[USER, END])
    if turns.without_thinking is not None:
        asking = ["if and $.IsThinkSet (not $.Think)", *_printed(turns.without_thinking), "else", *asking, "end"]
    # After an answer nothing follows: Ollama continues it.
    closing = [["end"], [f'if eq $last "{USER}"', *asking, "end"]]
    if (SYSTEM, ASSISTANT) in between:
        closing.append([f'if eq $last "{SYSTEM}"', *_printed(between[SYSTEM, ASSISTANT]), "end"])
    return "\n".join([body, *map(_actions, closing)])


def _with_every_pair(turns: Turns) -> dict[tuple[str, str], str]:
    """Ollama may send what the template refuses. An answer then follows an empty question."""
    between = dict(turns.between)
    for last in (START, SYSTEM):
        if (last, USER) in between:
            between.setdefault((last, ASSISTANT), between[last, USER] + between[USER, ASSISTANT])
    between[USER, USER] = "\n\n"  # as Ollama joins messages of one role
    return between


def _actions(actions: list[str]) -> str:
    first, *others = actions
    return "{{- " + " }}{{ ".join([first, *others]) + " }}"


def _printed(text: str) -> list[str]:
    """The actions that print a text, with today's date where it is marked."""
    actions = []
    for index, piece in enumerate(DATE.split(text)):
        if index % 2:
            actions += _date_part(piece)
        elif piece:
            actions.append(_go_string(piece))
    return actions


def _date_part(letter: str) -> list[str]:
    if letter in _IN_DATE:
        return ["slice currentDate {} {}".format(*_IN_DATE[letter])]
    if letter not in "bB":
        raise TemplateFailed("the chat template prints a part of the date that Ollama does not have")
    actions = []
    for number, name in enumerate(_MONTHS, 1):
        month = name if letter == "B" else name[:3]
        actions += [f'if eq (slice currentDate 5 7) "{number:02}"', f'"{month}"', "end"]
    return actions


def _go_string(text: str) -> str:
    """A Modelfile drops what is not printable, and three quotes would end the template."""
    escapes = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\"}
    letters = (escapes.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return '"' + "".join(letters) + '"'
