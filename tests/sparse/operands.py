"""Seeded operands for the sparse functions, and ways to lay them out in memory."""

import itertools
import math
from typing import NamedTuple

import torch
from layouts import strided
from nests import moved
from torch import Tensor

from torchkeel.sparse import compress
from torchkeel.testing.sparse import Operands, Oracle

E4M3, E5M2 = FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
PAIRINGS = list(itertools.product([E4M3, E5M2], repeat=2))
OUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]

# Every group that 2:4 allows. Pairs come four times each, so that most groups are full.
_PATTERNS = torch.tensor(
    [
        [i in kept for i in range(4)]
        for count in (0, 1, 2, 2, 2, 2)
        for kept in itertools.combinations(range(4), count)
    ]
)


def same_bytes(a, b):
    """Unlike torch.equal, it takes FP8, matches NaN with itself and tells the zeros apart."""
    is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and torch.equal(bytes_of(a), bytes_of(b).to(a.device))


def bytes_of(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8)


def pruned(weight, generator):
    """Zeroes two or more of each four. The zeros keep their signs, as after a mask."""
    rows, columns = weight.shape
    groups = (rows, math.ceil(columns / 4))
    choices = torch.randint(len(_PATTERNS), groups, generator=generator, device=weight.device)
    return weight * _PATTERNS.to(weight.device)[choices].flatten(1)[:, :columns]


def random_operands(shape, device, pairing=(E4M3, E4M3), bias_dtype=None):
    """`shape` is (tokens, out_features, in_features). Scales differ from row to row."""
    tokens, out_features, in_features = shape
    generator = torch.Generator(device).manual_seed(0)

    def quantized(rows, dtype, size, prune):
        deviation = torch.finfo(dtype).max / 4
        normal = torch.randn(rows, in_features, generator=generator, device=device).clamp_(-4, 4)
        spread = 64 ** torch.rand(rows, generator=generator, device=device) / 8
        values = pruned(normal, generator) if prune else normal
        return (values * deviation).to(dtype), spread * size / deviation

    bias = torch.randn(out_features, generator=generator, device=device)
    return Operands(
        *quantized(tokens, pairing[0], 1, prune=False),
        *quantized(out_features, pairing[1], max(in_features, 1) ** -0.5, prune=True),
        bias=None if bias_dtype is None else bias.to(bias_dtype),
    )


def integer_operands(shape, device, pairing=(E4M3, E4M3), bias_dtype=None, seed=0):
    """Small integers and powers of two, whose sums even a 14-bit accumulator holds exactly."""
    tokens, out_features, in_features = shape
    generator = torch.Generator(device).manual_seed(seed)

    def integers(*size):
        return torch.randint(-2, 3, size, generator=generator, device=device).float()

    def powers_of_two(count):
        return (1 << torch.randint(5, [count], generator=generator, device=device)) / 4

    return Operands(
        input=integers(tokens, in_features).to(pairing[0]),
        input_scale=powers_of_two(tokens),
        weight=pruned(integers(out_features, in_features), generator).to(pairing[1]),
        weight_scale=powers_of_two(out_features),
        bias=None if bias_dtype is None else integers(out_features).to(bias_dtype),
    )


def without_signs(operands):
    x, weight = (x.float().abs().to(x.dtype) for x in (operands.input, operands.weight))
    return operands._replace(input=x, weight=weight)


class Packed(NamedTuple):
    """The tensor arguments of `scaled_linear`."""

    input: Tensor
    input_scale: Tensor
    values: Tensor
    meta: Tensor
    weight_scale: Tensor
    bias: Tensor | None


def packed(operands):
    return Packed(*operands[:2], *compress(operands.weight), *operands[3:])


def small_case(device, tokens=5, rows=72, columns=160, seed=0):
    """Packed `integer_operands`, their dense weight and their result. The same on every device."""
    operands = integer_operands((tokens, rows, columns), "cpu", bias_dtype=torch.float32, seed=seed)
    return moved((packed(operands), operands.weight, Oracle(operands).exact.float()), device)


# For matrices and vectors.
SAME_VALUE_LAYOUTS = {
    "misaligned": lambda x: strided(x, (x.size(-1), 1)[-x.dim() :], offset=1),
    "transposed": lambda x: strided(x, (1, x.size(0))[: x.dim()]),
    "odd row stride": lambda x: strided(x, (x.size(-1) + 3, 1)[-x.dim() :]),
    "slice": lambda x: strided(x, (x.size(-1) + 64, 1)[-x.dim() :], offset=64),
    "aligned slice": lambda x: strided(x, (x.size(-1) // 16 * 16 + 32, 1)[-x.dim() :], offset=16),
    "every other element": lambda x: strided(x, (2 * x.size(-1), 2)[-x.dim() :]),
}
LAYOUTS = SAME_VALUE_LAYOUTS | {"expanded": lambda x: x[:1].expand_as(x)}
