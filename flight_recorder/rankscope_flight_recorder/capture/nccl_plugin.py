"""Has NCCL load native/nccl/plugin.h, and tells that which call is being made."""

import functools
import os
from pathlib import Path

from rankscope.core.capture.events import CollectiveCall, Signal
from rankscope.core.capture.source import Source, Unavailable, forwarding, shield
from rankscope.core.capture.torch_graphs import graph_classes
from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope_flight_recorder.capture.c10d.groups import Groups
from rankscope_flight_recorder.capture.nccl_counters import require_nccl

_SWITCH = "RANKSCOPE_NCCL_PLUGIN"
_PLUGIN_PATH = "NCCL_PROFILER_PLUGIN"


class NcclPlugin(Source):
    name = "nccl_plugin"
    description = "when NCCL collectives start and end on the GPU"

    def start(self) -> None:
        from rankscope import _native
        from rankscope._native import nccl

        require_nccl()
        if os.environ.get(_SWITCH, "0") in ("", "0"):
            raise Unavailable("it is off by default", f"Set {_SWITCH}=1.", expected=True)
        # It stays set, since NCCL may look for the plugin at any later time.
        chosen = os.environ.setdefault(_PLUGIN_PATH, _native.__file__)
        if Path(chosen).resolve() != Path(_native.__file__).resolve():
            raise Unavailable(f"{_PLUGIN_PATH} names another plugin", "NCCL loads only one.")
        self._native = nccl
        self.subscribe(_graph_captures(), lambda _: self._say_it_is_retired())
        self._saw_gpu_call = False
        nccl.start_plugin(self.session.kept(Groups).log)
        self.on_stop(nccl.stop_plugin)
        self.subscribe(self.session.collective_begins, self._before_call)
        self.subscribe(self.session.collective_issued, self._after_call)

    def _say_it_is_retired(self) -> None:
        self.session.gap("the NCCL plugin stopped, because it would slow the job's CUDA graphs")

    def _before_call(self, call: CollectiveCall) -> None:
        has_peer = call.op in POINT_TO_POINT and call.peer in call.members
        self._native.begin_call(call.id, call.members.index(call.peer) if has_peer else -1)

    def _after_call(self, call: CollectiveCall) -> None:
        self._native.end_call()
        if not self._saw_gpu_call and any(tensor.is_cuda for tensor in call.inputs):
            self._saw_gpu_call = True
            if not self._native.plugin_communicators():
                self.session.gap(
                    "NCCL has not loaded the plugin, so its collectives have no start and end",
                    "It needs NCCL 2.27 or later, and recording must begin before "
                    "init_process_group, as under `rankscope run`.",
                )


@functools.cache
def _graph_captures() -> Signal[None]:
    """NCCL keeps the plugin after the recording has ended, so these hooks stay as well."""
    from rankscope._native import nccl

    captures: Signal[None] = Signal()

    def before_capture(*_: object, **__: object) -> None:
        nccl.retire_plugin()
        captures.emit(None)

    for graph_class in graph_classes():
        graph_class.capture_begin = forwarding(graph_class.capture_begin, shield(before_capture))
    return captures
