"""The two sides of a divergence."""

from rankscope.core.model.collectives import POINT_TO_POINT, Op
from rankscope.core.model.frames import parting_frames
from rankscope.core.model.lookalikes import with_lookalikes
from rankscope.core.model.run import Run
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence


class Sides:
    """The blamed ranks and their peers, with one of each to speak for the rest."""

    def __init__(self, run: Run, divergence: Divergence) -> None:
        self.run = run
        self.divergence = divergence
        self.rows = {number: divergence.row(run, number) for number in divergence.row_of}
        self.stacks = {number: run.stacks[row["stack"]] for number, row in self.rows.items()}
        self.blamed = divergence.blame.blamed[0]
        others = [number for number in self.rows if number not in divergence.blame.blamed]
        differing = [number for number in self.rows if self.did(number) != self.did(self.blamed)]
        self.peer = [*sorted(set(others) & set(differing)), *others, *differing, self.blamed][0]
        self.is_message = self.rows[self.blamed]["op"] in POINT_TO_POINT
        stacks = [
            tuple(frame for frame in self.stacks[number] if not frame.is_framework)
            for number in (self.blamed, self.peer)
        ]
        self.parting = None if self.is_message else parting_frames(*stacks)

    def like(self, number: int) -> list[int]:
        did = {other: self.did(other) for other in self.rows}
        witnesses = [other for other in self.rows if did[other] == did[number]]
        if self.is_message:
            return witnesses
        alike = self.run.lookalikes.at(self.divergence.group, self.divergence.seq, did)
        return sorted(with_lookalikes(witnesses, alike))

    def did(self, number: int) -> str:
        row, aspect = self.rows[number], self.divergence.aspect
        if aspect is Aspect.OPERATION:
            return Op(row["op"]).label
        if aspect is Aspect.REDUCE_OP:
            return self.run.calls[row["call"]].reduce_op.upper()
        if aspect is Aspect.ROOT:
            return f"rank {row['peer']}"
        if aspect is Aspect.CALL_SITE:
            return " < ".join(str(frame) for frame in self.stacks[number] if not frame.is_framework)
        return wording.payload(self.run, row)
