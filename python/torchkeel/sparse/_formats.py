"""Turns the ways in which checkpoints store a linear layer's weight into checked tensors.

Each function removes the tensors that it reads, so that the caller can tell what is left over.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._archive import CheckpointError
from ._functions import FP8_DTYPES
from ._linear import SparseLinear, is_damaged
from ._pruning import GROUP

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def take(
    tensors: dict[str, Tensor],
    name: str,
    shape: Sequence[int] | None,
    dtypes: Sequence[torch.dtype],
) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"the checkpoint lacks {name}")
    tensor = tensors.pop(name)
    if shape is not None and tensor.shape != tuple(shape):
        raise CheckpointError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise CheckpointError(f"{name} must be {wanted}, got {tensor.dtype}")
    return tensor


def take_packed(
    tensors: dict[str, Tensor], prefix: str, shape: Sequence[int], device: torch.device
) -> SparseLinear:
    """A layer as `save` wrote it, without its bias."""
    layer = SparseLinear(shape[1], shape[0], bias=False, device="meta")
    values = take(tensors, prefix + "values", layer.values.shape, FP8_DTYPES)
    meta = take(tensors, prefix + "meta", layer.meta.shape, [torch.uint8])
    scale = take(tensors, prefix + "weight_scale", shape[:1], [torch.float32])
    if is_damaged(meta):
        raise CheckpointError(f"{prefix}meta is damaged: its positions must ascend")
    _require_finite(scale, prefix + "weight_scale")
    # Copies, so that the layer outlives the file.
    layer.values, layer.meta, layer.weight_scale = (
        tensor.to(device, copy=True) for tensor in (values, meta, scale)
    )
    return layer


def take_weight(tensors: dict[str, Tensor], prefix: str, shape: Sequence[int] | None) -> Tensor:
    """A weight that was stored dense, or as compressed-tensors' `sparse-24-bitmask`."""
    dtypes = (*FP8_DTYPES, *FLOAT_DTYPES)
    if prefix + "compressed" not in tensors and prefix + "bitmask" not in tensors:
        return take(tensors, prefix + "weight", shape, dtypes)

    stored = take(tensors, prefix + "shape", None, [torch.int64, torch.int32]).flatten().tolist()
    if len(stored) != 2 or (shape is not None and stored != list(shape)):
        wanted = "two sizes" if shape is None else list(shape)
        raise CheckpointError(f"{prefix}shape must hold {wanted}, got {stored}")
    rows, columns = stored
    values = take(tensors, prefix + "compressed", (rows, columns // 2), dtypes)
    bitmask = take(tensors, prefix + "bitmask", (rows, -(-columns // 8)), [torch.uint8])
    bits = bitmask[..., None] >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1
    kept = bits.flatten(1)[:, :columns]
    if columns % GROUP or (kept.reshape(-1, GROUP).sum(-1, dtype=torch.uint8) != 2).any():
        raise CheckpointError(f"{prefix}bitmask must mark two of every four columns")
    # masked_scatter does not take FP8.
    raw = values.view(torch.uint8) if values.dtype in FP8_DTYPES else values
    return raw.new_zeros(rows, columns).masked_scatter_(kept.bool(), raw).view(values.dtype)


def take_scale(tensors: dict[str, Tensor], prefix: str, weight: Tensor) -> Tensor | None:
    """The float32 row scales of an FP8 weight, or None for a weight that is not quantised."""
    if weight.dtype not in FP8_DTYPES:
        return None
    tensors.pop(prefix + "input_scale", None)  # Inputs are scaled row by row instead.
    tensors.pop(prefix + "input_zero_point", None)
    zero_point = tensors.pop(prefix + "weight_zero_point", None)
    if zero_point is not None and zero_point.float().any():
        raise CheckpointError(f"{prefix}weight_zero_point must be zero")
    name, rows = prefix + "weight_scale", len(weight)
    scale = take(tensors, name, None, FLOAT_DTYPES).float()
    if scale.numel() != 1 and scale.shape not in ((rows,), (rows, 1)):
        raise CheckpointError(
            f"{name} must have one scale, or one for each of {rows} rows, "
            f"got shape {list(scale.shape)}"
        )
    _require_finite(scale, name)
    return scale.flatten().expand(rows)


def dequantize(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight.float() * scale[:, None]


def _require_finite(scale: Tensor, name: str) -> None:
    if not scale.isfinite().all():
        raise CheckpointError(f"{name} must be finite, got {scale[~scale.isfinite()][0]}")
