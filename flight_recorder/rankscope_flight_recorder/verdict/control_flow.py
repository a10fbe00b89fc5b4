"""The loops and conditions around a line, where this machine has the source."""

import ast
import functools
import re
from collections.abc import Iterable

from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.run import Rank
from rankscope.core.source_lines import source_file

_RANK = r"(\w+\.)*(\w*rank|process_index)(\(\))?"
_IS_RANK_ZERO = re.compile(
    rf"{_RANK} == 0|not {_RANK}|{_RANK} in [(\[{{](-1, 0|0, -1)[)\]}}]"
    r"|(\w+\.)*(is_(global_zero|world_process_zero|rank_?(0|zero)|ma(in|ster)(_process)?)"
    r"|master_process)(\(\))?",
    re.IGNORECASE,
)


def rank_zero_branch(rank: Rank, stack: Stack, stacks_of_peers: Iterable[Stack]) -> Frame | None:
    """An `if rank == 0` that the stack passes through, and that has no `else` with a peer in it."""
    peers = {frame for one in stacks_of_peers for frame in one}
    for frame in (one for one in stack if one.is_user_code and rank.number == 0):
        lines_of_peers = [one.line for one in peers if one.file_name == frame.file_name]
        for node in _blocks(rank, frame) or ():
            if (
                isinstance(node, ast.If)
                and any(_holds(statement, frame.line) for statement in node.body)
                and _admits_only_rank_zero(node.test)
                and not any(_holds(node, line) for line in lines_of_peers)
            ):
                return frame._replace(line=node.lineno)
    return None


def is_after_the_loop(rank: Rank, frame: Frame, line_in_loop: int) -> bool | None:
    """Whether the frame lies past the innermost loop around that line. None without the source."""
    if (blocks := _blocks(rank, frame)) is None:
        return None
    loops = [one for one in blocks if not isinstance(one, ast.If) and _holds(one, line_in_loop)]
    return frame.line > min((loop.end_lineno or 0 for loop in loops), default=0)


def _admits_only_rank_zero(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_admits_only_rank_zero, test.values))
    is_small = sum(1 for _ in ast.walk(test)) < 32  # `unparse` recurses
    return is_small and _IS_RANK_ZERO.fullmatch(ast.unparse(test)) is not None


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _blocks(rank: Rank, frame: Frame) -> list[ast.stmt] | None:
    source = source_file(frame.file, rank.process.last_seen)
    return _parse(source) if source else None


@functools.lru_cache(maxsize=16)
def _parse(source: tuple[str, ...]) -> list[ast.stmt] | None:
    try:
        tree = ast.parse("\n".join(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While | ast.If)]
