"""Reads the snapshots of `torch.cuda.memory._dump_snapshot`."""

from collections.abc import Sequence

from rankscope.core.inputs.reading import InputFile, Reader, ReadOptions
from rankscope.core.inputs.unpickling import pickle_mentions
from rankscope.core.model.run import Run


def _recognizes(file: InputFile, head: bytes) -> bool:
    return pickle_mentions(head, "device_traces", "segment_type")


def _read(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    from rankscope_sanitizer.memory.snapshots.loading import read_snapshots

    read_snapshots(files, run, options)


READER = Reader("CUDA memory snapshot", 40, _recognizes, _read)
