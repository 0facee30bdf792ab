"""torch's private names. Each is only a faster way, and has a public one to fall back on.

Where the public names cannot tell whether something watches a call, the answer is yes. The call
then goes through torch's dispatcher, which is slower and always right.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def _find(path: str, fallback: Any) -> Any:
    """What has this path under `torch`."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


def _yes(*arguments: object) -> bool:
    return True


def _no(*arguments: object) -> bool:
    return False


def _any_requires_grad(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_wrapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _has_no_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta and tensor.data_ptr() == 0 < tensor.numel()


has_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _yes)
has_func_transforms: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _yes)
has_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _yes)
has_cuda_context: Callable[[int], bool] = _find("_C._cuda_hasPrimaryContext", _yes)
any_requires_grad: Callable[..., bool] = _find("_C._any_requires_grad", _any_requires_grad)
share_memory: Callable[[Tensor, Tensor], bool] = _find("_C._is_alias_of", _share_storage)
is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor", _has_no_memory)
is_func_wrapper: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_functorch_wrapped_tensor", _is_wrapped
)
# Such a tensor has no memory, so a kernel refuses it too, in less helpful words.
is_batched_gradient: Callable[[Tensor], bool] = _find("_C._functorch.is_legacy_batchedtensor", _no)

# Its `_current_level` is -1 unless a tensor could carry a tangent.
forward_mode: Any = torch.autograd.forward_ad
if _find("autograd.forward_ad._current_level", None) is None:
    forward_mode = SimpleNamespace(_current_level=0)

_call_boxed = _find("_C._dispatch_call_boxed", None)
_function_base = _find("_C._FunctionBase", None)
_unwrap_if_dead = _find("_C._functorch.unwrap_if_dead", None)
_HAS_VERSIONS = _find("Tensor._version", None) is not None


def are_transforms_active() -> bool:
    """Whether a tensor could carry a tangent, or be wrapped by torch.func."""
    return forward_mode._current_level >= 0 or has_func_transforms()


def version_of(tensor: Tensor) -> int:
    """Grows with each in-place change. Inference tensors keep no count."""
    return tensor._version if _HAS_VERSIONS and not tensor.is_inference() else 0


def without_overrides(operator: Any) -> Callable[..., Any]:
    """The operator, less the search of its arguments for a `__torch_function__`."""
    handle = getattr(operator, "_handle", None)
    if _call_boxed is None or handle is None:
        return operator  # type: ignore[no-any-return]
    return functools.update_wrapper(
        functools.partial(_call_boxed, handle), operator, assigned=["__name__"], updated=[]
    )


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply(options, *tensors)`, less the microseconds that prepare for torch.func."""
    if _function_base is None or _unwrap_if_dead is None:
        return lambda *arguments: function.apply(*arguments)
    apply: Any = vars(_function_base)["apply"].__get__(None, function)
    # A tensor that has outlived a transform is still wrapped.
    return lambda options, *tensors: apply(options, *map(_unwrap_if_dead, tensors))
