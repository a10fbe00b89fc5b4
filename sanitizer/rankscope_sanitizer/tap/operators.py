"""What each operator does to its arguments, worked out from its schema when it first runs."""

import enum
import functools
import re
from typing import Any, NamedTuple

import torch

from rankscope._native import values
from rankscope.core.capture.source import shield
from rankscope_sanitizer.tap.layout import learn_layout


class Role(enum.IntEnum):
    """The numbers are those of native/values/tap.h."""

    IGNORED = 0
    """It touches no element, or is a collective, and so is whatever it calls."""
    TRANSPARENT = 1
    """A view or a composite. The operators that it calls are checked in its place."""
    COMPUTE = 2
    ALLOCATE = 3
    """Its result has no values yet, or has them from outside torch."""
    READ_BY_HOST = 4
    SEED = 5
    """`backward` calls it on the loss."""
    REBIND = 6
    """`tensor.data = other` calls it."""
    FUNCTIONAL = 7
    WAIT = 8
    BACKWARD_NODE = 9
    COMPILED = 10


class Use(enum.IntEnum):
    NONE = 0
    READ = 1
    UPDATE = 2
    OVERWRITE = 3


class Operator(NamedTuple):
    name: str
    role: Role


class Description(NamedTuple):
    """What native/values/tap.cpp needs to know of an operator."""

    number: int
    role: Role
    results: int = 0
    uses: tuple[Use, ...] = ()
    draws: bool = False
    meaningful_results: int = 0


_ROLES = {
    Role.ALLOCATE: r"aten::(_?(new_)?empty.*|lift_fresh)|inductor::_alloc.*",
    # `tolist` and `numpy` call `resolve_neg`.
    Role.READ_BY_HOST: r"aten::(_local_scalar_dense|resolve_neg)",
    Role.SEED: r"aten::ones_like",
    Role.REBIND: r"aten::_has_compatible_shallow_copy_type",
    Role.WAIT: r"_?c10d_functional::wait_tensor",
    Role.FUNCTIONAL: r"_?c10d_functional(_autograd)?::.*|_dtensor::.*",
    Role.IGNORED: r"(c10d|profiler|streams|symm_mem|inductor|prim)::.*|aten::(record_stream|set_"
    r"|resize_(as_)?|_resize_output_|_unsafe_view|unsafe_split.*|is_(same_size|set_to|pinned)"
    r"|sym_.*|_has_same_storage_numel|_assert_tensor_metadata|_fused_sdp_choice|_use_cudnn.*)",
}
_USES_ONLY_SHAPE = re.compile(r"aten::(.*_like|new_.*|_new_zeros.*)")
_OVERWRITES = re.compile(
    r"aten::(_foreach_)?(copy|fill|zero|normal|uniform|random|exponential|cauchy|geometric"
    r"|log_normal)_|aten::bernoulli_"
)

_ONLY_FIRST_RESULT = re.compile(
    r"aten::(_scaled_dot_product_\w+|_(flash|efficient|cudnn)_attention_forward|_embedding_bag\w*"
    r"|(cudnn|miopen)_batch_norm|_batch_norm_\w+|_(cudnn_)?ctc_loss|_cudnn_rnn|miopen_rnn"
    r"|mkldnn_rnn_layer|log_sigmoid_forward)(?<!backward)"
)
"""Their other results hold workspace, padding or unused seeds, which nothing initialises."""

OPERATORS = [Operator("", Role.TRANSPARENT)]
"""By the number under which the native checks tell of them. 0 is anything but an operator."""


@functools.cache
def open_tap() -> None:
    """Prepares the native checks. Raises `Unavailable`."""
    learn_layout()
    values.set_describer(shield(_describe))


@functools.cache
def _describe(raw_name: bytes, overload: bytes) -> Description | None:
    name = raw_name.decode(errors="replace")
    if name.startswith("autograd::engine::evaluate_function"):
        return Description(0, Role.BACKWARD_NODE)
    if name == "CompiledFunction":
        return Description(0, Role.COMPILED)
    try:
        schema = torch._C._dispatch_find_schema_or_throw(name, overload.decode()).schema()
        role = _role_of(schema)
        uses = tuple(_use_of(schema, role, at) for at in range(len(schema.arguments)))
        draws = torch.Tag.nondeterministic_seeded in _tags_of(schema)
    except Exception:  # mostly a label with no schema; whatever it is, the job must not hear
        return None
    operator = Operator(name.removeprefix("aten::"), role)
    OPERATORS.append(operator)
    results = len(schema.returns)
    meaningful = 1 if _ONLY_FIRST_RESULT.fullmatch(name) else results
    return Description(OPERATORS.index(operator), role, results, uses, draws, meaningful)


def _tags_of(schema: Any) -> Any:
    namespace, name = schema.name.split("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return getattr(getattr(packet, schema.overload_name or "default", None), "tags", ())


def _role_of(schema: Any) -> Role:
    for role, pattern in _ROLES.items():
        if re.fullmatch(pattern, schema.name):
            return role
    full_name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    if torch.Tag.inplace_view in _tags_of(schema):
        return Role.IGNORED
    aliases = [argument.alias_info for argument in schema.arguments]
    is_view = any(alias and not alias.is_write for alias in aliases)
    is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    return Role.TRANSPARENT if is_view or is_composite else Role.COMPUTE


def _use_of(schema: Any, role: Role, position: int) -> Use:
    argument = schema.arguments[position]
    if argument.alias_info and argument.alias_info.is_write:
        return (
            Use.OVERWRITE if argument.is_out or _OVERWRITES.fullmatch(schema.name) else Use.UPDATE
        )
    if role is Role.SEED:
        return Use.READ
    only_shape = role is Role.REBIND or _USES_ONLY_SHAPE.fullmatch(schema.name)
    return Use.NONE if role is Role.ALLOCATE or (only_shape and position == 0) else Use.READ
