"""Has the native hooks measure where this torch keeps a tensor's shape."""

import functools


@functools.cache
def find_tensor_fields() -> bool:
    import torch

    from rankscope._native import capture

    # The job may have set any mode, or started torch.profiler, before it began to record.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch._C._autograd._enable_record_function(False)
        try:
            tensor = torch.empty_strided((3, 5), (7, 1), dtype=torch.float64, device="cpu")
        finally:
            torch._C._autograd._enable_record_function(True)
    return capture.find_tensor_fields(tensor._cdata)
