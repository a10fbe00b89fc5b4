"""Stack samples as a tree of frames, each as wide as its share."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.samples import training_samples


@dataclass(eq=False)
class Node:
    frame: Frame | None
    parent: "Node | None"
    stack: Stack = ()
    """The most frequent one through it."""
    depth: int = 0
    count: int = 0
    offset: int = 0
    """The samples to its left."""
    children: "dict[Frame, Node]" = field(default_factory=dict)
    """The widest first."""

    def path(self) -> "list[Node]":
        """From the root to itself."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def walk(self, least: float = 0) -> "Iterator[Node]":
        """Left to right, leaving out what has fewer samples than `least`."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            wide = itertools.takewhile(lambda child: child.count >= least, node.children.values())
            pending += reversed(list(wide))


def main_thread_samples(rank: Rank, rows: Rows) -> Rows:
    """The other threads mostly sleep, and would drown it."""
    main = rank.main_thread
    known = main is not None and (rows["thread"] == main.id).any()
    is_main: Rows = rows["thread"] == (main.id if main and known else rows["thread"][:1])
    return is_main


def flame(run: Run, numbers: Sequence[int], all_frames: bool, step: int | None = None) -> Node:
    counts: Counter[int] = Counter()
    for rank in (run.ranks[number] for number in numbers if number in run.ranks):
        rows = rank.samples[main_thread_samples(rank, rank.samples)]
        if step is not None:
            rows = _samples_of_steps(Activity(run, rank, [step]))
        stacks, which = np.unique(rows["stack"], return_inverse=True)
        totals = np.bincount(which, rows["count"], len(stacks)).astype(np.int64)
        counts.update(dict(zip(stacks.tolist(), totals.tolist(), strict=True)))
    root = Node(None, None)
    stacks_by_count = sorted((-count, run.stacks[index]) for index, count in counts.items())
    for count, stack in stacks_by_count:
        if stack and count < 0:
            _add(root, stack, -count, all_frames)
    for node in root.walk():
        node.children = dict(sorted(node.children.items(), key=lambda item: -item[1].count))
        offset = node.offset
        for child in node.children.values():
            child.offset, offset = offset, offset + child.count
    return root


def _samples_of_steps(activity: Activity) -> Rows:
    samples = training_samples(activity)
    return samples.rows[activity.steps.keeps(samples.rows["start"])]


def _add(root: Node, stack: Stack, count: int, all_frames: bool) -> None:
    node, frames = root, stack[::-1]
    root.count, root.stack = root.count + count, root.stack or stack
    # Below the user's code, the first library frame says what the line was doing.
    last_own = max((at for at, frame in enumerate(frames) if frame.is_user_code), default=None)
    for at, frame in enumerate(frames):
        if all_frames or last_own is None or frame.is_user_code or at == last_own + 1:
            if frame not in node.children:
                node.children[frame] = Node(frame, node, stack, node.depth + 1)
            node = node.children[frame]
            node.count += count
