"""A modification means what it would mean on real tensors."""

import functools
import math
import types

import pytest
import torch
from probes import assert_as_torch, assert_tables

from torchkeel.attention import (
    create_block_mask,
    create_mask,
    decode,
    explain,
    flex_attention,
    mods,
)

generator = torch.Generator().manual_seed(0)
DOC = torch.tensor([0, 0, 1, 2, 2])
TABLE = torch.randn(3, 5, generator=generator)
CUBE = torch.randint(-9, 9, (5, 4, 7), generator=generator)
ROWS = torch.randint(-4, 4, (5, 6), generator=generator).float()
FLAGS = torch.rand(5, 3, generator=generator) < 0.4
SCALAR = torch.tensor(2)


def unpacked(q, k):
    x, y, z = CUBE[q, 0, :3]
    return x * k + y - z


INDEXING = {
    "nested": lambda q, k: TABLE[DOC[q], k],
    "chained": lambda q, k: TABLE[DOC[q]][k],
    "ints": lambda q, k: CUBE[q, 2, k] + CUBE[1][DOC[q]][-2],
    "negative traced": lambda q, k: CUBE[-q - 1, -1, q - k],
    "leading slice": lambda q, k: CUBE[:, 1, k][q],
    "stepped slice": lambda q, k: CUBE[q, 1:, 1::2][DOC[k], -DOC[q]],
    "slice of a slice": lambda q, k: CUBE[q][0][1:][:-1][-k],
    "ellipsis": lambda q, k: CUBE[..., k][q, 3] + CUBE[q, ..., 0][2],
    "0-dim index": lambda q, k: CUBE[q, SCALAR, k] + DOC[SCALAR],
    "int32 index": lambda q, k: TABLE[DOC.int()[q], k.int()],
    "transposed": lambda q, k: TABLE.T[q, DOC[k]],
    "expanded": lambda q, k: DOC.expand(5, 5)[q, k],
    "computed row": lambda q, k: (ROWS[q] * 2 + ROWS[k])[-k],
    "slice of a computed row": lambda q, k: (ROWS[q] - ROWS[k, :1])[2:][DOC[k] - 1],
    "broadcast rows": lambda q, k: (CUBE[q] + CUBE[k, 0] * CUBE[q, :, :1])[DOC[q], k],
    "computed whole tensor": lambda q, k: (DOC * q)[k],
    "row as an index": lambda q, k: TABLE[0, CUBE[q, 0] % 5][k],
    "unpacked row": unpacked,
}
REDUCTIONS = {
    "dot": lambda q, k: torch.dot(ROWS[q], ROWS[k]),
    "matmul": lambda q, k: ROWS[q] @ ROWS[k] + ROWS[0] @ ROWS[q],
    "sum": lambda q, k: ((ROWS[q] - ROWS[k]) ** 2).sum(-1),
    "sum of a matrix": lambda q, k: (CUBE[q] * k).sum(dim=(0, 1)),
    "count": lambda q, k: torch.sum(q - k >= DOC),
    "any": lambda q, k: (FLAGS[q] & FLAGS[k]).any(),
    "unsqueezed": lambda q, k: (CUBE[q, 0] == k.unsqueeze(-1)).any(dim=-1),
    "all": lambda q, k: torch.all(FLAGS[q] == FLAGS[k], dim=-1),
    "extrema": lambda q, k: ROWS[q].max() - ROWS[k].amin(0) + torch.min(q, k),
    "product and mean": lambda q, k: ROWS[q, :3].prod() + ROWS[k, :4].mean(),
    "nothing": lambda q, k: ROWS[q, :0].sum() + FLAGS[k, :0].all(),
}
TENSOR_API = {
    "0-dim capture": lambda q, k: SCALAR * q - k // SCALAR + SCALAR**k - (q > SCALAR).long(),
    "tensor on the left": lambda q, k: SCALAR / (q + 1) + SCALAR % (k + 1) + (SCALAR << q),
    "tensor method": lambda q, k: SCALAR.where(q > k, k).maximum(q) + SCALAR.type_as(q),
    "made inside": lambda q, k: torch.where(q > k, torch.tensor(1.5), torch.tensor(-math.inf)),
    "two numbers": lambda q, k: torch.where(q > k, 1, 0) + torch.where(q == k, 0.5, 2),
    "keywords": lambda q, k: torch.where(condition=q > k, input=q, other=k).clamp(max=3),
    "new": lambda q, k: q.new_ones((), dtype=torch.bool) & (k > q.new_zeros(size=())),
    "new_full": lambda q, k: q.new_full((), 2.7) * k + q.new_tensor(3, device=q.device),
    "like": lambda q, k: torch.full_like(q, 2.5, dtype=torch.half) + torch.ones_like(k) * k,
    "to": lambda q, k: (q * 60).to(k.device, torch.int8).to(TABLE) + k.to(dtype=TABLE.dtype),
    "to a device": lambda q, k: DOC.to(q.device)[k].to("cpu") + q.type(torch.int16),
    "Python's types": lambda q, k: (q / 2).to(int) + (k * 3).to(dtype=bool) + q.to(float) / 4,
    "Python's types as options": lambda q, k: (
        (ROWS[q] / 2).sum(dtype=int) + k.new_ones((), dtype=bool) + torch.ones_like(k, dtype=float)
    ),
    "to a traced value": lambda q, k: (TABLE * 9).to(non_blocking=True, tensor=k)[DOC[q], k],
    "shape": lambda q, k: q * ROWS[k].size(0) + CUBE[q].ndim + q.dim() + CUBE[k].numel(),
    "int32 wraps": lambda q, k: (q.int() + 1) * 2_000_000_011 + k.int(),
}
EXPRESSIONS = {**INDEXING, **REDUCTIONS, **TENSOR_API}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_gives_what_torch_gives(name):
    assert_as_torch(EXPRESSIONS[name])


