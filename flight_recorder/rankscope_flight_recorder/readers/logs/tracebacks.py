"""Python tracebacks, also where the lines of several processes are mixed."""

import re
from dataclasses import dataclass, field

from rankscope.core.model.frames import Frame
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

_HEADER = re.compile(
    r"(?P<summary> *traceback +: )?(?P<original>Original )?"
    r"[╭─ ]*Traceback \(most recent call last\)"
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
)
_LAUNCHER_ERRORS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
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

    def feed(self, line: Line) -> bool:
        line = self._without_unknown_prefix(self._groups.unboxed(line))
        text, origin = line.text, line.origin
        if header := _HEADER.match(text):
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
        if header["original"] or said.startswith(_CHAINS):
            traceback.follows = self._latest.get(line.origin)
            traceback.wraps = bool(header["original"])
        elif spawned := _SPAWNED.match(said):
            traceback.header = written_by(line, local_rank=int(spawned[1]))._replace(from_hook=True)
        elif header["summary"] and self._evidence.exits:
            traceback.header = self._evidence.exits[-1].line._replace(from_hook=True)

    def _frame(self, line: Line, match: re.Match[str]) -> bool:
        traceback = self._open.get(line.origin)
        if not traceback and line.from_hook and line.origin not in self._latest:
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
        if text.startswith((" ", "│", "╰")) or not text:
            return True
        expected = bool(traceback.frames) and not traceback.foreign_lines
        if match := _exception(text, expected):
            traceback.count -= 1
            if not traceback.count:
                del self._open[line.origin]
            self._finish(line, match, traceback)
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
            failure.doubt = Doubt.LOOKS_FATAL if at_entry else Doubt.MAY_BE_CAUGHT
        if traceback.follows:
            _chain(traceback.follows, failure, traceback.wraps)
            return
        self._latest[line.origin] = failure
        if failure.error_type.endswith("RayTaskError"):  # the task's frames follow with no title
            self._open[line.origin] = _Open(line, follows=failure, wraps=True)
        from_launcher = any(_LAUNCHER_FILES.search(frame.file) for frame in frames[:4])
        failure.vague = from_launcher or failure.error_type.endswith(_LAUNCHER_ERRORS)
        at_exit = bool(frames) and frames[0].function == "_run_finalizers"
        if not traceback.harmless and not at_exit:
            self._evidence.failures.append(failure)
            # NCCL says only further down whether the fault is this rank's or its peer's.
            goes_on = not failure.vague and ("NCCL error" in failure.message or match[0][-1] == ":")
            self._message_lines_left[line.origin] = _MOST_MESSAGE_LINES * goes_on

    def _continue_message(self, line: Line) -> bool:
        self._message_lines_left[line.origin] -= 1
        if not line.text or line.text.startswith(("[", "Exception raised from")):
            del self._message_lines_left[line.origin]
            return False
        failure = self._latest[line.origin]
        failure.message = f"{failure.message}\n{line.text}".strip()[:LONGEST_MESSAGE]
        return line.from_hook


def _exception(text: str, expected: bool) -> re.Match[str] | None:
    """Where other output may be mixed in, only a name that sounds like an exception is one."""
    match = _EXCEPTION.match(text)
    if match and (
        _TYPE_NAME.search(match["type"]) or (expected and _CUSTOM_TYPE.search(match["type"]))
    ):
        return match
    return None


def _chain(first: Failure, later: Failure, later_is_original: bool) -> None:
    """Makes one failure of both, in the place of the first."""
    first.doubt = min(first.doubt, later.doubt, key=_BY_CERTAINTY.index)
    if first.is_of_a_victim:
        return  # whatever the handler then raised, this rank is a victim
    first.error_type, first.message = later.error_type, later.message
    first.quotes = [first.quotes[0], *later.quotes]
    first.frames = (later.frames + first.frames * later_is_original)[:DEEPEST_STACK]
