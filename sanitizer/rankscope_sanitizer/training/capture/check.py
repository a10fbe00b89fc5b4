"""Decides what is measured at each point of a step. Every hook here runs `unseen`."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from rankscope._native import capture, values
from rankscope.core.capture.events import CollectiveCall
from rankscope.core.capture.source import Source
from rankscope.core.capture.steps import OptimizerCalls
from rankscope.core.capture.wrappers import wrap
from rankscope.core.model.collectives import Op
from rankscope_sanitizer.tap import training_loop
from rankscope_sanitizer.tap.dry_runs import hide_dry_runs
from rankscope_sanitizer.tap.generators import generator_hashes
from rankscope_sanitizer.tap.operators import open_tap
from rankscope_sanitizer.tap.tensors import Arrivals, local_part, unseen, unseen_hook
from rankscope_sanitizer.tap.trained_tensors import TrainedTensors
from rankscope_sanitizer.training.capture.epochs import Epochs
from rankscope_sanitizer.training.capture.evaluations import Evaluations
from rankscope_sanitizer.training.capture.forward import (
    Batch,
    Layers,
    frames_of_model_caller,
)
from rankscope_sanitizer.training.capture.measures import Norms, Scalar, combined_hash
from rankscope_sanitizer.training.capture.parameters import Parameters
from rankscope_sanitizer.training.capture.step_values import StepValues
from rankscope_sanitizer.training.capture.training_log import TrainingLog
from rankscope_sanitizer.training.records import StepFlag

_MOST_PASSES = 1024
"""A job that counts no steps must not collect measurements for ever."""
_STEPS_BETWEEN_LOOKS = 64
_REDUCTIONS = (Op.ALL_REDUCE, Op.REDUCE_SCATTER)
_SHARING = (Op.ALL_GATHER, Op.BROADCAST, Op.BARRIER)


class TrainingCheck:
    def __init__(self, source: Source) -> None:
        open_tap()
        hide_dry_runs(source)
        self._session = session = source.session
        self._log = session.kept(TrainingLog)
        self._trained = session.kept(TrainedTensors)
        self._parameters = Parameters(session)
        self._arrivals = Arrivals()
        self._evaluations = Evaluations(self._log.evaluations, self._arrivals)
        self._step, self._number = StepValues(), session.recorder.step
        self._layers: dict[int, tuple[weakref.ref[Any], Layers]] = {}
        self._running: Layers | None = None
        self._generators = 0, 0
        self._is_reducing = False
        self._scaler: weakref.ref[Any] | None = None
        self._schedule_steps = -1
        self._built_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._eval_stack = 0
        self._call_sites: dict[int, int] = {}
        self._epochs = Epochs(source, self._log.epochs)
        self._hook(source)

    def _hook(self, source: Source) -> None:
        session = self._session
        training_loop.watch_backward(source, self._backward_begins, self._backward_ends)
        training_loop.watch_optimizers(source, self._optimizer_begins)
        source.subscribe(
            session.kept(OptimizerCalls).finished, unseen_hook(source, self._optimizer_ends)
        )
        source.subscribe(session.step_finished, unseen_hook(source, self._step_ends))
        source.subscribe(session.collective_begins, self._collective_begins)
        wrap(source, torch.amp.GradScaler, "scale", source.guard(self._scales))
        wrap(source, torch.amp.GradScaler, "update", source.guard(self._scaler_updates))
        wrap(source, LRScheduler, "step", source.guard(self._scheduler_steps))
        wrap(source, torch.optim.Optimizer, "__init__", source.guard(self._optimizer_built))
        wrap(source, torch.nn.Module, "eval", source.guard(self._mode_switched))
        module_call = torch.nn.Module._wrapped_call_impl.__code__
        values.start_forward_watch(module_call, unseen_hook(source, self._model_called))
        source.on_stop(lambda: values.watch_forward(False))
        values.watch_forward(True)

    def finish(self) -> None:
        values.watch_forward(False)
        unseen(self._evaluations.settle)
        unseen(lambda: self._arrivals.advance(at_exit=True))

    def _model_called(
        self, module: Any, args: Any, kwargs: Any, has_gradients: bool, drops_out: bool
    ) -> None:
        if torch._C._get_tracing_state() or _is_inside_backward():
            return
        if _is_compiling():  # the compiler tries operators out, with gradients and without
            values.watch_forward(True)  # so that the real call is told of too
            return
        layers = self._layers_of(module)
        if not layers.is_trainable:
            return
        self._trained.meet_module(module)
        if not has_gradients:
            place = self._number, self._call_site(), self._session.intern(layers.name)
            self._evaluations.add(place, layers, Batch(args, kwargs), drops_out)
            return
        values.watch_forward(False)
        passes = self._step.passes
        self._running, self._is_reducing = layers, False
        self._generators = generator_hashes()
        if len(passes.batches) < _MOST_PASSES:
            passes.batches.append(batch := Batch(args, kwargs))
            passes.flags |= StepFlag.BATCH_IS_ACTIVATION if batch.is_activation else 0
            self._evaluations.settle(batch)
        if not passes.forward_stack:
            passes.loader_stack, passes.eval_stack = self._epochs.last_stack, self._eval_stack
            passes.forward_stack, passes.generators = (
                self._call_site(),
                combined_hash(self._generators),
            )

    def _call_site(self) -> int:
        stack = self._session.recorder.stack()
        if stack not in self._call_sites:
            frames = frames_of_model_caller()
            self._call_sites[stack] = self._session.intern_frames(frames) if frames else stack
        return self._call_sites[stack]

    def _layers_of(self, module: Any) -> Layers:
        known = self._layers.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._layers) >= _MOST_PASSES:
                self._layers.clear()
            known = self._layers[id(module)] = weakref.ref(module), Layers(module)
        return known[1]

    def _backward_begins(self, outputs: Sequence[Any]) -> None:
        values.watch_forward(False)
        passes = self._step.passes
        passes.count += 1
        passes.backward_stack = self._session.recorder.stack()
        if len(passes.losses) < _MOST_PASSES:
            passes.losses += [Scalar(local_part(output)) for output in outputs]
        scale = getattr(self._scaler and self._scaler(), "_scale", None)
        if scale is not None and passes.scale is None:
            passes.scale = Scalar(scale)
        if layers := self._running:
            idle_dropout = layers.dropout_in_mode(False)
            passes.idle_layers = idle_dropout + layers.statistics_in_mode(False)
            if idle_dropout:
                passes.flags |= StepFlag.IDLE_DROPOUT
            if not layers.is_training:
                passes.flags |= StepFlag.EVALUATION_MODE
            if self._generators != generator_hashes():
                passes.flags |= StepFlag.DREW
        self._running, self._is_reducing = None, True
        self._parameters.backward_begins()

    def _backward_ends(self) -> None:
        if first_sample := self._parameters.backward_ends(self._step):
            self._arrivals.add(first_sample.downloads, first_sample.collect)
        values.watch_forward(True)

    def _collective_begins(self, call: CollectiveCall) -> None:
        passes = self._step.passes
        if self._running and call.op not in _SHARING:
            is_metric = all(tensor.numel() <= 1 for tensor in (*call.inputs, *call.outputs))
            passes.flags |= 0 if is_metric else StepFlag.EXCHANGED
        elif self._is_reducing and call.op in _REDUCTIONS and len(passes.reduced) < _MOST_PASSES:
            unseen(lambda: self._measure_reduced(call.inputs))

    def _measure_reduced(self, tensors: Sequence[Any]) -> None:
        """A single number is a metric, and no gradient."""
        gradients = [
            tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel() > 1
        ]
        self._step.passes.reduced.append(Norms(dict(enumerate(gradients))))

    def _optimizer_begins(self, optimizer: Any, has_closure: bool) -> None:
        step = self._step
        if _is_inside_backward() and step.states >= 0:
            return
        states = [state for state in optimizer.state.values() if state and isinstance(state, dict)]
        step.states = max(step.states, 0) + len(states)
        counter = states[0].get("step") if states else None
        if step.state_steps == -1 and counter is not None:
            step.state_steps = Scalar(counter) if torch.is_tensor(counter) else int(counter)
        if not has_closure and not _is_inside_backward():
            self._is_reducing = False
            values.watch_forward(False)
            self._parameters.optimizer_begins(optimizer, step)

    def _optimizer_ends(self, optimizer: Any) -> None:
        step, options = self._step, training_loop.options_of(optimizer)
        if not step.optimizer_stack and optimizer.param_groups:
            step.optimizer_stack = self._session.recorder.stack()
            step.rate = training_loop.learning_rate_of(optimizer.param_groups[0])
            step.options = self._log.options_id(type(optimizer).__name__, options)
            step.schedule_steps = self._schedule_steps
            step.built_stack = self._built_at.get(optimizer, 0)
        if not type(optimizer).__module__.startswith("torch."):
            step.passes.flags |= StepFlag.FOREIGN_OPTIMIZER
        step.settings = combined_hash(
            [step.settings, training_loop.settings_hash(optimizer, options)]
        )
        self._parameters.optimizer_ends(optimizer, step)
        self._is_reducing = False
        values.watch_forward(True)

    def _step_ends(self, finished: int) -> None:
        self._evaluations.settle()
        step, self._step, self._number = self._step, StepValues(), finished
        if finished % _STEPS_BETWEEN_LOOKS == 0:
            self._layers.clear()  # the job may have frozen or unfrozen some
        if not step.passes.count and not step.optimizer_stack:
            return  # the job confirms a step that its optimizer has counted
        self._parameters.step_ends(step)
        lowest = self._trained.lowest_data_parallel_rank
        place = finished - 1, capture.now(), -1 if lowest is None else lowest
        self._arrivals.add(step.downloads(), lambda: self._log.write_step(*step.rows(*place)))

    def _optimizer_built(self, optimizer: Any, *_: object, **__: object) -> None:
        self._built_at[optimizer] = self._session.recorder.stack()

    def _mode_switched(self, *_: object, **__: object) -> None:
        self._eval_stack = self._session.recorder.stack()

    def _scales(self, scaler: Any, *_: object, **__: object) -> None:
        self._scaler = weakref.ref(scaler)

    def _scaler_updates(self, *_: object, **__: object) -> None:
        if not self._step.optimizer_stack:
            self._step.skip_passes()

    def _scheduler_steps(self, scheduler: Any, *_: object, **__: object) -> None:
        count = getattr(scheduler, "last_epoch", None)
        # Its constructor takes a step too, before any checkpoint is loaded.
        if type(count) is int and vars(scheduler).get("_step_count"):
            self._schedule_steps = min(count + 1, 0x7FFFFFFF)


def _is_inside_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def _is_compiling() -> bool:
    guards = sys.modules.get("torch._guards")
    return bool(guards and guards.CompileContext.try_get())
