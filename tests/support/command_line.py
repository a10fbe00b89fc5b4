"""Runs rankscope's command line inside the test process."""

import contextlib
import functools
import io
import json
from typing import NamedTuple

from rankscope import catalog
from rankscope.cli import build_parser, main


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


@functools.cache
def command_parsers():
    parser = build_parser(catalog.COMMANDS)
    return next(one.choices for one in parser._actions if isinstance(one.choices, dict))
