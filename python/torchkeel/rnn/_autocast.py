"""Under autocast, a layer runs in the lower dtype throughout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._library import WIDE_FLOATS, autocast_dtype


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
