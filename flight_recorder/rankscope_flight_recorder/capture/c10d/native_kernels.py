"""Registers the kernels of native/collectives/kernels.h, where this torch allows it."""

from typing import Any

from rankscope.core.capture.source import Unavailable
from rankscope.core.capture.tensor_fields import find_tensor_fields
from rankscope.core.capture.torch_support import KERNEL_TESTED_VERSIONS, require_native_hooks
from rankscope_flight_recorder.capture.c10d.operators import Operator

PYTHON_KEY = "TESTING_ONLY_GenericWrapper"
"""Where the Python kernels wait for the calls that the native ones pass them. No tensor has it."""


def prepare_native_kernels() -> bool:
    import torch

    from rankscope._native import collectives

    try:
        require_native_hooks(KERNEL_TESTED_VERSIONS)
        key_named: Any = torch._C._parse_dispatch_key
        names = ("BackendSelect", "PythonDispatcher", "Autograd", PYTHON_KEY)
        collectives.prepare_kernels(*(int(key_named(name)) for name in names))
    except (Unavailable, RuntimeError, TypeError):
        return False
    return find_tensor_fields()


def register_native_kernels(namespace: str, operators: list[Operator]) -> Any:
    """Returns their `torch.library.Library`."""
    import torch

    from rankscope._native import collectives

    library = torch.library.Library(namespace, "IMPL", "BackendSelect")
    for operator in operators:
        collectives.register_kernel(
            library.m, operator.name, operator if operator.has_known_types else None
        )
    return library
