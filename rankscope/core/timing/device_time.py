"""Puts device events on the rank's clock, joins them to their launches and flags bad times.

Live records and imported traces both go through `normalize`. A time of 0 means "not measured".
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.run import Gap
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows, SpanKind, TimeFlag
from rankscope.core.text import counted

Times = NDArray[np.int64]

_MOST_DRIFT = 1e-3  # NTP slews a clock by at most half of this
_FAR = 1 << 61


class DeviceClock:
    """Converts the device's times, piecewise, through anchors.

    An anchor is one reading of the device's clock between two readings of the rank's. Anchors
    fall into epochs, within which the clocks only drift: a step or a change of unit ends one.
    """

    def __init__(self, device: Times, before: Times, after: Times) -> None:
        """Takes one or more anchors, in the order in which they were read."""
        self._device = device.astype(np.int64)
        self._host = before + (after - before) // 2
        self._rates, steady = _rates(self._device, self._host, after - before)
        firsts = [0, *(np.flatnonzero(~steady) + 1).tolist()]
        self._epochs = list(zip(firsts, [*firsts[1:], len(device)], strict=True))

    def to_rank(self, start: Times, end: Times, seen: Times | None = None) -> tuple[Times, Times]:
        """`seen`, on the rank's clock, is when each record was delivered.

        After a step back the device shows some times twice, and only `seen` tells which is meant.
        """
        latest = np.full(len(start), np.iinfo(np.int64).max) if seen is None else seen
        raw = np.stack([np.where(start == 0, end, start), np.where(end == 0, start, end)])
        times, misfit = self._convert(raw, latest)
        # One epoch for both keeps the duration. If none fits, the step fell within the event.
        split = np.flatnonzero(misfit)
        for side in range(2):
            times[side, split] = self._convert(raw[side : side + 1, split], latest[split])[0][0]
        return np.where(start == 0, 0, times[0]), np.where(end == 0, 0, times[1])

    def _convert(self, raw: Times, latest: Times) -> tuple[Times, Rows]:
        """Converts each column in the last epoch that fits it best. Also gives the misfit."""
        best, least_misfit = np.zeros_like(raw), np.full(len(latest), np.inf)
        for first, stop in self._epochs:
            times = self._within(first, stop, raw)
            # The step happened somewhere between two anchors, so both epochs may reach that far.
            opens = float(self._host[first - 1]) if first else -np.inf
            closes = np.minimum(latest, self._host[stop]) if stop < len(self._host) else latest
            misfit = np.maximum(opens - times, times - closes.astype(float)).max(axis=0, initial=0)
            better = misfit <= least_misfit
            best[:, better], least_misfit[better] = times[:, better], misfit[better]
        return best, least_misfit

    def _within(self, first: int, stop: int, times: Times) -> Times:
        preceding = np.searchsorted(self._device[first:stop], times, side="right") - 1
        anchor = first + np.maximum(preceding, 0)
        rate = self._rates[np.minimum(anchor, stop - 2)] if stop - first > 1 else np.ones(1)
        outside = (preceding < 0) | (anchor == stop - 1)
        # Beyond the anchors, a rate that is nearly 1 is more likely noise than drift.
        rate = np.where(outside & (abs(rate - 1) < _MOST_DRIFT), 1.0, rate)
        # Only the distance from the anchor becomes a float: a whole time would lose 256 ns.
        elapsed = np.clip(times, -2 * _FAR, 2 * _FAR) - self._device[anchor]
        scaled = np.clip(np.rint(elapsed * rate), -_FAR, _FAR).astype(np.int64)
        converted: Times = self._host[anchor] + scaled
        return converted


def _rates(device: Times, host: Times, widths: Times) -> tuple[NDArray[np.float64], Rows]:
    """The rank's nanoseconds per tick between each two anchors, and whether no step lies there."""
    ticks, elapsed = np.diff(device).astype(float), np.diff(host).astype(float)
    rates = np.divide(elapsed, ticks, out=np.ones(len(ticks)), where=ticks > 0)
    allowed = _MOST_DRIFT * elapsed + widths[:-1] + widths[1:]

    def fits(rate: Rows | float, part: slice = slice(None)) -> Rows:
        return np.asarray(abs(ticks[part] * rate - elapsed[part]) <= allowed[part])

    steady = fits(1.0)
    # Another unit, such as the processor's cycles, shows as the same rate twice in a row.
    repeated = fits(rates[:-1], slice(1, None)) & fits(rates[1:], slice(None, -1))
    steady[1:] |= repeated
    steady[:-1] |= repeated
    return rates, steady & (ticks >= 0)


