"""Coverage for atheris, whose import hook does not see an editable install."""

import gc
import types

import atheris


def instrument(*packages):
    """Call it once everything to be fuzzed has been imported."""
    for found in gc.get_objects():
        if isinstance(found, types.FunctionType) and (found.__module__ or "").startswith(packages):
            atheris.instrument_func(found)
