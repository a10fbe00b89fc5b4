"""Elects the one watcher that reads every host's dumps: the live one with the lowest rank.

The others read only the leader's small file, so the load on a shared folder grows with the number
of hosts and not with its square. No clock is compared between hosts.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from rankscope.core.capture.stalls import unless_stalled
from rankscope.watch.clock import REAL_CLOCK, Clock
from rankscope.watch.shared_files import replace_text

_EXPIRES_AFTER_S = 10.0
_RENEW_EVERY_S = 1.0
_HEAD_START_S = 2.0
_DELETION_TAKES_S = 3.0


class Lease:
    def __init__(self, output: Path, job: str, clock: Clock = REAL_CLOCK) -> None:
        """`job` tells apart jobs that write to one folder at the same time."""
        self.job = job
        self.is_ours = False
        self.news: dict[str, Any] = {}
        """What the leader last announced: `trouble`, a `verdict`'s file name, an `abort`,
        and the ids of the `runs` whose ranks these are about."""
        self._clock = clock
        self._path = output / f".leader-{hashlib.sha256(os.fsencode(job)).hexdigest()[:16]}"
        self._token = os.urandom(8).hex()
        self._content = b""
        self._first_asked = self._changed_at = self._read_at = 0.0
        self._has_changed = self._is_written = False
        self._hands_off_until = 0.0

    def update(self, lowest_rank: int, *, at_once: bool = False) -> None:
        now = self._clock.now()
        self._first_asked = self._first_asked or now
        if now - self._read_at < _RENEW_EVERY_S and not at_once:
            return
        self._read_at = now
        holder = self._read(now)
        is_live = bool(holder) and now - self._changed_at < _EXPIRES_AFTER_S
        if holder.get("token") == self._token:
            self.is_ours = True
        elif is_live and holder.get("rank", 0) < lowest_rank:
            self.is_ours = False
            # A file that has never changed may be what an earlier attempt left behind.
            self.news = holder.get("news", {}) if self._has_changed else {}
        else:
            self.is_ours = lowest_rank == 0 or now - self._first_asked >= _HEAD_START_S
            self.news = {}
        if self._is_written and not holder:
            # The job may be deleting the folder, and a new file would make that fail.
            self._is_written, self._hands_off_until = False, now + _DELETION_TAKES_S
        if self.is_ours and (at_once or now >= self._hands_off_until):
            self._write({"token": self._token, "rank": lowest_rank, "beat": now, "news": self.news})

    def release(self) -> None:
        if self.is_ours:
            with contextlib.suppress(OSError):
                unless_stalled(self._path.parent, self._path.unlink)

    def _read(self, now: float) -> dict[str, Any]:
        try:
            content = unless_stalled(self._path.parent, self._path.read_bytes)
            holder = json.loads(content)
        except (OSError, ValueError):
            return {}
        if content != self._content:
            self._has_changed = bool(self._content) or self._read_at > self._first_asked
            self._content, self._changed_at = content, now
        return holder if isinstance(holder, dict) else {}

    def _write(self, holder: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            replace_text(self._path, json.dumps(holder))
            self._is_written = True
