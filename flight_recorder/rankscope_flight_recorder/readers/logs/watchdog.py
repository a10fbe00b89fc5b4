"""What torch's process groups log about collectives that did not finish."""

import re

from rankscope.core.model.collectives import POINT_TO_POINT, Call, Op, State, TensorSpec
from rankscope.core.model.frames import Frame
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.model.torch_names import dtype_named, op_named
from rankscope_flight_recorder.readers.logs.evidence import (
    Counters,
    Evidence,
    GroupLabel,
    Report,
    Work,
    add_frame,
    written_by,
)
from rankscope_flight_recorder.readers.logs.lines import CPP_HEADER, Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_N = r"-?\d{1,18}"
_RANK = r"\d{1,7}"
# These match a message without its spaces, so that it does not matter where a terminal wrapped it.
_LABEL = re.compile(
    rf"\[(?:PG(?:ID\d+PGGUID)?(?P<name>[^\[\]()]{{0,80}}?)(?:\((?P<about>[^\[\]]{{0,80}})\))?)?"
    rf"Rank(?P<rank>{_RANK})\]"
)
_WORK = re.compile(
    rf"WorkNCCL\(SeqNum=(?P<seq>{_N}),OpType=(?P<op>\w+),"
    r"(?:NumelIn=(?P<inputs>\d{1,20}),NumelOut=(?P<outputs>\d{1,20}),)?.{0,200}?"
    r"(?:ranfor|(?P<error>raisedthefollowing))"
)
_COUNTERS = re.compile(
    rf"(?:(?:work:|sequenceid:)(?P<seq>{_N})(?:,|PGstatus:))?"
    rf"[Ll]astenqueued(?:NCCL)?work:(?P<enqueued>{_N}),lastcompleted(?:NCCL)?work:(?P<done>{_N})"
)
# At level INFO a healthy job logs its counters too.
_TROUBLE = re.compile("dumpsignal|[Tt]imeout|detectedbywatchdog")
_NEW_MESSAGE = re.compile(rf"{CPP_HEADER}|.*Rank \d+\] (?:Watchdog|Collective).* ran for ")
_MOST_WRAPS = 5
_CALL_FRAME = re.compile(r"#\d+ (?P<function>.+) from (?P<file>.*):(?P<line>\d{1,9})$")
_FINGERPRINT = re.compile(
    rf"Rank (?P<rank>{_RANK}) is running collective: CollectiveFingerPrint\("
    rf"SequenceNumber=(?P<seq>{_N}),? ?OpType=(?P<op>\w+)"
    r"(?:, TensorShape=\[(?P<shape>[-\d, ]{0,200})\], TensorDtypes=(?P<dtype>\w+))?"
)
_RANK_LIST = r"\[(?P<ranks>\d{1,6}(?:, \d{1,6})*)\]"
_JOINED = re.compile(rf"{_RANK_LIST} joined but didn't finish collective #(?P<seq>{_N})")
_ABSENT = re.compile(rf"{_RANK_LIST} finished collective #(?P<seq>{_N}), but didn't join")
_BARRIER = re.compile(r"\[Rank 0\]: Ranks? (\d{1,6}(?:, \d{1,6})*) failed to pass monitoredBarrier")
_NOTED = re.compile(
    r"Could not acquire GIL within"
    r"|NCCL WARN (?:NET/IB|Cuda failure|Duplicate GPU)"
)
_UNEVEN_OPS = (Op.UNKNOWN, Op.ALL_TO_ALL, Op.GATHER, Op.SCATTER)


