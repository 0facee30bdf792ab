"""`use_for_sdpa`: gives torch's own operator a kernel that calls ours.

Replacing the operator's kernel, and not the Python function, also reaches the callers that have
imported the function already, and those inside torch.
"""

import functools
import logging
import threading
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from torchkeel import _native
from torchkeel._internals import are_transforms_active, forget_kernels
from torchkeel._library import WIDE_FLOATS

from ._sdpa import scaled_dot_product_attention

_NAME = "torchkeel"
_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# Inference mode skips the first two.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
_WIDEST_GPU_HEAD = 512

_logger = logging.getLogger("torchkeel.attention")
_lock = threading.Lock()
_overrides: set["_Override"] = set()
_libraries: list[torch.library.Library] = []  # A library's kernels last as long as it does.


class _Override:
    """Our kernel stays in torch's dispatcher while any of these has not been removed."""

    def __init__(self) -> None:
        with _lock:
            if not _overrides:
                _register_kernel()
            _overrides.add(self)

    def remove(self) -> None:
        with _lock:
            if _overrides == {self}:
                _remove_kernel()
            _overrides.discard(self)

    def __enter__(self) -> "_Override":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def use_for_sdpa() -> _Override:
    """Makes `torch.nn.functional.scaled_dot_product_attention` run on torchkeel, in every thread.

    It takes effect at once. It lasts until the end of a `with` block, or until `remove()` is called
    on the result, or else for the rest of the process. Calls that torchkeel does not serve, such as
    those in float64, still run on torch's kernels. The logger `torchkeel.attention` then gives each
    reason once, at the level INFO.

    `torch.nn.attention.activate_flash_attention_impl("torchkeel")` is the same switch.
    """
    return _Override()


def _register_kernel() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))  # type: ignore[no-untyped-call]
    for key in _DISPATCH_KEYS:
        library.impl(_OPERATOR, _kernel, key)  # type: ignore[no-untyped-call]
    forget_kernels(_OPERATOR)
    # A compiled graph that holds our operator must not come out of torch's cache without it.
    torch.compiler.config.cache_key_tag += _NAME


def _remove_kernel() -> None:
    _libraries.clear()
    forget_kernels(_OPERATOR)
    torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.removesuffix(_NAME)


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    reason = _why_not(query, key, value, attn_mask)
    if reason is None:
        return scaled_dot_product_attention(*arguments, **options)
    _report(reason)
    output: Tensor = _OPERATOR.decompose(*arguments, **options)  # torch's own kernel.
    return output


def _why_not(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    for tensor in query, key, value, mask:
        kind = type(tensor)
        if kind is not Tensor and tensor is not None and not _is_torchs_own(kind):
            return f"an argument is a {kind.__name__}"
    if query.dtype not in WIDE_FLOATS:
        return f"the dtype is {query.dtype}"
    if are_transforms_active():
        return "a torch.func transform or forward-mode differentiation is active"
    if not _allows_fused_kernels():
        return "the program has asked for the math back end"
    if not query.is_cuda:
        return None
    if max(query.shape[-1:] + value.shape[-1:], default=0) > _WIDEST_GPU_HEAD:
        return f"a head dimension is above {_WIDEST_GPU_HEAD}"
    return _why_not_on_gpu(query.get_device())


def _is_torchs_own(kind: type) -> bool:
    """A parameter, or what the compiler traces with. Other subclasses have kernels of their own."""
    return kind is torch.nn.Parameter or kind.__module__.startswith("torch._subclasses.")


def _allows_fused_kernels() -> bool:
    """Programs choose the math back end for its second derivative."""
    cuda = torch.backends.cuda
    return bool(
        cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    )


@functools.cache
def _why_not_on_gpu(index: int) -> str | None:
    if torch.version.hip or not torch.cuda.is_available() or not _native.build_info().with_cuda:
        return "this torchkeel has no kernels for the GPU"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return f"{torch.cuda.get_device_name(index)} is older than Ampere"
    return None


@functools.cache
def _report(reason: str) -> None:
    _logger.info("use_for_sdpa: a call runs on torch's own kernels, because %s", reason)


torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=_Override)
