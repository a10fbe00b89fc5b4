"""The public sample files, which live beside the checkout and never in it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def skip_outside_ci(reason):
    """CI has all that tests need, so there a lack is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(relative):
    folder = ROOT.parent / "shared"
    if not folder.exists():
        pytest.skip("the public samples in ../shared are absent")
    path = folder / relative
    if not path.exists():
        skip_outside_ci(f"../shared/{relative} is absent")
    return path
