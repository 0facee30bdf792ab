"""Episode flags, which reinforcement learning code often keeps as floats or integers."""

from typing import Any

import torch
from torch import Tensor


def as_flags(flags: Any) -> Any:
    """True where `flags` is not zero. What is no tensor of real numbers is left to the checks."""
    if not isinstance(flags, Tensor) or flags.dtype is torch.bool or flags.is_complex():
        return flags
    return flags != 0
