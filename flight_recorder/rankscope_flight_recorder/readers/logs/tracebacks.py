"""Python tracebacks, also where the lines of several processes are mixed."""

import dataclasses
import re
from dataclasses import dataclass, field

from rankscope._native.words import WordFinder
from rankscope.core.model.frames import Frame
from rankscope_flight_recorder.readers.logs.dialects import DIALECTS
from rankscope_flight_recorder.readers.logs.evidence import (
    DEEPEST_STACK,
    Doubt,
    Evidence,
    Failure,
    written_by,
)
from rankscope_flight_recorder.readers.logs.exception_groups import ExceptionGroups
from rankscope_flight_recorder.readers.logs.lines import LONGEST_MESSAGE, Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin
from rankscope_flight_recorder.readers.logs.shuffling import unshuffled

_HEADER = re.compile(
    r"(?P<summary> *traceback +: )?(?P<original>Original )?"
    r"[╭─ ]*Traceback \(most recent call last\)(?:: \(RANK (?P<raised_on>\d{1,6})\))?"
)
_FRAME = re.compile(
    r'\s*File "(?P<file>[^"]+)", line (?P<line>\d{1,9})(?:, in (?P<function>\S+))?'
    r"|│ (?P<rich_file>\S+):(?P<rich_line>\d{1,9}) in (?P<rich_function>\S+)"
)
_EXCEPTION = re.compile(
    r"(?P<type>(?:[\w<>]+\.)*_?[A-Za-z]\w*)(?:\(\w+\))?(?::(?: (?P<message>.*))?)?$"
)
_TYPE_NAME = re.compile(
    r"(?:Error|Exception|Interrupt|Exit|Iteration|Warning|Timeout|Failure|Failed|\.error|\.timeout"
    r"|\.Empty|Unsupported)$"
)
_CUSTOM_TYPE = re.compile(r"(?:^|\.)[A-Z][a-z]+(?:[A-Z]\w+)?$")
_TORCH_ERROR = re.compile(
    r"(?:torch\.[\w.]+Error|(?:Runtime|OutOfMemory|Syntax|Indentation)Error): "
)
_TITLE = "Traceback (most recent call last)"
# torch and others log what they have caught in this way, with the logger's prefix on every line.
_MILD_LEVEL = re.compile(r"\b[IWV]\d{4} |(?i:warn|debug|retry)|\[(?:__\w+|INFO)\]")
_DIGITS_ALIKE = str.maketrans("123456789", "0" * 9)
_HARMLESS_NEXT = re.compile(
    r"Exception (?:ignored|in thread) |--- Logging error ---|Error in atexit"
)
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
_LAUNCHER_FILES = re.compile(
    r"distributed/(?:run|launch|launcher/api)\.py|accelerate/commands/|/bin/(?:torchrun|deepspeed)$"
    r"|distributed/elastic/(?:rendezvous|agent)/"
)
_WRAPPER = re.compile("|".join(wrapper for dialect in DIALECTS for wrapper in dialect.wrappers))
_FATAL_TITLES = WordFinder([title for dialect in DIALECTS for title in dialect.fatal_titles])
_RAY_TASK = re.compile(r"ray::\S+ \(pid=(\d{1,9})")
_OF_A_BACKEND = re.compile(r"\.Dist\w+Error: |RuntimeError: (?:\[|NCCL )")
_TITLE_WITHIN = 3  # lines
_ENTRY_FUNCTIONS = ("<module>", "_run_module_as_main", "_wrap", "_bootstrap")
_BY_CERTAINTY = (Doubt.NONE, Doubt.LOOKS_FATAL, Doubt.MAY_BE_CAUGHT)
_MOST_FOREIGN_LINES = 100
_MOST_MESSAGE_LINES = 5


@dataclass
class _Open:
    """Tracebacks of one origin that still lack their last line."""

    header: Line
    count: int = 1
    frames: list[Frame] = field(default_factory=list)
    foreign_lines: int = 0
    harmless: bool = False
    indented: bool = False
    titled_fatal: bool = False
    raised_on: int | None = None
    """The rank whose error `follows` passes on, as a CheckpointException does."""
    follows: Failure | None = None
    wraps: bool = False
    """It is the original of `follows`, as a DataLoader worker's is."""


class TracebackScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._open: dict[Origin, _Open] = {}
        self._latest: dict[Origin, Failure] = {}
        self._announced: dict[Origin, Line] = {}
        """The line that said what the origin's next traceback is."""
        self._message_lines_left: dict[Origin, int] = {}
        self._prefixes: dict[Origin, str] = {}
        self._groups = ExceptionGroups()
        self._may_be_wrapped: dict[Origin, Failure] = {}
        self._fatal_titles: dict[Origin, int] = {}
        self._continued: dict[Origin, Origin] = {}
        """The writer of a stream's lines, where a logger named the rank only on the title."""

    def feed(self, line: Line) -> bool:
        if _FATAL_TITLES.present(line.text):
            self._fatal_titles[line.origin] = line.number
        if (
            wrapped := self._may_be_wrapped.pop(line.origin.stream, None)
        ) and line.origin.rank is None:
            _join_wrapped(wrapped, line.text)
        line = self._without_unknown_prefix(self._groups.unboxed(line))
        header = _HEADER.match(line.text)
        line = self._with_its_writer(line, is_title=header is not None)
        text, origin = line.text, line.origin
        if header:
            self._begin(line, header)
        elif frame := _FRAME.match(text):
            return self._frame(line, frame)
        elif text.startswith(_CHAINS) or _HARMLESS_NEXT.match(text) or _SPAWNED.match(text):
            self._announced[origin] = line
        elif origin in self._open:
            return self._inside(line, self._open[origin])
        elif self._message_lines_left.get(origin):
            return self._continue_message(line)
        elif (line.from_hook or _TORCH_ERROR.match(text)) and (match := _exception(text, False)):
            self._finish(line, match, _Open(line))  # the rest was cut off, or comes later
        else:
            return False
        return True

    def _with_its_writer(self, line: Line, *, is_title: bool) -> Line:
        writer = self._continued.get(line.origin)
        if is_title and not (writer and writer in self._announced):
            self._continued.pop(line.origin, None)
            if line.origin.rank is not None and not line.from_hook:
                self._continued[line.origin.stream] = line.origin
            return line
        return line._replace(origin=writer) if writer else line

    def _without_unknown_prefix(self, line: Line) -> Line:
        """What stands before a traceback's title may be any tool's prefix for all of its lines."""
        before, title, _ = line.text.partition(_TITLE)
        if title and before and not _HEADER.match(line.text) and not _MILD_LEVEL.search(before):
            self._prefixes[line.origin] = before.translate(_DIGITS_ALIKE)
        prefix = self._prefixes.get(line.origin)
        if prefix and line.text[: len(prefix)].translate(_DIGITS_ALIKE) == prefix:
            return line._replace(text=line.text[len(prefix) :])
        return line

    def _begin(self, line: Line, header: re.Match[str]) -> None:
        self._message_lines_left.pop(line.origin, None)
        traceback = self._open.get(line.origin)
        if traceback and not header["summary"] and not traceback.foreign_lines:
            traceback.count += 1
            return
        traceback = self._open[line.origin] = _Open(line, indented=bool(header["summary"]))
        announced = self._announced.pop(line.origin, None)
        said = announced.text if announced else ""
        traceback.harmless = _HARMLESS_NEXT.match(said) is not None
        titled_at = self._fatal_titles.pop(line.origin, -_TITLE_WITHIN)
        traceback.titled_fatal = line.number - titled_at <= _TITLE_WITHIN
        if header["raised_on"]:
            traceback.follows = self._latest.get(line.origin)
            traceback.raised_on = int(header["raised_on"])
        elif header["original"] or said.startswith(_CHAINS):
            traceback.follows = self._latest.get(line.origin)
            traceback.wraps = bool(header["original"])
        elif (outer := self._latest.get(line.origin)) and _introduces(outer, line):
            traceback.follows, traceback.wraps = outer, True
        elif spawned := _SPAWNED.match(said):
            traceback.header = written_by(line, local_rank=int(spawned[1]))._replace(from_hook=True)
        elif header["summary"] and self._evidence.exits:
            traceback.header = self._evidence.exits[-1].line._replace(from_hook=True)
        elif header["summary"]:
            traceback.harmless = True  # the end of the summary of an earlier run

    def _frame(self, line: Line, match: re.Match[str]) -> bool:
        traceback = self._open.get(line.origin)
        has_lost_its_title = line.from_hook or line.number <= _TITLE_WITHIN  # as after `tail`
        if not traceback and has_lost_its_title and line.origin not in self._latest:
            traceback = self._open[line.origin] = _Open(line)
        if not traceback:
            return False
        file, number, function = match.group(1, 2, 3) if match["file"] else match.group(4, 5, 6)
        traceback.frames.append(Frame(file, int(number), function or "<module>"))
        del traceback.frames[1:-DEEPEST_STACK]
        traceback.foreign_lines = 0
        return True

    def _inside(self, line: Line, traceback: _Open) -> bool:
        text = line.text[2:] if traceback.indented else line.text
        text, copies = text.lstrip("^~"), 1  # another process's marks under its source line
        if traceback.count > 1:
            text, copies = unshuffled(text)
        if text.startswith((" ", "│", "╰")) or not text:
            return True
        expected = bool(traceback.frames) and not traceback.foreign_lines
        if match := _exception(text, expected):
            copies = min(copies, traceback.count)
            traceback.count -= copies
            if not traceback.count:
                del self._open[line.origin]
            for _ in range(copies):
                self._finish(line._replace(text=text), match, traceback)
            return True
        traceback.foreign_lines += 1
        if traceback.foreign_lines > _MOST_FOREIGN_LINES:
            del self._open[line.origin]
        return False

    def _finish(self, line: Line, match: re.Match[str], traceback: _Open) -> None:
        frames, header = traceback.frames, traceback.header
        failure = Failure(
            header if traceback.indented else header._replace(number=line.number),
            match["type"],
            match["message"] or "",
        )
        failure.frames, failure.quotes = frames[::-1], [line.quote()]
        if not header.from_hook:
            at_entry = bool(frames) and frames[0].function in _ENTRY_FUNCTIONS
            looks_fatal = at_entry or traceback.titled_fatal
            failure.doubt = Doubt.LOOKS_FATAL if looks_fatal else Doubt.MAY_BE_CAUGHT
        failure.is_wrapper = _WRAPPER.search(f"{failure.error_type}: {failure.message}") is not None
        if failure.is_wrapper and failure.doubt is Doubt.MAY_BE_CAUGHT:
            failure.doubt = Doubt.LOOKS_FATAL
        if traceback.raised_on is not None:
            self._relayed(failure, traceback.follows, traceback.raised_on)
            return
        if traceback.follows:
            _chain(traceback.follows, failure, traceback.wraps)
            self._expect_a_task(line, traceback.follows, failure.message)
            return
        self._latest[line.origin] = failure
        self._expect_a_task(line, failure, failure.message)
        from_launcher = any(_LAUNCHER_FILES.search(frame.file) for frame in frames[:4])
        failure.vague = from_launcher or failure.is_wrapper
        if from_launcher:
            self._evidence.launcher_nodes.add(line.origin.node)
        at_exit = bool(frames) and frames[0].function == "_run_finalizers"
        if not traceback.harmless and not at_exit:
            self._evidence.failures.append(failure)
            if _OF_A_BACKEND.search(line.text):
                self._may_be_wrapped[line.origin.stream] = failure
            # NCCL says only further down whether the fault is this rank's or its peer's.
            goes_on = not failure.vague and ("NCCL error" in failure.message or match[0][-1] == ":")
            self._message_lines_left[line.origin] = _MOST_MESSAGE_LINES * goes_on

    def _expect_a_task(self, line: Line, failure: Failure, message: str) -> None:
        """Ray names the task that failed, and its frames follow with no title."""
        if task := _RAY_TASK.search(message):
            if failure.line.origin.rank is None:
                failure.line = written_by(failure.line, pid=int(task[1]))
            self._open[line.origin] = _Open(line, follows=failure, wraps=True)

    def _relayed(self, failure: Failure, outer: Failure | None, rank: int) -> None:
        """Every rank raises the outer error, which holds the tracebacks of those that failed."""
        failure.line = written_by(failure.line, rank=rank)
        if outer:
            outer.relays = True
            failure.frames = (failure.frames + outer.frames)[:DEEPEST_STACK]
            failure.doubt = outer.doubt
        self._evidence.failures.append(failure)

    def _continue_message(self, line: Line) -> bool:
        self._message_lines_left[line.origin] -= 1
        if not line.text or line.text.startswith(("[", "Exception raised from")):
            del self._message_lines_left[line.origin]
            return False
        failure = self._latest[line.origin]
        failure.message = f"{failure.message}\n{line.text}".strip()[:LONGEST_MESSAGE]
        return line.from_hook


