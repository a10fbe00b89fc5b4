"""Lets one host of a job announce each finding, whichever hosts find it.

A claim must win in two lists, since either may fail: the job's store is gone once rank 0 has ended,
and the output folder may not be shared. A list that fails refuses nothing: twice beats never.
"""

import contextlib
import hashlib
import itertools
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.scratch import private_file
from rankscope.watch.exchange.store import Store
from rankscope.watch.monitoring.fingerprint import Fingerprint


class _Claim(msgspec.Struct):
    host: str
    fingerprint: Fingerprint


class Claims:
    def __init__(self, output: Path) -> None:
        self._output = output
        self._host = os.urandom(8).hex()
        self._lock = threading.Lock()

    def claim(self, job: str, store_address: str | None, fingerprint: Fingerprint) -> bool:
        """False if another host was first."""
        name = hashlib.sha256(os.fsencode(job)).hexdigest()[:16]
        claim = _Claim(self._host, fingerprint)
        with self._lock:
            with contextlib.suppress(OSError):
                if store_address and not unless_stalled(
                    self, lambda: _wins_in_store(store_address, name, claim)
                ):
                    return False
            with contextlib.suppress(OSError):
                return unless_stalled(
                    self._output, lambda: _wins_in_folder(self._output, name, claim)
                )
        return True


def _wins_in_store(address: str, job: str, claim: _Claim) -> bool:
    line = msgspec.json.encode(claim)
    with contextlib.closing(Store(address, "rankscope/announced")) as store:
        if _is_taken(claim, store.read(job).splitlines()):  # so that the list stays short
            return False
        store.append(job, line + b"\n")
        return not _is_taken(claim, store.read(job).partition(line)[0].splitlines())


def _wins_in_folder(output: Path, job: str, claim: _Claim) -> bool:
    """Only one host can create the file of the next number, and it has read all before that."""
    for number in itertools.count():
        path = output / f".announced-{job}-{number}"
        with contextlib.suppress(FileExistsError):
            with private_file(path, replace=False) as file:
                file.write(msgspec.json.encode(claim))
            break
        if _is_taken(claim, [path.read_bytes()]):
            return False
    return True


def _is_taken(claim: _Claim, earlier: Iterable[bytes]) -> bool:
    """By another host. Two findings of one host's verdict are two, however alike they look."""
    rivals = []
    for text in earlier:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            rivals.append(msgspec.json.decode(text, type=_Claim))
    return claim.fingerprint.is_among(one.fingerprint for one in rivals if one.host != claim.host)
