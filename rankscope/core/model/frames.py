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
_TORCH_PATH = re.compile(r"(-packages|^)/?torch/|" + _TORCH_SOURCE)
_FRAMEWORK_PATH = re.compile(
    _TORCH_PATH.pattern
    + r"|/lib(64)?/python\d[\d.]*t?/(?!(site|dist)-packages/)|^<(?!stdin|ipython-input)"
)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_LONGEST_STATEMENT = 10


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

    @property
    def is_torch(self) -> bool:
        """With the code that it generates."""
        return _matches(_TORCH_PATH, self.file)

    @property
    def place(self) -> str:
        """`train.py:7`"""
        name = self.file_name
        if name == "__init__.py":
            name = "/".join(self.file.replace("\\", "/").split("/")[-2:])
        return f"{name}:{self.line}" if self.line else name

    def __str__(self) -> str:
        return f"{self.place} in {self.function}" if self.place else self.function


Stack = tuple[Frame, ...]
"""Innermost frame first."""


class Line(NamedTuple):
    """The line that a stack stands for in a table. Stacks with the same one share a row."""

    user: Frame
    library: Frame | None = None
    """What a framework was running for the user's frame, which may be only `trainer.fit()`."""

    def __str__(self) -> str:
        """`train.py:7 in main`, or `train.py:7 > losses.py:40 in masked_loss`"""
        return f"{self.user.place} > {self.library}" if self.library else str(self.user)


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code; failing that, the nearest thing to it."""
    python = [frame for frame in stack if not frame.native]
    users = (frame for frame in python if frame.is_user_code)
    installed = (frame for frame in python if not frame.is_framework)
    return next(users, None) or next(installed, None) or next(iter(python or stack), None)


def library_frame(stack: Stack) -> Frame | None:
    """The innermost frame outside torch, if it is in a library that the user's code called."""
    innermost = next((frame for frame in stack if not frame.is_framework), None)
    if innermost is None or innermost.is_user_code or innermost == user_frame(stack):
        return None
    return innermost


def line_of(stack: Stack) -> Line | None:
    frame, library = user_frame(stack), library_frame(stack)
    if frame is None:
        return None
    return Line(in_named_function(frame, stack), library and in_named_function(library, stack))


def in_named_function(frame: Frame, stack: Stack) -> Frame:
    """A comprehension counts as a part of the function around it, as it does from Python 3.12."""
    if frame.function not in _COMPREHENSIONS:
        return frame
    for caller in stack[stack.index(frame) :]:
        if caller.file == frame.file and caller.function not in _COMPREHENSIONS:
            is_around = abs(caller.line - frame.line) <= _LONGEST_STATEMENT
            return frame._replace(function=caller.function) if is_around else frame
    return frame


def parting_frames(first: Stack, second: Stack) -> tuple[Frame, Frame] | None:
    """The outermost frames at which two stacks differ."""
    for mine, theirs in zip(reversed(first), reversed(second), strict=False):
        if mine.portable != theirs.portable:
            return mine, theirs
    return None


@functools.lru_cache(maxsize=8192)
def _matches(pattern: re.Pattern[str], file: str) -> bool:
    return pattern.search(file.replace("\\", "/")) is not None
