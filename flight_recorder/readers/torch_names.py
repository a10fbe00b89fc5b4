"""The operations and dtypes behind the names that torch gives them in dumps and logs."""

from rankscope.core.collectives import Op

# A name that holds another stands before it.
_OPS = (
    ("barrier", Op.BARRIER),
    ("allreduce", Op.ALL_REDUCE),
    ("reducescatter", Op.REDUCE_SCATTER),
    ("allgather", Op.ALL_GATHER),
    ("alltoall", Op.ALL_TO_ALL),
    ("broadcast", Op.BROADCAST),
    ("reduce", Op.REDUCE),
    ("gather", Op.GATHER),
    ("scatter", Op.SCATTER),
    ("send", Op.SEND),
    ("recv", Op.RECV),
)


def op_named(name: str) -> Op:
    """Takes `_all_gather_base`, `ALLTOALL_BASE`, `all_reduce_barrier` and so on."""
    letters = name.replace("_", "").lower()
    return next((op for word, op in _OPS if word in letters), Op.UNKNOWN)


_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def dtype_named(name: str) -> str:
    """From the name in torch's C++ to the one in Python. Newer types differ only in case."""
    return _DTYPES.get(name, name.lower())
