class Refused(ValueError): ...
class NamesCode(Refused): ...

class FlightDump:
    entries: bytes
    groups: list[bytes]
    signatures: list[bytes]
    stacks: list[bytes]
    threads: list[bytes]
    configs: list[bytes]
    versions: bytes
    statuses: list[tuple[int, int, int, int]]
    has_statuses: bool
    longest_timeout_ms: int

def check(data: bytes, /) -> None: ...
def parse_flight_dump(data: bytes, /) -> FlightDump: ...
