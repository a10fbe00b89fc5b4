"""The installed torch's release, for the tests that tests/matrix/run takes to older ones."""

from importlib.metadata import version

import pytest

RELEASE = tuple(map(int, version("torch").split(".")[:2]))

needs_fsdp2 = pytest.mark.skipif(RELEASE < (2, 6), reason="this torch has no public FSDP2")
