"""Every source, reader, analyzer and command. Each list is imported when it is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankscope_flight_recorder import catalog as flight_recorder
from rankscope_profiler import catalog as profiler
from rankscope_sanitizer import catalog as sanitizer

if TYPE_CHECKING:
    from rankscope.core.capture.source import Source
    from rankscope.core.inputs.reading import Reader
    from rankscope.core.model.analyzer import Analyzer, Explainer

COMMANDS = (
    "analyze",
    "demo",
    "diff",
    "doctor",
    "export",
    "kernels",
    "pack",
    "run",
    "stacks",
    "summary",
    "tui",
)
"""The modules of `rankscope.commands`."""


def sources() -> list[type[Source]]:
    """In the order in which they start."""
    from rankscope.core.capture.checkpoints import Checkpoints
    from rankscope.core.capture.evaluations import Evaluations
    from rankscope.core.capture.steps import OptimizerSteps
    from rankscope.watch.source import HostWatcher

    subjects = [*flight_recorder.sources(), *profiler.sources(), *sanitizer.sources()]
    return [OptimizerSteps, Evaluations, Checkpoints, *subjects, HostWatcher]


def readers() -> list[Reader]:
    from rankscope.core.dump.recognition import READER

    known = [READER, *flight_recorder.readers(), *profiler.readers(), *sanitizer.readers()]
    return sorted(known, key=lambda reader: reader.precedence)


def analyzers() -> list[Analyzer]:
    return [*flight_recorder.analyzers(), *profiler.analyzers(), *sanitizer.analyzers()]


def log_analyzers() -> list[Analyzer]:
    """Those that find anything in logs alone. The rest would only cost their imports."""
    return flight_recorder.log_analyzers()


def explainers() -> list[Explainer]:
    return [*flight_recorder.explainers(), *profiler.explainers(), *sanitizer.explainers()]
