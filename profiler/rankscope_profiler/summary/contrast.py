"""Some steps of a rank beside others: which parts and lines take longer in them."""

import math
from dataclasses import dataclass, field

from rankscope.core.model.frames import Stack, line_of
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.parts import PAUSES, breakdown
from rankscope_profiler.summary.samples import exposed_samples

UNDIVIDED = "forward, backward and other"

_MOST_LINES = 10
_STANDARD_ERRORS = 2  # the steps are known to differ, and this only says where


@dataclass(frozen=True)
class Contrast:
    """Times per step."""

    name: str
    usual_ns: int
    time_ns: int
    is_clear: bool = True
    """False if there are too few stack samples to tell the difference from chance."""
    _stack: Stack = field(default=(), repr=False, compare=False)

    @property
    def excess_ns(self) -> int:
        return self.time_ns - self.usual_ns

    @property
    def stack(self) -> Stack:
        return self._stack


def contrast_parts(usual: Rows, chosen: Rows) -> list[Contrast]:
    """From two sets of STEP_PARTS. The rows of each side add up to its mean step."""
    is_divided = all((side["forward"] != UNKNOWN).any() for side in (usual, chosen))
    before, after = part_times(usual, is_divided), part_times(chosen, is_divided)
    return [
        Contrast(name, before[name], after[name]) for name in before if before[name] or after[name]
    ]


def part_times(parts: Rows, is_divided: bool) -> dict[str, int]:
    times = {name.removesuffix("_ns"): time or 0 for name, time in vars(breakdown(parts)).items()}
    rest = times.pop("other")
    for name in PAUSES:
        times[name] = min(int(parts[name].mean()), rest)
        rest -= times[name]
    if is_divided:
        return times | {"other": rest}
    rest += times.pop("forward") + times.pop("backward")
    return times | {UNDIVIDED: rest}


def contrast_lines(activity: Activity, usual: Rows, chosen: Rows) -> list[Contrast]:
    """The lines that take longer in the chosen steps, the largest excess first."""
    samples = activity.once(exposed_samples)
    usual, chosen = usual & samples.seen, chosen & samples.seen
    if not usual.any() or not chosen.any():
        return []
    usual_steps, steps = int(usual.sum()), int(chosen.sum())
    before = samples.in_steps(usual).by(activity.run, line_of)
    contrasts = []
    for line, (count, stack) in samples.in_steps(chosen).by(activity.run, line_of).items():
        usual_count = before[line].samples if line in before else 0
        # If nothing changed, each of the line's samples falls into the chosen steps by this chance.
        chance, both = steps / (steps + usual_steps), count + usual_count
        bar = both * chance + _STANDARD_ERRORS * math.sqrt(both * chance * (1 - chance))
        contrasts.append(
            Contrast(
                name=str(line),
                usual_ns=usual_count * samples.period_ns // usual_steps,
                time_ns=count * samples.period_ns // steps,
                is_clear=count > max(bar, 1),
                _stack=activity.run.stacks[stack],
            )
        )
    contrasts.sort(key=lambda contrast: -contrast.excess_ns)
    return [contrast for contrast in contrasts[:_MOST_LINES] if contrast.excess_ns > 0]
