"""Which work on a device is known to come before which: a vector clock for each stream."""

Clock = dict[object, int]
"""For each stream, how many of its launches lie before."""


class StreamOrder:
    def __init__(self) -> None:
        self._streams: dict[object, Clock] = {}
        self._events: dict[object, Clock] = {}
        self._host: Clock = {}

    def launch(self, stream: object) -> int:
        """The stamp of the new launch."""
        clock = self._streams.setdefault(stream, {})
        clock[stream] = clock.get(stream, 0) + 1
        return clock[stream]

    def has_finished(self, stream: object, stamp: int) -> bool:
        """The host has waited for it, so it precedes all that is launched from now on."""
        return self._host.get(stream, 0) >= stamp

    def precedes(self, stream: object, stamp: int, later_stream: object) -> bool:
        known = self._streams.get(later_stream, {})
        return known.get(stream, 0) >= stamp or self.has_finished(stream, stamp)

    def clock_of(self, stream: object) -> Clock:
        return dict(self._streams.get(stream, {}))

    def stream_waits(self, stream: object, clock: Clock) -> None:
        _merge(self._streams.setdefault(stream, {}), clock)

    def host_waits(self, clock: Clock) -> None:
        _merge(self._host, clock)

    def record_event(self, event: object, stream: object) -> None:
        self._events[event] = self.clock_of(stream)

    def wait_event(self, event: object, stream: object) -> None:
        self.stream_waits(stream, self._events.get(event, {}))

    def forget_event(self, event: object) -> None:
        self._events.pop(event, None)

    def synchronize_event(self, event: object) -> None:
        self.host_waits(self._events.get(event, {}))

    def synchronize_stream(self, stream: object) -> None:
        self.host_waits(self._streams.get(stream, {}))

    def synchronize_device(self) -> None:
        for clock in self._streams.values():
            self.host_waits(clock)


def _merge(into: Clock, other: Clock) -> None:
    for stream, stamp in other.items():
        if into.get(stream, 0) < stamp:
            into[stream] = stamp
