"""All that is measured in one step, and the rows that it becomes once the numbers are back."""

import math
from dataclasses import dataclass, field

from rankscope_sanitizer.tap.tensors import Download
from rankscope_sanitizer.training.capture.forward import Batch
from rankscope_sanitizer.training.capture.measures import (
    UNKNOWN,
    Norms,
    Scalar,
    Updates,
    combined_hash,
    combined_norm,
)
from rankscope_sanitizer.training.capture.training_log import LARGEST_FLOAT, Row, as_float32
from rankscope_sanitizer.training.records import StepFlag, StepRow, ValueFlag

_MOST_MEASUREMENTS = 64
_MOST_SKIPPED = 16
_SPIKE = 5
"""A skipped update counts if its loss was this many times that of the next one."""
_HELD, _STEPPED, _GOT_GRADIENT, _CLEARED_EARLY, _CARRIED = (flag.value for flag in ValueFlag)


@dataclass
class Passes:
    """The forward and backward passes of one update."""

    count: int = 0
    flags: int = 0
    idle_layers: int = 0
    generators: int = 0
    forward_stack: int = 0
    backward_stack: int = 0
    loader_stack: int = 0
    eval_stack: int = 0
    batches: list[Batch] = field(default_factory=list)
    losses: list[Scalar] = field(default_factory=list)
    scale: Scalar | None = None
    gradients: list[Norms] = field(default_factory=list)
    """The latest measurement of each counts."""
    reduced: list[Norms] = field(default_factory=list)

    def add_gradients(self, latest: Norms) -> None:
        earlier = [norms for norms in self.gradients if norms.pairs.keys() - latest.pairs.keys()]
        self.gradients = [*earlier[-_MOST_MEASUREMENTS:], latest]

    def loss_scale(self) -> float:
        return (self.scale and self.scale.value()) or -1.0

    def loss(self) -> float | None:
        """Unscaled."""
        losses = [loss for scalar in self.losses if (loss := scalar.value()) is not None]
        return sum(losses) / abs(self.loss_scale()) if losses else None