class Normalized(NamedTuple):
    events: Rows
    """DEVICE_EVENTS, in the order in which they began."""
    source_rows: Times
    """The row of the input that each came from."""
    leftovers: int

    def gaps(self, rank: int) -> list[Gap]:
        """What the user should know about the events that are dropped or not counted."""
        faults = {
            TimeFlag.UNTIMED: "with no time",
            TimeFlag.ENDS_BEFORE_START: "with an end before the start",
            TimeFlag.BEFORE_LAUNCH: "with a start before the launch",
        }
        flags = self.events["flags"]
        texts = [
            f"the statistics leave out {counted(count, 'GPU event')} {fault}"
            for flag, fault in faults.items()
            if (count := int(np.count_nonzero(flags & flag.value)))
        ]
        if self.leftovers:
            texts.append(
                f"dropped {counted(self.leftovers, 'GPU event')} from before the recording"
            )
        return [Gap(text, rank) for text in texts]


def normalize(
    events: Rows,
    operators: Rows,
    *,
    began: int | None = None,
    clock: DeviceClock | None = None,
    seen: Times | None = None,
) -> Normalized:
    """Fills in `launch`, `step` and `flags` of DEVICE_EVENTS rows, which it may change in place.

    Without a `clock` the times are on the rank's already. What ended before `began` is dropped.
    """
    has_start, has_end = events["start"] != 0, events["end"] != 0
    if clock is not None:
        events["start"], events["end"] = clock.to_rank(events["start"], events["end"], seen)
    start, end = events["start"], events["end"]
    leftover = np.zeros(len(events), bool)
    if began is not None:
        last = np.where(has_end, np.where(has_start, np.maximum(start, end), end), start)
        leftover = (has_start | has_end) & (last < began)
    start[~has_start] = end[~has_start]
    events["launch"] = find_launches(events, operators)
    _flag_and_repair(events, operators, has_start, has_end)
    kept = np.flatnonzero(~leftover)
    order = kept[np.argsort(start[kept], kind="stable")]
    return Normalized(events.take(order), order, len(events) - len(kept))


def find_launches(events: Rows, operators: Rows) -> Times:
    """The RUNTIME row of each event's correlation id. Ids come round again: the nearest wins."""
    rows = np.flatnonzero((operators["kind"] == SpanKind.RUNTIME) & (operators["correlation"] >= 0))
    if not len(rows):
        return np.full(len(events), UNKNOWN, np.int64)
    rows = rows[np.lexsort((operators["start"][rows], operators["correlation"][rows]))]
    ids, times = operators["correlation"][rows], operators["start"][rows]
    first = np.searchsorted(ids, events["correlation"], side="left")
    last = np.searchsorted(ids, events["correlation"], side="right") - 1
    chosen = np.maximum(last, 0)  # which is also the best guess for an event with no time
    unsure = np.flatnonzero((last > first) & (events["start"] != 0))
    low, high, wanted = first[unsure], last[unsure], events["start"][unsure]
    while np.any(high - low > 1):
        middle = (low + high) // 2
        earlier = times[middle] <= wanted
        low, high = np.where(earlier, middle, low), np.where(earlier, high, middle)
    # A driver call within a runtime call may share its id, and begin after the event did.
    in_low = operators["end"][rows[low]] >= times[high]
    chosen[unsure] = np.where(in_low | (wanted - times[low] <= times[high] - wanted), low, high)
    return np.where(last >= first, rows[chosen], UNKNOWN)


def _flag_and_repair(events: Rows, operators: Rows, has_start: Rows, has_end: Rows) -> None:
    start, end, flags = events["start"], events["end"], events["flags"]
    launched = events["launch"] != UNKNOWN
    launch_time = np.full(len(events), UNKNOWN, np.int64)
    launch_time[launched] = operators["start"][events["launch"][launched]]
    events["step"][launched] = operators["step"][events["launch"][launched]]

    timed = has_start & has_end
    flags[~timed] |= TimeFlag.UNTIMED.value
    end[has_start & ~has_end] = UNKNOWN  # it was still running, and is drawn as open
    blank = ~has_start & ~has_end
    start[blank] = end[blank] = launch_time[blank]
    flags[~has_start & (has_end | launched)] |= TimeFlag.REPAIRED.value

    backwards = timed & (end < start)
    end[backwards] = start[backwards]
    flags[backwards] |= (TimeFlag.ENDS_BEFORE_START | TimeFlag.REPAIRED).value

    early = timed & launched & (start < launch_time) & (events["kind"] < DeviceKind.SYNC)
    end[early] += launch_time[early] - start[early]
    start[early] = launch_time[early]
    flags[early] |= (TimeFlag.BEFORE_LAUNCH | TimeFlag.REPAIRED).value
