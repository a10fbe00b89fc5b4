"""Follows the loss and the gradient norm through a log, to see whether they end as NaN."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rankscope._native.words import WordFinder
from rankscope.core.model.process import Quote
from rankscope_flight_recorder.readers.logs.facts import NanStreak
from rankscope_flight_recorder.readers.logs.lines import messages
from rankscope_flight_recorder.readers.logs.progress import step_in

# Megatron has "number of nan iterations" on every line, so the word alone will not do.
_NAN_MARKS = WordFinder(
    [
        before + nan
        for before in (": ", "= ", "  ", "ss ", "rm ", ":", "=", "'", '"', "(", "\t", "-")
        for nan in ("nan", "NaN", "NAN")
    ]
)
_VALUE = re.compile(
    r"(?P<name>[Ll]oss|[Gg]rad(?:ient)?[ _-]?[Nn]orm|gnorm)(?:_step)?[\s:='\"]{1,12}(?:tensor\()?"
    r"-?(?:(?P<nan>nan|NaN|NAN)\b|(?P<number>\d[\d.]*))"
)
_QUALIFIER = re.compile(r"(?:[A-Za-z][\w/.-]{0,30}|(?i:val(?:id(?:ation)?)?|eval|test) )$")
_MAIN_LOSS = re.compile(r"(?i)(?:(?:train(?:ing)?|total|lm|avg)[_/-]?)*loss")
_LOOK_BACK = 2000  # characters in which a step's number may stand before its values
_FEWEST_FOR_A_LOSS = 2
_FEWEST_FOR_A_NORM = 5  # a GradScaler overflows a few times in a row while it finds its scale
_FEWEST_WITH_NO_LOSS = 3


class _Place(NamedTuple):
    block: str
    first_line: int
    position: int

    def text_around(self, before: int = 0) -> str:
        start = max(self.block.rfind(end, 0, self.position) for end in "\r\n") + 1
        text = self.block[max(start - before, 0) : self.position + _LOOK_BACK]
        length = start - max(start - before, 0)
        return text[:length] + re.split("[\r\n]", text[length:], maxsplit=1)[0]

    def step(self) -> int | None:
        """Transformers prints the values with no step, just after the progress bar that has it."""
        *earlier, line = re.split("[\r\n]", self.text_around(_LOOK_BACK))
        bars = [text for text in earlier[-4:] if "%|" in text]
        steps = map(step_in, [line, *reversed(bars)])
        return next((step for step in steps if step is not None), None)

    def quote(self, file: str) -> Quote:
        number = self.first_line + self.block.count("\n", 0, self.position)
        line = next(messages(file, number, self.text_around()))
        return line.quote()


@dataclass
class _Series:
    last_finite: _Place | None = None
    is_zero: bool = False
    first_nan: _Place | None = None
    reports: int = 0
    """Since `first_nan`. Several ranks may print one step, and a progress bar repeats itself."""
    last_step: int | None = None


class NanTracker:
    def __init__(self, file: str) -> None:
        self._file = file
        self._series: dict[str, _Series] = {}
        self._skipped: _Place | None = None

    def feed(self, block: str, first_line: int) -> None:
        """Reads the values only of a block with a NaN in or before it, and of the one before."""
        in_a_streak = any(series.first_nan for series in self._series.values())
        if not in_a_streak and _NAN_MARKS.first_from(block, 0) == len(block):
            self._skipped = _Place(block, first_line, 0)
            return
        if self._skipped:
            self._read(self._skipped.block, self._skipped.first_line)
            self._skipped = None
        self._read(block, first_line)

    def _read(self, block: str, first_line: int) -> None:
        for value in _VALUE.finditer(block):
            name = value["name"]
            if qualifier := _QUALIFIER.search(block, max(value.start() - 32, 0), value.start()):
                name = qualifier[0] + name
            if name not in self._series and len(self._series) > 100:
                continue
            series = self._series.setdefault(name, _Series())
            place = _Place(block, first_line, value.start())
            if value["number"]:
                self._series[name] = _Series(place, not value["number"].strip("0."))
                continue
            series.first_nan = series.first_nan or place
            if series.reports < _FEWEST_FOR_A_NORM:
                step = place.step()
                series.reports += step is None or step != series.last_step
                series.last_step = step

    def streak(self) -> NanStreak | None:
        """The one that began first, among the values that are NaN to the end."""
        streaks = [
            NanStreak(
                name,
                series.first_nan.step(),
                series.first_nan.quote(self._file),
                series.last_finite.quote(self._file) if series.last_finite else None,
            )
            for name, series in self._series.items()
            if series.first_nan and self._counts(name, series)
        ]
        return min(streaks, key=lambda streak: streak.first.line, default=None)

    def _counts(self, name: str, series: _Series) -> bool:
        """A value that was never a number is often one that the script does not compute."""
        if _MAIN_LOSS.fullmatch(name):
            return series.reports >= _FEWEST_FOR_A_LOSS
        if name.lower().endswith("loss"):
            return series.last_finite is not None and series.reports >= _FEWEST_FOR_A_NORM
        losses = (loss for key, loss in self._series.items() if _MAIN_LOSS.fullmatch(key))
        if any(loss.first_nan or loss.is_zero for loss in losses):
            return series.reports >= _FEWEST_WITH_NO_LOSS  # Transformers logs a NaN loss as 0.0
        return series.last_finite is not None and series.reports >= _FEWEST_FOR_A_NORM
