"""Streams a log as clean messages: decoded, without colour or prefixes, and one at a time."""

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from rankscope._native.words import WordFinder
from rankscope.core.inputs.content import decoded_pieces
from rankscope.core.inputs.reading import HEAD_BYTES, Advance, InputFile
from rankscope.core.model.process import Quote
from rankscope.core.text import shortened
from rankscope_flight_recorder.readers.logs import json_lines
from rankscope_flight_recorder.readers.logs.prefixes import Origin, strip_prefixes
from rankscope_flight_recorder.readers.logs.stamps import STAMP_WITHIN

LONGEST_MESSAGE = 4000
_BLOCK = 256 << 10
_LONGEST_QUOTE = 220

_COLOUR = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,200}(?:\x07|\x1b\\)|\(B)"
    r"|(?:\^\[|\\x1b|[\\#]033)?\[[0-9][0-9;]{0,30}m|[\0\ufeff]"  # the ESC byte is often lost
)
_ERRORS_OF_VICTIMS = ("RuntimeError", "torch.distributed.DistBackendError")
_LOST_COLOUR = re.compile(r"\[[0-9][0-9;]*m")
CPP_HEADER = r"\[[IWEF](?:\d{3,4} [\d:.]{8,18})? [\w.]{1,60}:\d+\] ?"
_CPP_START = re.compile(r"\[(?:rank|default|[IWEF][\d ])")
_STARTS = ("Traceback ", "Fatal Python error: ", "terminate called after")
_START_WORDS = WordFinder(_STARTS)
# Where a message starts in the middle of a line: after a progress bar, or after another message.
_GLUED = re.compile(
    rf"\r|(?<!\]:)(?=\[(?:rank|default)\d+\[?\]:|{CPP_HEADER})"
    rf"|(?:(?<=[^\s:\]])|(?<=[st]\])|(?<=\. ))(?={'|'.join(_STARTS)})"
)
_LEADING_HEADER = re.compile(rf"{CPP_HEADER}|[IWEF]\d{{4}} [\d:.]+ \d+ \S+:\d+\] ")


class Part(NamedTuple):
    """The numbers of a first and a last line."""

    first: int
    last: int


WHOLE_FILE = Part(1, sys.maxsize)


class Line(NamedTuple):
    file: str
    number: int
    text: str
    """Without prefixes."""
    origin: Origin
    from_hook: bool = False
    """torch's hook for uncaught exceptions wrote it."""
    start: str = ""
    """With its prefixes, since they may hold the time."""

    def quote(self, note: str = "") -> Quote:
        header = _LEADING_HEADER.match(self.text)
        text = shortened(self.text[header.end() if header else 0 :].strip(), _LONGEST_QUOTE)
        return Quote(self.file, self.number, f"{text} [{note}]" if note else text)


def _plain(text: str) -> str:
    """Without colour."""
    text = unicodedata.normalize("NFC", text)  # macOS stores accents as characters of their own
    if text.isprintable() and not _LOST_COLOUR.search(text):
        return text
    return _COLOUR.sub("", text)


def _pieces(text: str) -> list[str]:
    """The search for every joint is slow, and few lines have one."""
    if "\r" in text or _CPP_START.search(text, 1) or _START_WORDS.first_from(text, 1) < len(text):
        return _GLUED.split(text)
    return [text]


def messages(file: str, number: int, raw: str) -> Iterator[Line]:
    """A line may hold several messages. They all have its outer prefixes."""
    plain = _plain(raw.rstrip()).rstrip()
    text, origin, from_hook = strip_prefixes(plain, Origin())
    first, *others = _pieces(text)
    if first or not others:
        yield Line(file, number, first[:LONGEST_MESSAGE], origin, from_hook, plain[:STAMP_WITHIN])
    for index, piece in enumerate(filter(None, others)):
        outer = origin.stream if first or index else origin
        yield Line(
            file, number, *strip_prefixes(piece[:LONGEST_MESSAGE], outer), piece[:STAMP_WITHIN]
        )


def text_blocks(file: InputFile, advance: Advance, part: Part) -> Iterator[tuple[int, str]]:
    """Each block of that part, after the number of its first line."""
    number = 1
    for raw in _blocks(file, advance):
        block = raw.replace("\xa0", " ")  # a copy from a web page has no-break spaces
        first, number = number, number + block.count("\n")
        if number > part.last:
            block = block[: _start_of_line(block, part.last + 1 - first)]
        if number >= part.first and block:
            yield max(first, part.first), block[_start_of_line(block, part.first - first) :]
        if number > part.last:
            return


def _start_of_line(block: str, index: int) -> int:
    return len(block) - len(block.split("\n", index)[-1]) if index > 0 else 0


def _blocks(file: InputFile, advance: Advance) -> Iterator[str]:
    """Blocks of whole lines, which end with `\\n` whatever the file ends them with."""
    pieces = decoded_pieces(file.pieces(advance))
    first = next(pieces, "")
    head = first[:HEAD_BYTES]
    newline = "\r" if "\n" not in head and "\r" in head and "%|" not in head else "\n"
    has_records = json_lines.starts_with_record(head)
    plain = json_lines.unwrapped if has_records else str
    rest = ""
    for content in itertools.chain([first], pieces):
        text = rest + content.replace("\ufffd", "").replace(newline, "\n")
        # A line with no end in sight is handed on in pieces, which keeps the memory bounded.
        end = text.rfind("\n") + 1 or (text.rfind("\r") + 1 or len(text)) * (len(text) > _BLOCK)
        yield plain(text[:end])
        rest = text[end:]
    # A file that is cut before an error's message does not say whether it is the rank's own.
    last_word = "".join(rest[-100:].split()[-1:]).rstrip(":")
    is_cut = "]: " in rest[:100] and any(name.startswith(last_word) for name in _ERRORS_OF_VICTIMS)
    if rest and not is_cut:
        yield plain(rest)
