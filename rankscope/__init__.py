"""The black box of a PyTorch training job: which rank, which line, which step, and why.

Every process under `rankscope run` imports this module, so it imports nothing until it is used.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Iterable

    from rankscope.core.model.finding import Finding
    from rankscope.core.model.run import Run
    from rankscope.recording import Recording, Span

__version__ = "0.1.0"
__all__ = ["analyze", "diff", "export", "load", "profile", "span", "summary"]


def profile(
    output: str | os.PathLike[str] | None = None,
    *,
    detail: str | None = None,
    sanitize: str | Iterable[str] = (),
    hang_after: float | None = None,
) -> Recording:
    """Records this process while the context is open.

    The defaults are "dumps", "sampled" and 60 seconds, or the RANKSCOPE_* variables if set.
    """
    from rankscope.recording import Recording, settings_for_profile

    if output is not None:
        _check_path(output)
    return Recording(settings_for_profile(output, detail, sanitize, hang_after))


def span(name: str) -> Span:
    """Names a stretch of code, as a context or a decorator. Outside a recording it does nothing."""
    from rankscope.recording import Span

    return Span(name)


def load(*paths: str | os.PathLike[str], attempt: int | None = None) -> Run:
    """Reads files, folders or archives of any known format as one run."""
    from rankscope.core.inputs.reading import ReadOptions
    from rankscope.loading import load_run

    for path in paths:
        _check_path(path)
    return load_run(paths, ReadOptions(None if attempt is None else str(attempt)))


def analyze(run: Run) -> list[Finding]:
    """The findings, sorted by severity, with the root cause first."""
    from rankscope.verdict import find_all

    return find_all(_checked(run))


def summary(run: Run, *, steps: Iterable[int] | None = None) -> dict[str, Any]:
    """Where time and memory go: the same data as `rankscope summary --json`."""
    from rankscope.profiles import summarize_run
    from rankscope_profiler.summary.overview import as_json

    return as_json(summarize_run(_checked(run), steps=steps))


def diff(before: Run, after: Run, *, threshold: float | None = None) -> dict[str, Any]:
    """What changed: the same data as `rankscope diff --json`. `threshold` is in percent."""
    from rankscope.profiles import compare_runs

    return compare_runs(_checked(before), _checked(after), threshold)


def export(
    run: Run,
    path: str | os.PathLike[str],
    *,
    ranks: Iterable[int] | None = None,
    steps: Iterable[int] | None = None,
) -> None:
    """Writes one trace of all ranks: `.pftrace` for Perfetto, `.json` or `.json.gz` for Chrome.

    A name that ends in `.speedscope.json` gets flame graphs of the stack samples.
    Without `ranks`, a trace that would be too large for a viewer is cut, with a warning.
    """
    import warnings

    from rankscope_profiler.export import export as write_trace

    _check_path(path)
    written = write_trace(run, path, ranks=ranks, steps=steps, findings=analyze(run))
    if written.left_out:
        warnings.warn(written.left_out.replace("--", ""), stacklevel=2)


def _checked(run: Run) -> Run:
    from rankscope.core.errors import UsageError
    from rankscope.core.model.run import Run

    if not isinstance(run, Run):
        raise UsageError(f"expected what rankscope.load(path) returns, not {type(run).__name__}")
    return run


def _check_path(path: object) -> None:
    from rankscope.core.errors import UsageError

    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str):
        raise UsageError(f"a path must be a str or a pathlib.Path, not {type(path).__name__}")
