"""Runs the job with a watcher beside it, and gives the verdict at its end."""

import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from rankscope.core.capture.settings import Settings
from rankscope.core.dump.reader import OtherAttempt, run_of
from rankscope.core.errors import UsageError
from rankscope.core.process import Fate
from rankscope.launch.job import Job, require_linux
from rankscope.verdict import find_all
from rankscope.watch import housekeeping
from rankscope.watch.announcer import Announcer
from rankscope.watch.watcher import POLL_S, Watcher

ABORTED = 124
_VERDICT_LIMIT_S = 120  # a filesystem that has stopped answering must not keep the job's slot
_OTHER_HOSTS_FINISH_S = 5
_LARGEST_JOB_THAT_ALL_HOSTS_READ = 64


@dataclass(frozen=True)
class Policy:
    abort_on_hang: bool = False
    on_hang: str | None = None
    keep: int | None = None
    stream: TextIO | None = None
    """Where verdicts go, if not to stderr: stdout is the job's."""


def supervise(command: Sequence[str], settings: Settings, policy: Policy) -> int:
    require_linux()
    _check_writable(Path(settings.output))
    output = Path(os.path.abspath(settings.output))
    job = Job(command, dataclasses.replace(settings, output=str(output)))
    watching = _Watching(output, job, policy)
    watching.start()
    while (status := job.wait(POLL_S)) is None:
        job.reap_orphans()
    watching.job_ended.set()
    watching.join(_VERDICT_LIMIT_S)
    return ABORTED if watching.aborted else status


class _Watching(threading.Thread):
    """Apart from the main thread, which must forward signals whatever happens here."""

    def __init__(self, output: Path, job: Job, policy: Policy) -> None:
        super().__init__(daemon=True)
        self.job_ended = threading.Event()
        self.aborted = False
        self._output = output
        self._job = job
        self._policy = policy
        self._announcer = Announcer(output, policy.on_hang, policy.stream)

    def run(self) -> None:
        try:
            watcher = Watcher(self._output, self._job.run_id, self._announcer)
            self._watch(watcher)
            self._conclude(watcher)
        except Exception as error:
            self._announcer.say(f"there is no verdict, because of {error!r}")

    def _watch(self, watcher: Watcher) -> None:
        errors = set()
        while not self.job_ended.wait(POLL_S):
            try:
                hangs = watcher.look()
            except Exception as error:  # the next look may well succeed
                if type(error) not in errors:
                    self._announcer.say(f"could not look at the job: {error!r}")
                errors.add(type(error))
                continue
            if hangs and self._policy.abort_on_hang:
                self._announcer.wait_for_hook()
                self._announcer.say("ending the job, as --abort-on-hang asks")
                self.aborted = True
                try:
                    watcher.announce_abort()
                finally:
                    self._job.abort()
                return

    def _conclude(self, watcher: Watcher) -> None:
        watcher.local.poll()
        attempts = watcher.files.own_attempts(other_hosts=False)
        if not attempts:
            self._announcer.say(
                "nothing was recorded: the command started no Python that imported torch"
            )
            return
        leads = watcher.lease is None or watcher.lease.is_ours
        if watcher.lease:
            watcher.lease.release()
        if leads or (attempts[-1].world_size or 1) <= _LARGEST_JOB_THAT_ALL_HOSTS_READ:
            self._give_verdict(watcher)
        else:
            self._announcer.say(
                f"for the verdict, see the first host or: rankscope analyze {self._output}"
            )
        housekeeping.remove_non_ranks(watcher.local, attempts)
        if self._policy.keep and leads:
            housekeeping.keep_newest(self._output, self._policy.keep)

    def _give_verdict(self, watcher: Watcher) -> None:
        deadline = time.monotonic() + _OTHER_HOSTS_FINISH_S
        while True:
            *earlier, last = watcher.files.own_attempts(other_hosts=True)
            run = run_of(last)
            if time.monotonic() > deadline or all(
                rank.ending.fate not in (Fate.RUNNING, Fate.UNKNOWN) for rank in run
            ):
                break
            time.sleep(1)
            watcher.local.poll()
        for attempt in earlier:
            run.facts.add(OtherAttempt(None, attempt))
        self._announcer.at_the_end(run, find_all(run), after_abort=self.aborted)


def _check_writable(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise UsageError(f"{output}: cannot write dumps there: {error.strerror}") from error
