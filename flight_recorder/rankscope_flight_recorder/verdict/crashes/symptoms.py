"""Which endings are a rank's own failure, and which are what another's failure does to it."""

import re

from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.signals import REQUESTS_TO_STOP, SIGKILL

_INTERRUPTS = ("KeyboardInterrupt", "SignalException", "SIGTERMException")
# A reset connection is only a symptom if it is torch's: a data loader's is the rank's own trouble.
_COMMUNICATION = re.compile(
    r"gloo|[nrx]ccl|c10d|TCPStore|ProcessGroup|Watchdog|monitoredBarrier|collective|store->|"
    r"Dist(Store|Network|Backend)Error|store based barrier|keys: ",
    re.IGNORECASE,
)
_LOST_PEER = re.compile(
    r"by peer|connection (was |likely )*(reset|closed|refused)|broken pipe|timed? ?out|"
    r"failed to (pass|recv)|"
    r"remote (process|worker)|RemoteError|network error|was aborted|pair closure|"
    r"socket (unexpectedly )?closed|"
    r"got stuck|clients joined|connection abort|no route to host|network is unreachable|"
    r"connect to \S+ failed|successfully reached monitoredBarrier",
    re.IGNORECASE,
)
_OWN_DEVICE = re.compile(r"(CUDA|HIP) error|out of memory", re.IGNORECASE)
_SYMPTOM_OF_A_TIMEOUT = re.compile(r"more than 1EB|has inconsistent 0 params")


def has_failed(ending: Ending) -> bool:
    if ending.fate is Fate.EXITED:
        return bool(ending.exit_code)
    return ending.fate in (Fate.EXCEPTION, Fate.SIGNAL, Fate.VANISHED)


def lost_its_peers(ending: Ending) -> bool:
    """It timed out in a collective, or its connection to another rank broke."""
    text = f"{ending.error_type}: {ending.message}"
    if _OWN_DEVICE.search(text.partition("\n")[0]) and not _SYMPTOM_OF_A_TIMEOUT.search(text):
        return False
    if ending.error_type.endswith(("DistStoreError", "DistNetworkError")):
        return "address already in use" not in text.lower()
    in_torch = bool(ending.stack) and "torch/distributed/" in ending.stack[0].file
    is_ours = in_torch or _COMMUNICATION.search(text)
    return bool((is_ours and _LOST_PEER.search(text)) or _SYMPTOM_OF_A_TIMEOUT.search(text))


def touched_a_failed_peer(ending: Ending) -> bool:
    """What NVLink makes of another GPU's fault. If no other has one, the link itself is bad."""
    return "Invalid access of peer GPU memory" in ending.message


def was_asked_to_stop(ending: Ending) -> bool:
    return (
        ending.stopped_by_us
        or ending.signal in REQUESTS_TO_STOP
        or ending.error_type.endswith(_INTERRUPTS)
        or (ending.fate is Fate.EXITED and (ending.exit_code or 0) - 128 in REQUESTS_TO_STOP)
    )


def was_killed(ending: Ending) -> bool:
    return ending.fate is Fate.VANISHED or ending.signal == SIGKILL
