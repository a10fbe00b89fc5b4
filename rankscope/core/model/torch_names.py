"""The operations and dtypes behind the names that torch gives them in dumps, logs and traces."""

from rankscope.core.model.collectives import Op

# A name that holds another stands before it.
_OPS = (
    ("monitoredbarrier", Op.MONITORED_BARRIER),
    ("barrier", Op.BARRIER),
    ("sendrecv", Op.UNKNOWN),  # the kernel of all_to_all, gather, scatter, send and recv alike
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
    **dict.fromkeys(("byte", "unsigned char"), "uint8"),
    **dict.fromkeys(("char", "signed char"), "int8"),
    **dict.fromkeys(("short", "short int"), "int16"),
    **dict.fromkeys(("long", "long int", "__int64"), "int64"),
    "int": "int32",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "complexhalf": "complex32",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
}


def dtype_named(name: str) -> str:
    """From the name in torch's C++ to the one in Python. Newer types differ only in case."""
    return _DTYPES.get(name.lower(), name.lower())
