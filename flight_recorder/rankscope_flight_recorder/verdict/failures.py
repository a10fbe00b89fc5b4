"""Why the job failed or hangs. One root of the wait graph is one finding."""

from collections.abc import Callable
from typing import Any

from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Run
from rankscope_flight_recorder.verdict.cycles import WaitCycle
from rankscope_flight_recorder.verdict.explain import (
    crash,
    deadlock,
    disagreements,
    hang,
    mismatch,
    stall,
)
from rankscope_flight_recorder.verdict.job_state import JobState, job_state
from rankscope_flight_recorder.verdict.mismatch.complaints import Complaint
from rankscope_flight_recorder.verdict.mismatch.creations import CreationMismatch
from rankscope_flight_recorder.verdict.mismatch.divergence import Divergence
from rankscope_flight_recorder.verdict.mismatch.finishing import EarlyFinish
from rankscope_flight_recorder.verdict.roots import (
    Crash,
    Hang,
    LostContact,
    Root,
    UnplacedCrash,
    find_roots,
)
from rankscope_flight_recorder.verdict.stalls import Stall

_EXPLAIN: dict[type, Callable[[JobState, Any], Finding]] = {
    Divergence: mismatch.explain,
    CreationMismatch: disagreements.explain_creation,
    Complaint: disagreements.explain_complaint,
    EarlyFinish: disagreements.explain_finish,
    Crash: crash.explain,
    UnplacedCrash: crash.explain_unplaced,
    LostContact: crash.explain_lost_contact,
    Stall: stall.explain,
    WaitCycle: deadlock.explain,
    Hang: hang.explain,
}


def roots_of(run: Run) -> list[Root]:
    return run.once(_roots_of)


def analyze(run: Run) -> list[Finding]:
    return [_EXPLAIN[type(root)](job_state(run), root) for root in roots_of(run)]


def _roots_of(run: Run) -> list[Root]:
    return find_roots(job_state(run))
