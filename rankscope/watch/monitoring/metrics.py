"""This host's figures, as a file for the textfile collector of Prometheus' node_exporter."""

import contextlib
import time
from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from rankscope.core.errors import InputError
from rankscope.core.model.finding import Finding, Kind
from rankscope.watch.local_ranks import LocalRank
from rankscope.watch.monitoring.pace import pace_of

_RANK_GAUGES = {
    "up": "1 while the rank runs and records.",
    "step": "The number of steps that the rank has finished.",
    "idle_seconds": "Since the rank last finished a step, or issued or finished a collective.",
    "step_seconds": "The mean length of the rank's newest steps.",
    "waiting_seconds": "How much of such a step the rank was held up in collectives.",
}


def write_metrics(path: str, ranks: Sequence[LocalRank], findings: Mapping[Kind, int]) -> None:
    """Replaces the file in one step."""
    registry = CollectorRegistry()
    gauges = {
        name: Gauge(f"rankscope_{name}", meaning, ["rank"], registry=registry)
        for name, meaning in _RANK_GAUGES.items()
    }
    for number, rank in _by_number(ranks).items():
        for name, value in _figures_of(rank).items():
            gauges[name].labels(number).set(value)
    meaning = "The errors and warnings that this host has announced."
    announced = Gauge("rankscope_findings", meaning, ["kind", "severity"], registry=registry)
    for kind in Kind:
        if (severity := Finding(kind, "").severity) != "info":
            announced.labels(kind, severity).set(findings.get(kind, 0))
    meaning = "When this file was written."
    Gauge("rankscope_updated_timestamp_seconds", meaning, registry=registry).set(time.time())
    write_to_textfile(path, registry)


def _by_number(ranks: Sequence[LocalRank]) -> dict[int, LocalRank]:
    """A restarted rank takes the place of the one before. Launchers and helpers are no ranks."""
    trainers = [rank for rank in ranks if rank.process.standing]
    trainers.sort(key=lambda rank: (rank.process.standing, rank.alive, rank.process.started))
    return {rank.process.rank or 0: rank for rank in trainers}


def _figures_of(rank: LocalRank) -> dict[str, float]:
    is_up = rank.alive and not rank.header.detached_at
    figures: dict[str, float] = {"up": is_up, "step": rank.header.step}
    if is_up:
        figures["idle_seconds"] = rank.idle
        with contextlib.suppress(InputError):  # it has just ended
            if pace := pace_of(rank.path):
                figures["step_seconds"] = pace.step
                if pace.waiting is not None:
                    figures["waiting_seconds"] = pace.waiting
    return figures
