"""What this torch allows: calls through our mirror of its C++ interface, and a GPU."""

import os
import re

from rankscope.core.capture.self_tests import cached_self_test
from rankscope.core.capture.source import Unavailable

TESTED_VERSIONS = ("2.4.1", "2.9.1", "2.13.0", "2.14.1")
"""Those that pass tests/matrix/run."""
KERNEL_TESTED_VERSIONS = ("2.13.0",)
"""Those that have passed it with the native kernels for collectives."""
_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def require_native_hooks(tested: tuple[str, ...] = TESTED_VERSIONS) -> None:
    import torch

    release = re.sub(r"\+.*", "", torch.__version__)
    if release in tested:
        return
    installation = f"{torch.__version__} {torch.version.git_version} {torch.__file__}"
    if problem := cached_self_test("rankscope.self_test", installation):
        raise Unavailable(
            f"native hooks do not work on torch {torch.__version__}: {problem}",
            f"Collectives and stacks are still recorded. Tested: {', '.join(TESTED_VERSIONS)}.",
        )


def has_nvidia_driver() -> bool:
    """Not `is_available`, after which the job could no longer fork or choose its devices."""
    import torch

    return torch.cuda.is_initialized() or any(map(os.path.exists, _DRIVER_DEVICES))
