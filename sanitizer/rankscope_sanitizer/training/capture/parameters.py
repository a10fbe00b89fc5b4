"""Follows the gradients and weights of the trained parameters. Use it inside `unseen`."""

import collections
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from rankscope._native import values
from rankscope_sanitizer.tap.tensors import gradient_of, local_part
from rankscope_sanitizer.tap.trained_tensors import TrainedTensors
from rankscope_sanitizer.tap.training_loop import learning_rate_of, parameters_in
from rankscope_sanitizer.training.capture.measures import Norms, Updates, Weight
from rankscope_sanitizer.training.capture.step_values import SlotNorms, StepValues
from rankscope_sanitizer.training.capture.training_log import TrainingLog
from rankscope_sanitizer.training.records import ValueFlag

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_MOST_LEFTOVERS = 256
_HELD, _STEPPED = ValueFlag.HELD.value, ValueFlag.STEPPED.value
_CLEARED_EARLY = ValueFlag.CLEARED_EARLY.value


class _Present(NamedTuple):
    slot: int
    tensor: Any


class Parameters:
    def __init__(self, session: "Session") -> None:
        self._trained = session.kept(TrainedTensors)
        self._log = session.kept(TrainingLog)
        self._samples: dict[int, values.WeightSample] = collections.defaultdict(values.WeightSample)
        self._held: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._uncleared: dict[int, list[SlotNorms]] = {}
        """The slots whose gradient has not been seen gone since their optimizer stepped."""

    def backward_begins(self) -> None:
        if not self._uncleared:
            return
        gradients = {
            slot: gradient_of(tensor) for slot, tensor in self._present() if slot in self._uncleared
        }
        left = _measure(gradients)
        self._uncleared = {
            slot: [*self._uncleared[slot], left]
            for slot in left.slots
            if len(self._uncleared[slot]) < _MOST_LEFTOVERS
        }

    def backward_ends(self, step: StepValues) -> Updates | None:
        """Returns the first sample of the weights, if this was the time to take it."""
        self._trained.meet_backward()
        present = self._present()
        # What its optimizer has used in this step stays, as for the first of a GAN's two models.
        gradients = _measure(
            {
                slot: gradient_of(tensor)
                for slot, tensor in present
                if not step.flags[slot] & _STEPPED
            }
        )
        step.passes.gradients.update(dict.fromkeys(gradients.slots, gradients))
        if step.before is None and not step.rates:
            step.before = _measure({slot: local_part(tensor) for slot, tensor in present})
        return None if self._samples else self._sample(present)

    def optimizer_begins(self, optimizer: Any, step: StepValues) -> None:
        """Only for a step without a closure, whose gradients are there by now."""
        self._trained.meet_optimizer(optimizer)
        held = set(map(id, parameters_in(optimizer)))
        assigned = {}
        for slot, tensor in self._present():
            if id(tensor) in held:
                if not tensor.is_leaf or tensor.grad is None:
                    step.flags[slot] |= _CLEARED_EARLY
                elif slot not in step.passes.gradients:
                    assigned[slot] = gradient_of(tensor)
        if assigned and not step.passes.scale:
            step.passes.gradients.update(dict.fromkeys(assigned, _measure(assigned)))

    def optimizer_ends(self, optimizer: Any, step: StepValues) -> None:
        self._trained.meet_optimizer(optimizer)
        rates: dict[int, float] = {}
        for group in optimizer.param_groups:
            rates.update(dict.fromkeys(map(id, group["params"]), learning_rate_of(group)))
        held = self._held.setdefault(optimizer, set())
        for slot, tensor in self._present():
            if id(tensor) in rates:
                held.add(slot)
                step.flags[slot] |= _STEPPED
                step.rates[slot] = rates[id(tensor)]
                if leftovers := self._uncleared.get(slot):
                    step.leftovers[slot] = leftovers
                self._uncleared[slot] = []
            else:
                held.discard(slot)

    def step_ends(self, step: StepValues) -> None:
        present = self._present()
        step.after = _measure({slot: local_part(tensor) for slot, tensor in present})
        step.updates = self._sample(present)
        for slot in set().union(*self._held.values()):
            step.flags[slot] |= _HELD
        self._trained.step_finished()

    def _sample(self, present: list[_Present]) -> Updates:
        weights = [
            Weight(self._samples[slot], local_part(tensor), gradient_of(tensor))
            for slot, tensor in present
        ]
        return Updates(weights)

    def _present(self) -> list[_Present]:
        present = []
        for trained, tensor in self._trained.present():
            if tensor.requires_grad and not trained.is_buffer and local_part(tensor).numel():
                slot = self._log.slot_of(trained.name, tensor, trained.is_loose)
                if slot is not None:
                    present.append(_Present(slot, tensor))
        return present


def _measure(tensors: dict[int, Any]) -> SlotNorms:
    slots = [slot for slot, tensor in tensors.items() if tensor is not None]
    return SlotNorms(slots, Norms([tensors[slot] for slot in slots]))
