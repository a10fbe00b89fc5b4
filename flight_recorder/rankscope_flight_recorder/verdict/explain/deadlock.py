"""Words for ranks that wait for each other in a circle."""

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.blame import Ground
from rankscope_flight_recorder.verdict.cycles import WaitCycle
from rankscope_flight_recorder.verdict.explain import tables
from rankscope_flight_recorder.verdict.explain.background import swallowed_error
from rankscope_flight_recorder.verdict.history import History
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.standing.agents import Agent
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind


def explain(state: JobState, cycle: WaitCycle) -> Finding:
    run, blame = state.run, cycle.blame
    order = _shortest_order(state, cycle)
    first = cycle.waits[order[0]]
    ranks = {node.rank for node in cycle.nodes if isinstance(node, Agent)}
    victims = (state.waiting_for(cycle.nodes) | ranks) - set(blame.blamed)
    table: list[tuple[str, ...]] = [
        (
            f"rank {number}",
            f"waits for rank {awaited} in {tables.described(run, cycle.waits[number])}",
            *quote_stack(cycle.waits[number].stack, run.ranks[number]),
        )
        for number, awaited in zip(order, [*order[1:], order[0]], strict=True)
    ]
    table[wording.MOST_ROWS * 2 :] = tables.wait_rows(state, (victims | ranks) - set(order))
    summary = f"{name_ranks(ranks)} wait for each other"
    sentences = list(tables.ground_of(blame))
    background = None
    if blame.ground is Ground.MAJORITY:
        sentences.append(f"All the others wait for {name_ranks(blame.culprits)} in the same call.")
    if blame.culprits:
        summary += (
            f", since {name_ranks(blame.culprits)} called {tables.what(run, first)} out of turn"
        )
        sentences += _usual_call(state, first)
        background = swallowed_error(run, first.rank, victims)
    stacks = {number: wait.stack for number, wait in cycle.waits.items()}
    advice = "Make every rank call the same collectives, and use its groups in the same order."
    if first.kind is WaitKind.MESSAGE:
        advice = "Give each send its recv, in the same order on both ranks."
    return Finding(
        Kind.DEADLOCK,
        capitalized(summary + (background.summary if background else "")),
        known_step(first.step),
        blame.culprits,
        blame.suspects,
        ranks_of(victims),
        locate(
            {first.rank: background.stack} if background else {},
            {number: stacks[number] for number in blame.blamed},
            {number: stack for number, stack in stacks.items() if number in victims},
        ),
        (
            "cycle: " + " -> ".join(map(str, [*order, order[0]])),
            *tables.evidence(table, *sentences, *tables.caveats(state, ranks)),
        ),
        background.advice if background else advice,
        _focus=tables.focus_on(run, first, tuple(order)),
    )


def _shortest_order(state: JobState, cycle: WaitCycle) -> list[int]:
    """Ranks, from a blamed one, each of which waits for the next."""
    first = cycle.waits[cycle.blame.blamed[0]]
    start = next(
        node
        for node in cycle.nodes
        if isinstance(node, Agent) and any(edge.wait is first for edge in state.edges[node])
    )
    path = state.subgraph(cycle.nodes, certain_only=False).shortest_cycle(start)
    ranks = (node.rank for node in path if isinstance(node, Agent) and node.rank in cycle.waits)
    return list(dict.fromkeys(ranks))


def _usual_call(state: JobState, wait: Wait) -> list[str]:
    run, rank = state.run, state.run.ranks[wait.rank]
    if wait.row is None or (departure := History(rank, wait.row).departure()) is None:
        return []
    usual = wording.call_at(run, rank, departure.usual)
    if departure.row == wait.row:
        return [f"At this point it used to call {usual}."]
    return [
        f"It called {wording.call_at(run, rank, departure.row)}, where it used to call {usual}."
    ]
