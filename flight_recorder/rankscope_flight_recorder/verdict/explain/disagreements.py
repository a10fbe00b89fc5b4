"""Words for ranks that disagree on their groups, on their models, or on when to finish."""

from rankscope.core.model.causes import ParameterCounts, Symptom
from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.vote import vote
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, counted, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain import tables
from rankscope_flight_recorder.verdict.explain.background import swallowed_error
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.mismatch.complaints import Complaint
from rankscope_flight_recorder.verdict.mismatch.creations import CreationMismatch, Members
from rankscope_flight_recorder.verdict.mismatch.finishing import EarlyFinish
from rankscope_flight_recorder.verdict.standing.activity import main_stack
from rankscope_flight_recorder.verdict.standing.agents import Agent


def explain_creation(state: JobState, mismatch: CreationMismatch) -> Finding:
    run, blame, place = state.run, mismatch.blame, mismatch.place
    sides = vote(mismatch.members_of).sides
    odd = next(side for side in reversed(sides) if blame.blamed[0] in side)
    usual = next(side for side in sides if side is not odd)
    stacks = {
        number: run.stacks[made.joined[place].stack]
        for number, made in mismatch.creations.items()
        if place in made.joined
    }
    table = wording.fold(
        {
            number: (_made(members), *quote_stack(stacks.get(number, ()), run.ranks[number]))
            for number, members in sorted(mismatch.members_of.items())
        }
    )
    deeds = [f"{name_ranks(side)} {_made(mismatch.members_of[side[0]])}" for side in (odd, usual)]
    wait = state.main_wait(min(state.waits))
    steps = [
        made.joined[place].step for made in mismatch.creations.values() if place in made.joined
    ]
    return Finding(
        Kind.MISMATCH,
        capitalized(f"{deeds[0]} where {deeds[1]}, in their {wording.ordinal(place)} new_group"),
        known_step(min(steps)),
        blame.culprits,
        blame.suspects,
        ranks_of(state.waits.keys() - set(blame.blamed)),
        locate(
            {number: stacks[number] for number in stacks.keys() & blame.blamed},
            {number: stacks[number] for number in stacks.keys() - set(blame.blamed)},
            tables.wait_stacks(state, state.waits),
        ),
        (*columns(table), "", *columns(tables.wait_rows(state, state.waits))),
        "Call new_group on every rank, member or not, with the same groups in the same order.",
        _focus=tables.focus_on(run, wait),
    )


def _made(members: Members | None) -> str:
    if members is None:
        return "went on without the call"
    return f"made a group of {name_ranks(members)}" if members else "made another group"


def explain_complaint(state: JobState, complaint: Complaint) -> Finding:
    run, blame, ending = state.run, complaint.blame, complaint.ending
    cells = {
        rank.number: ("raised at", *quote_stack(rank.ending.stack, rank))
        for rank in complaint.noticers
    }
    quoted = str(ending.quotes[0]) if ending.quotes else ending.message[:300]
    advice = (
        "Build the same model on every rank. Look for a size that comes from a rank's own data."
    )
    if not blame.blamed:
        advice = "Whoever notices need not be wrong. `rankscope run` names the rank that is."
    steps = [rank.process.step for rank in complaint.noticers]
    return Finding(
        Kind.MISMATCH,
        capitalized(_complaint(complaint)),
        known_step(min(steps, default=-1)),
        blame.culprits,
        blame.suspects,
        ranks_of({rank.number for rank in run if rank.ending.has_failed} - set(blame.blamed)),
        locate({rank.number: rank.ending.stack for rank in complaint.noticers or run}),
        tables.evidence(wording.fold(cells), quoted) if cells else (quoted,),
        advice,
    )


def _complaint(complaint: Complaint) -> str:
    noticers = name_ranks(rank.number for rank in complaint.noticers)
    if complaint.about is Symptom.PARAMETER_SHAPE_DIFFERS:
        return f"a parameter of the model has another shape on {noticers} than on rank 0"
    if isinstance(complaint.about, ParameterCounts):
        counts = complaint.parameter_counts
        usual, *others = vote(counts).sides
        if not others:
            return "the ranks gave DDP models with different numbers of parameters"
        odd = others[0]
        return (
            f"the model of {name_ranks(odd)} has {counted(counts[odd[0]], 'parameter')} "
            f"where that of {name_ranks(usual)} has {counts[usual[0]]:,}"
        )
    deed = "called different collectives"
    if complaint.about is Symptom.SIZES_DIFFER:
        deed = "passed tensors of different sizes to a collective"
    return f"the ranks {deed}, as {noticers if complaint.noticers else 'one of them'} noticed"


def explain_finish(state: JobState, finish: EarlyFinish) -> Finding:
    """A rank that asked to exit while the others went on has crashed. All else is a mismatch."""
    run, blame, finished = state.run, finish.blame, finish.finished
    waiting = state.waiting_for(map(Agent, finished))
    wait = finish.calls[min(finish.calls)] if finish.calls else state.main_wait(min(waiting))
    leaver = run.ranks[min(finished)]
    steps, call = leaver.process.step, tables.what(run, wait)
    exits = {number: main_stack(run.ranks[number]) for number in finished}
    exits |= {
        number: run.ranks[number].ending.stack
        for number in finished
        if state.positions[number].has_exited
    }
    calls = {number: each.stack for number, each in finish.calls.items()}
    are_leavers_wrong = set(blame.culprits) == finished
    kind = Kind.CRASH if are_leavers_wrong and exits[leaver.number] else Kind.MISMATCH
    summary = (
        f"{name_ranks(calls or waiting)} called {call}, but {name_ranks(finished)} had finished"
    )
    summary += f" after {counted(steps, 'step')}" if steps > 0 else ""
    if kind is Kind.CRASH:
        summary = f"{name_ranks(finished)} exited early"
        summary += (
            f": {wording.ran_fewer_steps(finished, steps, wait.step)}"
            if 0 < steps <= wait.step
            else ""
        )
    background = swallowed_error(run, leaver.number, waiting) if are_leavers_wrong else None
    table = [
        *wording.fold(
            {
                number: ("finished", *quote_stack(exits[number], run.ranks[number]))
                for number in sorted(finished)
            }
        ),
        *tables.wait_rows(state, waiting, finished),
    ]
    sides = (exits, calls) if are_leavers_wrong else (calls, exits)
    return Finding(
        Kind.MISMATCH if background else kind,
        capitalized(summary + (background.summary if background else "")),
        known_step(background.step if background and background.step is not None else wait.step),
        blame.culprits,
        blame.suspects,
        ranks_of((waiting | finished) - set(blame.blamed)),
        locate({leaver.number: background.stack} if background else {}, *sides),
        tables.evidence(table, *tables.ground_of(blame), *tables.caveats(state, waiting)),
        background.advice if background else wording.SAME_CALLS,
        _focus=Focus(leaver.ending.time, leaver.number)
        if kind is Kind.CRASH
        else tables.focus_on(run, wait),
    )
