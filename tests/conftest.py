import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from support.effort import scaled
from support.forked_process import is_supported, server_address

# The same examples on every run, and no deadline: a busy machine must not fail a test.
settings.register_profile(
    "seeded",
    max_examples=scaled(25, 200),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and every job of ours would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Their files take longest, and mostly wait. Started last, they would leave the cores idle.
FOLDERS_THAT_START_FIRST = ("launch", "verdicts", "docs", "harm", "native", "gpu", "sanitizer")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers inherit the address, and so share one fork server."""
    if is_supported():
        server_address()


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: item.path.parent.name not in FOLDERS_THAT_START_FIRST)


def pytest_collection_finish():
    """A watcher collects garbage at each look, and would walk torch and all the tests each time."""
    gc.freeze()
