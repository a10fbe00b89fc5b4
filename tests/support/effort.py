"""How long random and repeated tests go on: briefly in `make test`, longer in `make test-full`."""

import os

IS_FULL = os.environ.get("TESTS_FULL") == "1"


def scaled(quick, full):
    return full if IS_FULL else quick
