"""Makes a rank of each process in the exports that used a GPU."""

import re
import shlex
from collections.abc import Sequence

import numpy as np

from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import InputFile, ReadOptions
from rankscope.core.model.columns import named
from rankscope.core.model.process import Process
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows, SpanKind
from rankscope_profiler.readers.nsight import SQLITE_MAGIC
from rankscope_profiler.readers.nsight.database import Database, opened
from rankscope_profiler.readers.nsight.events import (
    GRAPH_NAME,
    ID_BITS,
    LATEST,
    EventReader,
    Events,
)
from rankscope_profiler.readers.timeline.collective_arguments import BACKEND_RANGE
from rankscope_profiler.readers.timeline.ranks import add_windows
from rankscope_profiler.readers.timeline.selection import Window
from rankscope_profiler.readers.timeline.timeline import Timeline, as_hints

_MOST_PROCESSES = 1024
_ORIGIN_IF_UNDATED = 86_400 * 10**9  # times may be 0 or less, which in a run means "unknown"
_RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
_NUMERIC_VARIABLE = re.compile(r"""(?<!\w)([A-Z_]{4,24})=["']?(\d{1,7})(?!\w)""", re.ASCII)


def read_exports(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    exports = [file for file in files if file.head().startswith(SQLITE_MAGIC)]
    exported = {file.name.removesuffix(".gz").rpartition(".")[0] for file in exports}
    reports = [file for file in files if file not in exports]
    windows, problems = [], []
    for done, file in enumerate(exports):
        options.progress("Reading Nsight exports", done, len(exports))
        try:
            with opened(file) as database:
                windows += _windows(file, database, run)
        except InputError as error:
            problems.append(error)
    for file in reports:
        if file.name.rpartition(".")[0] not in exported:
            command = f"nsys export --type sqlite {shlex.quote(file.name)}"
            problems.append(InputError(file.name, f"convert this report first: {command}"))
    add_windows(run, windows, problems)


def _windows(file: InputFile, database: Database, run: Run) -> list[Window]:
    starts = database.select("TARGET_INFO_SESSION_START_TIME", {"utcEpochNs": 0})
    date = min(max(next(starts, (0,))[0], 0), LATEST)
    origin = date or _ORIGIN_IF_UNDATED
    reader = EventReader(database, run, origin)
    device, host = reader.device_events(), reader.host_events()
    processes = _in_order_of_device(device) or np.unique(host.processes).tolist()
    if processes == [0]:  # trimmed exports lack the process of device events
        host.processes[:] = 0
    if not processes:
        raise InputError(file.name, "has no CUDA or NVTX events; record with --trace=cuda,nvtx")
    if len(processes) > _MOST_PROCESSES:
        raise InputError(file.name, f"has over {_MOST_PROCESSES:,} processes, which is the limit")
    settings = dict(database.select("TARGET_INFO_SYSTEM_ENV", {"name": "", "value": ""}))
    times = np.concatenate([host.rows["start"], host.rows["end"], device.rows["end"]])
    times = times[times > 0] if times.max() > 0 else times
    threads = dict(database.select("ThreadNames", {"globalTid": 0, "nameId": -1}))
    stated = _stated_ranks(database, processes)
    windows = []
    for process in processes:
        timeline = _timeline(run, host.rows[host.processes == process])
        timeline.device_events = device.rows[device.processes == process]
        timeline.process = Process(
            host=settings.get("Hostname") or None,
            pid=process % (1 << ID_BITS),
            clock=f"nsys {settings.get('Hostname')} {origin}" if date else file.name,
            started=int(times.min()),
            last_seen=int(times.max()),
        )
        timeline.thread_names = {
            thread % (1 << ID_BITS): reader.strings.get(name, "")
            for thread, name in threads.items()
            if thread >> ID_BITS == process
        }
        window = Window(file.name, timeline, stated.get(process, {}), _caveats(run, timeline))
        window.session, window.shares_file = origin, len(processes) > 1
        windows.append(window)
    return windows


def _in_order_of_device(events: Events) -> list[int]:
    processes, first_rows = np.unique(events.processes, return_index=True)
    order = np.argsort(events.rows["device"][first_rows], kind="stable")
    return [int(process) for process in processes[order]]


def _timeline(run: Run, rows: Rows) -> Timeline:
    is_span = rows["kind"] < SpanKind.OPERATOR
    spans = rows[is_span]
    hints = as_hints(spans[named(run, spans["name"], BACKEND_RANGE.match)])
    return Timeline(Process(), spans=spans, operators=rows[~is_span], hints=hints)


def _stated_ranks(database: Database, processes: list[int]) -> dict[int, dict[str, object]]:
    in_mpi = database.select("MPI_RANKS", {"globalTid": 0, "rank": 0})
    stated: dict[int, dict[str, object]] = {
        thread >> ID_BITS: {"rank": rank} for thread, rank in in_mpi
    }
    if stated or len(processes) > 1:
        return stated  # the environment is then a launcher's
    variables: dict[str, str] = {}
    for table in ("TARGET_INFO_SYSTEM_ENV", "META_DATA_CAPTURE"):
        for name, value in database.select(table, {"name": "", "value": ""}):
            if "environment" in name.lower():
                variables.update(_NUMERIC_VARIABLE.findall(value))
    for rank, size in _RANK_VARIABLES.items():
        if rank in variables:
            return {processes[0]: {"rank": variables[rank], "world_size": variables.get(size)}}
    return {}


def _caveats(run: Run, timeline: Timeline) -> list[str]:
    if not named(run, timeline.device_events["name"], GRAPH_NAME.__eq__).any():
        return []
    return ["lacks the kernels inside CUDA graphs; record with --cuda-graph-trace=node"]
