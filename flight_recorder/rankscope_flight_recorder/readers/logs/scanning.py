"""One pass over a log, which hands the lines near anything of interest to the scanners."""

import itertools
import re
from collections import deque
from collections.abc import Iterator

from rankscope.core.inputs.reading import Advance, InputFile
from rankscope_flight_recorder.readers.logs.dialects.rules import Says
from rankscope_flight_recorder.readers.logs.evidence import Evidence, Scanner
from rankscope_flight_recorder.readers.logs.last_lines import FINISH, telling_lines
from rankscope_flight_recorder.readers.logs.launchers import LauncherScanner, begins_a_banner
from rankscope_flight_recorder.readers.logs.lines import (
    WHOLE_FILE,
    Line,
    Part,
    messages,
    text_blocks,
)
from rankscope_flight_recorder.readers.logs.marks import MARKS
from rankscope_flight_recorder.readers.logs.nan_streaks import NanTracker
from rankscope_flight_recorder.readers.logs.native_errors import NativeErrorScanner
from rankscope_flight_recorder.readers.logs.prefixes import Origin
from rankscope_flight_recorder.readers.logs.progress import BAR, PROGRESS, pace_of
from rankscope_flight_recorder.readers.logs.sanitizers import (
    ComputeSanitizerScanner,
    HostSanitizerScanner,
    ResourceWarningScanner,
)
from rankscope_flight_recorder.readers.logs.stack_dumps import StackDumpScanner
from rankscope_flight_recorder.readers.logs.stamps import stamp_of
from rankscope_flight_recorder.readers.logs.tracebacks import TracebackScanner
from rankscope_flight_recorder.readers.logs.watchdog import WatchdogScanner

_READ_AFTER_EVIDENCE = 50_000  # characters
_READ_AFTER_A_BANNER = 2000
_LOOK_BACK = 64_000
_WORLD_SIZE = re.compile(
    r"(?<![\w-])(?<!parallel )(?i:world.size)\W{1,60}(\d{1,6})\b|MEMBER: \d+/(\d{1,6})\b"
    r"| nranks (\d{1,6}) "
)
_CLOCK = re.compile(r"(?:\[?E| *time +: \d{4}-)(\d\d?)-?(\d\d)[ _](\d\d):(\d\d):")
_FINISH_WEIGHT = 2  # scripts echo such a line after a crash too, so it clears only a mild doubt
_STEPS_KEPT = 8
_LINES_KEPT = 200
_LINES_SEARCHED_FOR_A_STEP = 100


def scan(
    file: InputFile, advance: Advance = lambda count: None, part: Part = WHOLE_FILE
) -> Evidence:
    reader, nans = _LineReader(Evidence(file.name)), NanTracker(file.name)
    for first_line, block in text_blocks(file, advance, part):
        reader.read_block(block, first_line)
        nans.feed(block, first_line)
    reader.finish()
    reader.evidence.nan = nans.streak()
    return reader.evidence


