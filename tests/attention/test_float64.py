"""float64 stays float64 in a modification."""

import math

import pytest
import torch
import torch.nn.functional as F
from operator_rules import compiled_whole
from probes import assert_as_torch, assert_tables
from reference import Shape, assert_accurate, random_inputs

from torchkeel.attention import create_block_mask, create_mask, decode, explain, flex_attention

LENGTH = 256


def times(device="cpu"):
    """Seconds since 1970, which float32 rounds to multiples of 128."""
    return 1.7e9 + torch.arange(LENGTH, dtype=torch.float64, device=device)


def test_timestamps_keep_no_future_pair_and_skip_their_tiles(device):
    t = times(device)

    def mask_mod(b, h, q, k):
        return t[k] <= t[q]

    causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).tril()
    assert torch.equal(create_mask(mask_mod, 1, 1, LENGTH, LENGTH, device)[0, 0], causal)
    blocks = create_block_mask(mask_mod, 1, 1, LENGTH, LENGTH, device)
    assert blocks.states[0, 0].tolist() == [[1, 0], [2, 1]]
    inputs = random_inputs(Shape(LENGTH, LENGTH, head_dim=64), device)
    by_position = explain(*inputs[:3], mask_mod=lambda b, h, q, k: k <= q)
    assert torch.equal(explain(*inputs[:3], mask_mod=mask_mod).tiles, by_position.tiles)
    assert_accurate(inputs, mask_mod=mask_mod)


def test_a_decay_with_time_has_the_right_gradients(device):
    t = times(device)

    def score_mod(score, b, h, q, k):
        age = t[q] - t[k]
        return torch.where(age >= 0, torch.tanh(score * torch.exp(age / -50) / 3) * 3, -math.inf)

    inputs = random_inputs(Shape(LENGTH, LENGTH, head_dim=64), device)
    assert explain(*inputs[:3], score_mod).tiles_kept < 1
    assert_accurate(inputs, score_mod=score_mod)


def test_decoding_keeps_float64(device):
    t, lengths = times(device), torch.tensor([200, LENGTH], device=device)
    query, key, value = random_inputs(Shape(1, LENGTH, batch=2, head_dim=64), device)[:3]
    actual = decode(query, key, value, lengths, mask_mod=lambda b, h, q, k: t[q] - t[k] < 9.5)
    wanted = decode(query, key, value, lengths, mask_mod=lambda b, h, q, k: q - k < 10)
    torch.testing.assert_close(actual, wanted)


def test_a_float64_capture_gets_its_gradient(device):
    t, inputs = times(device), random_inputs(Shape(LENGTH, LENGTH, head_dim=64), device)

    def gradient(dtype, age):
        rate = torch.full((inputs.query.size(1),), 2.0**-5, dtype=dtype, device=device)
        rate.requires_grad_()
        output = flex_attention(*inputs[:3], lambda s, b, h, q, k: s - rate[h] * age(q, k).abs())
        return torch.autograd.grad(output, rate, inputs.grad_output)[0]

    actual = gradient(torch.float64, lambda q, k: t[q] - t[k])
    assert actual.dtype == torch.float64
    # The terms are the same, but a GPU adds them up in any order.
    wanted = gradient(torch.float32, lambda q, k: q - k)
    assert (actual - wanted).abs().max() <= LENGTH * 2.0**-23 * wanted.abs().max()


EXACT = {
    "a number": lambda x, y: x * 0.1 + 1e-9,
    "a huge number": lambda x, y: x * 1e290 / y,
    "an int": lambda x, y: (x.long() * 1001 + 1).double() - y,
    "to an int": lambda x, y: (x * y).long(),
    "to float32": lambda x, y: (x - y).float(),
    "from float32": lambda x, y: y.float() + x,
    "rounding": lambda x, y: y.floor() + (y * 7).float().double().round() + (x / 7).ceil(),
    "remainders": lambda x, y: x % y + x // y - torch.fmod(-x, y),
    "a branch": lambda x, y: torch.where(y > 1, x, 0.1).clamp(max=1.7e9 + 2.1),
    "a constant": lambda x, y: torch.full_like(x, 0.1) + x.long().new_full((), 1.7e9 + 1),
    "a tiny number": lambda x, y: torch.heaviside(y * 1e-300, y),
}
FUNCTIONS = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(y / 4)
        for name in "sqrt exp exp2 expm1 log log2 log1p tan asin acos atan sinh cosh erf".split()  # noqa: SIM905
    },
    "large angles": lambda x, y: torch.sin(x) + torch.cos(x),
    "two operands": lambda x, y: torch.atan2(y, x) + y**y,
    "formulas": lambda x, y: torch.sinc(y / 32) + torch.asinh(y * 1e4) + F.gelu(y) + y.tanh(),
}


@pytest.mark.parametrize(("functions", "ulps"), [(EXACT, 0), (FUNCTIONS, 4)], ids=["exact", "near"])
def test_operations_have_the_precision_of_float64(device, functions, ulps):
    x, y = times()[:5] + 0.3, torch.linspace(0.1, 3.3, 5, dtype=torch.float64)
    rows, columns = x.to(device), y.to(device)
    cases = {
        name: (lambda q, k, f=f: f(rows[q], columns[k]), f(*torch.meshgrid(x, y, indexing="ij")))
        for name, f in functions.items()
    }
    assert_tables(cases, device, ulps)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_number_that_changes_keeps_its_precision(compiled):
    t = times()

    def kept(now):
        return create_mask(lambda b, h, q, k: t[k] <= now, 1, 1, 1, LENGTH, "cpu").sum()

    count = compiled_whole(kept) if compiled else kept
    assert [count(1.7e9 + step + 0.5) for step in range(7)] == [*range(1, 8)]


def test_ints_follow_a_default_dtype_of_float64():
    try:
        for dtype in torch.float32, torch.float64:
            torch.set_default_dtype(dtype)
            assert_as_torch(lambda q, k: q / 3 + k * 0.1)
    finally:
        torch.set_default_dtype(torch.float32)
