"""Tensors of the same values in other places in memory. Any gaps hold NaN."""

import math

import pytest
from poison import poisoned


def heads_interleaved(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def transposed(tensor):
    return tensor.mT.contiguous().mT


def reversed_dimensions(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def misaligned(tensor):
    return poisoned(tensor, tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def odd_row_stride(tensor, offset=0):
    *leading, columns = tensor.shape
    return poisoned(tensor, *leading, columns + 3).narrow(-1, offset, columns).copy_(tensor)


def misaligned_rows(tensor):
    return odd_row_stride(tensor, offset=1)


def every_other_element(tensor, offset=0):
    return poisoned(tensor, *tensor.shape, 2)[..., offset].copy_(tensor)


def rows_of_a_longer_cache(tensor):
    batch, heads, length, width = tensor.shape
    return poisoned(tensor, batch, heads, length + 300, width)[:, :, :length].copy_(tensor)


def strided(tensor, strides, offset=0):
    """NaN follows it too: one more step along each dimension, and 64 elements."""
    span = sum(n * stride for n, stride in zip(tensor.shape, strides, strict=True))
    storage = poisoned(tensor, offset + span + 64)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def broadcast(tensor):
    return tensor[:1, :1].expand_as(tensor)


def surrounded(tensor, poison=math.nan, margin=16):
    """A view of equal values with `margin` elements of `poison` on every side."""
    padded = tensor.new_full([size + 2 * margin for size in tensor.shape], poison)
    view = padded[tuple(slice(margin, margin + size) for size in tensor.shape)]
    return view.copy_(tensor)


def spread(tensors, dim):
    """Equal tensors in one storage, whose last index along `dim` lies past 2^31 elements.

    On the CPU, the pages between are never touched and so take no memory.
    """
    size = tensors[0].shape[dim]
    stride = (2**31 // (size - 1) // 64 + 1) * 64
    each = tensors[0].numel() // size
    try:
        storage = tensors[0].new_empty(stride * (size - 1) + each * len(tensors))
    except RuntimeError:
        if tensors[0].is_cuda:
            raise
        pytest.skip("the system refuses 4 GB of address space")
    strides = list(tensors[0].select(dim, 0).contiguous().stride())
    strides.insert(dim, stride)
    return [
        storage.as_strided(tensor.shape, strides, each * i).copy_(tensor)
        for i, tensor in enumerate(tensors)
    ]