def test_in_place_operators_are_seen_through_aliases():
    def expression(q, k):
        alias, copy, same = q, q.clone(), q.to(torch.int64)
        q += 3
        q *= k
        q.sub_(1).clamp_(min=0)
        q //= 2
        return alias * 10_000 + same * 100 + copy

    assert_as_torch(expression)


def test_in_place_operators_keep_the_dtype_of_their_target():
    def expression(q, k):
        narrow, half = q.to(torch.int8), k.half()
        narrow *= k * 100
        half += narrow / 7
        torch.nn.functional.relu(half, inplace=True)
        return half

    assert_as_torch(expression)


def test_a_value_computed_before_an_in_place_change_keeps_its_value():
    def expression(q, k):
        row = ROWS[k] + q
        q += 1
        return row.sum() + q

    assert_as_torch(expression)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_accumulating_into_a_fresh_tensor_works(dtype):
    def expression(q, k):
        total = torch.zeros((), dtype=dtype)
        total += q * k * 20
        return total

    assert_as_torch(expression)


def test_one_modification_does_not_see_the_in_place_changes_of_another():
    def shifting(score, b, h, q, k):
        q += 100
        return score

    x = torch.randn(1, 1, 6, 8, generator=generator)
    output = flex_attention(x, x, x, shifting, mask_mod=lambda b, h, q, k: q == k)
    assert torch.equal(output, x)


def window(b, h, q, k, size=1):
    return abs(q - k) <= size


