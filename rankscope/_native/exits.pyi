from collections.abc import Callable
from typing import Any

def observe(observer: Callable[[str, Any], object] | None, /) -> None: ...
