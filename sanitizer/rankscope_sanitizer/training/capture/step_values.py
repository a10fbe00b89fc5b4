"""All that is measured in one step, and the rows that it becomes once the numbers are back."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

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
from rankscope_sanitizer.training.capture.training_log import Row, as_float32
from rankscope_sanitizer.training.records import StepFlag, StepRow, ValueFlag

_GOT_GRADIENT, _CARRIED = ValueFlag.GOT_GRADIENT.value, ValueFlag.CARRIED.value
_CLEARED_EARLY = ValueFlag.CLEARED_EARLY.value


class SlotNorms(NamedTuple):
    slots: list[int]
    norms: Norms

    def by_slot(self) -> dict[int, tuple[float, int]]:
        return dict(zip(self.slots, self.norms.pairs(), strict=True))


@dataclass
class Passes:
    """The forward and backward passes. They are forgotten if a GradScaler skips the update."""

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
    gradients: dict[int, SlotNorms] = field(default_factory=dict)
    """For each slot, the measurement that holds its gradient."""
    reduced: list[Norms] = field(default_factory=list)


@dataclass
class StepValues:
    passes: Passes = field(default_factory=Passes)
    before: SlotNorms | None = None
    after: SlotNorms | None = None
    updates: Updates | None = None
    flags: dict[int, int] = field(default_factory=lambda: collections.defaultdict(int))
    rates: dict[int, float] = field(default_factory=dict)
    leftovers: dict[int, list[SlotNorms]] = field(default_factory=dict)
    """For each slot, its gradient as each backward pass began, if none found it gone."""
    rate: float = -1.0
    settings: int = 0
    options: int = 0
    optimizer_stack: int = 0
    built_stack: int = 0
    states: int = -1
    state_steps: Scalar | int = -1
    schedule_steps: int = -1

    def downloads(self) -> list[Download]:
        passes = self.passes
        by_slot = [self.before, self.after, *_distinct(list(passes.gradients.values()))]
        by_slot += _distinct([norms for history in self.leftovers.values() for norms in history])
        parts: list[Norms | Scalar | Updates | int | None] = [
            self.updates,
            self.state_steps,
            passes.scale,
        ]
        parts += [*passes.losses, *passes.reduced, *(batch.norms for batch in passes.batches)]
        parts += [measured.norms for measured in by_slot if measured]
        return [download for part in parts for download in getattr(part, "downloads", ())]

    def rows(self, step: int, time: int, group: int) -> tuple[StepRow, list[Row]]:
        passes = self.passes
        scale = (passes.scale and passes.scale.value()) or -1.0
        divisor = scale if scale > 0 else 1.0
        values = self._value_rows(step, divisor)
        columns = list(zip(*values, strict=True)) or [()] * 11
        *_, gradients, weights, updates, _, _, gradient_hashes, before, after = columns
        losses = [loss for scalar in passes.losses if (loss := scalar.value()) is not None]
        reduced = [pair for norms in passes.reduced for pair in norms.pairs()]
        local_gradient = combined_norm(norm for norm, _ in reduced)
        state_steps = self.state_steps
        row = StepRow(
            step=step,
            flags=passes.flags | (StepFlag.HAS_LOSS if losses else 0),
            time=time,
            loss=sum(losses) / divisor,
            rate=self.rate,
            gradient=as_float32(combined_norm(gradients)),
            local_gradient=_unscaled(local_gradient, divisor),
            weight=as_float32(combined_norm(weights)),
            update=as_float32(combined_norm(updates)),
            scale=as_float32(scale),
            batch_rms=as_float32(max((batch.rms() for batch in passes.batches), default=-1.0)),
            batch_size=min(sum(batch.size for batch in passes.batches), 0xFFFFFFFF),
            batch=_batch_hash(passes.batches),
            generators=passes.generators,
            local_hash=combined_hash(digest for _, digest in reduced),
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

    def _value_rows(self, step: int, divisor: float) -> list[Row]:
        if not self.after or not self.updates:
            return []
        before = self.before.by_slot() if self.before else {}
        measured = [*self.passes.gradients.values()]
        measured += [norms for history in self.leftovers.values() for norms in history]
        tables = {id(norms): norms.by_slot() for norms in _distinct(measured)}
        rows: list[Row] = []
        for slot, (weight, after), (update, moved) in zip(
            self.after.slots, self.after.norms.pairs(), self.updates.pairs(), strict=True
        ):
            flags = self.flags[slot]
            gradient, gradient_hash = UNKNOWN
            if norms := self.passes.gradients.get(slot):
                gradient, gradient_hash = tables[id(norms)][slot]
                flags |= _GOT_GRADIENT
            else:
                flags &= ~_CLEARED_EARLY
            leftovers = [tables[id(norms)][slot] for norms in self.leftovers.get(slot, ())]
            # A gradient that the job assigns, as to a master weight, need not be cleared.
            if leftovers and min(leftovers)[0] > 0 and leftovers[-1][1] != gradient_hash:
                flags |= _CARRIED
            sizes = _unscaled(gradient, divisor), as_float32(weight), as_float32(update), moved
            hashes = gradient_hash, before.get(slot, UNKNOWN)[1], after
            rows.append(
                (step, slot, flags, *sizes, as_float32(self.rates.get(slot, -1.0)), *hashes)
            )
        return rows


def _distinct(measured: list[SlotNorms]) -> list[SlotNorms]:
    return list({id(norms): norms for norms in measured}.values())


def _unscaled(norm: float, divisor: float) -> float:
    return norm if norm == -1 else as_float32(norm / divisor)


def _batch_hash(batches: list[Batch]) -> int:
    hashes = [digest for batch in batches if (digest := batch.hash())]
    return hashes[0] if len(hashes) == 1 else combined_hash(hashes)
