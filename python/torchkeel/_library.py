"""What the families share in showing their operators to torch."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from torchkeel import _native

# What every family computes in, on every device. As in src/base/dtype.h.
WIDE_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))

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


def register_as_constant(operator: Any) -> None:
    """Tells autograd that the operator's results never require grad."""
    torch.library.register_autograd(operator, _no_gradients, setup_context=_mark_constant)


def _mark_constant(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    ctx.inputs = len(inputs)
    ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))


def _no_gradients(ctx: Any, *gradients: Any) -> tuple[None, ...]:
    return (None,) * int(ctx.inputs)


def is_observed(*tensors: Tensor) -> bool:
    """Whether a mode, a subclass or a fake kernel has to see the operator."""
    if torch._C._len_torch_dispatch_stack() or has_torch_function(tensors) or tensors[0].is_meta:
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors))


def has_dtensor(*arguments: object) -> bool:
    """Does not import DTensor, which takes seconds."""
    return any(hasattr(argument, "device_mesh") for argument in arguments)


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None if autocast is off for the tensor's device."""
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def version_of(tensor: Tensor) -> int:
    """Grows with each in-place change. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def are_transforms_active() -> bool:
    """Whether a tensor could carry a tangent, or be wrapped by torch.func."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def refuse_transformed(op: str, *tensors: Tensor) -> None:
    """The kernels would drop a tangent without a word."""
    if not are_transforms_active():
        return
    for tensor in tensors:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise NotImplementedError(f"{op}: torch.func transforms are not implemented")
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"{op}: forward-mode gradients are not implemented")


def needs_dispatch(op: str, *tensors: Tensor) -> bool:
    """Plain eager calls skip the operator, whose dispatch costs more than a small kernel."""
    if is_dynamo_compiling():
        return True
    refuse_transformed(op, *tensors)
    return is_observed(*tensors)


def never_traced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without importing Dynamo for those who do not use it."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        run = function
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return run(*arguments, **options)

    return call
