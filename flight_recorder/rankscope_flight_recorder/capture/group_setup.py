"""Records the time in `init_process_group` and `new_group`, where a job can hang too."""

import collections
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from rankscope.core.capture import membership
from rankscope.core.capture.import_hook import hide_this_frame
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.model.span_kind import SpanKind
from rankscope_flight_recorder.notes import SetupBegan, SetupEnded


class GroupSetup(Source):
    name = "group_setup"
    description = "time in init_process_group and new_group"

    def start(self) -> None:
        import torch.distributed as dist

        if not dist.is_available():
            raise Unavailable("this torch was built without torch.distributed", expected=True)
        self._noted = False
        for name in ("init_process_group", "new_group"):
            original = getattr(dist.distributed_c10d, name)
            observed = self._observed(original)
            for module in modules_that_import(name, original):
                self.patch(module, name, observed)

    def _observed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        begin, end = self.guard(self._begin), self.guard(self._end)

        def observed(*args: Any, **kwargs: Any) -> Any:
            span = begin(original, args, kwargs)
            raised = True
            try:
                result, raised = original(*args, **kwargs), False
                return result
            except BaseException as error:
                hide_this_frame(error)
                raise
            finally:
                end(span, raised)

        return functools.wraps(original)(observed)

    def _begin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
        is_initialised = sys.modules["torch.distributed"].is_initialized()
        if function.__name__ == "init_process_group" and not is_initialised:
            membership.begin_joining(self.session, given)
        ranks = given.get("ranks")
        members = sorted(map(int, ranks)) if isinstance(ranks, list | tuple | range) else None
        # Only members wait in `new_group`, and a large job makes thousands of groups.
        if members is None or self.session.process["rank"] in members:
            calls = self.session.kept(_no_calls)
            calls[key := (function.__name__, str(members))] += 1
            began = SetupBegan(
                function=function.__name__,
                members=members,
                number=calls[key],
                place=sys.modules["torch.distributed.distributed_c10d"]._world.group_count,
                is_local=bool(given.get("use_local_synchronization")),
                stack=self.recorder.stack(),
            )
            self.session.record(began)
            self._noted = True
        return self.recorder.begin_span(
            SpanKind.GROUP_SETUP, self.session.intern(function.__name__)
        )

    def _end(self, span: int | None, raised: bool) -> None:
        if self._noted:
            self._noted = False
            self.session.record(SetupEnded(raised=raised))
        self.recorder.end_span(span or 0)
        self.session.group_created.emit(None)


def _no_calls(_: object) -> collections.Counter[object]:
    return collections.Counter()


def modules_that_import(name: str, function: object) -> list[Any]:
    """torch's own modules, and the script, which may have taken the function by name."""
    return [
        module
        for module_name, module in list(sys.modules.items())
        if module_name.startswith(("torch.distributed", "__main__"))
        and getattr(module, "__dict__", {}).get(name) is function
    ]
