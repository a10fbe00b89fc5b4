"""What this package adds to rankscope/catalog.py. A job loads the sources and nothing else."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankscope.core.capture.source import Source
    from rankscope.core.inputs.reading import Reader
    from rankscope.core.model.analyzer import Analyzer, Explainer


def sources() -> list[type[Source]]:
    from rankscope_flight_recorder.capture.caught_errors import CaughtErrors
    from rankscope_flight_recorder.capture.collectives import Collectives
    from rankscope_flight_recorder.capture.cpu_allowance import CpuAllowances
    from rankscope_flight_recorder.capture.device_phases import DevicePhases
    from rankscope_flight_recorder.capture.device_progress import DeviceProgress
    from rankscope_flight_recorder.capture.digests import CollectiveDigests
    from rankscope_flight_recorder.capture.endings import Endings
    from rankscope_flight_recorder.capture.garbage_collections import GarbageCollections
    from rankscope_flight_recorder.capture.graph_replays import GraphReplays
    from rankscope_flight_recorder.capture.group_setup import GroupSetup
    from rankscope_flight_recorder.capture.nccl_counters import NcclCounters
    from rankscope_flight_recorder.capture.nccl_plugin import NcclPlugin
    from rankscope_flight_recorder.capture.scopes import Scopes
    from rankscope_flight_recorder.capture.stack_samples import StackSamples
    from rankscope_flight_recorder.capture.symmetric_memory import SymmetricMemory

    return [
        CaughtErrors,
        Collectives,
        CollectiveDigests,
        CpuAllowances,
        DeviceProgress,
        DevicePhases,
        Endings,
        GarbageCollections,
        GraphReplays,
        GroupSetup,
        NcclCounters,
        NcclPlugin,
        Scopes,
        StackSamples,
        SymmetricMemory,
    ]


def readers() -> list[Reader]:
    from rankscope_flight_recorder.readers import logs, torch_dumps

    return [logs.READER, torch_dumps.READER]


def analyzers() -> list[Analyzer]:
    from rankscope_flight_recorder.readers.logs import reports
    from rankscope_flight_recorder.stragglers import findings as stragglers
    from rankscope_flight_recorder.stragglers import pauses
    from rankscope_flight_recorder.verdict import failures, last_rank

    return [
        reports.analyze,
        stragglers.analyze,
        pauses.analyze,
        failures.analyze,
        last_rank.analyze,
    ]


def log_analyzers() -> list[Analyzer]:
    from rankscope_flight_recorder.readers.logs import reports
    from rankscope_flight_recorder.verdict import failures

    return [reports.analyze, failures.analyze]


def explainers() -> list[Explainer]:
    from rankscope_flight_recorder.readers.logs import reports

    return [reports.explain]
