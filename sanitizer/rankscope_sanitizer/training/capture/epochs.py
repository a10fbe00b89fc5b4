"""Fingerprints the order in which a shuffling sampler begins each epoch."""

import functools
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rankscope.core.capture.rings import RecordRing
from rankscope.core.capture.source import Source, shield

_INDICES = 64
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class _Epoch:
    sampler_pass: int
    """The `id` of the sampler's iterator. Persistent workers keep their loader's."""
    shuffles: bool
    step: int
    stack: int
    indices: list[int] = field(default_factory=list)
    record: int = 0


class Epochs:
    def __init__(self, source: Source, ring: RecordRing) -> None:
        self._recorder = source.recorder
        self._ring = ring
        self.last_stack = 0
        """Of the loop over the loader that was last drawn from."""
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        original, drawn = vars(_BaseDataLoaderIter)["_next_index"], source.guard(self._drawn)

        def next_index(iterator: Any) -> Any:
            indices = original(iterator)
            drawn(iterator, indices)
            return indices

        source.patch(
            _BaseDataLoaderIter,
            "_next_index",
            functools.update_wrapper(shield(next_index), original),
        )

    def _drawn(self, iterator: Any, indices: Any) -> None:
        epoch, step = self._epochs.get(iterator), self._recorder.step
        if epoch is None or epoch.sampler_pass != id(iterator._sampler_iter):
            epoch = self._epochs[iterator] = _Epoch(
                id(iterator._sampler_iter),
                _shuffles(iterator._index_sampler),
                step,
                self._recorder.stack(),
            )
        self.last_stack = epoch.stack
        if not epoch.shuffles:
            return
        batch = indices if type(indices) is list else [indices]
        epoch.indices += [
            index for index in batch[: _INDICES - len(epoch.indices)] if type(index) is int
        ]
        if epoch.indices != sorted(epoch.indices):
            order = zlib.crc32(repr(epoch.indices).encode())
            row = epoch.step, step, epoch.stack, order, len(epoch.indices)
            if epoch.record:
                self._ring.replace(epoch.record, *row)
            else:
                epoch.record = self._ring.push(*row)


def _shuffles(sampler: Any) -> bool:
    """Batch samplers and the frameworks' wrappers keep the real sampler in an attribute."""
    for _ in range(4):
        attributes = getattr(sampler, "__dict__", {})
        if isinstance(sampler, _RANDOM_SAMPLERS) or attributes.get("shuffle") is True:
            return True
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    return False
