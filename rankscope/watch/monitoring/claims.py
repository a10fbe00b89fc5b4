"""Lets one host of a job announce each finding, whichever hosts find it.

The claims are numbered files in the output folder. Only one host can create the next number, and it
has then read all claims before it.
"""

import hashlib
import itertools
import os
import threading
from pathlib import Path

import msgspec

from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.scratch import private_file
from rankscope.watch.monitoring.fingerprint import Fingerprint


class Claims:
    def __init__(self, output: Path) -> None:
        self._output = output
        self._own: set[Path] = set()
        self._lock = threading.Lock()

    def claim(self, job: str, fingerprint: Fingerprint) -> bool:
        """False if another host was first. True if the folder fails: twice beats never."""
        try:
            with self._lock:
                return unless_stalled(self._output, lambda: self._claim(job, fingerprint))
        except OSError:
            return True

    def _claim(self, job: str, fingerprint: Fingerprint) -> bool:
        name = hashlib.sha256(os.fsencode(job)).hexdigest()[:16]
        for number in itertools.count():
            path = self._output / f".announced-{name}-{number}"
            try:
                with private_file(path, replace=False) as file:
                    file.write(msgspec.json.encode(fingerprint))
                break
            except FileExistsError:
                # Two findings of one verdict are two, however alike they look.
                if path not in self._own and _holds(path, fingerprint):
                    return False
        self._own.add(path)
        return True


def _holds(path: Path, fingerprint: Fingerprint) -> bool:
    try:
        return fingerprint.matches(msgspec.json.decode(path.read_bytes(), type=Fingerprint))
    except msgspec.DecodeError:
        return False
