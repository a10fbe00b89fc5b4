"""The columns of each of the profile's tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from rankscope.core.text import byte_size, duration
from rankscope_profiler.summary.module_tree import Level
from rankscope_tui.looks import ACCENT, MUTED, cut_line, cut_start, plain
from rankscope_tui.models.profile import COLLECTIVES, HINTS, PYTHON, SPANS, TREE, WORKERS
from rankscope_tui.widgets.table import Column
from rankscope_tui.widgets.tree import Node, all_nodes

_TREES = (TREE, SPANS, PYTHON)
_OF_LINES = ("Lines", "Samples", PYTHON, WORKERS)
_STYLES = {Level.MODULE: "bold", Level.OPERATOR: "", Level.LINE: ACCENT}


class _Figure(NamedTuple):
    title: str
    field: str
    write: Callable[[Any], str] = duration
    optional: int = 0


def _count(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value == round(value) else f"{value:.2g}"


_PER_STEP, _TOTAL = _Figure("Per step", "step_ns"), _Figure("Total", "total_ns")
_SELF, _CALLS = _Figure("Self", "self_ns"), _Figure("Calls", "count", _count, 1)
_COSTS = (_PER_STEP, _SELF, _TOTAL, _Figure("GPU", "gpu_ns"), _CALLS)
_FIGURES = {
    TREE: (_Figure("Host", "host_ns"), _Figure("GPU", "gpu_ns"), _Figure("Calls", "calls", _count)),
    SPANS: (
        _Figure("Host/step", "step_ns"),
        _Figure("GPU/step", "gpu_step_ns"),
        _TOTAL,
        _Figure("GPU", "gpu_ns", optional=2),
        _CALLS,
    ),
    "Shapes": (
        _PER_STEP,
        _Figure("GPU/step", "step_gpu_ns"),
        _Figure("Calls/step", "step_count", _count, 1),
        _TOTAL._replace(optional=2),
    ),
    "Kernels": (_PER_STEP, _TOTAL, _CALLS),
    PYTHON: (_PER_STEP, _SELF, _TOTAL),
    WORKERS: (_Figure("Share", "share", "{:.0%}".format), _Figure("Samples", "samples", _count)),
    "Samples": (_PER_STEP, _SELF, _TOTAL, _CALLS._replace(title="Samples")),
    COLLECTIVES: (
        _TOTAL,
        _Figure("Waiting", "waiting_ns"),
        _Figure("Transfer", "transfer_ns", optional=2),
        _CALLS._replace(optional=0),
        _Figure("Size", "mean_bytes", byte_size),
        _Figure("Bus per s", "bus_bytes_per_s", byte_size, 1),
    ),
    HINTS: (),
}


def profile_columns(
    title: str, roots: Sequence[Node], margin_of: Callable[[Node], str]
) -> list[Column[Node]]:
    def name(node: Node) -> Text:
        text = name_of(title, node.row)
        return Text.assemble((margin_of(node), MUTED), text) if title in _TREES else text

    def cut(text: Text, width: int) -> Text:
        indent = len(text) - len(text.plain.lstrip(" ▾▸"))
        shorten = cut_start if title == "Modules" else cut_line
        return Text.assemble(text[:indent], shorten(text[indent:], width - indent))

    figures = (_column(figure, roots) for figure in _FIGURES.get(title, _COSTS))
    keeps_end = title in (TREE, "Modules", *_OF_LINES)
    names = Column(
        "Hint" if title == HINTS else "Name", 24, name, grows=True, cut=cut if keeps_end else None
    )
    return [*filter(None, figures), names]


def name_of(title: str, row: Any) -> Text:
    if title == HINTS:
        return plain(row.summary)
    if title == COLLECTIVES:
        return plain(f"{row.op} in {row.group}")
    if title == TREE and row.name == "*":
        return Text.assemble(("*", "bold"), (f" ({row.layers} equal layers)", MUTED))
    return plain(row.name, _STYLES[row.level] if title == TREE else "")


def _column(figure: _Figure, roots: Sequence[Node]) -> Column[Node] | None:
    """None if it would be empty."""

    def number(node: Node) -> float:
        return getattr(node.row, figure.field) or 0

    def cell(node: Node) -> str:
        return figure.write(number(node)) if number(node) else ""

    widest = cell(max(all_nodes(roots), key=number))
    width = max(len(figure.title) + 1, len(widest), 8)
    return Column(figure.title, width, cell, number, optional=figure.optional) if widest else None
