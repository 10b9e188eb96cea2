"""Bytes to text, however the file was saved: byte-order marks, UTF-16, Windows code pages and any line ends."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import IO

BLOCK_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WESTERN = "cp1252"
_CODE_PAGES = [_WESTERN, "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"]
_CODE_PAGES += ["cp932", "gb18030", "cp949", "cp950"]
_DAMAGE = re.compile("[\0\ud800-\udfff]")
_MARK_DAMAGE = "bitlathe-mark-damage"


def _mark_damage(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udc80", error.end


codecs.register_error(_MARK_DAMAGE, _mark_damage)


def decode(stream: IO[bytes], on_guess: Callable[[str], None] = lambda _: None) -> Iterator[str]:
    """The text in blocks, with \\n for every line end. Undecodable bytes are left for `find_damage` to find.

    The encoding is settled at the first block that is not ASCII. `on_guess` is told of a code page, which no file
    declares.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    block = stream.read(BLOCK_BYTES)
    encoding = _wide_or_marked(block)
    while not encoding and block and block.isascii():
        yield newlines.decode(block.decode("ascii"))
        block = stream.read(BLOCK_BYTES)
    if not encoding:
        block += stream.read(4096)  # the evidence may have only just begun
        encoding = "utf-8" if _is_mostly_utf8(block) else _code_page(block)
        if encoding != "utf-8":
            on_guess(encoding)
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_DAMAGE)
    while block:
        yield newlines.decode(decoder.decode(block))
        block = stream.read(BLOCK_BYTES)
    yield newlines.decode(decoder.decode(b"", final=True), final=True)


def find_damage(text: str) -> int | None:
    """Where the first character is that no text holds: an undecodable byte, half a surrogate pair, or a NUL."""
    if text.isascii() and "\0" not in text:
        return None
    found = _DAMAGE.search(text)
    return found.start() if found else None


def _wide_or_marked(block: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if block.startswith(mark):
            return encoding
    # Unmarked UTF-16: spaces, digits and Latin letters put a zero in every other byte.
    even, odd = block[:4096:2].count(0), block[1:4096:2].count(0)
    if max(even, odd) > max(8 * min(even, odd), min(len(block), 4096) // 32):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _is_mostly_utf8(block: bytes) -> bool:
    """Text in a code page forms a valid sequence only now and then; damaged UTF-8 is wrong only here and there."""
    text = block.decode("utf-8", "replace")
    wrong = text.count("\ufffd") - block.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * wrong


def _code_page(block: bytes) -> str:
    from charset_normalizer import from_bytes

    # Lines of ASCII say nothing, and would drown the few that do.
    evidence = b"\n".join(line for line in block.splitlines() if not line.isascii())
    matches = from_bytes(evidence, cp_isolation=_CODE_PAGES, preemptive_behaviour=False)
    best = matches.best()
    if best is None:
        return _WESTERN
    # A few accents among Latin letters fit many code pages; the commonest wins unless another fits clearly better.
    accents = len(evidence) - len(evidence.decode("ascii", "ignore"))
    if accents < len(evidence) / 4:
        western = [match for match in matches if _WESTERN in match.could_be_from_charset]
        if accents < 20 or (western and western[0].chaos <= best.chaos + 0.02):
            return _WESTERN
    return best.encoding
