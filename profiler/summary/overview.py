"""All the figures of a run together. The names of the fields are the keys of the JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from rankscope.core.run import Run
from rankscope.profiler.summary.gpu import Gpu, gpu_figures
from rankscope.profiler.summary.memory import Memory, memory_figures

SCHEMA = 1


@dataclass(frozen=True)
class RankSummary:
    rank: int
    gpu: Gpu | None
    memory: Memory | None


@dataclass(frozen=True)
class Summary:
    ranks: list[RankSummary]


def summarize(run: Run) -> Summary:
    return Summary(
        [RankSummary(rank.number, gpu_figures(run, rank), memory_figures(rank)) for rank in run]
    )


def summary_json(run: Run) -> dict[str, Any]:
    return {"schema": SCHEMA, **asdict(summarize(run))}
