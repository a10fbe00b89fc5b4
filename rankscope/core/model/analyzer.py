"""Analyzers are pure functions of a `Run`: one input gives one verdict on every machine."""

from collections.abc import Callable, Iterable

from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Run

Analyzer = Callable[[Run], Iterable[Finding]]

Explainer = Callable[[Run, Finding], Iterable[str]]
"""Gives more lines of evidence for the finding of another analyzer."""