def _introduces(failure: Failure, title: Line) -> bool:
    """A message that ends in a colon may go on with a traceback, after an empty line."""
    return failure.message.endswith(":") and title.number == failure.quotes[-1].line + 2


def _join_wrapped(failure: Failure, rest: str) -> None:
    """A terminal may have put the words that make a rank a victim on a line of their own."""
    for joint in (" ", ""):
        joined = dataclasses.replace(failure, message=failure.message + joint + rest)
        if joined.is_of_a_victim and not failure.is_of_a_victim:
            failure.message = joined.message


def _exception(text: str, expected: bool) -> re.Match[str] | None:
    """Where other output may be mixed in, only a name that sounds like an exception is one."""
    match = _EXCEPTION.match(text)
    if match and match["type"] == "Error" and not expected:
        return None  # far more often a script's own print
    if match and (
        _TYPE_NAME.search(match["type"]) or (expected and _CUSTOM_TYPE.search(match["type"]))
    ):
        return match
    return None


def _chain(first: Failure, later: Failure, later_is_original: bool) -> None:
    """Makes one failure of both, in the place of the first."""
    first.doubt = min(first.doubt, later.doubt, key=_BY_CERTAINTY.index)
    if first.is_of_a_victim and not later_is_original:
        return  # whatever the handler then raised, this rank is a victim
    first.quotes = [first.quotes[0], *later.quotes]
    # A pool of processes raises its worker's error again, with none of the worker's frames.
    is_repeated = (first.error_type, first.message) == (later.error_type, later.message)
    if (later.is_wrapper or is_repeated) and not later_is_original:
        first.frames = (first.frames + later.frames)[:DEEPEST_STACK]
        return
    first.error_type, first.message = later.error_type, later.message
    first.vague = first.vague and not (first.is_wrapper and later_is_original)
    first.is_wrapper = later.is_wrapper
    first.frames = (later.frames + first.frames * later_is_original)[:DEEPEST_STACK]
