"""One pass over a log, which hands the lines near anything of interest to the scanners."""

import re

from rankscope.core.inputs.reading import Advance, InputFile
from rankscope_flight_recorder.readers.logs.evidence import Evidence, Scanner
from rankscope_flight_recorder.readers.logs.launchers import LauncherScanner
from rankscope_flight_recorder.readers.logs.lines import Line, messages, text_blocks
from rankscope_flight_recorder.readers.logs.marks import Marks
from rankscope_flight_recorder.readers.logs.native_errors import NativeErrorScanner
from rankscope_flight_recorder.readers.logs.prefixes import Origin
from rankscope_flight_recorder.readers.logs.sanitizers import (
    ComputeSanitizerScanner,
    HostSanitizerScanner,
    ResourceWarningScanner,
)
from rankscope_flight_recorder.readers.logs.stack_dumps import StackDumpScanner
from rankscope_flight_recorder.readers.logs.tracebacks import TracebackScanner
from rankscope_flight_recorder.readers.logs.watchdog import WatchdogScanner

_READ_AFTER_EVIDENCE = 50_000  # characters
_WORLD_SIZE = re.compile(
    r"(?<![\w-])(?<!parallel )(?i:world.size)\W{1,60}(\d{1,6})\b|MEMBER: \d+/(\d{1,6})\b"
    r"| nranks (\d{1,6}) "
)
_CLOCK = re.compile(r"(?:\[?E| *time +: \d{4}-)(\d\d?)-?(\d\d)[ _](\d\d):(\d\d):")
_FINISHED = re.compile(
    r"(?i)\b(?:finished|completed?|done)\W*$|training (?:is )?(?:finished|complete)"
)
_FINISH_WEIGHT = 5
_PROGRESS = re.compile(r"(?i)\b(?:step|epoch|iter(?:ation)?|batch|loss)s?\W{1,8}\d")
_BAR = re.compile(r"\d%\|[^|]{0,200}\| *(\d+/\d+) \[")


def scan(file: InputFile, advance: Advance = lambda count: None) -> Evidence:
    reader = _LineReader(Evidence(file.name))
    number, left_to_read = 1, _READ_AFTER_EVIDENCE
    for block in text_blocks(file, advance):
        position, marks = 0, Marks(block)
        while position < len(block):
            if left_to_read <= 0:
                # One line earlier, since a title there may name the rank of what follows.
                mark = marks.next_from(position)
                start = max(position, _previous_line(block, mark))
                number += block.count("\n", position, start)
                position, left_to_read = start, mark - start + 1
                if position == len(block):
                    left_to_read = 0
                    break
            end = block.find("\n", position) + 1 or len(block)
            used = [reader.read(line) for line in messages(file.name, number, block[position:end])]
            left_to_read = _READ_AFTER_EVIDENCE if any(used) else left_to_read - (end - position)
            number += block[end - 1] == "\n"
            position = end
    return reader.evidence


def _previous_line(block: str, position: int) -> int:
    if position == len(block):
        return position
    return block.rfind("\n", 0, max(block.rfind("\n", 0, position), 0)) + 1


class _LineReader:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._bars: dict[Origin, str] = {}
        self._scanners: list[Scanner] = [
            ComputeSanitizerScanner(evidence),
            WatchdogScanner(evidence),
            NativeErrorScanner(evidence),
            HostSanitizerScanner(evidence),
            LauncherScanner(evidence),
            ResourceWarningScanner(evidence),
            StackDumpScanner(evidence),
            TracebackScanner(evidence),
        ]

    def read(self, line: Line) -> bool:
        evidence, text = self.evidence, line.text
        evidence.origins.add(line.origin)
        if clock := _CLOCK.match(text):
            month, day, hour, minute = map(int, clock.groups())
            evidence.clock = ((month * 31 + day) * 24 + hour) * 60 + minute
        for scanner in self._scanners:
            if scanner.feed(line):
                return True
        if world := _WORLD_SIZE.search(text):
            evidence.world_size = max(evidence.world_size, int(world[1] or world[2] or world[3]))
        elif evidence.failures or evidence.stack_dumps:
            lines = evidence.progress_lines.setdefault(line.origin.stream, [])
            lines += [line.number] * self._progress(line)
        return "ProcessGroupNCCL" in text or "WorkNCCL" in text

    def _progress(self, line: Line) -> int:
        """How strongly the line shows that the job goes on."""
        if bar := _BAR.search(line.text):
            # tqdm draws its last state again as the process dies.
            before = self._bars.get(line.origin.stream, bar[1])
            self._bars[line.origin.stream] = bar[1]
            return before != bar[1]
        if _FINISHED.search(line.text):
            return _FINISH_WEIGHT
        return _PROGRESS.search(line.text) is not None
