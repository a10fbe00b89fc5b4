"""What a GPU kernel's name says: a short form of it, and whether the kernel communicates."""

import functools
import re

from rankscope.core.text import shortened

_LONGEST_READ = 4096
_LONGEST_SHOWN = 120
_NOISE = re.compile(r"^void |^std::enable_if<.*?>::type |\(anonymous namespace\)::|<unnamed>::")
_QUALIFIED = re.compile(r"[A-Za-z_]\w*(?:::[A-Za-z_]\w*)*")
_TELLING = re.compile(r"(?i:functor|kernel)|_cuda|_impl|Ops?$|^cutlass_|^launch_")
_WRAPPER = re.compile(
    r"gpu_(index_)?kernel.*|[AB]?(Unary|Binary)Functor|ReduceOp|func_wrapper_t|[Kk]ernel"
    r"|(Binary|Pointwise|Unary|Ternary)Op\w*Functor|DeviceReduce\w*|launch_\w*_kernel|.*_internal"
    r"|.*(_t|[Tt]raits|Params)"
)
_MANGLED = re.compile(r"_Z[NL]*(?=\d)", re.ASCII)
_LENGTH = re.compile(r"L?(\d{1,4})", re.ASCII)
_ANY_KERNEL = ("kernel", "kernel2", "device_kernel")
_MOST_WORDS = 2

# Each is matched at the start of the qualified name. Template arguments say nothing: a kernel
# that computes may take a communicator's type. One that also multiplies matrices is compute.
_NAMESPACES = r"(?:\w+::)*"
_COLLECTIVE_BACKENDS = rf"{_NAMESPACES}(?:[nr]ccl|msccl)"
_COMMUNICATION = {
    "NCCL, RCCL, MSCCL": _COLLECTIVE_BACKENDS,
    "torch's symmetric memory": (
        rf"{_NAMESPACES}(?:multimem_|(?:one|two)_shot_all_?reduce|allToAllV)"
        r"|c10d::(?:symmetric_memory|intra_node_comm|nvshmem_extension)::"
    ),
    "NVSHMEM": rf"{_NAMESPACES}(?:nv|roc)shmem|(?:barrier|sync|alltoall)_on_stream_kernel",
    "DeepEP": rf"{_NAMESPACES}deep_ep::(?!layout::|{_NAMESPACES}get_dispatch_layout)|hybrid_ep::",
    "MoRI, pplx-kernels": r"mori::moe::Ep(?:Dispatch|Combine)|pplx::",
    "vLLM, SGLang, AITER": rf"{_NAMESPACES}cross_device_reduce|quickreduce::",
    "TensorRT-LLM, FlashInfer": (
        rf"{_NAMESPACES}(?:(?:one|two)[sS]hot_?[aA]ll_?[rR]educe|allreduce_fusion_kernel"
        r"|moeAllToAll|moeA2A(?:Dispatch|Combine))"
    ),
    "Transformer Engine": r"userbuffers_\w*gpu_|kuserbuffers_(?:push|pull)",
    "oneCCL": r"oneccl_",
}
_IS_COMMUNICATION = re.compile("|".join(_COMMUNICATION.values()))
_IS_COLLECTIVE = re.compile(_COLLECTIVE_BACKENDS)


def is_communication(name: str) -> bool:
    return _IS_COMMUNICATION.match(_plain(name)) is not None


def runs_a_collective(name: str) -> bool:
    """A process group's backend launched it. Other communication belongs to no collective."""
    return _IS_COLLECTIVE.match(_plain(name)) is not None


def _plain(name: str) -> str:
    return _NOISE.sub("", _demangled(name[:_LONGEST_READ]))


@functools.lru_cache(maxsize=4096)
def readable(name: str) -> str:
    """`void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>, ...>(...)`
    becomes `vectorized_elementwise_kernel<FillFunctor>`.
    """
    return shortened(_gist(_plain(name)), _LONGEST_SHOWN)


def _gist(text: str) -> str:
    head = _QUALIFIED.match(text)
    if not head or text[head.end() : head.end() + 1] not in ("<", "("):
        return text or "(unknown)"
    base = head[0].rpartition("::")[2]
    words = (word.rpartition("::")[2] for word in _QUALIFIED.findall(_template(text, head.end())))
    telling = [word for word in words if _TELLING.search(word) and not _WRAPPER.fullmatch(word)]
    shown = list(dict.fromkeys(telling))[:_MOST_WORDS]
    if base.lower() in _ANY_KERNEL:
        return shown[0] if shown else "::".join(head[0].split("::")[-2:])
    return f"{base}<{', '.join(shown)}>" if shown else base


def _demangled(name: str) -> str:
    """Only the function's own name, for the symbols that the profiler could not demangle."""
    mangled = _MANGLED.match(name)
    if not mangled:
        return name
    parts: list[str] = []
    at = mangled.end()
    while (length := _LENGTH.match(name, at)) and (not parts or name.startswith("_ZN")):
        at = length.end() + int(length[1])
        parts.append(name[length.end() : at])
    return f"{'::'.join(parts)}()"


def _template(text: str, start: int) -> str:
    """The template arguments that begin at `start`, if any do."""
    if text[start] != "<":
        return ""
    depth = 0
    for bracket in re.finditer("[<>]", text[start:]):
        depth += 1 if bracket[0] == "<" else -1
        if not depth:
            return text[start : start + bracket.end()]
    return text[start:]
