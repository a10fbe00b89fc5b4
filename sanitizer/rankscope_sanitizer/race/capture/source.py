from rankscope.core.capture.source import Source


class Races(Source):
    name = "race"
    description = "tensors touched by an unfinished collective or by another stream"
    is_sanitizer = True
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope_sanitizer.race.capture.check import RaceCheck

        self._check = RaceCheck(self)

    def finish(self) -> None:
        self._check.finish()
