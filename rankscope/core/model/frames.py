"""Stack frames, and which of them are the user's own code."""

import functools
import re
from typing import NamedTuple

_TORCH_SOURCE = (
    r"(^|/)torch/(_\w+|amp|autograd|cuda|distributed|fx|multiprocessing|nn|optim|utils)[/.]"
    r"|/torchinductor_"
)
_LIBRARY_PATH = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d[\d.]*t?/|/[Pp]ython\d*/Lib/"
    r"|^<(?!stdin|ipython-input)|^\?*$|" + _TORCH_SOURCE
)
_FRAMEWORK_PATH = re.compile(
    r"(-packages|^)/?torch/|"
    + _TORCH_SOURCE
    + r"|/lib(64)?/python\d[\d.]*t?/(?!(site|dist)-packages/)|^<(?!stdin|ipython-input)"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    native: bool = False

    @property
    def file_name(self) -> str:
        return self.file.replace("\\", "/").rpartition("/")[2]

    @property
    def portable(self) -> "Frame":
        """Without its folder, since hosts may keep the same code in different ones."""
        return self._replace(file=self.file_name)

    @property
    def is_user_code(self) -> bool:
        return not self.native and not _matches(_LIBRARY_PATH, self.file)

    @property
    def is_framework(self) -> bool:
        """torch, the standard library or generated code, but not a library on top of torch."""
        return self.native or _matches(_FRAMEWORK_PATH, self.file)

    def __str__(self) -> str:
        name = self.file_name
        if name == "__init__.py":
            name = "/".join(self.file.replace("\\", "/").split("/")[-2:])
        place = f"{name}:{self.line}" if self.line else name
        return f"{place} in {self.function}" if place else self.function


Stack = tuple[Frame, ...]
"""Innermost frame first."""


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code; failing that, the nearest thing to it."""
    python = [frame for frame in stack if not frame.native]
    own = (frame for frame in python if frame.is_user_code)
    installed = (frame for frame in python if not frame.is_framework)
    return next(own, None) or next(installed, None) or next(iter(python or stack), None)


def parting_frames(one: Stack, other: Stack) -> tuple[Frame, Frame] | None:
    """The outermost frames at which two stacks differ."""
    for mine, theirs in zip(reversed(one), reversed(other), strict=False):
        if mine.portable != theirs.portable:
            return mine, theirs
    return None


@functools.lru_cache(maxsize=8192)
def _matches(pattern: re.Pattern[str], file: str) -> bool:
    return pattern.search(file.replace("\\", "/")) is not None
