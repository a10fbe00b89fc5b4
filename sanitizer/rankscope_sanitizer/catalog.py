"""What this package adds to rankscope/catalog.py. A job loads the sources and nothing else."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankscope.core.capture.source import Source
    from rankscope.core.inputs.reading import Reader
    from rankscope.core.model.analyzer import Analyzer, Explainer


def sources() -> list[type[Source]]:
    from rankscope_sanitizer.drift.capture.source import Drift
    from rankscope_sanitizer.hashes.capture.source import Hashes
    from rankscope_sanitizer.memory.capture.allocations import Allocations
    from rankscope_sanitizer.memory.capture.cuda_memory import CudaMemory
    from rankscope_sanitizer.memory.capture.leaks import Leaks
    from rankscope_sanitizer.memory.capture.peaks import PeakMemory
    from rankscope_sanitizer.memory.capture.usage import Usage
    from rankscope_sanitizer.memory.capture.workers import Workers
    from rankscope_sanitizer.nan.capture.source import Nan
    from rankscope_sanitizer.race.capture.source import Races
    from rankscope_sanitizer.resources.capture.source import Resources
    from rankscope_sanitizer.training.capture.source import Training

    memory = [Allocations, CudaMemory, Leaks, PeakMemory, Usage, Workers]
    return [*memory, Drift, Hashes, Nan, Races, Resources, Training]


def readers() -> list[Reader]:
    from rankscope_sanitizer.memory import snapshots

    return [snapshots.READER]


def analyzers() -> list[Analyzer]:
    from rankscope_sanitizer import value_findings
    from rankscope_sanitizer.memory.analysis import leak_findings, out_of_memory
    from rankscope_sanitizer.resources.analysis import findings as resources

    return [leak_findings.analyze, out_of_memory.analyze, resources.analyze, value_findings.analyze]


def explainers() -> list[Explainer]:
    from rankscope_sanitizer.memory.analysis import out_of_memory
    from rankscope_sanitizer.resources.analysis import findings as resources

    return [out_of_memory.explain, resources.explain]
