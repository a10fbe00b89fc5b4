from collections.abc import Callable

from rankscope._native.capture import CollectiveLog

class Digests:
    @staticmethod
    def create(log: CollectiveLog, describe: Callable[[int, int, bytes], str], /) -> Digests: ...
    def catch_up(self, newest: int, /) -> None: ...