class _LineReader:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._earlier_text, self._block, self._position, self._number = "", "", 0, 1
        self._left_to_read = _READ_AFTER_EVIDENCE
        self._just_read: deque[Line] = deque(maxlen=_LINES_KEPT)
        self._has_news = False
        self._steps_wanted = 0
        self._last_step = ""
        self._events_seen = 0
        self._bars: dict[Origin, str] = {}
        self._tracebacks = TracebackScanner(evidence)
        self._scanners: list[Scanner] = [
            ComputeSanitizerScanner(evidence),
            WatchdogScanner(evidence),
            NativeErrorScanner(evidence),
            HostSanitizerScanner(evidence),
            LauncherScanner(evidence, self._served),
            ResourceWarningScanner(evidence),
            StackDumpScanner(evidence),
            self._tracebacks,
        ]

    def read_block(self, block: str, first_line: int) -> None:
        self._earlier_text = (self._earlier_text + self._block[-_LOOK_BACK:])[-_LOOK_BACK:]
        self._block, self._position, self._number = block, 0, first_line
        while self._position < len(block):
            if self._left_to_read <= 0 and not self._skip_to_a_mark():
                break
            end = block.find("\n", self._position) + 1 or len(block)
            self._left_to_read -= end - self._position
            lines = list(messages(self.evidence.file, self._number, block[self._position : end]))
            for line in lines:
                if self._read(line):
                    self._has_news = True
                    self._left_to_read, self._steps_wanted = _READ_AFTER_EVIDENCE, _STEPS_KEPT
                elif begins_a_banner(line.text):
                    self._left_to_read = max(self._left_to_read, _READ_AFTER_A_BANNER)
            self._just_read.extend(lines)
            self._number += block[end - 1] == "\n"
            self._position = end

    def _skip_to_a_mark(self) -> bool:
        block = self._block
        mark = start = MARKS.first_from(block, self._position)
        if mark < len(block):
            # One line earlier, since a title there may name the rank of what follows.
            previous_line = block.rfind("\n", 0, max(block.rfind("\n", 0, mark), 0)) + 1
            start = max(self._position, previous_line)
            self._left_to_read = mark - start + 1
        if start > self._position:
            self._just_read.clear()
        self._number += block.count("\n", self._position, start)
        self._position = start
        return mark < len(block)

    def finish(self) -> None:
        evidence = self.evidence
        if evidence.works or any(failure.line.from_hook for failure in evidence.failures):
            return  # the last lines matter only where nothing else tells the end
        evidence.last_lines = telling_lines(self._lines_before())
        recent = itertools.islice(self._lines_before(), _LINES_SEARCHED_FOR_A_STEP)
        evidence.last_step = next((line for line in recent if PROGRESS.search(line.text)), None)
        if evidence.last_step and not evidence.events_that_say(Says.TIME_LIMIT):
            evidence.pace = pace_of(self._lines_before())  # the limit may be in another file

    def _lines_before(self) -> Iterator[Line]:
        """The lines before the present one, the newest first, whether or not they were read."""
        yield from reversed(self._just_read)
        unread_before = self._just_read[0].number if self._just_read else self._number + 1
        text = self._block[max(self._position - _LOOK_BACK, 0) : self._position]
        text = (self._earlier_text + text)[-_LOOK_BACK:]
        number, end = self._number, len(text)
        while end > 0:
            start = text.rfind("\n", 0, end) + 1
            if start < end and number < unread_before:
                yield from reversed(list(messages(self.evidence.file, number, text[start:end])))
            number, end = number - 1, start - 1

    def _read(self, line: Line) -> bool:
        """Whether the lines that follow are worth reading."""
        evidence, text = self.evidence, line.text
        evidence.origins.add(line.origin)
        # Most lines of a large job's failure are the frames that each rank's hook prints.
        if line.from_hook and text.startswith("  ") and not MARKS.present(text):
            return self._tracebacks.feed(line)
        # Until something happens, a line of progress tells only who wrote it.
        if not self._has_news and PROGRESS.search(text) and not MARKS.present(text):
            return False
        if clock := _CLOCK.match(text):
            month, day, hour, minute = map(int, clock.groups())
            evidence.clock = ((month * 31 + day) * 24 + hour) * 60 + minute
        had_exits = bool(evidence.exits)
        is_taken = self._is_taken(line)
        if evidence.exits and not had_exits:
            first = evidence.exits[0].line.number
            earlier = (before for before in self._lines_before() if before.number < first)
            evidence.lines_before_exit = telling_lines(earlier)
        if len(evidence.events) > self._events_seen:
            return self._new_event(line) or is_taken
        if is_taken:
            return True
        if world := _WORLD_SIZE.search(text):
            evidence.world_size = max(evidence.world_size, int(world[1] or world[2] or world[3]))
        elif self._steps_wanted or evidence.failures or evidence.stack_dumps:
            self._note_progress(line)
        return "ProcessGroupNCCL" in text or "WorkNCCL" in text

    def _is_taken(self, line: Line) -> bool:
        for scanner in self._scanners:  # noqa: SIM110 (any() is slower)
            if scanner.feed(line):
                return True
        return False

    def _new_event(self, line: Line) -> bool:
        self._events_seen = len(self.evidence.events)
        says = self.evidence.events[-1].rule.says
        if says is Says.TIME_LIMIT and not self.evidence.pace:
            self.evidence.pace = pace_of(self._lines_before(), stamp_of(line.start))
        if says is Says.FINISHED:
            self._add_progress(line, _FINISH_WEIGHT)
        return says is Says.FINISHED

    def _note_progress(self, line: Line) -> None:
        if line.text.startswith("wandb:"):
            return  # its closing summary repeats the last step, under many names
        if bar := BAR.search(line.text):
            # tqdm draws its last state again as the process dies.
            before = self._bars.get(line.origin.stream, bar[1])
            self._bars[line.origin.stream] = bar[1]
            if before != bar[1]:
                self._add_progress(line, 1, step=bar[1])
        elif FINISH.search(line.text):
            self._add_progress(line, _FINISH_WEIGHT)
        elif counters := PROGRESS.findall(line.text):
            # Each rank may print its own loss for one step.
            steps = [counter for counter in counters if not counter.lower().startswith("loss")]
            self._add_progress(line, 1, step=" ".join(steps or counters))

    def _served(self, line: Line) -> None:
        if self._steps_wanted:
            self._add_progress(line, 1, step=str(line.number))

    def _add_progress(self, line: Line, weight: int, step: str = "") -> None:
        self.evidence.progress_lines.setdefault(line.origin.stream, []).extend(
            [line.number] * weight
        )
        if step and step != self._last_step and self._steps_wanted:
            self._last_step = step
            self._steps_wanted -= 1
            self.evidence.steps.append(line)
