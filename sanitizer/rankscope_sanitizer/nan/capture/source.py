from rankscope.core.capture.source import Source


class Nan(Source):
    name = "nan"
    description = "the first operator that made a NaN or an infinity, and where that spread"
    is_sanitizer = True
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope_sanitizer.nan.capture.check import NanCheck

        self._check = NanCheck(self)

    def finish(self) -> None:
        self._check.finish()
