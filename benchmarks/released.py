"""The command of the first release, to measure against."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "327eb02"
_ROOT = Path(__file__).parents[1]


def released_command() -> Path:
    """That in RANKSCOPE_RELEASED, or else one that is built from git into build/released."""
    if given := os.environ.get("RANKSCOPE_RELEASED"):
        return Path(given)
    source, environment = (_ROOT / "build" / "released" / name for name in ("source", "venv"))
    command = environment / "bin" / "rankscope"
    if not command.exists():
        archive = subprocess.check_output(["git", "-C", _ROOT, "archive", COMMIT])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
        subprocess.check_call([sys.executable, "-m", "venv", environment])
        subprocess.check_call([environment / "bin" / "pip", "install", "--quiet", source])
    return command
