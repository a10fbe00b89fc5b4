"""The groups of a run, and the places in them that are worth a look."""

from dataclasses import dataclass
from typing import NamedTuple

from rankscope.core.model.collectives import POINT_TO_POINT, Group
from rankscope.core.model.finding import Finding
from rankscope.core.model.outcome import Result, outcome_of
from rankscope.core.model.run import Run
from rankscope.core.timing.matching import line_up
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.mismatch.divergence import Divergence
from rankscope_flight_recorder.verdict.mismatch.search import first_divergence, root_divergences
from rankscope_tui.models.sheets import Sheet, group_sheet, own_order_sheet
from rankscope_tui.models.standing import SHOWN_AFTER_NS
from rankscope_tui.reading import Reading

OWN_ORDER = "own order"
Page = Group | str
"""A group itself and not its index, which may change when a running job is read again."""


class Stop(NamedTuple):
    page: Page
    seq: int | None = None


@dataclass(frozen=True)
class Collectives:
    page: Page
    sheet: Sheet
    pages: dict[Page, str]
    """Each with a note on what is wrong in it, if anything."""
    stops: list[Stop]
    """Divergences, the earliest first; then the waits that errors point to."""
    cycle: tuple[int, ...]


def collectives(reading: Reading, page: Page | None) -> Collectives:
    run, roots = reading.run, reading.derived(root_divergences)
    errors = [finding for finding in reading.findings if finding.severity == "error"]
    stops = [_stop_at(run, root) for root in roots]
    stops += [stop_for(run, error) for error in errors if error._focus.group is not None]
    is_in_flight = not errors and _was_moving(reading)
    pages = _pages(run, reading.derived(_divergences), is_in_flight)
    if page not in pages:
        page = stops[0].page if stops else next(iter(pages))
    cycle = next((error._focus.cycle for error in errors if error._focus.cycle), ())
    if isinstance(page, Group):
        lined = line_up(run)[run.groups.find(page) or 0]
        known = next((root for root in roots if _stop_at(run, root).page == page), None)
        divergence = known or reading.derived(_divergences)[lined.group]
        sheet = group_sheet(run, lined, divergence, reading.roles, is_in_flight)
    else:
        message = next((root for root in roots if _is_message(run, root)), None)
        sheet = own_order_sheet(run, message, reading.roles, cycle, is_in_flight)
    return Collectives(page or OWN_ORDER, sheet, pages, list(dict.fromkeys(stops)), cycle)


def _was_moving(reading: Reading) -> bool:
    run = reading.run
    is_unfinished = reading.is_live or outcome_of(run).result is Result.CUT_SHORT
    return is_unfinished and job_state(run).longest_wait(run.ranks) < SHOWN_AFTER_NS


def stop_for(run: Run, finding: Finding) -> Stop:
    focus = finding._focus
    if focus.cycle or focus.group not in line_up(run) or focus.rank not in run.ranks:
        return Stop(OWN_ORDER)
    # Messages are numbered apart from a group's collectives.
    rows = run.ranks[focus.rank].collectives
    named = rows[(rows["group"] == focus.group) & (rows["seq"] == focus.seq)]
    named = named[named["issued"] <= focus.time] if focus.time > 0 else named
    if len(named) and named["op"][-1] in POINT_TO_POINT:
        return Stop(OWN_ORDER)
    return Stop(run.groups[focus.group], focus.seq)


def _is_message(run: Run, divergence: Divergence) -> bool:
    return divergence.row(run, divergence.blame.blamed[0])["op"] in POINT_TO_POINT


def _stop_at(run: Run, divergence: Divergence) -> Stop:
    if _is_message(run, divergence) or divergence.group not in line_up(run):
        return Stop(OWN_ORDER)
    return Stop(run.groups[divergence.group], divergence.seq)


def _divergences(run: Run) -> dict[int, Divergence | None]:
    return {index: first_divergence(run, lined) for index, lined in line_up(run).items()}


def _pages(
    run: Run, divergences: dict[int, Divergence | None], is_in_flight: bool
) -> dict[Page, str]:
    waited_in = {
        int(run.ranks[wait.rank].collective(wait.row)["group"])
        for waits in job_state(run).waits.values()
        for wait in waits
        if wait.row is not None
    }
    pages: dict[Page, str] = {}

    def prominence(index: int) -> tuple[bool, bool, int]:
        return not divergences[index], index not in waited_in, -len(line_up(run)[index].ranks)

    for index in sorted(divergences, key=prominence):
        divergence = divergences[index]
        waiting = "ranks wait" if index in waited_in and not is_in_flight else ""
        pages[run.groups[index]] = f"diverges at {divergence.seq}" if divergence else waiting
    return {**pages, OWN_ORDER: ""}
