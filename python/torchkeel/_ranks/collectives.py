"""The two collectives that carry data. Every back end has both, for CPU and GPU tensors alike."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def _collective(name: str, older_name: str) -> Callable[..., Any]:
    collective: Callable[..., Any] = getattr(dist, name, None) or getattr(dist, older_name)
    return collective


all_gather = _collective("all_gather_single", "all_gather_into_tensor")
reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
