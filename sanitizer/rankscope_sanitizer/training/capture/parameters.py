"""Follows the gradients and weights of the trained parameters. Use it inside `unseen`."""

import collections
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankscope._native import values
from rankscope_sanitizer.tap.tensors import local_part
from rankscope_sanitizer.tap.trained_tensors import TrainedTensors
from rankscope_sanitizer.tap.training_loop import learning_rate_of, parameters_in
from rankscope_sanitizer.training.capture.measures import Norms, Updates
from rankscope_sanitizer.training.capture.step_values import StepValues
from rankscope_sanitizer.training.capture.training_log import TrainingLog

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_MOST_LEFTOVERS = 256


class Parameters:
    def __init__(self, session: "Session") -> None:
        self._trained = session.kept(TrainedTensors)
        self._log = session.kept(TrainingLog)
        self._samples: dict[int, values.WeightSample] = collections.defaultdict(values.WeightSample)
        self._held: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._uncleared: dict[int, tuple[Norms, ...]] = {}
        """The slots whose gradient has not been seen gone since their optimizer stepped."""
        self._listing = -1
        self._in_models: list[tuple[int, Any, str]] = []
        self._loose: list[tuple[int, Callable[[], Any]]] = []

    def backward_begins(self) -> None:
        if not self._uncleared:
            return
        uncleared, self._uncleared = self._uncleared, {}
        gradients = _gradients(self._present())
        if slots := gradients.keys() & uncleared.keys():
            left = Norms({slot: gradients[slot] for slot in slots})
            self._uncleared = {
                slot: (*uncleared[slot], left)
                for slot in slots
                if len(uncleared[slot]) < _MOST_LEFTOVERS
            }

    def backward_ends(self, step: StepValues) -> Updates | None:
        """Returns the first sample of the weights, if this was the time to take it."""
        self._trained.meet_backward()
        present = self._present()
        gradients = _gradients(present)
        # What its optimizer has used in this step stays, as for the first of a GAN's two models.
        for slot in step.rates:
            gradients.pop(slot, None)
        step.passes.add_gradients(Norms(gradients))
        if step.before is None and not step.rates:
            step.before = Norms(present)
        return None if self._samples else Updates(present, self._samples)

    def optimizer_begins(self, optimizer: Any, step: StepValues) -> None:
        """Only for a step without a closure, whose gradients are there by now."""
        self._trained.meet_optimizer(optimizer)
        present = self._present()
        gradients = _gradients(present)
        measured = set().union(*[norms.pairs for norms in step.passes.gradients])
        if gradients.keys() == measured:
            return
        held = set(map(id, parameters_in(optimizer)))
        stepping = {slot for slot, tensor in present.items() if id(tensor) in held}
        step.cleared_early |= (stepping & measured) - gradients.keys()
        assigned = (stepping & gradients.keys()) - measured
        if assigned and not step.passes.scale:
            step.passes.add_gradients(Norms({slot: gradients[slot] for slot in assigned}))

    def optimizer_ends(self, optimizer: Any, step: StepValues) -> None:
        self._trained.meet_optimizer(optimizer)
        rate_of: dict[int, float] = {}
        for group in optimizer.param_groups:
            rate_of.update(dict.fromkeys(map(id, group["params"]), learning_rate_of(group)))
        present = self._present()
        rates = {
            slot: rate_of[id(tensor)] for slot, tensor in present.items() if id(tensor) in rate_of
        }
        step.rates.update(rates)
        self._held[optimizer] = self._held.get(optimizer, set()).difference(present).union(rates)
        for slot in self._uncleared.keys() & rates.keys():
            step.leftovers[slot] = self._uncleared[slot]
        self._uncleared.update(dict.fromkeys(rates, ()))

    def step_ends(self, step: StepValues) -> None:
        # ZeRO-3 empties a parameter between its uses, and then it would seem never to change.
        present = {slot: tensor for slot, tensor in self._present().items() if tensor.numel()}
        step.after, step.updates = Norms(present), Updates(present, self._samples)
        step.held = set().union(*self._held.values())
        self._trained.step_finished()

    def _present(self) -> dict[int, Any]:
        """The parameters that need a gradient, by slot. This runs five times in each step."""
        if self._listing != self._trained.listings:
            self._give_slots()
        try:
            return self._fetch()
        except (AttributeError, KeyError):  # the job has removed a layer
            self._give_slots()
            return self._fetch()

    def _fetch(self) -> dict[int, Any]:
        present = {
            slot: tensor
            for slot, owner, name in self._in_models
            if (tensor := owner()._parameters[name]).requires_grad
        }
        for slot, fetch in self._loose:
            if (tensor := fetch()).requires_grad:
                present[slot] = tensor
        return present

    def _give_slots(self) -> None:
        self._in_models, self._loose = [], []
        for trained, tensor in self._trained.present():
            if trained.is_buffer or not local_part(tensor).numel():
                continue
            slot = self._log.slot_of(trained.name, tensor, trained.is_loose)
            if slot is not None and trained.member:
                self._in_models.append((slot, trained.member.owner, trained.member.attribute))
            elif slot is not None:
                self._loose.append((slot, trained.fetch))
        self._listing = self._trained.listings


def _gradients(parameters: dict[int, Any]) -> dict[int, Any]:
    """Asking any other tensor than a leaf would warn."""
    return {
        slot: gradient
        for slot, tensor in parameters.items()
        if tensor.is_leaf and (gradient := tensor.grad) is not None
    }
