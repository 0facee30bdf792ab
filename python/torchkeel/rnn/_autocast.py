"""Under autocast, a layer runs in the lower dtype throughout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._library import WIDE_FLOATS


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None if autocast is off for the tensor's device."""
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = tensor.device.type
    is_enabled = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None


def are_cast_alike(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether autocast will give `tensor` and one of `dtype` the same dtype."""
    return (
        tensor.dtype in WIDE_FLOATS and dtype in WIDE_FLOATS and autocast_dtype(tensor) is not None
    )


def cast(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any]:
    return [
        tensor.to(dtype) if tensor is not None and tensor.dtype in WIDE_FLOATS else tensor
        for tensor in tensors
    ]