class WatchdogScanner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._latest: dict[tuple[Origin, int], Work] = {}
        """By the writer and its rank within the group."""
        self._latest_of_writer: dict[Origin, Work] = {}
        self._unfinished: dict[Origin, tuple[Line, int]] = {}
        """Messages that may go on in their stream's next line, and how often they have already."""
        self._awaiting_frames: dict[Origin, Work | None] = {}
        self._noted: dict[tuple[Origin, str], Report] = {}

    def feed(self, line: Line) -> bool:
        text = line.text
        if self._awaiting_frames and self._call_frame(line):
            return True
        if "Stack trace of the failed collective:" in text:
            self._awaiting_frames[line.origin.stream] = self._latest_of_writer.get(line.origin)
            return True
        start, wraps = self._unfinished.pop(line.origin.stream, (line, 0))
        if wraps and line.origin.rank in (None, start.origin.rank) and not _NEW_MESSAGE.match(text):
            self._message(start._replace(text=start.text + text), wraps)
        elif "NCCL" in text or "Rank " in text:
            self._message(line, 0)
        if "collective" in text:
            self._debug_modes(line)
        if barrier := _BARRIER.search(text):
            self._monitored_barrier(line, barrier[1])
        if noted := _NOTED.search(text):
            self._note(line, noted[0])
        # The same line may also end the process, which is another scanner's business.
        return False

    def _call_frame(self, line: Line) -> bool:
        if line.origin.stream not in self._awaiting_frames:
            return False
        match, work = _CALL_FRAME.match(line.text), self._awaiting_frames[line.origin.stream]
        if not match or (work and work.frames and line.text.startswith("#0 ")):
            del self._awaiting_frames[line.origin.stream]
        elif work:
            native = not match["file"].endswith((".py", ">"))
            add_frame(
                work.frames, Frame(match["file"], int(match["line"]), match["function"], native)
            )
        return match is not None

    def _message(self, line: Line, wraps: int) -> None:
        squeezed = "".join(line.text.split())
        label = _LABEL.search(squeezed)
        if label and (work := _WORK.search(squeezed)):
            self._work(line, label, work)
        elif label and _TROUBLE.search(squeezed) and (counters := _COUNTERS.search(squeezed)):
            self._counters(line, label, counters)
        elif wraps < _MOST_WRAPS and ("ProcessGroupNCCL" in squeezed or "Watchdog" in squeezed):
            self._unfinished[line.origin.stream] = line, wraps + 1

    def _work(self, line: Line, label: re.Match[str], match: re.Match[str]) -> None:
        group_rank, seq, op = int(label["rank"]), int(match["seq"]), op_named(match["op"])
        work = self._latest.get((line.origin, group_rank))
        if not work or (work.seq, work.op) != (seq, op):
            work = Work(line, group_rank, seq, op, has_error=bool(match["error"]))
            inputs, outputs = int(match["inputs"] or 0), int(match["outputs"] or 0)
            if inputs and op not in _UNEVEN_OPS:
                work.call = Call((TensorSpec("", (inputs,)),), (TensorSpec("", (outputs,)),))
            # A coalesced batch may be of sends. Only a gathering one shows that it is not.
            if op in POINT_TO_POINT or (op is Op.UNKNOWN and outputs <= inputs):
                work.counts_sends, work.state = True, State.UNFINISHED
            self._evidence.works.append(work)
        work.group = work.group or _group(label)
        self._latest[line.origin, group_rank] = self._latest_of_writer[line.origin] = work

    def _counters(self, line: Line, label: re.Match[str], match: re.Match[str]) -> None:
        group_rank, group = int(label["rank"]), _group(label)
        work = self._latest.get((line.origin, group_rank))
        if match["seq"] and work and work.seq == int(match["seq"]):
            work.group = work.group or group
        elif match["seq"]:
            # The line that named the operation is lost, or Ray folded it.
            work = Work(line, group_rank, int(match["seq"]), Op.UNKNOWN, group=group)
            self._latest[line.origin, group_rank] = self._latest_of_writer[line.origin] = work
            self._evidence.works.append(work)
        numbers = max(int(match["enqueued"]), 0), max(int(match["done"]), 0)
        self._evidence.counters.append(Counters(line, group_rank, group, *numbers))
        if "fromthislocalrank" in match.string and numbers[0] == numbers[1]:
            # It timed out although it is idle in this group, so it waits in another.
            elsewhere = Work(line, group_rank, UNKNOWN, Op.UNKNOWN, state=State.UNFINISHED)
            elsewhere.counts_sends = True
            self._evidence.works.append(elsewhere)

    def _monitored_barrier(self, line: Line, absent: str) -> None:
        """It has no number in the log, so it is number 0 of a group of its own."""
        if line.origin.rank in (None, 0):
            waiting = Work(written_by(line, rank=0), 0, 0, Op.MONITORED_BARRIER)
            waiting.state = State.UNFINISHED
            self._evidence.works.append(waiting)
            for rank in map(int, absent.split(",")):
                self._evidence.counters.append(
                    Counters(written_by(line, rank=rank), rank, None, -1, -1)
                )

    def _debug_modes(self, line: Line) -> None:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL and TORCH_NCCL_DESYNC_DEBUG tell of other ranks too."""
        calls = list(_FINGERPRINT.finditer(line.text))
        # They count within a group that they do not name, so only the default group's are of use.
        if calls and line.origin.rank in (None, int(calls[0]["rank"])):
            self._evidence.works += [_fingerprinted(line, call) for call in calls]
        if not (match := _JOINED.search(line.text) or _ABSENT.search(line.text)):
            return
        seq = int(match["seq"])
        reporter = self._evidence.works[-1] if self._evidence.works else None
        if reporter and reporter.line.origin.rank not in (None, reporter.group_rank):
            return
        group = reporter.group if reporter else None
        for rank in map(int, match["ranks"].split(",")):
            completed = seq - (match.re is _JOINED)
            about = written_by(line, rank=rank)
            self._evidence.counters.append(Counters(about, rank, group, seq, completed))

    def _note(self, line: Line, subject: str) -> None:
        if report := self._noted.get((line.origin, subject)):
            report.repeats += 1
        else:
            self._noted[line.origin, subject] = Report(line, "", subject)
            self._evidence.reports.append(self._noted[line.origin, subject])


def _group(label: re.Match[str]) -> GroupLabel | None:
    return GroupLabel(label["name"], label["about"] or "") if label["name"] else None


def _fingerprinted(line: Line, match: re.Match[str]) -> Work:
    rank, op = int(match["rank"]), op_named(match["op"])
    work = Work(written_by(line, rank=rank), rank, int(match["seq"]), op)
    if match["dtype"] and op not in _UNEVEN_OPS:
        shape = tuple(map(int, re.findall(r"\d{1,18}", match["shape"])))
        work.call = Call((TensorSpec(dtype_named(match["dtype"]), shape),))
    return work
