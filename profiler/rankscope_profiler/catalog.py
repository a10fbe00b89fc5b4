"""What this package adds to rankscope/catalog.py. A job loads the sources and nothing else."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankscope.core.capture.source import Source
    from rankscope.core.inputs.reading import Reader
    from rankscope.core.model.analyzer import Analyzer, Explainer


def sources() -> list[type[Source]]:
    from rankscope_profiler.capture.compiles import Compiles
    from rankscope_profiler.capture.cupti import Cupti
    from rankscope_profiler.capture.operators import Operators

    return [Compiles, Cupti, Operators]


def readers() -> list[Reader]:
    from rankscope_profiler.readers import kineto, nsight

    return [kineto.READER, nsight.READER]


def analyzers() -> list[Analyzer]:
    from rankscope_profiler.summary import hint_findings

    return [hint_findings.analyze]


def explainers() -> list[Explainer]:
    from rankscope_profiler import cuda_errors, library_lines

    return [cuda_errors.explain, library_lines.explain]
