"""The arithmetic of DTensor's shards, which may be uneven or empty."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard


def own_span(
    size: int, dim: int, mesh: DeviceMesh, placements: Sequence[Placement]
) -> tuple[int, int]:
    """The first index and the number of indices that this rank holds of a dimension."""
    start = 0
    for mesh_dim, placement in enumerate(placements):
        if placement.is_shard(dim):
            chunk = -(-size // mesh.size(mesh_dim))
            first = min(chunk * mesh.get_local_rank(mesh_dim), size)
            start, size = start + first, min(chunk, size - first)
    return start, size


def require_own_shape(operator: str, name: str, tensor: DTensor) -> None:
    """`DTensor.from_local` believes whatever shape it is told."""
    placements = tensor.placements
    if not all(type(p) is Shard or p.is_replicate() or p.is_partial() for p in placements):
        return
    mesh, local = tensor.device_mesh, list(tensor._local_tensor.shape)
    shape = [own_span(size, dim, mesh, placements)[1] for dim, size in enumerate(tensor.shape)]
    if local != shape:
        raise ValueError(
            f"{operator}: this rank's part of {name} must have shape {shape}, got {local}"
        )


def from_local(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    stride: tuple[int, ...] | None = None,
) -> DTensor:
    """Is told the whole shape, which DTensor would infer wrongly from an uneven shard."""
    stride = stride or torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )
