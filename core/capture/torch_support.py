"""Whether this torch may be called through our mirror of its C++ interface."""

import re

from rankscope.core.capture.self_tests import cached_self_test
from rankscope.core.capture.source import Unavailable

TESTED_VERSIONS = ("2.13.0",)
"""Those that pass tests/matrix/run."""


def require_native_hooks() -> None:
    import torch

    release = re.sub(r"\+.*", "", torch.__version__)
    if release in TESTED_VERSIONS:
        return
    installation = f"{torch.__version__} {torch.version.git_version} {torch.__file__}"
    if problem := cached_self_test("rankscope.self_test", installation):
        raise Unavailable(
            f"native hooks do not work on torch {torch.__version__}: {problem}",
            f"Collectives and stacks are still recorded. Tested: {', '.join(TESTED_VERSIONS)}.",
        )
