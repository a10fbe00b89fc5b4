import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    """The environment that preloads faults.c."""
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


@pytest.fixture
def own_host(tmp_path):
    """The environment of a host whose stranded dumps no other test's `run` brings home."""
    (tmp_path / "host").mkdir()
    return {"RANKSCOPE_HOST_DIR": str(tmp_path / "host"), "RANKSCOPE_MIRROR": "1"}
