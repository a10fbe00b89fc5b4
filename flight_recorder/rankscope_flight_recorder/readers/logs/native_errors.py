"""Failures in C++ and on the GPU: uncaught exceptions, aborts and device-side asserts."""

import re

from rankscope.core.model.frames import Frame
from rankscope.core.model.kernel_names import readable
from rankscope.core.model.signals import SIGABRT
from rankscope.core.text import counted
from rankscope_flight_recorder.readers.logs.evidence import Evidence, Failure, add_frame
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_WATCHDOG_ENDS = re.compile(
    r"watchdog thread terminated with exception: (.*)"
    r"|(ProcessGroupNCCL's watchdog got stuck.{0,99}|Heartbeat monitor timed out.*)"
    r"|(Terminating the process after attempting to dump debug info.*)"
)
# A progress bar leaves its line open.
_TERMINATE = re.compile(
    r"(?:.*?\d%\|.*?\] *)?terminate called (?:after throwing an instance of '(.*?)'|without an act)"
)
_WHAT = re.compile(r" {0,4}what\(\): +(.*)")
_FRAME = re.compile(
    r"frame #\d+: (?P<symbol>.*?)(?: \+ 0x\w+)? \((?:0x\w+ in )?(?P<library>[^()]*)\)$"
    r"|#\d+ (?P<function>.*) from (?P<file>\S*):(?P<line>\d{1,18})$"
)
_DEVICE_ASSERT = re.compile(
    r"(?P<file>[^\s:]{1,300}):(?P<line>\d{1,9}): (?P<kernel>.{1,600}?): "
    r"(?:block: \[[\d,]+\], thread: \[[\d,]+\] A|Device-side a)ssertion "
    r"`(?P<condition>.*?)[`'] failed"
)
_AMD_FAULT = re.compile(r"Memory access fault by GPU node-\d+|aborting with error : HSA_STATUS_\w+")


class NativeErrorScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._asserts: dict[tuple[Origin, str], Failure] = {}
        self._terminating: dict[Origin, Failure] = {}
        self._from_watchdog: dict[Origin, Failure] = {}
        self._collecting: dict[Origin, tuple[Failure, Line] | None] = {}
        """The failure whose C++ frames come next on a stream, and the line that announced them."""

    def feed(self, line: Line) -> bool:
        text = line.text
        if text.startswith(("frame #", "#")) and line.origin.stream in self._collecting:
            return self._frame(line)
        if text.startswith(("Exception raised from ", "C++ CapturedTraceback:")):
            self._begin_frames(line)
        elif "ssertion `" in text and (match := _DEVICE_ASSERT.search(text)):
            self._device_assert(line, match)
        elif match := _WATCHDOG_ENDS.search(text):
            self._watchdog_ends(line, match)
        elif "terminate called" in text and (match := _TERMINATE.match(text)):
            failure = Failure(line, match[1] or "std::terminate", signal=SIGABRT)
            self._terminating[line.origin.stream] = failure
            # It only repeats what the watchdog has just logged, there with the rank.
            if line.origin.stream not in self._from_watchdog:
                self._evidence.failures.append(failure)
            if what := _WHAT.search(text):  # pasted with its newline lost
                self._what(line, what[1])
        elif match := _WHAT.match(text):
            self._what(line, match[1])
        elif match := _AMD_FAULT.search(text):
            message = text[match.start() :]
            self._evidence.failures.append(Failure(line, "GPU fault", message, in_kernel=True))
        else:
            if text and line.origin.stream in self._collecting and not text.startswith("<omit"):
                del self._collecting[line.origin.stream]
            return False
        return True

    def _watchdog_ends(self, line: Line, match: re.Match[str]) -> None:
        message = match[1] or match[2] or match[3] or ""
        failure = Failure(line, "DistBackendError", message, SIGABRT)
        failure.of_watchdog = match[1] is None or "Watchdog caught" in message
        if what := _WHAT.match(line.text):
            self._what(line, what[1])
            unnamed = self._terminating.pop(line.origin.stream, None)
            if unnamed:
                unnamed.message, unnamed.of_watchdog = message, failure.of_watchdog
            return
        self._from_watchdog[line.origin.stream] = failure
        self._evidence.failures.append(failure)

    def _what(self, line: Line, message: str) -> None:
        failure = self._terminating.get(line.origin.stream)
        if not failure or failure.message:
            failure = self._terminating[line.origin.stream] = Failure(line, signal=SIGABRT)
            if line.origin.stream not in self._from_watchdog:
                self._evidence.failures.append(failure)
        failure.message, failure.quotes = message, [line.quote()]
        failure.of_watchdog = "Watchdog caught" in message

    def _device_assert(self, line: Line, match: re.Match[str]) -> None:
        kernel = readable(match["kernel"])
        frame = Frame(match["file"], int(match["line"]), kernel, native=True)
        message = f"device-side assert `{match['condition']}` failed at {frame}"
        if failure := self._asserts.get((line.origin, message)):
            failure.repeats += 1
            return
        line = line._replace(text=line.text[match.start() :])  # it often follows a progress bar
        failure = Failure(line, "CUDA error", message, frames=[frame], in_kernel=True)
        self._asserts[line.origin, message] = failure
        self._evidence.failures.append(failure)

    def _begin_frames(self, line: Line) -> None:
        stream = line.origin.stream
        if line.text.startswith("C++") and stream in self._collecting:
            return
        failure = self._evidence.failures[-1] if self._evidence.failures else None
        # Warnings have such frames too, so only a failure a few lines above is theirs.
        if failure and failure.line.origin.stream == stream and not failure.native_frames:
            is_near = line.number - failure.line.number <= 8
            self._collecting[stream] = (failure, line) if is_near else None
        else:
            self._collecting[stream] = None

    def _frame(self, line: Line) -> bool:
        match, owner = _FRAME.match(line.text), self._collecting[line.origin.stream]
        if match and owner:
            failure, announcement = owner
            place, function = (
                match["library"] or match["file"] or "",
                match["symbol"] or match["function"],
            )
            number = 0 if ".so" in place else int(match["line"] or 0)
            add_frame(failure.native_frames, Frame(place, number, function or "??", native=True))
            folded = f"{counted(len(failure.native_frames), 'C++ frame')} folded"
            failure.folded = announcement.quote(folded)
        return match is not None
