"""Counts each replay of a graph as progress, with the collectives and steps that it holds."""

import sys
import time
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source
from rankscope.core.capture.torch_graphs import follow_captures, graph_classes
from rankscope.core.capture.wrappers import wrap
from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.device_marks import REPLAY_LABEL, MarkKind
from rankscope_flight_recorder.capture.c10d.groups import Groups
from rankscope_flight_recorder.capture.device_progress import DeviceProgress

if TYPE_CHECKING:
    from rankscope._native.graphs import CapturedCalls

_REPLAYED = (CollectiveFlag.ON_DEVICE | CollectiveFlag.REPLAYED).value
_FOLLOWED = CollectiveFlag.FOLLOWED.value
_MARK_EVERY_S = 0.01
"""A compiled model replays many small graphs, and a mark for each would slow it."""


@dataclass
class _Contents:
    calls: "CapturedCalls"
    steps: int = 0


class GraphReplays(Source):
    name = "graphs"
    description = "replays of CUDA graphs, with the collectives and steps in them"

    def start(self) -> None:
        from rankscope._native import device, graphs

        self._device, self._native = device, graphs
        self._contents: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._open: _Contents | None = None
        """Of the graph that is being captured."""
        self._step_at_capture = 0
        self._next_mark = 0.0
        self._has_replayed = False
        self._add_call = self.guard(self._captured)
        self.on_stop(self._close)
        follow_captures(self, self._begin_capture, lambda _: self._close())
        before, after = self.guard(self._before_replay), self.guard(self._after_replay)
        for graph_class in graph_classes():
            wrap(self, graph_class, "replay", before, after)

    def _begin_capture(self, graph: Any) -> None:
        self._close()  # an earlier capture may never have been ended
        self._log = self.session.kept(Groups).log
        self._open = self._contents[graph] = _Contents(self._native.CapturedCalls(self._log))
        self._step_at_capture = self.recorder.step
        # Only meanwhile, because a listener slows every collective.
        self.session.collective_issued.connect(self._add_call)

    def _captured(self, call: CollectiveCall) -> None:
        if self._open:
            self._open.calls.add(call.id)

    def _close(self) -> None:
        if self._open:
            self._open.steps = self.recorder.step - self._step_at_capture
            self._open = None
            self.session.collective_issued.disconnect(self._add_call)

    def _before_replay(self, graph: Any) -> tuple[_Contents | None, range]:
        """What the graph holds, and the ids that its collectives have got."""
        self._native.count_replay(self.recorder)
        if not self._has_replayed:
            self._has_replayed = True
            progress = self.session.sources.get(DeviceProgress.name)
            if isinstance(progress, DeviceProgress):
                progress.follow_device_in_use()
        contents = self._contents.get(graph)
        if contents is None:
            self._say_what_is_unknown()
        if not contents or not (count := len(contents.calls)):
            return contents, range(0)
        if self._open and contents is not self._open and not self._device.is_marking():
            self._open.calls.extend(contents.calls)  # it becomes a part of the outer graph
            return None, range(0)
        last = contents.calls.issue(_REPLAYED | (_FOLLOWED if self._device.is_marking() else 0))
        self._device.begin_calls(self._log, last - count + 1, last)
        return contents, range(last - count + 1, last + 1)

    def _after_replay(self, replay: tuple[_Contents | None, range] | None) -> None:
        contents, ids = replay or (None, range(0))
        if ids:
            self._device.end_calls(self._log, ids[0], ids[-1])
        if contents and contents.steps > 0 and not self.session.counts_own_steps:
            self.session.finish_step(self.recorder.step + contents.steps)
        elif not ids and time.monotonic() >= self._next_mark:
            self._next_mark = time.monotonic() + _MARK_EVERY_S
            self._device.mark(MarkKind.END, REPLAY_LABEL)

    def _say_what_is_unknown(self) -> None:
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            self.session.gap(
                "a graph was captured before the recording, so its collectives are not recorded"
            )
