"""Traces a few kernels on the real GPU, and fails unless the dump shows them.

`doctor` runs it, in a process of its own. A job never does: it would have to wait, and to share
its GPU with a second process.
"""

import re
import sys

import rankscope
from rankscope.core.model.tables import UNKNOWN, DeviceKind, TimeFlag

_KERNELS = 5


def main() -> str | None:
    import torch

    numbers = torch.ones(1024, device="cuda")
    with rankscope.profile("dumps", detail="always"):
        for _ in range(_KERNELS):
            numbers.neg_()
        torch.cuda.synchronize()
    run = rankscope.load("dumps")
    (rank,) = run  # under Slurm or MPI it has the number of the rank that started it
    events = rank.device_events
    kernels = events[events["kind"] == DeviceKind.KERNEL]
    if len(kernels) < _KERNELS:
        reasons = [gap.text for gap in run.gaps if re.search("cupti|kernels", gap.text, re.I)]
        return reasons[0] if reasons else f"{len(kernels)} of {_KERNELS} kernels were seen"
    if (kernels["flags"] & TimeFlag.UNTIMED).any():
        return "the kernels have no times"
    if (kernels["launch"] == UNKNOWN).any():
        return "the launches of the kernels were not seen"
    return None


if __name__ == "__main__":
    sys.exit(main())
