"""Reads the logs of jobs that ran without rankscope."""

import os
import re
from collections.abc import Sequence

from rankscope.core.errors import InputError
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


# Any program's log has such lines, so they count only in a file that the user names.
_WEAK_SIGNS = (
    r"(?m)\d:\d\d:\d\d(?:[.,]\d+)?Z?(?:\]| +[-|\[A-Z]\S* \S* ?[A-Za-z]{2})"
    r"|(?:^|\[|:\d\d[\d.,]* )(?:INFO|WARNING|ERROR|DEBUG)[]:| ]|^\[[A-Z]{4,9}\] "
    r"|(?i:\b(?:step|epoch|batch|iter\w{0,5}):? \[?\d+ ?/ ?\d)"
    r"|\.py:\d+: \w*Warning: |^wandb: |^\S{1,200}: line \d+: "
    r"|: command not found$|^usage: \S+\.py |^\S*python[\d.]*: "
    r"|(?i:^[^<\n]{0,80}\b(?:step|epoch|iter\w{0,5})[ :=\[]{1,8}\d+\b[^\n]{0,200}[ :=]\d+\.\d)"
    r"|(?i:loss[ :=']{1,4}(?:\d+\.\d|nan))"
)
_JSON = re.compile(r'(?P<fence>(?:```|//).*\n)?\s*(?:\{\s*"|\[\s*\{\s*")')
_MARKUP = re.compile(r"\s*<(?:!doctype|html|\?xml|svg)", re.IGNORECASE)


def _recognizes(file: InputFile, head: bytes) -> bool:
    text = decoded(head)
    # A crash can leave a run of NULs in a log, but no other control codes.
    if len(re.findall("[\x01-\x06\x0e-\x1a]", text)) * 100 > len(text):
        return False
    is_whole = len(head) < HEAD_BYTES
    if json_lines.starts_with_record(text):
        # Metrics and data sets are kept in this form too, so only a sign of a job will do.
        tail = "" if file.gzipped else _tail(file, head)
        return _has_a_sign(json_lines.unwrapped(f"{text}\n{_whole_lines(tail)}"))
    if json_start := _JSON.match(text):
        if json_start["fence"] and file.named_by_user:
            cause = (
                "no known format has a code fence or a comment before its JSON; remove that line"
            )
            raise InputError(file.name, cause)
        return False
    if _MARKUP.match(text):
        return file.named_by_user and _holds_a_failure(file)
    if _has_a_sign(text, weak=file.named_by_user):
        return True
    if "\0" in text.strip("\0"):
        return False
    if (
        not is_whole
        and not file.gzipped
        and _has_a_sign(_tail(file, head), weak=file.named_by_user)
    ):
        return True
    return (file.named_by_user or (file.gzipped and not is_whole)) and _holds_evidence(file)


def _has_a_sign(text: str, *, weak: bool = False) -> bool:
    if re.search(_SIGNS, text) or (weak and re.search(_WEAK_SIGNS, text)):
        return True
    from rankscope_flight_recorder.readers.logs.launchers import holds_a_launchers_line

    return holds_a_launchers_line(text)


def _holds_evidence(file: InputFile) -> bool:
    """A few pasted lines may lack every sign of a job, and still tell how it ended."""
    from rankscope_flight_recorder.readers.logs.scanning import scan

    log = scan(file)
    return not log.is_empty or log.is_understood or log.nan is not None


def _holds_a_failure(file: InputFile) -> bool:
    """A saved web page may show one, but its other words say nothing of a job."""
    from rankscope_flight_recorder.readers.logs.scanning import scan

    log = scan(file)
    return bool(log.failures or log.works)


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