class Window(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("size", torch.tensor(size))

    def forward(self, b, h, q, k):
        return window(b, h, q, k, self.size)


@pytest.mark.parametrize(
    ("mask_mod", "size"), [(window, 1), (functools.partial(window, size=2), 2), (Window(3), 3)]
)
def test_defaults_partials_and_modules_are_modifications(mask_mod, size):
    wanted = torch.ones(7, 7, dtype=torch.bool).tril(size).triu(-size)
    assert torch.equal(create_mask(mask_mod, None, None, 7, 7, "cpu")[0, 0], wanted)


def test_a_changed_closure_changes_the_result():
    def mask_mod(b, h, q, k):
        return k < limit + extra[0]

    for limit, extra in [(1, torch.tensor([0])), (3, torch.tensor([0])), (3, torch.tensor([2]))]:
        assert create_mask(mask_mod, 1, 1, 1, 8, "cpu").sum() == limit + extra[0]


WIDTH = 1


@pytest.mark.parametrize("changed", ["global", "attribute", "element", "tensor", "branch"])
def test_one_function_follows_whatever_changes_between_its_calls(device, changed, monkeypatch):
    options = types.SimpleNamespace(extra=0, table=torch.zeros(1, device=device), flipped=False)

    def mask_mod(b, h, q, k):
        distance = k - q if options.flipped else q - k
        return distance < WIDTH + options.extra + options.table[b]

    change = {
        "global": lambda n: monkeypatch.setitem(globals(), "WIDTH", n),
        "attribute": lambda n: setattr(options, "extra", n),
        "element": lambda n: options.table.fill_(n),
        "tensor": lambda n: setattr(options, "table", options.table + n),
        "branch": lambda n: setattr(options, "flipped", n % 2),
    }[changed]
    positions = torch.arange(9, device=device)
    for number in (1, 2, 3, 1):
        change(number)
        wanted = mask_mod(0, 0, positions[:, None], positions)
        assert torch.equal(create_mask(mask_mod, 1, 1, 9, 9, device)[0, 0], wanted)


def test_a_long_chain_of_operations_is_traced():
    def expression(q, k):
        for step in range(2000):
            q = (q + k * step) % 1009
        return q

    assert_as_torch(expression, 2, 2)


def test_numpy_scalars_are_numbers():
    numpy = pytest.importorskip("numpy")
    wanted = torch.arange(3.0).view(3, 1) * 0.5 + 2 * torch.arange(3)
    assert_tables({"numpy": (lambda q, k: numpy.float32(0.5) * q + k * numpy.int64(2), wanted)})


def test_numpy_scalars_are_sizes_and_scales():
    numpy = pytest.importorskip("numpy")
    x, one, six = torch.randn(1, 1, 6, 8, generator=generator), numpy.int32(1), numpy.int64(6)
    mask = create_block_mask(window, one, one, six, six, "cpu", BLOCK_SIZE=numpy.int64(2))
    output = flex_attention(x, x, x, block_mask=mask, scale=numpy.float32(0.5))
    assert torch.equal(output, flex_attention(x, x, x, mask_mod=window, scale=0.5))


def test_numpy_scalars_are_caps_and_splits():
    numpy = pytest.importorskip("numpy")
    x, lengths = TABLE[None, None], torch.tensor([3])
    actual = decode(x, x, x, lengths, mods.soft_cap(numpy.float32(2)), splits=numpy.int64(2))
    assert torch.equal(actual, decode(x, x, x, lengths, mods.soft_cap(2.0), splits=2))


def test_create_mask_takes_a_module_that_modifies_the_score():
    class Causal(torch.nn.Module):
        def forward(self, score, b, h, q, k):
            return torch.where(k <= q, score, -math.inf)

    wanted = torch.ones(3, 3, dtype=torch.bool).tril()
    assert torch.equal(create_mask(Causal(), 1, 1, 3, 3, "cpu")[0, 0], wanted)


def test_a_negative_traced_index_counts_from_the_end(device):
    table = torch.tensor([10, 20, 30], device=device)
    wanted = torch.tensor([[10, 20, 30, 10, 20, 30]])
    assert_tables({"wrapped": (lambda q, k: table[k - 3], wanted)}, device)


@pytest.mark.gpu
def test_a_cpu_scalar_may_be_captured_in_a_gpu_call():
    for size in (1, 2):
        mask = create_mask(Window(size), 1, 1, 7, 7, "cuda")[0, 0].cpu()
        assert torch.equal(mask, torch.ones(7, 7, dtype=torch.bool).tril(size).triu(-size))


def test_minus_infinity_in_a_tensor_is_found_as_a_mask():
    def program(fill):
        x = torch.zeros(1, 1, 4, 8)
        return explain(x, x, x, lambda s, b, h, q, k: torch.where(k <= q, s, fill)).program

    assert program(torch.tensor(-math.inf)) == program(-math.inf)


def test_int32_arithmetic_does_not_hide_the_empty_tiles():
    length, position = 2**17, torch.arange(2**17, dtype=torch.int32)

    def near(b, h, q, k):
        return abs(position[q] - position[k]) < 100

    # Visiting all 2^34 pairs would take minutes.
    mask = create_block_mask(near, 1, 1, length, length, "cpu", BLOCK_SIZE=256)
    assert mask.to_dense().sum() == 3 * 512 - 2
