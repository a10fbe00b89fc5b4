"""Which ranks are the odd ones, and which line they ran, or left out, that the others did not."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.model.vote import vote
from rankscope_sanitizer.drift.analysis.divergence import Divergence, Side
from rankscope_sanitizer.drift.records import Target
from rankscope_sanitizer.tap.reading import Line, line_of


@dataclass
class Activity:
    """What one line did to a rank's tensor while the replicas parted."""

    stack: Stack
    operator: str
    target: Target
    first_step: int
    calls: int = 0
    ran_before: bool = False

    @property
    def is_optimizer_step(self) -> bool:
        return self.target is Target.TENSOR and any("/optim/" in one.file for one in self.stack)


class Difference(NamedTuple):
    odd: Activity | None
    other: Activity | None

    @property
    def activity(self) -> Activity:
        return next(one for one in self if one)

    @property
    def calls(self) -> tuple[int, int]:
        return self.odd.calls if self.odd else 0, self.other.calls if self.other else 0


class Blame(NamedTuple):
    odd: list[Side]
    """Empty if the evidence does not decide."""
    reference: list[Side]
    lines: dict[int, list[Difference]]
    """For each odd rank, or for one of the suspects: the most telling first."""
    suspects: tuple[int, ...] = ()


class Judge:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.activities = functools.cache(self._activities)

    def blame(self, divergence: Divergence) -> Blame:
        first, second, *more = divergence.camps
        camp_of = {side.copy.rank: at for at, camp in enumerate(divergence.camps) for side in camp}
        unseen = self._unseen_replicas(divergence)
        outcome = vote(camp_of, unseen)
        if outcome.is_decisive:
            odd = [side for camp in (second, *more) for side in camp]
            return Blame(odd, first, {one.copy.rank: self._compare(one, first[0]) for one in odd})
        # A line that only one side ran convicts nobody if the unseen ranks may all have run it.
        if not more and not unseen:
            for odd, others in ((second, first), (first, second)):
                lines = {one.copy.rank: self._compare(one, others[0]) for one in odd}
                if all(self._convicts(lines[one.copy.rank], one, others[0]) for one in odd):
                    return Blame(odd, others, lines)
                if all(_left_a_fixed_setting(one, others[0]) for one in odd):
                    return Blame(odd, others, lines)
        lines = {second[0].copy.rank: self._compare(second[0], first[0])}
        return Blame([], first, lines, outcome.suspects)

    def _unseen_replicas(self, divergence: Divergence) -> int:
        """The ranks without a dump that share a group with all these replicas, or might."""
        missing = set(self._run.missing_ranks)
        if not missing:
            return divergence.unchecked
        ranks = {side.copy.rank for side in divergence.sides}
        groups = [group.members for group in self._run.groups if ranks <= set(group.members)]
        members = min(groups, key=len, default=tuple(missing))
        return divergence.unchecked + len(missing.intersection(members))

    def ever_ran(self, side: Side, activity: Activity) -> bool:
        stacks = np.unique(side.copy.history.writers()["stack"]).tolist()
        return line_of(activity.stack) in {line_of(self._run.stacks[one]) for one in stacks}

    def common_lines(self, odd: Side, other: Side) -> list[Activity]:
        """Lines that both ran alike, and that wrote to what then differed. The last first."""
        if odd.before is None:
            return []
        target = Target.GRADIENT if gradients_differ(odd, other) else Target.TENSOR
        if unequal_settings(odd, other):
            target = Target.OPTIMIZER
        return [
            one
            for one in reversed(self.activities(odd).values())
            if one.target is target
            and one.calls
            and not one.is_optimizer_step
            and "zero_" not in one.operator
        ]

    def _compare(self, odd: Side, other: Side) -> list[Difference]:
        mine, theirs = self.activities(odd), self.activities(other)
        pairs = [Difference(mine.get(line), theirs.get(line)) for line in {**mine, **theirs}]
        if not gradients_differ(odd, other):
            pairs = [pair for pair in pairs if pair.activity.target is not Target.GRADIENT]
        found = [pair for pair in pairs if pair.calls[0] != pair.calls[1]]
        return sorted(
            found, key=lambda pair: (pair.activity.target, -np.sign(pair.calls[0]), min(pair.calls))
        )

    def _convicts(self, differences: list[Difference], odd: Side, other: Side) -> bool:
        """In a tie, the odd side is the one that departed from what both did before."""
        if not differences or differences[0].activity.target is Target.OTHER:
            return False
        best = differences[0]
        rivals = [one for one in differences if one.activity.target is best.activity.target]
        verdicts = {_departed(one, odd, other) for one in rivals}
        return verdicts == {True}

    def _activities(self, side: Side) -> dict[Line, Activity]:
        rows = side.copy.history.writers()
        slot = side.copy.slot
        is_near = (rows["first_slot"] <= slot) & (slot <= rows["last_slot"])
        rows = rows[is_near | (rows["target"] == Target.OTHER)]
        found: dict[Line, Activity] = {}
        sites = np.unique(rows[["target", "stack", "operator"]])
        for target, stack, operator in sites.tolist():
            own = rows[
                (rows["stack"] == stack)
                & (rows["operator"] == operator)
                & (rows["target"] == target)
            ]
            calls, ran_before = _calls_between(own, Target(target), *side.checks)
            frames = self._run.stacks[stack]
            fresh = Activity(
                frames, self._run.strings[operator], Target(target), int(own["step"][0])
            )
            if calls or ran_before:
                activity = found.setdefault(line_of(frames), fresh)
                if activity.target == target:
                    activity.calls += calls
                    activity.ran_before |= ran_before
        return found


