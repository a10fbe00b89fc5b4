"""Where every rank is, merged into one tree."""

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.process import ThreadState
from rankscope.core.text import name_ranks
from rankscope_flight_recorder.verdict.standing.activity import main_stack
from rankscope_tui.code import Hidden, comparable, without_libraries
from rankscope_tui.models.standing import state_words
from rankscope_tui.reading import Reading

_DEEPEST_BRANCHING = 100


class Heading(NamedTuple):
    """It opens a branch."""

    title: str
    states: tuple[str, ...] = ()
    role: str = ""


class TreeLine(NamedTuple):
    prefix: str
    content: Frame | Hidden | Heading
    section: str
    ranks: frozenset[int]
    rank: int
    """It speaks for the others, with `stack`."""
    stack: Stack


@dataclass
class _Branch:
    """Stacks that are the same down to `depth`."""

    depth: int
    ranks_with: dict[Stack, list[int]] = field(default_factory=dict)

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(number for ranks in self.ranks_with.values() for number in ranks)


def stack_tree(reading: Reading, all_frames: bool) -> list[TreeLine]:
    sections: dict[str, _Branch] = collections.defaultdict(lambda: _Branch(0))
    simplified = functools.cache(comparable)
    for rank in reading.run:
        threads = [
            (_section(thread), thread.stack)
            for thread in rank.threads
            if thread is not rank.main_thread
        ]
        for section, stack in (("main thread", main_stack(rank)), *threads):
            if shown := simplified(stack):
                sections[section].ranks_with.setdefault(shown, []).append(rank.number)
    tree = _Tree(reading, all_frames)
    order = sorted(sections, key=lambda name: (name != "main thread", name != "workers", name))
    return [line for name in order for line in tree.lines(name, sections[name], "", "", 0)]


def _section(thread: ThreadState) -> str:
    return "workers" if thread.worker_pid else "other threads"


class _Tree:
    def __init__(self, reading: Reading, all_frames: bool) -> None:
        self._roles, self._states = reading.roles, reading.derived(state_words)
        self._all_frames = all_frames

    def lines(
        self, section: str, branch: _Branch, head: str, indent: str, level: int
    ) -> Iterator[TreeLine]:
        ranks = branch.ranks
        stack, alike = min(branch.ranks_with.items(), key=lambda item: self._prominence(item[1]))
        common = _common_depth(list(branch.ranks_with), branch.depth)
        children = self._split(branch, common) if level < _DEEPEST_BRANCHING else []
        rank = min(alike, key=lambda number: self._prominence([number]))
        heading = self._heading(section, ranks, is_root=not level, is_leaf=not children)
        yield TreeLine(head, heading, section, ranks, rank, stack)
        frames = stack[::-1][branch.depth : common if children else None]
        # The frames at which branches part, and at which they end, always matter.
        keep = [*([0] if level else []), *([] if children else [len(frames) - 1])]
        for frame in frames if self._all_frames else without_libraries(frames, keep):
            yield TreeLine(
                indent + ("│ " if children else "  "), frame, section, ranks, rank, stack
            )
        for child in children:
            joint, rest = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
            yield from self.lines(section, child, indent + joint, indent + rest, level + 1)

    def _heading(
        self, section: str, ranks: frozenset[int], *, is_root: bool, is_leaf: bool
    ) -> Heading:
        title = f"{section.capitalize()} of {name_ranks(ranks)}" if is_root else name_ranks(ranks)
        if section != "main thread" or not is_leaf:
            return Heading(title)
        roles = {self._roles.get(number, "") for number in ranks}
        states = tuple(sorted({self._states[number] for number in ranks}))
        return Heading(title, states, roles.pop() if len(roles) == 1 else "")

    def _split(self, branch: _Branch, depth: int) -> list[_Branch]:
        children: dict[object, _Branch] = collections.defaultdict(lambda: _Branch(depth))
        for stack, ranks in branch.ranks_with.items():
            children[_key(stack, depth)].ranks_with[stack] = ranks
        ordered = sorted(children.values(), key=lambda child: self._prominence([*child.ranks]))
        return ordered if len(ordered) > 1 else []

    def _prominence(self, ranks: Sequence[int]) -> tuple[bool, int, int]:
        return not any(number in self._roles for number in ranks), len(ranks), min(ranks)


def _key(stack: Stack, depth: int) -> object:
    return stack[-1 - depth].portable if depth < len(stack) else None


def _common_depth(stacks: list[Stack], depth: int) -> int:
    shortest = min(map(len, stacks))
    while depth < shortest and len({_key(stack, depth) for stack in stacks}) == 1:
        depth += 1
    return depth
