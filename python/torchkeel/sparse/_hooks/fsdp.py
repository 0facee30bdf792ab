"""Makes `fully_shard` refuse sparse layers that differ between ranks.

FSDP2 takes each rank's own slice of a parameter, and leaves buffers alone. Ranks that calibrated on
different batches would go on with different patterns, and mask each other's weights wrongly.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchkeel._internals import fsdp_parameter_group
from torchkeel.sparse._trainable import SPARSE_LAYERS

_UNKNOWN = torch.iinfo(torch.int64).min  # Of a rank whose layer has no memory yet.


def install() -> None:
    kind = fsdp_parameter_group()  # `fully_shard` makes one before it shards anything.
    original = kind.__init__

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if layers := [x for module in given["modules"] for x in _unsharded_layers(module, "")]:
            _require_same_patterns(layers, given["mesh_info"].mesh)
        original(*args, **kwargs)

    kind.__init__ = checked


def _unsharded_layers(module: nn.Module, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each name and pattern. A module that is sharded already was checked on its own mesh."""
    if isinstance(module, SPARSE_LAYERS):
        yield name, module.meta
    for key, child in module.named_children():
        if not isinstance(child, FSDPModule):
            yield from _unsharded_layers(child, f"{name}.{key}".removeprefix("."))


def _require_same_patterns(layers: list[tuple[str, torch.Tensor]], mesh: DeviceMesh) -> None:
    # Each layer's greatest checksum among the ranks, and its least with the sign changed.
    bounds = torch.full((len(layers), 2), _UNKNOWN, device=mesh.device_type)
    for row, (_, pattern) in zip(bounds, layers, strict=True):
        if not pattern.is_meta:
            checksum = pattern.contiguous().view(torch.int32).sum()
            row.copy_(torch.stack([checksum, -checksum]))
    for group in mesh.get_all_groups():
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    for (name, _), (greatest, negated_least) in zip(layers, bounds.tolist(), strict=True):
        if greatest != _UNKNOWN and greatest != -negated_least:
            raise ValueError(
                f"fully_shard: a sparse layer must be the same on every rank, got different "
                f"patterns in {name!r}. Calibrate on the same batches on every rank, or load one "
                "rank's state dict on all of them first"
            )
