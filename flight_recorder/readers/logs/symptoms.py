"""Messages that only say that another process went away or kept this one waiting."""

import re

_PEER_TROUBLE = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|Timed out waiting|[Ss]ocket (?:has )?[Tt]ime"
    r"|wait timeout after|remote process exit|Watchdog caught|communicator was aborted"
    r"|[Ff]ailed to recv, got 0 bytes|monitoredBarrier|Broken pipe"
)


def blames_a_peer(message: str) -> bool:
    return _PEER_TROUBLE.search(message) is not None
