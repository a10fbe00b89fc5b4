"""The reports of AddressSanitizer, LeakSanitizer and compute-sanitizer, and ResourceWarning."""

import re

from rankscope.core.model.frames import Frame
from rankscope.core.model.kernel_names import readable
from rankscope_flight_recorder.readers.logs.evidence import Evidence, Failure, Report, add_frame
from rankscope_flight_recorder.readers.logs.facts import GROUP_LEFT_OPEN
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_N = r"\d{1,9}"
_HOST_ERROR = re.compile(
    rf"==({_N})== ?ERROR: (\w+Sanitizer): (.*?)(?: on (?:unknown )?(?:address|0x).*)?$"
)
_ACCESS = re.compile(r"(READ|WRITE) of size (\d+) ")
_LEAK = re.compile(r"(Direct|Indirect) leak of (\d{1,18}) byte")
_HOST_FRAME = re.compile(
    rf" +#\d+ 0x\w+ +(?:in (?P<function>.*?) )?"
    r"(?:\((?P<module>[^()]*?)(?:\+0x\w+)?\)(?: \(BuildId: \w+\))?"
    rf"|(?P<file>[^\s:]+)(?::(?P<line>{_N})(?::\d+)?)?)$"
)

_BAR = "========= "
_DEVICE_ERROR = re.compile(
    r"Invalid (?:__\w+__|PC|[a-z]).*|(?:Misaligned|Out-of-range|Illegal instruction|Barrier error"
    r"|Stack overflow|Hardware exception|Malloc/Free error|Uninitialized __).*"
)
_DEVICE_RACE = re.compile(r"(?:Error|ERROR): (?:Race reported|Potential \w+ hazard)")
_DEVICE_LEAK = re.compile(r"Leaked ([\d,]{1,24}) bytes")
_KERNEL = re.compile(
    r" +at (?:0x\w+ in (?:(?P<old_file>\S+?):(?P<old_line>\d{1,9}):)?)?(?P<kernel>.*?)"
    rf"(?:\+0x\w+)?(?: in (?P<file>\S+):(?P<line>{_N}))?$"
)
_LAUNCH_FRAME = re.compile(rf" +Host Frame: ?(.*?)(?: \[0x\w+\])?(?: in (\S+?)(?::({_N}))?)?$")
_DETAIL = re.compile(r" +(?:Address|Access (?:to|at)|and is) ")

_RESOURCE = re.compile(
    rf"(?P<file>\S+?):(?P<line>{_N}): ResourceWarning: (?P<what>.*)"
    r"|ResourceWarning: (?P<bare>unclosed .*)"
)
_RESOURCE_KIND = re.compile(
    r"unclosed (?:<(?:\w+\.)*)?(\w+(?: loop)?)|(Implicitly cleaning up)|(subprocess)"
)
_ALLOCATED_AT = re.compile(rf' +File "(.+)", lineno ({_N})')
_GROUP_LEFT_OPEN = re.compile(rf"{re.escape(GROUP_LEFT_OPEN)}|process group has NOT been destroyed")


class HostSanitizerScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._pids: dict[Origin, int] = {}
        self._open: dict[Origin, Failure | Report] = {}

    def feed(self, line: Line) -> bool:
        current = self._open.get(line.origin)
        if error := _HOST_ERROR.search(line.text) if "Sanitizer" in line.text else None:
            self._pids[line.origin] = int(error[1])
            if error[2] != "LeakSanitizer":
                failure = Failure(self._of_process(line), error[2], error[3], quotes=[line.quote()])
                self._evidence.failures.append(failure)
                self._open[line.origin] = failure
        elif leak := _LEAK.match(line.text):
            report = Report(self._of_process(line), "leak", leak[1].lower(), size=int(leak[2]))
            self._evidence.reports.append(report)
            self._open[line.origin] = report
        elif current and (frame := _HOST_FRAME.match(line.text)):
            place, number = frame["file"] or frame["module"], int(frame["line"] or 0)
            add_frame(current.frames, Frame(place, number, frame["function"] or "??", native=True))
        elif isinstance(current, Failure) and (access := _ACCESS.match(line.text)):
            current.message += f" in a {access[1].lower()} of {access[2]} bytes"
            current.quotes.append(line.quote())
        else:
            if current and current.frames:
                del self._open[line.origin]
            return False
        return True

    def _of_process(self, line: Line) -> Line:
        return line._replace(origin=line.origin._replace(pid=self._pids.get(line.origin)))


