"""The public sample files, which live beside the checkout and never in it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared(relative):
    """Skips the test where the samples are absent, except in CI, where that is a failure."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/{relative} is absent")
    return path
