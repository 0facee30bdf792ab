"""Runs `scaled_linear` on seeded operands and holds it to the float64 oracle."""

import contextlib
import itertools
import math

import torch
from operands import E4M3, E5M2, strided
from poison import poison_free_memory

from torchkeel.bench.sparse.oracle import Operands, Oracle
from torchkeel.bench.tolerance import Mismatch
from torchkeel.sparse import compress, scaled_linear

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


def integer_operands(shape, device, pairing=(E4M3, E4M3), bias_dtype=None):
    """Small integers and powers of two, whose sums even a 14-bit accumulator holds exactly."""
    tokens, out_features, in_features = shape
    generator = torch.Generator(device).manual_seed(0)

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


def packed(operands):
    """The tensor arguments of `scaled_linear`."""
    return (*operands[:2], *compress(operands.weight), *operands[3:])


@contextlib.contextmanager
def poisoned_outputs(device):
    """New tensors hold NaN until they are written."""
    if device.type == "cuda":
        poison_free_memory(device)
        yield
        return
    # This mode fills `torch.empty`. Its public switch takes seconds to import the compiler.
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def run(arguments, out_dtype, fast_accum):
    with poisoned_outputs(arguments[0].device):
        output = scaled_linear(*arguments, out_dtype, fast_accum=fast_accum)
    assert output.dtype == out_dtype
    return output


@contextlib.contextmanager
def noting(operands, *details):
    """A failure gives the case, since most tests loop over several."""
    try:
        yield
    except AssertionError as error:
        sides = [f"{list(x.shape)} {x.dtype}" for x in (operands.input, operands.weight)]
        raise Mismatch(f"input {sides[0]}, weight {sides[1]}, {details}: {error}") from None


def assert_accurate(operands, out_dtype, fast_accum):
    output = run(packed(operands), out_dtype, fast_accum)
    with noting(operands, out_dtype):
        Oracle(operands).check(output, fast_accum)
    return output


def assert_equals_exact(output, operands):
    """For `integer_operands`, where only the last conversion may round."""
    with noting(operands, output.dtype):
        expected = Oracle(operands).exact.to(output.dtype)
        torch.testing.assert_close(output, expected, rtol=0, atol=0)


def assert_exact(operands, out_dtype, fast_accum):
    assert_equals_exact(run(packed(operands), out_dtype, fast_accum), operands)


def restrided(tensor, layout):
    """An equal vector or matrix in another layout, with NaN in all the gaps."""
    *rows, columns = tensor.shape
    strides, offset = {
        "transposed": ([1, *rows] if rows else [1], 0),
        "sliced": ([columns + 64, 1], 64),
        "ragged_rows": ([columns + 3, 1], 0),
        "misaligned": ([columns, 1], 1),
        "every_other": ([2 * columns, 2], 0),
    }[layout]
    return strided(tensor, strides[-tensor.ndim :], offset, margin=64)


LAYOUTS = ["transposed", "sliced", "ragged_rows", "misaligned", "every_other"]
