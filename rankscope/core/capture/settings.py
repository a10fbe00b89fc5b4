"""What to record and where. `rankscope run` hands it to the ranks through their environment."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from rankscope.core.errors import UsageError

DETAILS = ("off", "sampled", "always")
"""In the order of `Detail` in native/recorder/step_log.h."""

DEFAULT_OUTPUT = "dumps"
DEFAULT_HANG_AFTER = 60.0
_DUMP_SIZES_MIB = (2, 4, 8, 16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class Settings:
    output: str = DEFAULT_OUTPUT
    detail: str = "sampled"
    sanitize: tuple[str, ...] = ()
    hang_after: float = DEFAULT_HANG_AFTER
    disable: tuple[str, ...] = ()
    dump_mib: int = 32
    traces_kernels: bool = False
    """CUPTI may slow a process for good, so it takes `profile`, or a detail that was asked for."""

    def __post_init__(self) -> None:
        if self.detail not in DETAILS:
            raise UsageError(f"detail is one of {', '.join(DETAILS)}, not {self.detail!r}")
        if not 0 < self.hang_after < math.inf:
            raise UsageError(f"hang-after is a positive number of seconds, not {self.hang_after}")
        if self.dump_mib not in _DUMP_SIZES_MIB:
            raise UsageError(
                f"the dump size is a power of two from 2 to 512 MiB, not {self.dump_mib}"
            )

    def asks_for(self, sanitizer: str) -> bool:
        """`hashes` finds nothing in one run, so `all` leaves it out. It builds on `training`."""
        if sanitizer in self.sanitize or (sanitizer == "training" and "hashes" in self.sanitize):
            return True
        return "all" in self.sanitize and sanitizer != "hashes"

    @property
    def dump_bytes(self) -> int:
        """The sanitizers bring their own room, less than as much again."""
        for_values = 4 * self.asks_for("training") + 10 * self.asks_for("hashes")
        return (self.dump_mib << 20) * (16 + bool(self.sanitize) + for_values) // 16

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        def number(name: str, default: float) -> float:
            try:
                return float(environment.get(name) or default)
            except ValueError:
                raise UsageError(f"{name} is a number, not {environment[name]!r}") from None

        size = number("RANKSCOPE_DUMP_MIB", cls.dump_mib)
        return cls(
            output=environment.get("RANKSCOPE_OUTPUT") or cls.output,
            detail=environment.get("RANKSCOPE_DETAIL") or cls.detail,
            sanitize=split_names(environment.get("RANKSCOPE_SANITIZE", "")),
            hang_after=number("RANKSCOPE_HANG_AFTER", cls.hang_after),
            disable=split_names(environment.get("RANKSCOPE_DISABLE", "")),
            dump_mib=int(size) if size.is_integer() else 0,
            traces_kernels=bool(environment.get("RANKSCOPE_DETAIL")),
        )

    def as_environment(self) -> dict[str, str]:
        is_default_detail = self.detail == Settings.detail and not self.traces_kernels
        return {
            "RANKSCOPE_OUTPUT": self.output,
            "RANKSCOPE_DETAIL": "" if is_default_detail else self.detail,
            "RANKSCOPE_SANITIZE": ",".join(self.sanitize),
            "RANKSCOPE_HANG_AFTER": str(self.hang_after),
            "RANKSCOPE_DISABLE": ",".join(self.disable),
            "RANKSCOPE_DUMP_MIB": str(self.dump_mib),
        }


def split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())
