from rankscope.core.capture.source import Source


class Hashes(Source):
    name = "hashes"
    description = "a hash of what each operator reads and writes, for diff --values"
    is_sanitizer = True
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope_sanitizer.hashes.capture.check import HashCheck

        self._check = HashCheck(self)

    def finish(self) -> None:
        self._check.finish()
