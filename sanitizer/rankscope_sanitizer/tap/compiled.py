import sys


def has_compiled_kernels() -> bool:
    """Whether Inductor has loaded kernels, which read and write tensors without any operator."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return bool(getattr(cache, "modules", None) or getattr(cache, "cache", None))
