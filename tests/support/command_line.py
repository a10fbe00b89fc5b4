"""Runs rankscope's command line inside the test process."""

import contextlib
import io
import json
from typing import NamedTuple

from rankscope.cli import main


class Reply(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def rankscope_cli(*words):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Reply(status, stdout.getvalue(), stderr.getvalue())
