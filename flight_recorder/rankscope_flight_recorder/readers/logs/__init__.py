"""Reads the logs of jobs that ran without rankscope."""

import os
import re
from collections.abc import Sequence

from rankscope.core.inputs.content import decoded
from rankscope.core.inputs.reading import HEAD_BYTES, InputFile, Reader, ReadOptions
from rankscope.core.model.run import Run
from rankscope_flight_recorder.readers.logs import json_lines

_TAIL_BYTES = 256 << 10
# With real numbers in them, so that the source code beside a job's logs does not match.
_SIGNS = (
    r"\[(?:rank|default)\d+\]:|\.cpp:\d+\] |\d NCCL (?:INFO|WARN)|\] NCCL INFO|WorkNCCL\(SeqNum=\d"
    r'|File "[^"\n]+", line \d|\(exitcode: -?\d|local_rank: \d|GLOBAL_RANK: \d|srun: error: \w'
    r"|slurmstepd\S*: error|Thread \w+ \((?:idle|active|Thread|LWP|most recent)|==\d+== ?ERROR"
    r"|frame #\d|#0  0x|========= [A-Z]{2}|:\d+: ResourceWarning|\d\] Assertion `|\(core dumped\)"
    r"|Error: (?:CUDA|HIP|NCCL) |terminate called after throwing an instance of '\w"
    r"|Fatal Python error: \w|Traceback \(most recent call last\) ─|pid=\d+[,)]"
    r"|distributed/\S+\.py:\d+\] |world size \d|\d%\|.{0,200}\| *\d+/\d+ \["
    r"|\{'(?:\w+_)?loss': '?\d|exits with return code = -?\d|Detected \d+ oom.kill"
    r"|\d\] (?:Caught signal \d|\*\*\* Process received signal)"
    r"|(?i:\b(?:step|epoch|iter\w{0,5})\W{1,8}\d+\b[^\n]{0,200}loss\W{1,4}\d+\.\d)"
)


def _recognizes(file: InputFile, head: bytes) -> bool:
    text = decoded(head)
    # A crash can leave a run of NULs in a log, but no other control codes.
    if len(re.findall("[\x01-\x06\x0e-\x1a]", text)) * 100 > len(text):
        return False
    if json_lines.starts_with_record(text):
        # Metrics and data sets are kept in this form too, so only a sign of a job will do.
        tail = "" if file.gzipped else _tail(file, head)
        return bool(re.search(_SIGNS, json_lines.unwrapped(f"{text}\n{_whole_lines(tail)}")))
    if _is_json(text):
        return False
    if re.search(_SIGNS, text):
        return True
    if "\0" in text:
        return False
    if len(head) < HEAD_BYTES:
        return file.named_by_user and _holds_evidence(file)
    return file.named_by_user or file.gzipped or bool(re.search(_SIGNS, _tail(file, head)))


def _holds_evidence(file: InputFile) -> bool:
    """A few pasted lines may lack every sign of a job, and still tell how it ended."""
    from rankscope_flight_recorder.readers.logs.scanning import scan

    return not scan(file).is_empty


def _is_json(text: str) -> bool:
    """Also behind a code fence or a comment: as a log, it would pass for a healthy job's."""
    return re.match(r'(?:(?:```|//).*\n)?\s*(?:\{\s*"|\[\s*\{\s*")', text) is not None


def _tail(file: InputFile, head: bytes) -> str:
    with file.path.open("rb") as stream:
        stream.seek(max(os.fstat(stream.fileno()).st_size - _TAIL_BYTES, 0) // 4 * 4)
        return decoded(head[:4] + stream.read())  # the first bytes may be a byte order mark


def _whole_lines(tail: str) -> str:
    return tail.partition("\n")[2]


def _read(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    from rankscope_flight_recorder.readers.logs.assembly import read_logs

    read_logs(files, run, options)


READER = Reader("job log", 90, _recognizes, _read)
