"""What launchers, schedulers, shells and the kernel say of how processes ended."""

import re
from collections.abc import Callable

from rankscope.core.model.signals import SIGKILL, SIGTERM, signal_named
from rankscope_flight_recorder.readers.logs.evidence import Evidence, Exit, Report, written_by
from rankscope_flight_recorder.readers.logs.facts import LAUNCHER_STOPPED, STOPPED_FROM_OUTSIDE
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_N = r"\d{1,9}"
_RANK = r"\d{1,6}"
_SUMMARY_ROW = re.compile(
    rf" *(?:host +: (?P<host>\S+)|rank +: (?P<rank>{_RANK}) \(local_rank: (?P<local>{_RANK})\)"
    rf"|exitcode +: (?P<code>-?{_N}) \(pid: (?P<pid>{_N})\))"
)
_LAUNCHER_ID = re.compile(r"^[IWE]\d{4} [\d:.]+ (\d+) ")
_MOST_TASKS = 1 << 16


class LauncherScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._summaries: dict[Origin, dict[str, str]] = {}
        self._step_is_ending = False
        handlers: dict[str, Callable[[Line, re.Match[str]], None]] = {
            rf"(?:Sending|Unable to shutdown) process ({_N}) (?:closing|via)": self._stopped,
            rf"failed \(exitcode: (-?{_N})\) local_rank: ({_RANK}) \(pid: ({_N})\)": self._torchrun,
            rf"process ({_RANK}) terminated with (?:signal (\w+)|exit code ({_N}))": self._spawn,
            rf"\[rank: ({_RANK})\] Child process with PID ({_N}) terminated with code (-?{_N})": (
                self._lightning
            ),
            rf"rank ({_RANK}) with PID \d+ on node (\S+) exited on signal (\d\d?)": self._mpirun,
            r"srun: error: (\S+): tasks? (\d[\d,-]{0,400}): (.*)": self._srun,
            r"srun: (?:Terminating|Job step aborted)|\*\*\* (?:STEP|JOB) \S+ ON \S+ CANCELLED.*": (
                self._cancelled
            ),
            rf"Detected \d+ oom.kill event|OOMKilled|[Oo]ut of memory: Kill(?:ed)? process ({_N})"
            r"|killed due to the node running low on memory": self._out_of_memory,
            rf"A worker died or was killed(?:.{{0,1500}}?Worker PID: ({_N}))?": self._ray,
            # The signal handlers of UCX and Open MPI, which NVIDIA's containers load.
            rf"\[[\w.-]{{1,99}}: *({_N})[\d :]{{0,30}}\] (?:Caught signal \d+ \(|Signal: )"
            r"(Segmentation fault|Bus error|Illegal instruction|Floating point exception)": (
                self._fault_handler
            ),
            r"Received (?:Signals\.)?\w+ death signal": self._told_to_stop,
            rf"exits with return code = (-?{_N})": self._deepspeed,
            rf"^(?:\S+: line \d+: +({_N}) )?(Killed|Segmentation fault|Aborted|Bus error"
            r"|Illegal instruction|Floating point exception)"
            r"(?: +\(core dumped\)|$|  )": self._shell,
        }
        self._patterns = [(re.compile(text), handle) for text, handle in handlers.items()]

    def feed(self, line: Line) -> bool:
        if row := _SUMMARY_ROW.match(line.text):
            self._summary_row(line, row)
            return True
        for pattern, handle in self._patterns:
            if match := pattern.search(line.text):
                handle(line, match)
                return handle != self._spawn  # that one also ends a traceback
        return False

    def _add(self, exit: Exit, *, many_ranks: bool = False) -> None:
        self._evidence.exits.append(exit)
        if many_ranks:
            self._evidence.launcher_nodes.add(exit.line.origin.node)

    def _summary_row(self, line: Line, row: re.Match[str]) -> None:
        known = self._summaries.setdefault(line.origin, {})
        known.update((key, value) for key, value in row.groupdict().items() if value)
        if row["code"] and "rank" in self._summaries.pop(line.origin):
            rank = int(known["rank"])
            about = written_by(line, rank=rank, local_rank=int(known["local"]), pid=int(row["pid"]))
            self._evidence.origins.add(about.origin)
            exit = Exit(about, int(row["code"]), known.get("host"), attempt_mark=rank)
            self._add(exit, many_ranks=True)

    def _stopped(self, line: Line, match: re.Match[str]) -> None:
        self._evidence.stopped.add((line.origin.node, int(match[1])))
        self._evidence.launcher_nodes.add(line.origin.node)

    def _torchrun(self, line: Line, match: re.Match[str]) -> None:
        about = written_by(line, local_rank=int(match[2]), pid=int(match[3]))
        # In containers, a process of another node may have had the same id.
        self._evidence.stopped.discard((line.origin.node, int(match[3])))
        # A launcher names one failure for each attempt.
        launcher = _LAUNCHER_ID.match(line.text)
        mark = (line.origin.node, launcher[1]) if launcher else None
        self._add(Exit(about, int(match[1]), attempt_mark=mark), many_ranks=True)

    def _spawn(self, line: Line, match: re.Match[str]) -> None:
        code = int(match[3]) if match[3] else -(signal_named(match[2]) or 0) or None
        self._add(Exit(written_by(line, local_rank=int(match[1])), code), many_ranks=True)

    def _lightning(self, line: Line, match: re.Match[str]) -> None:
        about = written_by(line, local_rank=int(match[1]), pid=int(match[2]))
        self._add(Exit(about, int(match[3])), many_ranks=True)

    def _mpirun(self, line: Line, match: re.Match[str]) -> None:
        self._add(Exit(written_by(line, rank=int(match[1])), -int(match[3]), match[2]))

    def _srun(self, line: Line, match: re.Match[str]) -> None:
        tasks, how = _tasks(match[2]), match[3]
        exited = re.match(rf"Exited with exit code ({_N})", how)
        code = int(exited[1]) if exited else -(signal_named(how) or 0) or None
        if how.startswith("Out Of Memory"):
            self._out_of_memory(line, None)
            # Slurm says this of every task on the node, whichever of them the kernel killed.
            tasks, code = tasks if len(tasks) == 1 else [], -SIGKILL
        elif code == -SIGKILL and self._step_is_ending:
            code = -SIGTERM
        for task in tasks if code else ():
            about = line._replace(origin=Origin(f"task {task}", task))
            self._add(Exit(about, code, match[1], vague=True))

    def _cancelled(self, line: Line, match: re.Match[str]) -> None:
        self._step_is_ending = True
        if "CANCELLED" in match[0]:
            self._add(Exit(line._replace(origin=Origin()), -SIGTERM, vague=True))
        if " DUE TO " in match[0]:
            self._evidence.reports.append(Report(line, "hint", STOPPED_FROM_OUTSIDE))

    def _out_of_memory(self, line: Line, match: re.Match[str] | None) -> None:
        pid = int(match[1]) if match and match[1] else None
        about = line._replace(origin=Origin(pid=pid))
        self._add(Exit(about, -SIGKILL, out_of_memory=True, vague=True))

    def _ray(self, line: Line, match: re.Match[str]) -> None:
        about = line._replace(origin=Origin(pid=int(match[1]) if match[1] else None))
        self._add(Exit(about, None, vague=True))

    def _fault_handler(self, line: Line, match: re.Match[str]) -> None:
        about = line._replace(origin=line.origin._replace(pid=int(match[1])))
        self._add(Exit(about, -(signal_named(match[2]) or 0)))

    def _told_to_stop(self, line: Line, match: re.Match[str]) -> None:
        self._evidence.reports.append(Report(line, "hint", LAUNCHER_STOPPED))

    def _deepspeed(self, line: Line, match: re.Match[str]) -> None:
        self._add(Exit(written_by(line), int(match[1]), vague=True), many_ranks=True)

    def _shell(self, line: Line, match: re.Match[str]) -> None:
        about = line._replace(origin=line.origin._replace(pid=int(match[1]) if match[1] else None))
        self._add(Exit(about, -(signal_named(match[2]) or 0), vague=True))


def _tasks(ranges: str) -> list[int]:
    """`0-2,5`"""
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ranges):
        tasks += range(int(first), int(last or first) + 1)[: _MOST_TASKS - len(tasks)]
    return tasks
