"""torch's private names, each with a public way to fall back on should a later torch lack it.

Where the public names cannot tell whether something watches a call, the answer is yes. The call
then goes through torch's dispatcher, which is slower and always right.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# torch's manual documents these two, and has no other names for them.
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

pytree = _pytree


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


def _has_cudnn_enabled() -> bool:
    return bool(torch.backends.cudnn.enabled)


def _fp32_precision(backend: str, operation: str) -> Any:
    return getattr(
        torch.backends.cudnn if operation == "rnn" else torch.backends.cuda, operation
    ).fp32_precision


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
is_deterministic: Callable[[], bool] = _find(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_cudnn_enabled: Callable[[], bool] = _find("_C._get_cudnn_enabled", _has_cudnn_enabled)
fp32_precision: Callable[[str, str], str] = _find("_C._get_fp32_precision_getter", _fp32_precision)

# Its `_current_level` is -1 unless a tensor could carry a tangent.
_forward_mode: Any = torch.autograd.forward_ad
if _find("autograd.forward_ad._current_level", None) is None:
    _forward_mode = SimpleNamespace(_current_level=0)

_call_boxed = _find("_C._dispatch_call_boxed", None)
_function_base = _find("_C._FunctionBase", None)
_unwrap_if_dead = _find("_C._functorch.unwrap_if_dead", None)
_push_mode = _find("_C._push_on_torch_dispatch_stack", None)
_pop_mode = _find("_C._pop_torch_dispatch_stack", None)
_fake_tensor = _find("_subclasses.FakeTensor", None)
_resolve_group = _find("distributed.distributed_c10d._resolve_process_group", None)
with contextlib.suppress(ImportError):
    importlib.import_module("torch.utils._device")
_FUNCTION_MODES = (
    _find("_C._len_torch_function_stack", None),
    _find("_C._get_function_stack_at", None),
    _find("utils._device.DeviceContext", None),
)
_HAS_VERSIONS = _find("Tensor._version", None) is not None


def are_transforms_active() -> bool:
    """Whether a tensor could carry a tangent, or be wrapped by torch.func."""
    return _forward_mode._current_level >= 0 or has_func_transforms()


def sets_only_a_device() -> bool:
    """Whether the one function mode is that of `torch.set_default_device` or `torch.device`."""
    if None in _FUNCTION_MODES:
        return False
    count, mode_at, device_mode = _FUNCTION_MODES
    return bool(count() == 1) and type(mode_at(0)) is device_mode


def version_of(tensor: Tensor) -> int:
    """Grows with each in-place change. Inference tensors keep no count."""
    return tensor._version if _HAS_VERSIONS and not tensor.is_inference() else 0


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _fake_tensor) if _fake_tensor else "Fake" in type(tensor).__name__


class LightDispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Its base also sets flags that all threads share, and takes longer than a short trace.

    A subclass need not call `__init__`.
    """

    if _push_mode and _pop_mode:

        def __enter__(self) -> None:
            _push_mode(self)

        def __exit__(self, *error: object) -> None:
            _pop_mode(None)

    else:

        def __enter__(self) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            super().__enter__()  # type: ignore[no-untyped-call]


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that an operator changes in place."""
    if (schema := getattr(operator, "_schema", None)) is None:
        is_in_place = operator.overloadpacket.__name__.endswith("_")
        written = [args[0] if is_in_place else None, kwargs.get("out")]
    else:
        written = [
            args[position] if position < len(args) else kwargs.get(parameter.name)
            for position, parameter in enumerate(schema.arguments if schema.is_mutable else ())
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ]
    return [tensor for tensor in pytree.tree_leaves(written) if tensor is not None]


def dynamo_hooks() -> tuple[Any, Callable[..., Any]]:
    """Dynamo's `comptime` or None, and a way to call a function with its side effects allowed.

    It imports Dynamo, which takes seconds.
    """
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._dynamo.comptime")
    allowing = "_dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer"
    return _find("_dynamo.comptime.comptime", None), _find(allowing, lambda f, *x: f(*x))


def without_overrides(operator: Any) -> Callable[..., Any]:
    """The operator, less the search of its arguments for a `__torch_function__`."""
    handle = getattr(operator, "_handle", None)
    if _call_boxed is None or handle is None:
        return operator  # type: ignore[no-any-return]
    return functools.update_wrapper(
        functools.partial(_call_boxed, handle), operator, assigned=["__name__"], updated=[]
    )


def plain_apply(function: Any) -> Callable[[Sequence[Tensor | None], Any], Any]:
    """`function.apply(*tensors, options)`, less the microseconds that prepare for torch.func."""
    if _function_base is None or _unwrap_if_dead is None:
        return lambda tensors, options: function.apply(*tensors, options)
    apply = vars(_function_base)["apply"].__get__(None, function)
    # A tensor that has outlived a transform is still wrapped.
    return lambda tensors, options: apply(
        *[x if x is None else _unwrap_if_dead(x) for x in tensors], options
    )


def forget_kernels(operator: Any) -> None:
    """The compiler's dispatcher remembers its choices, even after another kernel is registered."""
    getattr(operator, "_dispatch_cache", {}).clear()


def process_group_named(name: str) -> Any:
    """An operator can take a group only by its name. The public names know only the default one."""
    if _resolve_group is not None:
        return _resolve_group(name)
    world: Any = torch.distributed.group.WORLD
    if world.group_name != name:
        raise NotImplementedError(f"torchkeel: torch {torch.__version__} cannot find group {name}")
    return world


def fsdp_parameter_group() -> Any:
    """FSDP2's class for the parameters that it gathers together. Nothing public stands in."""
    path = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
    return importlib.import_module(path).FSDPParamGroup
