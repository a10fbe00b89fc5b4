from rankscope.core.capture.source import Source


class Training(Source):
    name = "training"
    description = "the loss, and the norms of gradients, weights and updates, in each step"
    is_sanitizer = True
    uses_torch_abi = True

    def start(self) -> None:
        from rankscope_sanitizer.training.capture.check import TrainingCheck

        self._check = TrainingCheck(self)

    def finish(self) -> None:
        self._check.finish()
