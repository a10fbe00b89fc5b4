"""Apart from the tables, because the recording path must not import numpy before the job does."""

import enum


class Phase(enum.IntEnum):
    """What a job does when it is not training. The numbers are part of the dump format."""

    STARTUP = 0
    EVALUATION = 1
    CHECKPOINT = 2

    @property
    def label(self) -> str:
        return "start-up" if self is Phase.STARTUP else self.name.lower()
