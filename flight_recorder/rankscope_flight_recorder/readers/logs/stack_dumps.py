"""The stacks that faulthandler, py-spy, gdb and lldb print."""

import re
import sys

from rankscope.core.model.frames import Frame
from rankscope.core.model.signals import SIGABRT, SIGINT, SIGTERM, signal_named
from rankscope_flight_recorder.readers.logs.evidence import (
    Doubt,
    Evidence,
    Failure,
    StackDump,
    Thread,
    add_frame,
)
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_N = r"\d{1,9}"
_FATAL = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.*)")
_FAULT_TIMEOUT = re.compile(r"Timeout \(\d+:\d\d:\d\d[.\d]*\)!")
_FAULT_THREAD = re.compile(
    r"(?:(Current thread|Thread) 0x([0-9a-f]{1,16})(?: \[(.*)\])?|Stack) \(most recent call first\)"
)
_FAULT_FRAME = re.compile(rf'\s*File "(.+)", line ({_N}|\?+) in (.*)')

_SPY_PROCESS = re.compile(rf"Process ({_N}): (.*)")
_SPY_THREAD = re.compile(r'Thread (0x[0-9A-Fa-f]{1,16}|\d{1,19}) \([a-z+]+\)(?:: "(.*)")?$')
_SPY_FRAME = re.compile(rf" {{2,4}}(\S.*) \(([^()]*?)(?::({_N}))?\)$")

_DEBUGGED = re.compile(
    rf"(?:gdb|lldb) (?:.* )?(?:-p|--pid|attach)[ =]({_N})|Attaching to .*process ({_N})"
    rf"|^Process ({_N}) stopped"
)
_GDB_THREAD = re.compile(
    rf'Thread ({_N}) \((?:Thread 0x\w+ \()?(?:LWP|process) ({_N})\)?(?: "(.*)")?'
)
_GDB_FRAME = re.compile(r"#(\d+) +(?:0x[0-9a-f]+ in )?(\S.*)")
_GDB_PLACE = re.compile(rf" (?:from (\S+)|at (\S+):({_N}))$")
_GDB_SIGNAL = re.compile(r"(?:received|Program terminated with) signal (SIG\w+), ")
_LLDB_THREAD = re.compile(
    rf"[* ] thread #({_N})(?:.*?name = '(.*?)')?(?:.*stop reason = (?:signal )?(.*))?"
)
_LLDB_FRAME = re.compile(
    rf" +(?:\* )?frame #\d+: 0x\w+ ([^`]*)`([^(+]*)(?:.* at (\S+?):({_N})(?::\d+)?$)?"
)

_RANK_TITLE = re.compile(r"[\W_]{0,80}(?i:(local.)?rank)[ _=:]*(\d{1,6})\b[^.]{0,60}$")
_RANK_ARGUMENT = re.compile(r"(?:--|\b)(?i:(local.)?rank)[ =](\d{1,6})\b")
_MANY_NODES = re.compile(r"--nnodes[ =](?!1\b)|--node.rank[ =](?!0\b)")


class StackDumpScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._dumps: dict[Origin, StackDump] = {}
        self._crashes: dict[Origin, Failure] = {}
        """Crashes whose stack is still to come."""
        self._frames: dict[Origin, list[Frame]] = {}
        """Where the frames of each origin's present thread go."""
        self._titles: dict[Origin, tuple[Line, re.Match[str]]] = {}

    def feed(self, line: Line) -> bool:
        frames = self._frames.get(line.origin)
        if frames is not None and _add_frame(line.text, frames):
            return True
        if self._faulthandler(line) or self._py_spy(line) or self._debugger(line):
            return True
        if title := _RANK_TITLE.match(line.text):
            self._titles[line.origin] = line, title
        if frames and not line.text.startswith("    "):
            del self._frames[line.origin]
        return False

    def _faulthandler(self, line: Line) -> bool:
        if fatal := _FATAL.match(line.text):
            signal = signal_named(fatal[1])
            self._crash(line, signal or SIGABRT, "" if signal else fatal[1])
        elif _FAULT_TIMEOUT.match(line.text):
            self._begin(line).doubt = Doubt.MAY_BE_CAUGHT
        elif thread := _FAULT_THREAD.match(line.text):
            crash = self._crashes.get(line.origin)
            if crash:
                # Without a current thread the last one, which is the main thread, tells the most.
                crash.frames = self._frames[line.origin] = []
                if thread[1] == "Current thread":
                    self._crashes[line.origin] = Failure(line)  # takes the other threads' frames
            else:
                self._thread(line, int(thread[2] or "0", 16), thread[3] or "", Doubt.MAY_BE_CAUGHT)
        else:
            return False
        return True

    def _py_spy(self, line: Line) -> bool:
        if process := _SPY_PROCESS.match(line.text):
            argument = None if _MANY_NODES.search(process[2]) else _RANK_ARGUMENT.search(process[2])
            self._begin(line, int(process[1]), argument)
        elif thread := _SPY_THREAD.match(line.text):
            self._thread(line, int(thread[1], 16 if "x" in thread[1] else 10), thread[2] or "")
        else:
            return False
        return True

    def _debugger(self, line: Line) -> bool:
        text = line.text
        if debugged := _DEBUGGED.search(text):
            self._begin(line, int(debugged[1] or debugged[2] or debugged[3]))
        elif (received := _GDB_SIGNAL.search(text)) and (signal := _fatal(received[1])):
            self._frames[line.origin] = self._crash(line, signal, "").frames
        elif thread := _GDB_THREAD.match(text):
            self._gdb_thread(line, thread)
        elif thread := _LLDB_THREAD.match(text):
            if signal := _fatal(thread[3] or ""):
                self._frames[line.origin] = self._crash(line, signal, "").frames
            else:
                self._thread(line, int(thread[1]), thread[2] or "")
        elif text.startswith("#0  ") and line.origin not in self._frames:
            self._thread(line, 1, "")  # a plain `bt`
            _add_frame(text, self._frames[line.origin])
        else:
            return False
        return True

    def _gdb_thread(self, line: Line, thread: re.Match[str]) -> None:
        dump = self._dumps.get(line.origin)
        # gdb lists thread 1 last. It is the main thread, whose id is the process's.
        if dump and dump.line.origin.pid in dump.threads:
            del self._dumps[line.origin]
        self._thread(line, int(thread[2]), thread[3] or "")
        if thread[1] == "1" and (dump := self._dumps.get(line.origin)):
            dump.line = dump.line._replace(origin=dump.line.origin._replace(pid=int(thread[2])))

    def _begin(
        self, line: Line, pid: int | None = None, named: re.Match[str] | None = None
    ) -> StackDump:
        title_line, title = self._titles.pop(line.origin, (line, None))
        named = named or (title if pid and line.number - title_line.number <= 2 else None)
        earlier = self._dumps.get(line.origin)
        if earlier and not earlier.threads and not named and pid == earlier.line.origin.pid:
            return earlier
        origin = line.origin._replace(pid=pid or line.origin.pid)
        if named:
            number = int(named[2])
            origin = (
                origin._replace(local_rank=number) if named[1] else origin._replace(rank=number)
            )
        dump = self._dumps[line.origin] = StackDump(line._replace(origin=origin))
        self._evidence.stack_dumps.append(dump)
        self._crashes.pop(line.origin, None)
        self._frames.pop(line.origin, None)
        return dump

    def _thread(self, line: Line, number: int, name: str, doubt: Doubt = Doubt.NONE) -> None:
        dump = self._dumps.get(line.origin)
        crashed = self._crashes.get(line.origin)
        if crashed:
            self._frames[line.origin] = [] if crashed.frames else crashed.frames
            return
        if not dump or number in dump.threads:
            dump = self._begin(line)
            dump.doubt = doubt
        dump.threads[number] = Thread(number, name)
        self._frames[line.origin] = dump.threads[number].frames

    def _crash(self, line: Line, signal: int, message: str) -> Failure:
        failure = Failure(line, "Fatal Python error" if message else "", message, signal)
        debugged = self._dumps.get(line.origin)
        if debugged and not debugged.threads:
            failure.line = line._replace(origin=debugged.line.origin)
        self._evidence.failures.append(failure)
        self._crashes[line.origin] = failure
        self._frames.pop(line.origin, None)
        return failure


def _fatal(reason: str) -> int | None:
    """Whoever attaches a debugger stops the process with a signal too."""
    signal = signal_named(reason)
    return None if signal in (SIGINT, SIGTERM) else signal


def _add_frame(text: str, frames: list[Frame]) -> bool:
    if match := _FAULT_FRAME.match(text):
        add_frame(frames, Frame(match[1], 0 if "?" in match[2] else int(match[2]), match[3]))
    elif match := _LLDB_FRAME.match(text):
        add_frame(frames, Frame(match[3] or match[1], int(match[4] or 0), match[2].strip(), True))
    elif match := _GDB_FRAME.match(text):
        if match[1] == "0":
            frames.clear()  # gdb shows the innermost frame once before the stack
        add_frame(frames, Frame(*_gdb_place(text), match[2].partition(" (")[0], native=True))
    elif frames and frames[-1].native and not frames[-1].file and _GDB_PLACE.search(text):
        frames[-1] = Frame(*_gdb_place(text), frames[-1].function, native=True)
    elif match := _SPY_FRAME.match(text):
        add_frame(frames, _spied_frame(match[2], int(match[3] or 0), match[1]))
    else:
        return False
    return True


def _gdb_place(text: str) -> tuple[str, int]:
    place = _GDB_PLACE.search(text)
    return (place[1] or place[2], int(place[3] or 0)) if place else ("", 0)


def _spied_frame(file: str, line: int, function: str) -> Frame:
    """py-spy shortens paths so far that the standard library would pass for the user's code."""
    if file.partition("/")[0].removesuffix(".py") in sys.stdlib_module_names:
        return Frame(f"<stdlib>/{file}", line, function)
    return Frame(file, line, function, native=not file.endswith((".py", ">")))
