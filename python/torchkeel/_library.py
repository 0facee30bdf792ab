"""What the families share in showing their operators to torch."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from torchkeel import _native
from torchkeel._internals import (
    any_requires_grad,
    are_transforms_active,
    has_autocast,
    has_dispatch_modes,
    is_func_wrapper,
    sets_only_a_device,
)

# What every family computes in, on every device. As in src/base/dtype.h.
WIDE_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    int | torch.SymInt: "SymInt",
    float: "float",
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
}

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def define(
    name: str, schema: str, allocate: Callable[..., Any], run: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """Registers an operator with `run` as its kernel and `allocate` as its fake kernel."""
    qualified = f"torchkeel::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, allocate)
    return getattr(_native.ops, name).default


def schema_arguments(fields: Any) -> list[str]:
    """The fields of a NamedTuple, as a schema writes arguments."""
    defaults = {name: f"={value}" for name, value in fields._field_defaults.items()}
    kinds = get_type_hints(fields).items()
    return [f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in kinds]


def register_as_constant(operator: Any) -> None:
    """Tells autograd that the operator's results never require grad."""
    torch.library.register_autograd(operator, _no_gradients, setup_context=_mark_constant)


def _mark_constant(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    ctx.inputs = len(inputs)
    ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))


def _no_gradients(ctx: Any, *gradients: Any) -> tuple[None, ...]:
    return (None,) * int(ctx.inputs)


def require_one_device(op: str, *tensors: Tensor | None) -> None:
    """For a fake kernel. One meta tensor routes a call there, whatever the others are."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"{op}: tensors must be on one device, got {names}")


def has_dtensor(*arguments: object) -> bool:
    """Does not import DTensor, which takes seconds."""
    return any(hasattr(argument, "device_mesh") for argument in arguments)


def needs_grad(*tensors: Tensor | None) -> bool:
    if not torch.is_grad_enabled():
        return False
    if is_dynamo_compiling():
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return any_requires_grad(*tensors)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None if autocast is off for the tensor's device."""
    if not has_autocast():
        return None
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def refuse_transformed(op: str, *tensors: Tensor | None) -> None:
    """The kernels would drop a tangent without a word."""
    if not are_transforms_active():
        return
    for tensor in tensors:
        if tensor is None:
            continue
        if is_func_wrapper(tensor):
            raise NotImplementedError(f"{op}: torch.func transforms are not implemented")
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"{op}: forward-mode gradients are not implemented")


def needs_dispatch(op: str | None, *tensors: Any) -> bool:
    """Whether anything but autograd has to see a call: a compiler, a mode or a subclass.

    Other calls skip the public operator, whose dispatch costs more than a small kernel. Optional
    tensors may be None. With the name of an `op`, transformed tensors are refused.
    """
    if is_dynamo_compiling():
        return True
    if are_transforms_active():
        if op is not None:
            refuse_transformed(op, *tensors)
        return True
    if has_dispatch_modes() or (has_torch_function(tensors) and not sets_only_a_device()):
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return True
    return tensors[0] is None or tensors[0].is_meta


def never_traced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without importing Dynamo for those who do not use it."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        run = function
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return run(*arguments, **options)

    return call
