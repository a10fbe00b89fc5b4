"""A snapshot does not hold its rank, so that comes from the files' names and their devices."""

import re
from collections.abc import Sequence

from rankscope.core.inputs.file_names import rank_in_name
from rankscope.core.model.run import Run

_NUMBER = re.compile(r"\d{1,18}", re.A)


def ranks_of_files(names: Sequence[str], devices: Sequence[int], run: Run) -> list[int | None]:
    """`devices` are those that each snapshot uses most. Several files may get the same rank."""
    labelled = [rank_in_name(name) for name in names]
    if any(rank is not None for rank in labelled):
        return labelled
    if len(names) > 1 and (numbered := _numbered(names, devices)):
        return [*numbered]
    if run.ranks:
        return [_rank_on(device, run) for device in devices]
    return [*devices] if len(set(devices)) > 1 else [0] * len(names)


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]


def _numbered(names: Sequence[str], devices: Sequence[int]) -> list[int]:
    """Steps, times and process ids are in names too. Ranks count up from 0, or go with devices."""
    for column in zip(*(reversed(numbers_in(name)) for name in names), strict=False):
        count_up = 0 < max(column) == len(set(column)) - 1
        per_host = max(devices) + 1
        with_devices = len(set(devices)) > 1 and all(
            number < 1 << 16 and number % per_host == device
            for number, device in zip(column, devices, strict=True)
        )
        if count_up or with_devices:
            return list(column)
    return []


def _rank_on(device: int, run: Run) -> int | None:
    fitting = [rank.number for rank in run if len(run.ranks) == 1 or rank.process.device == device]
    return fitting[0] if len(fitting) == 1 else None