def gradients_differ(one: Side, other: Side) -> bool:
    """A step with a closure makes its gradients after its check, so the next check has them."""
    if one.before is None or other.before is None:
        return False
    mine, theirs = (
        side.copy.history.column(side.copy.slot + 1)[[side.before or 0, side.after]]
        for side in (one, other)
    )
    return bool((mine != theirs).any())


def unequal_settings(one: Side, other: Side) -> dict[str, tuple[float, float]]:
    """Those of their optimizers, in the step that set them apart."""
    if one.before is None or other.before is None:
        return {}
    names = sorted(one.copy.history.settings.keys() & other.copy.history.settings.keys())
    pairs = {
        name: (_setting(one, name)[one.before], _setting(other, name)[other.before])
        for name in names
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _setting(side: Side, name: str) -> list[float]:
    history = side.copy.history
    numbers: list[float] = (~history.column(history.settings[name])).view(np.float32).tolist()
    return numbers


def _left_a_fixed_setting(odd: Side, other: Side) -> bool:
    """Both began with a value that the other kept for good. A schedule would have moved it."""
    return any(
        set(_setting(other, name)) == {_setting(odd, name)[0]}
        for name in unequal_settings(odd, other)
    )


def _departed(difference: Difference, odd: Side, other: Side) -> bool:
    mine, theirs = difference.calls
    if difference.activity.is_optimizer_step and (mine and theirs):
        return _steps_amiss(odd) > _steps_amiss(other)
    both_ran_it = all(one and one.ran_before for one in difference)
    if both_ran_it:
        return mine == 0
    return mine > 0 and theirs == 0 and not difference.activity.is_optimizer_step


def _steps_amiss(side: Side) -> bool:
    """Whether it stepped at another pace, in collectives, than it had until then."""
    history = side.copy.history
    if not side.before:
        return False
    positions = sum(history.column(slot).astype(np.int64) for slot in history.positions.values())
    paces = np.diff(positions) / np.diff(history.checks)
    return bool((paces[side.before : side.after] != np.median(paces[: side.before])).any())


def _calls_between(rows: Rows, target: Target, equal: int, unequal: int) -> tuple[int, bool]:
    """How often a site ran to any effect between two checks, and whether it did just before."""
    # What is done to a gradient or an optimizer may show in the weights one check later.
    first, last = equal + (target is Target.TENSOR), unequal
    if target is Target.OTHER:
        return int(first <= rows["check"][0] <= unequal), False
    checks = rows["check"].astype(np.int64)
    until = np.append(checks[1:], last + 1)
    spans = np.minimum(until, last + 1) - np.maximum(checks, first)
    earlier = rows["calls"][checks < first]
    return int((spans.clip(0) * rows["calls"]).sum()), bool(len(earlier) and earlier[-1])
