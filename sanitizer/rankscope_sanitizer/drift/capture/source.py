from rankscope.core.capture.source import Source


class Drift(Source):
    name = "drift"
    description = "checksums of the parameters and buffers that replicas should agree on"
    is_sanitizer = True
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope_sanitizer.drift.capture.check import DriftCheck

        self._check = DriftCheck(self)

    def finish(self) -> None:
        self._check.finish()