class ComputeSanitizerScanner:
    """It prints the same error once for each GPU thread."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._open: dict[Origin, Failure | None] = {}
        self._known: dict[tuple[Origin, str], Failure] = {}

    def feed(self, line: Line) -> bool:
        if not line.text.startswith(_BAR):
            return False
        line = line._replace(text=line.text[len(_BAR) :])
        if line.text.startswith(" "):
            if failure := self._open.get(line.origin):
                self._detail(line, failure)
            return True
        self._open[line.origin] = None
        if error := _DEVICE_ERROR.match(line.text):
            failure = Failure(line, "compute-sanitizer", error[0], quotes=[line.quote()])
            failure.in_kernel = True
            self._open[line.origin] = failure
            self._evidence.failures.append(failure)
        elif _DEVICE_RACE.match(line.text):
            self._evidence.reports.append(Report(line, "race", "shared memory"))
        elif leak := _DEVICE_LEAK.match(line.text):
            size = int(leak[1].replace(",", "") or 0)
            self._evidence.reports.append(Report(line, "leak", "device", size=size))
        return True

    def _detail(self, line: Line, failure: Failure) -> None:
        if not failure.frames and (at := _KERNEL.match(line.text)):
            file, number = at["file"] or at["old_file"] or "", at["line"] or at["old_line"] or 0
            frame = Frame(file, int(number), readable(at["kernel"]), native=True)
            failure.frames.append(frame)
            failure.message += f" at {frame}"
            first = self._known.setdefault((line.origin, failure.message), failure)
            if first is not failure and self._evidence.failures[-1] is failure:
                first.repeats += 1
                self._open[line.origin] = None
                self._evidence.failures.pop()
        elif host := _LAUNCH_FRAME.match(line.text):
            file = host[2] or ""
            frame = Frame(file, int(host[3] or 0), host[1], native=not file.endswith(".py"))
            add_frame(failure.frames, frame)
        elif _DETAIL.match(line.text) and len(failure.quotes) < 3:
            failure.quotes.append(line.quote())


class ResourceWarningScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._known: dict[object, Report] = {}
        self._latest: dict[Origin, Report | None] = {}

    def feed(self, line: Line) -> bool:
        if "ResourceWarning: " in line.text and (warning := _RESOURCE.match(line.text)):
            self._warning(line, warning)
        elif _GROUP_LEFT_OPEN.search(line.text):
            self._evidence.reports.append(Report(line, "hint", GROUP_LEFT_OPEN))
        elif (report := self._latest.get(line.origin)) and (at := _ALLOCATED_AT.match(line.text)):
            # With tracemalloc, the line that opened it follows; the warning's is where it was lost.
            report.frames = [Frame(at[1], int(at[2]), ""), *report.frames[:50]]
        else:
            return False
        return True

    def _warning(self, line: Line, warning: re.Match[str]) -> None:
        kind = _RESOURCE_KIND.match(warning["what"] or warning["bare"] or "")
        subject = "resource" if not kind else kind[1] or kind[3] or "temporary directory"
        key = line.origin, subject, warning["file"], warning["line"]
        self._latest[line.origin] = None
        if key in self._known:
            self._known[key].repeats += 1
            return
        frames = [Frame(warning["file"], int(warning["line"]), "")] if warning["file"] else []
        report = Report(line, "resource_leak", subject, frames)
        self._known[key] = self._latest[line.origin] = report
        self._evidence.reports.append(report)
