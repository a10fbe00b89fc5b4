"""Records torch's collectives on symmetric memory, which bypass c10d and its backends."""

import sys
import weakref
from typing import Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.capture.torch_graphs import is_capturing
from rankscope.core.capture.wrappers import wrap
from rankscope.core.model.collectives import CollectiveFlag, Op
from rankscope_flight_recorder.capture.c10d.calls import CallWriter
from rankscope_flight_recorder.capture.c10d.groups import Groups
from rankscope_flight_recorder.capture.c10d.kernels import Finish, Kernels
from rankscope_flight_recorder.capture.c10d.operators import Operator, describe_operator
from rankscope_flight_recorder.capture.device_progress import DeviceProgress

_MODULE = "torch.distributed._symmetric_memory"
_LANE = "symm_mem"
_ALL_REDUCES = (
    "multimem_all_reduce_",
    "multimem_one_shot_all_reduce",
    "multimem_one_shot_all_reduce_out",
    "one_shot_all_reduce",
    "one_shot_all_reduce_copy",
    "one_shot_all_reduce_copy_out",
    "one_shot_all_reduce_out",
    "two_shot_all_reduce_",
    "two_shot_all_reduce_out",
)
# Operator: its kind, the argument that it reads, and the argument that it writes.
_OPERATORS: dict[str, tuple[Op, int | None, int | None]] = {
    **dict.fromkeys(_ALL_REDUCES, (Op.ALL_REDUCE, 0, 0)),
    "multimem_all_gather_out": (Op.ALL_GATHER, 0, 2),
    "multimem_one_shot_reduce_out": (Op.REDUCE, 0, 0),
    "reduce_scatter_out": (Op.REDUCE_SCATTER, 0, 3),
    "nvshmem_broadcast": (Op.BROADCAST, 0, 0),
    "nvshmem_all_to_all": (Op.ALL_TO_ALL, 0, 1),
    # The splits of these lie on the device, so the sizes of their buffers say nothing.
    **dict.fromkeys(
        ("all_to_all_vdev", "all_to_all_vdev_2d", "all_to_all_vdev_2d_offset"),
        (Op.ALL_TO_ALL, None, None),
    ),
}


def _find_operators() -> tuple[list[Operator], list[str]]:
    operators = sys.modules["torch"].ops.symm_mem
    present = [name for name in _OPERATORS if hasattr(operators, name)]
    return [
        describe_operator(getattr(operators, name).default, "group_name", *_OPERATORS[name])
        for name in present
    ], []


_KERNELS = Kernels(_LANE, _find_operators)


class SymmetricMemory(Source):
    name = "symmetric_memory"
    description = "torch's collectives on symmetric memory"

    def start(self) -> None:
        self._torch: Any = sys.modules["torch"]
        if not self._torch.distributed.is_available():
            raise Unavailable("this torch was built without torch.distributed", expected=True)
        # Nothing counts these calls for us, so ranks that began to record apart would not line up.
        self._sees_all_calls = not self._torch.distributed.is_initialized()
        self._lanes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.on_stop(when_imported(_MODULE, self.guard(self._install)))

    def _install(self) -> None:
        from rankscope._native import device

        self._device, self._groups = device, self.session.kept(Groups)
        self._calls = CallWriter(self._groups.log.calls)
        for function in ("rendezvous", "get_symm_mem_workspace"):
            wrap(self, sys.modules[_MODULE], function, self.guard(self._say_what_is_unseen))
        self.on_stop(_KERNELS.remove)
        _KERNELS.install(self.guard(self._observe))

    def _say_what_is_unseen(self, *_: object, **__: object) -> None:
        self.session.gap(
            "fused, captured and hand-written collectives on symmetric memory are not recorded",
            "A wait in one of those looks like a kernel that does not end.",
        )

    def _observe(self, operator: Operator, args: tuple[Any, ...]) -> Finish | None:
        device = args[0].device
        if not self._sees_all_calls:
            self.session.gap(
                "collectives on symmetric memory are not recorded",
                "Begin recording before init_process_group, as `rankscope run` does.",
            )
            return None
        if is_capturing(getattr(self._torch, device.type, None)):
            self._say_what_is_unseen()
            return None
        try:
            resolve = self._torch._C._distributed_c10d._resolve_process_group
            group = resolve(args[operator.process_group])
        except RuntimeError:  # torch refuses the call too
            return None
        if group not in self._lanes:
            self._lanes[group] = self._groups.add_lane(group, _LANE)
        flags = CollectiveFlag.ON_DEVICE
        progress = self.session.sources.get(DeviceProgress.name)
        is_followed = isinstance(progress, DeviceProgress) and progress.follows(device)
        if is_followed:
            flags |= CollectiveFlag.FOLLOWED
        inputs = [] if operator.reads is None else [args[operator.reads]]
        outputs = [] if operator.writes is None else [args[operator.writes]]
        call = self._calls.id_of(operator, args, inputs, outputs)
        log = self._groups.log
        number = log.issue(self._lanes[group], operator.code, call, -1, 0, flags.value)
        if not is_followed:
            return None
        self._device.begin_calls(log, number, number)  # they all run on the current stream
        return lambda result, raised: self._device.end_calls(log, number, number)
