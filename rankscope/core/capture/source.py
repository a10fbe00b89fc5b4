"""A source hooks one thing in the training process. Its failures never reach the job."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar

from rankscope.core.capture.events import Signal

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

P = ParamSpec("P")
T = TypeVar("T")

PACKAGES = ("rankscope", "rankscope_flight_recorder", "rankscope_profiler", "rankscope_sanitizer")
"""Those whose code runs in the job. Their frames are left out of its stacks."""


class Unavailable(Exception):
    """The source cannot work here. `doctor` shows the reason and the advice."""

    def __init__(self, reason: str, advice: str = "", *, expected: bool = False) -> None:
        super().__init__(reason)
        self.advice = advice
        self.expected = expected
        """Nothing is missed, as with GPU sources on a machine that has none, so it is no `gap`."""


class Source:
    """A source's module must import neither torch nor numpy: it may load before the job's code."""

    name: ClassVar[str]
    """For `--disable`, and for `--sanitize` if it is a sanitizer."""
    description: ClassVar[str]
    is_sanitizer: ClassVar[bool] = False
    needs_torch: ClassVar[bool] = True
    """It starts once torch is imported."""
    uses_torch_abi: ClassVar[bool] = False
    """It calls into libtorch natively, so it starts only on a torch where that is known to work."""

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.recorder = session.recorder
        self.running = True
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        """Installs the hooks, each with its undoing (`on_stop`). May raise `Unavailable`."""
        raise NotImplementedError

    def finish(self) -> None:
        """The last chance to write: the source is about to stop, or the interpreter to exit."""

    def stop(self) -> None:
        self.running = False
        self._undo.close()

    def on_stop(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def guard(self, hook: Callable[P, T]) -> Callable[P, T | None]:
        """Hides a hook from Dynamo, mutes it after `stop` or a fork, and contains its errors."""

        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if self.running:
                try:
                    return hook(*args, **kwargs)
                except Exception as error:
                    self.session.fail(self, error)
            return None

        return shield(guarded)

    def subscribe(self, signal: Signal[T], listener: Callable[[T], object]) -> None:
        guarded = self.guard(listener)
        signal.connect(guarded)
        self.on_stop(lambda: signal.disconnect(guarded))

    def patch(self, owner: Any, attribute: str, replacement: object) -> None:
        """If others patch over it, it stays in their chain, so it must forward once stopped."""
        original = vars(owner)[attribute]
        setattr(owner, attribute, replacement)

        def restore() -> None:
            if vars(owner).get(attribute) is replacement:
                setattr(owner, attribute, original)

        self.on_stop(restore)


def shield(hook: Callable[P, T]) -> Callable[P, T]:
    """Runs a hook unseen by Dynamo, and leaves it out of the tracebacks that pass through it."""
    from rankscope._native import capture  # absent where only analysis is possible

    return capture.Shield(hook)


def forwarding(original: Callable[P, T], before: Callable[..., object]) -> Callable[P, T]:
    """`original`, announced to `before` with the same arguments."""

    def forward(*args: P.args, **kwargs: P.kwargs) -> T:
        before(*args, **kwargs)
        return original(*args, **kwargs)

    return functools.wraps(original)(forward)
