"""A chat with the original and the export at once, and where their answers part. No Qt."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from bitlathe.app.jobs.messages import Said
from bitlathe.app.window.state.attachments import Attachment, with_pictures
from bitlathe.core.report.wording import plural


@dataclass
class Turn:
    prompt: str
    export: str = ""  # it answers first
    original: str = ""
    whole: bool = False  # both answers have ended
    alone: bool = False  # only the export is asked
    pictures: tuple[Attachment, ...] = ()

    @property
    def parting(self) -> int | None:
        """Where the word begins in which the answers first differ. None while they agree."""
        if self.alone:
            return None
        shared = os.path.commonprefix([self.export, self.original])  # noqa: RUF071  these are no paths
        if shared == self.original and (shared == self.export or not self.whole):
            return None
        rests = self.export[len(shared) :], self.original[len(shared) :]
        # Other scripts may have no spaces to go by.
        in_a_word = any(re.match("[A-Za-z0-9]", rest) for rest in rests)
        return len(re.sub(r"[A-Za-z0-9]+\Z", "", shared) if in_a_word else shared)

    def describe(self) -> str:
        parting = self.parting
        if parting is None:
            return "The answers are the same." if self.whole and not self.alone else ""
        words = len(self.original[:parting].split())
        where = f"after {plural(words, 'word')}" if words else "at the first word"
        return f"They part {where}, where the shade begins."


def history(system: str, turns: Sequence[Turn]) -> tuple[tuple[str, Said], ...]:
    """Both models go on from the original's answers, or every later turn would differ for that reason alone."""
    said: list[tuple[str, Said]] = [("system", system)] if system.strip() else []
    for turn in turns:
        said.append(("user", with_pictures(turn.prompt, turn.pictures)))
        said.append(("assistant", turn.export if turn.alone else turn.original))
    return tuple(said)
