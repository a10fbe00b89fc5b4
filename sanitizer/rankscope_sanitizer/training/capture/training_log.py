"""The rings of the `training` source. Old steps are thinned, but a jump keeps its neighbours."""

import array
import collections
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.rings import RecordRing
from rankscope_sanitizer.training import records
from rankscope_sanitizer.training.records import StepRow

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

Row = Sequence[float]

_FIRST_STEPS = 8
_BEFORE_A_JUMP, _AFTER_A_JUMP = 32, 12
_MOST_OPTIONS = 64
LARGEST_FLOAT = 3e38
_LOSS, _GRADIENT = operator.attrgetter("loss"), operator.attrgetter("gradient")


class ThinnedRing:
    """Holds every `stride`th step of the whole run, and doubles the stride whenever it is full."""

    def __init__(self, ring: RecordRing) -> None:
        self._ring = ring
        self._steps = array.array("i", bytes(4 * ring.capacity))
        """Of each record, or 0 for one that stays for good."""
        self._stride = 1
        self._used = self._cursor = self._steps_seen = 0

    def write(self, step: int, rows: Sequence[Row]) -> None:
        self._steps_seen += 1
        stays = self._steps_seen <= _FIRST_STEPS and self._used < self._ring.capacity // 4
        if not stays and step % self._stride:
            return
        for row in rows:
            if self._used < self._ring.capacity:
                self._steps[self._used] = 0 if stays else step
                self._used += 1
                self._ring.push(*row)
            elif (position := self._thinned_out(step)) is not None:
                self._steps[position] = step
                self._ring.replace(position + 1, *row)

    def _thinned_out(self, step: int) -> int | None:
        while step % self._stride == 0 and self._stride <= step:
            while self._cursor < self._used:
                self._cursor += 1
                if self._steps[self._cursor - 1] % self._stride:
                    return self._cursor - 1
            self._stride, self._cursor = 2 * self._stride, 0
        return None


class _Table:
    def __init__(
        self, session: "Session", name: str, columns: str, capacities: Sequence[int]
    ) -> None:
        newest, history, jumps = capacities
        self._newest = _ring(session, f"{name}/newest", columns, newest)
        self._history = ThinnedRing(_ring(session, name, columns, history, kept=True))
        self.jumps = _ring(session, f"{name}/jumps", columns, jumps)

    def write(self, step: int, rows: Sequence[Row]) -> None:
        for row in rows:
            self._newest.push(*row)
        self._history.write(step, rows)


class TrainingLog:
    """Get it with `session.kept`."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._parameters = _ring(
            session, records.PARAMETERS, records.PARAMETER_COLUMNS, 1 << 13, kept=True
        )
        self.evaluations = _ring(session, records.EVALUATIONS, records.EVALUATION_COLUMNS, 1 << 11)
        self.epochs = _ring(session, records.EPOCHS, records.EPOCH_COLUMNS, 1 << 9)
        self._steps = _Table(
            session, records.STEPS, records.STEP_COLUMNS, (1 << 13, 1 << 11, 1 << 12)
        )
        self._values = _Table(
            session, records.VALUES, records.VALUE_COLUMNS, (1 << 16, 1 << 15, 1 << 14)
        )
        self._slots: dict[str, int] = {}
        self._options: dict[object, int] = {}
        self._recent: collections.deque[StepRow] = collections.deque(maxlen=_BEFORE_A_JUMP)
        self._previous_values: Sequence[Row] = ()
        self._steps_after_jump = 0

    def slot_of(self, name: str, tensor: Any, is_loose: bool) -> int | None:
        """None once there is no room for more parameters."""
        if name not in self._slots and len(self._slots) < min(self._parameters.capacity, 1 << 16):
            self._slots[name] = len(self._slots)
            dtype = self._session.intern(str(tensor.dtype).removeprefix("torch."))
            self._parameters.push(
                self._slots[name], self._session.intern(name), dtype, is_loose, tensor.numel()
            )
        elif name not in self._slots:
            self._session.gap(
                "the training check leaves out some parameters, as there are too many"
            )
        return self._slots.get(name)

    def options_id(self, optimizer: str, options: tuple[tuple[str, object], ...]) -> int:
        """A schedule may change an option in every step, which must not fill the table of names."""
        key = optimizer, options
        if key not in self._options and len(self._options) < _MOST_OPTIONS:
            words = sorted(f"{name}={value}".replace(" ", "") for name, value in options)
            self._options[key] = self._session.intern(" ".join([optimizer, *words]))
        return self._options.get(key, 0)

    def write_step(self, row: StepRow, values: Sequence[Row]) -> None:
        self._steps.write(row.step, [row])
        self._values.write(row.step, values)
        if self._steps_after_jump:
            self._steps_after_jump -= 1
            self._steps.jumps.push(*row)
        elif self._may_be_a_jump(row):
            self._steps_after_jump = _AFTER_A_JUMP
            for earlier in (*self._recent, row):
                self._steps.jumps.push(*earlier)
            for value in (*self._previous_values, *values):
                self._values.jumps.push(*value)
        self._recent.append(row)
        self._previous_values = values

    def _may_be_a_jump(self, row: StepRow) -> bool:
        """Looser than the analysis, which decides."""
        if len(self._recent) < _BEFORE_A_JUMP // 2:
            return False
        loss, gradient = max(map(_LOSS, self._recent)), max(map(_GRADIENT, self._recent))
        became_nan = math.isnan(row.loss) and not math.isnan(self._recent[-1].loss)
        return became_nan or row.loss > loss + 0.3 * abs(loss) or row.gradient > 3 * gradient > 0


def as_float32(number: float) -> float:
    """`struct` refuses to pack what is too large."""
    return math.inf if number > LARGEST_FLOAT else number


def _ring(
    session: "Session", name: str, columns: str, capacity: int, *, kept: bool = False
) -> RecordRing:
    """A dump that was made before `training` was asked for has no room set aside for it."""
    has_room = session.path.stat().st_size.bit_count() > 1
    return RecordRing(
        session.recorder, name, columns, capacity if has_room else capacity // 8, kept=kept
    )
