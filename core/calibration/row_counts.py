"""What became of the rows, as counts and as findings."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from bitlathe.core.calibration.columns import is_known
from bitlathe.core.calibration.pictures.decoding import is_picture_name
from bitlathe.core.calibration.pictures.picture import BadPicture
from bitlathe.core.calibration.turns import PICTURES
from bitlathe.core.events import Finding, Severity
from bitlathe.core.settings import Sampling
from bitlathe.core.system.locations import EXTENDED

FEW_TOKENS = 4096  # about one for each column of a 7B model's weights
FEWEST_TOKENS = 100  # fewer are a mistake, such as the wrong file


@dataclass
class RowCounts:
    """A row of running text is a passage of a few samples' length."""

    read: int = 0
    used: int = 0
    split: int = 0
    cut: int = 0
    blank: int = 0
    bad: int = 0
    first_bad: str = ""
    with_pictures: int = 0
    unread_pictures: int = 0  # rows that had some, which the model or the settings leave out
    added_starter: bool = False  # to pictures that came with no text
    chats_as_text: int = 0
    template_problem: str = ""
    lost: Counter[str] = field(default_factory=Counter)  # conversations, by the kind of text that they lost
    repeated: int = 0  # samples that were cut down to a beginning which another has too
    notes: int = 0
    first_notes: list[str] = field(default_factory=list)
    ignored_files: list[str] = field(default_factory=list)
    code_pages: dict[str, str] = field(default_factory=dict)  # by file
    columns: dict[str, None] = field(default_factory=dict)  # ordered sets
    used_columns: dict[tuple[str, ...], None] = field(default_factory=dict)
    prose_columns: dict[str, None] = field(default_factory=dict)
    likelier_columns: dict[str, None] = field(default_factory=dict)  # prose, where only labels were read

    def note(self, description: str) -> None:
        self.notes += 1
        if len(self.first_notes) < 3:
            self.first_notes.append(description)

    def leave_out(self, description: str) -> None:
        self.bad += 1
        self.first_bad = self.first_bad or description

    def bad_picture(self, problem: BadPicture, sampling: Sampling) -> None:
        """Count its row, or refuse the data."""
        if not sampling.skip_bad_rows:
            advice = "--skip-bad-rows leaves such rows out, and --no-pictures reads the text alone."
            raise BadPicture(f"{problem} {advice}", problem.setting) from None
        self.leave_out(str(problem).rstrip("."))

    def reading_findings(self, sampling: Sampling) -> Iterator[Finding]:
        if self.bad:
            message = f"Rows that could not be read were left out: {self.bad}. The first is {self.first_bad}."
            yield _finding("bad-rows", "warning", "skip_bad_rows", message)
        if self.notes:
            message = f"Some lines gave no row of their own ({self.notes} in all): {'; '.join(self.first_notes)}."
            yield _finding("layout", "warning", "calibration", message, "If they are data, mend the file there.")
        if self.blank:
            yield _finding("blank-rows", "info", "calibration", f"Rows with no text were left out: {self.blank}.")
        if ignored := [name for name in self.ignored_files if not (self.with_pictures and is_picture_name(name))]:
            message = f"Files of an unknown kind were left out: {_some(ignored)}."
            yield _finding("ignored-files", "info", "calibration", message, "Name such a file to read it as text.")
        if self.code_pages:
            guesses = _some([f"{name} as {page}" for name, page in self.code_pages.items()])
            advice = "If the samples look wrong, name the encoding with --encoding."
            yield _finding("encoding", "warning", "encoding", f"Not being Unicode, read {guesses}.", advice)
        if self.likelier_columns:
            names = _some([repr(name) for name in self.likelier_columns])
            message = f"The column that would be read holds only ids or labels, while there is prose in {names}."
            advice = "Name the column that holds the text with --column. If a table has no header row, add one."
            yield _finding("column-unclear", "error", "column", message, advice)
        yield from self._about_columns(sampling)
        if self.template_problem:
            message = f"Conversations were read as plain text ({self.chats_as_text}): {self.template_problem}."
            yield _finding("no-chat-template", "warning", "chat_template", message)
        if self.unread_pictures and sampling.pictures:
            message = (
                "Pictures cannot be given to this model, so only the text is read "
                f"of the rows that have some ({self.unread_pictures})."
            )
            advice = "Text about a picture that is not there may be unlike the model's work. Prefer rows with none."
            yield _finding("unread-pictures", "warning", "calibration", message, advice)
        if self.added_starter:
            message = "The pictures come with no text, so the starter text is mixed in."
            yield _finding("only-pictures", "info", "calibration", message, "Add a source of text to use that instead.")
        if kinds := ", ".join(f"{kind} (in {count})" for kind, count in self.lost.items() if kind != PICTURES):
            message = f"Parts of the conversations did not reach the samples: {kinds}."
            advice = "What the chat template drops, a server drops too; turn it off to keep that."
            yield _finding("lost-text", "warning", "chat_template", message, advice)

    def findings(self, sampling: Sampling, samples: int, tokens: int) -> Iterator[Finding]:
        yield from self.reading_findings(sampling)
        if 2 * self.repeated >= max(samples, 2):
            message = f"{self.repeated} samples repeat another: their rows begin alike for {sampling.seq_len} tokens."
            advice = "Use longer samples, so that they reach past the system prompt and the tools."
            yield _finding("same-samples", "warning", "seq_len", message, advice)
        if self.split or self.cut:
            message = (
                f"Of {self.used} rows used, {self.split} were split into several samples "
                f"and {self.cut} were cut to {sampling.seq_len} tokens."
            )
            yield _finding("long-rows", "info", "seq_len", message)
        if samples < (asked := sampling.sample_count):
            message = f"The data gave {samples} of the {asked} samples asked for; text is never repeated."
            advice = "Add data, or ask for fewer samples."
            if not sampling.calibration:
                advice += f" --calibration {EXTENDED} goes on from the starter text with more from the Hub."
            yield _finding("few-samples", "warning", "samples", message, advice)
        if tokens < FEW_TOKENS:
            message = f"Calibration has only {tokens} tokens, so the result may be no better than plain rounding."
            advice = "Give more text, or more and longer samples; the default is at least 65,536 tokens."
            severity: Severity = "error" if tokens < FEWEST_TOKENS else "warning"
            yield _finding("few-tokens", severity, "calibration", message, advice)

    def _about_columns(self, sampling: Sampling) -> Iterator[Finding]:
        obvious = len(self.columns) == 1 and all(map(is_known, self.columns))
        if not self.used_columns or obvious or list(self.used_columns) == [(sampling.column,)]:
            return
        choices = [" + ".join(map(repr, each)) for each in self.used_columns]
        message = f"The text was taken from {_some(choices)}."
        used = tuple(f"{name}." for name in chain.from_iterable(self.used_columns))
        unread = [repr(name) for name in self.prose_columns if not f"{name}.".startswith(used)]
        if unread:
            message += f" The text in {_some(unread)} was not read."
        yield _finding("column", "info", "column", message)


def _finding(code: str, severity: Severity, setting: str, message: str, advice: str = "") -> Finding:
    return Finding(code=f"calibration-{code}", severity=severity, setting=setting, message=message, advice=advice)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
