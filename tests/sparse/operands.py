"""Small operands for the sparse functions, and ways to lay them out in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkeel.sparse import compress

E4M3, E5M2 = FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
NAN_BYTE = 0xFF  # In both FP8 formats, and repeated in every wider one.


def same_bytes(a, b):
    """Unlike torch.equal, it takes FP8, matches NaN with itself and tells the zeros apart."""
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(bytes_of(a), bytes_of(b))


def bytes_of(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8).cpu()


def prune_at_random(matrix, generator):
    rows, columns = matrix.shape
    ranks = torch.rand(rows, (columns + 3) // 4, 4, generator=generator).argsort()
    return matrix * (ranks < 2).flatten(1)[:, :columns]


class Operands(NamedTuple):
    input: Tensor
    input_scale: Tensor
    values: Tensor
    meta: Tensor
    weight_scale: Tensor
    bias: Tensor


def exact_operands(device, tokens=5, rows=72, columns=160, seed=0):
    """Operands whose every sum is exact in any accumulator, their dense weight and their result."""
    generator = torch.Generator().manual_seed(seed)

    def integers(*shape):
        return torch.randint(-2, 3, shape, generator=generator).float()

    input, weight = integers(tokens, columns), prune_at_random(integers(rows, columns), generator)
    input_scale, weight_scale, bias = 2 ** integers(tokens), 2 ** integers(rows), integers(rows)
    result = input @ weight.T * weight_scale * input_scale[:, None] + bias
    weight = weight.to(E4M3)
    operands = input.to(E4M3), input_scale, *compress(weight), weight_scale, bias
    return Operands(*[x.to(device) for x in operands]), weight.to(device), result.to(device)


def strided(tensor, strides, offset=0, margin=1):
    """A copy with these strides. Every other byte is NaN, and `margin` more elements follow."""
    span = sum(n * stride for n, stride in zip(tensor.shape, strides, strict=True))
    size = (offset + span + margin) * tensor.itemsize
    storage = torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=tensor.device)
    return storage.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)


# For matrices and vectors.
LAYOUTS = {
    "misaligned": lambda x: strided(x, (x.size(-1), 1)[-x.dim() :], offset=1),
    "transposed": lambda x: strided(x, (1, x.size(0))[: x.dim()]),
    "odd row stride": lambda x: strided(x, (x.size(-1) + 3, 1)[-x.dim() :]),
    "aligned slice": lambda x: strided(x, (x.size(-1) // 16 * 16 + 32, 1)[-x.dim() :], offset=16),
    "every other element": lambda x: strided(x, (2 * x.size(-1), 2)[-x.dim() :]),
    "expanded": lambda x: x[:1].expand_as(x),
}
