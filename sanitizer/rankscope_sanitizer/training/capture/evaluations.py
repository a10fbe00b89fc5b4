"""Calls of a trained model without gradients. Use it inside `unseen`."""

from rankscope.core.capture.rings import RecordRing
from rankscope_sanitizer.tap.tensors import Arrivals
from rankscope_sanitizer.training.capture.forward import Batch, Layers, is_updating_statistics
from rankscope_sanitizer.training.records import EvaluationFlag

_MOST_UNDECIDED = 64


class Evaluations:
    """A training call may also begin without gradients: DDP, FSDP and caches make it so."""

    def __init__(self, ring: RecordRing, arrivals: Arrivals) -> None:
        self._ring = ring
        self._arrivals = arrivals
        self._undecided: list[tuple[tuple[int, int, int], Batch, int]] = []

    def add(
        self, place: tuple[int, int, int], layers: Layers, batch: Batch, drops_out: bool
    ) -> None:
        """`place` is the step, the stack and the model's name."""
        if len(self._undecided) >= _MOST_UNDECIDED or is_updating_statistics():
            return
        flags = 0
        for flag, is_set in (
            (EvaluationFlag.TRAINING_MODE, layers.is_training),
            (EvaluationFlag.DROPOUT_LAYERS, layers.dropout_in_mode(True)),
            (EvaluationFlag.BATCH_STATISTICS, layers.statistics_in_mode(True)),
            (EvaluationFlag.DROPPED_OUT, drops_out),
        ):
            flags |= flag.value if is_set else 0
        self._undecided.append((place, batch, flags))

    def settle(self, trained_on: Batch | None = None) -> None:
        """Writes the calls so far, but for those whose batch is now being trained on."""
        if not self._undecided:
            return
        calls, self._undecided = self._undecided, []

        def write() -> None:
            for place, batch, flags in calls:
                if trained_on is None or batch.hash() != trained_on.hash():
                    self._ring.push(*place, batch.hash(), flags)

        batches = [batch for _, batch, _ in calls] + ([trained_on] if trained_on else [])
        self._arrivals.add([part for batch in batches for part in batch.norms.downloads], write)
