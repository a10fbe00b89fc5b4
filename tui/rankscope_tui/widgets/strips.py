"""From a line of text to what Textual draws, in a fraction of the time of `Text.render`."""

import functools
import itertools

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip


def strip_of(line: Text, width: int, base: Style) -> Strip:
    text, spans = line.plain, line.spans
    cuts = sorted({0, len(text), *(edge for span in spans for edge in span[:2])})
    position = {cut: at for at, cut in enumerate(cuts)}
    layers: list[tuple[Style | str, ...]] = [(line.style,)] * len(cuts)
    for start, end, style in spans:
        for at in range(position[start], position[end]):
            layers[at] += (style,)
    segments = [
        Segment(text[start:end], _combined(base, *layer))
        for (start, end), layer in zip(itertools.pairwise(cuts), layers, strict=False)
    ]
    return Strip(segments).adjust_cell_length(width, base)


@functools.lru_cache(maxsize=1024)
def _combined(*styles: Style | str) -> Style:
    return Style.combine(Style.parse(one) if isinstance(one, str) else one for one in styles)
