"""Readers that a worker process can import."""

import os

from rankscope.core.errors import InputError


def name_and_pid(file, advance):
    advance(1)
    if file.name == "rank_1.log":
        raise InputError(file.name, "bad")
    return file.name, os.getpid()


def exit_unless_in(parent, file, advance):
    advance(1)
    return parent if os.getpid() == parent else os._exit(1)
