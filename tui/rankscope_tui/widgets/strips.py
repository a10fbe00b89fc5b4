"""From a line of text to what Textual draws, in a fraction of the time of `Text.render`."""

import functools
import itertools
from collections.abc import Callable

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip


def strip_of(
    line: Text, width: int, base: Style, filtered: Callable[[Style], Style] = lambda style: style
) -> Strip:
    text, spans = line.plain, line.spans
    cuts = sorted({0, len(text), *(edge for span in spans for edge in span[:2])})
    position = {cut: at for at, cut in enumerate(cuts)}
    layers: list[tuple[Style | str, ...]] = [(line.style,)] * len(cuts)
    for start, end, style in spans:
        for at in range(position[start], position[end]):
            layers[at] += (style,)
    segments = [
        Segment(text[start:end], filtered(_combined(base, *layer)))
        for (start, end), layer in zip(itertools.pairwise(cuts), layers, strict=False)
    ]
    return Strip(segments, cell_len(text)).adjust_cell_length(width, filtered(base))


@functools.lru_cache(maxsize=1024)
def _combined(*styles: Style | str) -> Style:
    return Style.combine(
        Style.parse(style) if isinstance(style, str) else style for style in styles
    )
