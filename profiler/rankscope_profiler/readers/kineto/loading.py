"""Parses many traces at once, and adds them to the run."""

from collections.abc import Sequence

from rankscope.core.inputs.each_file import in_threads
from rankscope.core.inputs.reading import InputFile, ReadOptions
from rankscope.core.model.run import Run
from rankscope_profiler.readers.kineto.conversion import to_timeline
from rankscope_profiler.readers.kineto.parsing import ParsedTrace, parse
from rankscope_profiler.readers.timeline.collective_arguments import stated_groups, whole_number
from rankscope_profiler.readers.timeline.ranks import add_windows
from rankscope_profiler.readers.timeline.selection import Window

_LATEST_BASE = (1 << 62) - 1


def read_traces(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    traces, problems = in_threads(parse, files, "Reading traces", options)
    shared_base = max(map(_base, traces), default=0)
    add_windows(run, [_window(trace, run, shared_base) for trace in traces], problems)


def _base(trace: ParsedTrace) -> int:
    return whole_number(trace.metadata.get("baseTimeNanoseconds"), _LATEST_BASE) or 0


def _window(trace: ParsedTrace, run: Run, shared_base: int) -> Window:
    # The base may stand at the end of a file. It changes only every three months.
    lost_base = trace.parser.damage.cut_short and not _base(trace)
    timeline = to_timeline(trace, run, shared_base if lost_base else _base(trace))
    distributed = trace.metadata.get("distributedInfo")
    if not isinstance(distributed, dict):
        distributed = {}
    timeline.groups = stated_groups(distributed)
    return Window(trace.file.name, timeline, distributed, trace.caveats)
