"""Tables that no ring holds as they are, but that are computed from a dump's rings."""

from collections.abc import Callable

from rankscope.core.dump.gpu_records import provide_gpu_tables
from rankscope.core.dump.translator import Translator
from rankscope.core.model.run import Rank

DERIVERS: tuple[Callable[[Translator, Rank], None], ...] = (provide_gpu_tables,)
"""Each runs once the rank has its plain tables, and calls `rank.provide` with a lazy loader."""