@dataclass
class StepValues:
    """Parameters are known by their slots."""

    passes: Passes = field(default_factory=Passes)
    skipped: list[Passes] = field(default_factory=list)
    """Those whose update a GradScaler skipped, before this one."""
    before: Norms | None = None
    after: Norms | None = None
    updates: Updates | None = None
    held: set[int] = field(default_factory=set)
    cleared_early: set[int] = field(default_factory=set)
    rates: dict[int, float] = field(default_factory=dict)
    """Of those that an optimizer has stepped."""
    leftovers: dict[int, tuple[Norms, ...]] = field(default_factory=dict)
    """Each one's gradient as each backward pass began, if none found it gone."""
    rate: float = -1.0
    settings: int = 0
    options: int = 0
    optimizer_stack: int = 0
    built_stack: int = 0
    states: int = -1
    state_steps: Scalar | int = -1
    schedule_steps: int = -1

    def skip_passes(self) -> None:
        passes, self.passes = self.passes, Passes()
        kept = Passes(batches=passes.batches, losses=passes.losses, scale=passes.scale)
        self.skipped = [*self.skipped[1 - _MOST_SKIPPED :], kept]

    def downloads(self) -> list[Download]:
        passes = self.passes
        parts: list[object] = [self.before, self.after, self.updates, self.state_steps]
        parts += [*passes.gradients, *passes.reduced]
        for tried in (passes, *self.skipped):
            parts += [tried.scale, *tried.losses, *(batch.norms for batch in tried.batches)]
        parts += set().union(*self.leftovers.values())
        return [download for part in parts for download in getattr(part, "downloads", ())]

    def rows(self, step: int, time: int, group: int) -> tuple[StepRow, list[Row]]:
        passes = self.passes
        scale = passes.loss_scale()
        divisor = scale if scale > 0 else 1.0
        values = self._value_rows(step, divisor)
        columns = list(zip(*values, strict=True)) or [()] * 11
        *_, gradients, weights, updates, _, _, gradient_hashes, before, after = columns
        shown = self._passes_to_show()
        loss = shown.loss()
        reduced = [pair for norms in passes.reduced for pair in norms.collect().values()]
        local_gradient = combined_norm([norm for norm, _ in reduced])
        state_steps = self.state_steps
        row = StepRow(
            step=step,
            flags=passes.flags | (StepFlag.HAS_LOSS if loss is not None else 0),
            time=time,
            loss=loss or 0.0,
            rate=self.rate,
            gradient=as_float32(combined_norm(gradients)),
            local_gradient=_unscaled(local_gradient, divisor),
            weight=as_float32(combined_norm(weights)),
            update=as_float32(combined_norm(updates)),
            scale=as_float32(scale),
            batch_rms=as_float32(max((batch.rms() for batch in shown.batches), default=-1.0)),
            batch_size=min(sum(batch.size for batch in shown.batches), 0xFFFFFFFF),
            batch=_batch_hash(passes.batches),
            generators=passes.generators,
            local_hash=combined_hash([digest for _, digest in reduced]),
            gradient_hash=combined_hash(gradient_hashes),
            before=combined_hash(before) if self.before else 0,
            after=combined_hash(after),
            settings=self.settings,
            options=self.options,
            states=self.states,
            state_steps=state_steps
            if isinstance(state_steps, int)
            else int(state_steps.value() or 0),
            schedule_steps=self.schedule_steps,
            passes=min(passes.count, 0xFFFF),
            idle=min(passes.idle_layers, 0xFFFF),
            group=group,
            forward=passes.forward_stack,
            backward=passes.backward_stack,
            optimizer=self.optimizer_stack,
            built=self.built_stack,
            loader=passes.loader_stack,
            eval=passes.eval_stack,
        )
        return row, values

    def _passes_to_show(self) -> Passes:
        """A bad batch overflows the gradients, so its spike is in an update that was skipped."""
        highest = abs(self.passes.loss() or math.inf) * _SPIKE if self.skipped else math.inf
        shown = self.passes
        for passes in self.skipped:
            if highest < (loss := passes.loss() or 0) < math.inf:
                shown, highest = passes, loss
        return shown

    def _value_rows(self, step: int, divisor: float) -> list[Row]:
        if not self.after or not self.updates:
            return []
        before = self.before.collect() if self.before else {}
        updates, gradients = self.updates.collect(), {}
        for norms in self.passes.gradients:
            gradients.update(norms.collect())
        carried = {slot for slot in self.leftovers if self._is_carried(slot, gradients.get(slot))}
        rows: list[Row] = []
        for slot, (weight, after) in self.after.collect().items():
            gradient, gradient_hash = gradients.get(slot, UNKNOWN)
            flags = (
                _HELD * (slot in self.held)
                + _STEPPED * (slot in self.rates)
                + _GOT_GRADIENT * (slot in gradients)
                + _CLEARED_EARLY * (slot in self.cleared_early)
                + _CARRIED * (slot in carried)
            )
            update, moved = updates[slot]
            if gradient > 0:
                gradient /= divisor
            if not gradient + weight + update < LARGEST_FLOAT:
                gradient, weight, update = map(as_float32, (gradient, weight, update))
            rate, before_hash = self.rates.get(slot, -1.0), before.get(slot, UNKNOWN)[1]
            rows.append(
                (
                    step,
                    slot,
                    flags,
                    gradient,
                    weight,
                    update,
                    moved,
                    rate,
                    gradient_hash,
                    before_hash,
                    after,
                )
            )
        return rows

    def _is_carried(self, slot: int, gradient: tuple[float, int] | None) -> bool:
        leftovers = [norms.collect()[slot] for norms in self.leftovers[slot]]
        # A gradient that the job assigns, as to a master weight, need not be cleared.
        return bool(gradient and leftovers and min(leftovers)[0] > 0 and leftovers[-1] != gradient)


def _unscaled(norm: float, divisor: float) -> float:
    return norm if norm == -1 else as_float32(norm / divisor)


def _batch_hash(batches: list[Batch]) -> int:
    hashes = [digest for batch in batches if (digest := batch.hash())]
    return hashes[0] if len(hashes) == 1 else combined_hash(hashes)
