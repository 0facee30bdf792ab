"""Scores so large that a float32 holds few digits of their differences."""

import pytest
import torch
from reference import Shape, assert_accurate, random_inputs, run

from torchkeel.attention import mods


def peaked_inputs(device, dtype, shape, factors):
    """Small integers times powers of two, so that every product is exact in any order."""
    inputs = random_inputs(shape, device, dtype)
    factors = torch.tensor(factors, device=device).repeat(shape.queries)[: shape.queries, None]
    query, key = (inputs.query * 8).round() * factors, (inputs.key * 8).round() * factors.max()
    return inputs._replace(query=query.to(dtype), key=key.to(dtype))


def assert_exact(inputs, scale, score_mod=None, causal=False):
    found = run(inputs, score_mod, scale=scale, mask_mod=mods.causal() if causal else None)
    query, key, value, grad_output = (x.double() for x in inputs[:4])
    scores = query @ key.mT * torch.tensor(scale).item()
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    weights, rounding = scores.softmax(-1), 2**-7
    for ours, theirs, bound in [
        (found.output, weights @ value, weights @ value.abs()),
        (found.grad_value, weights.mT @ grad_output, weights.mT @ grad_output.abs()),
    ]:
        assert ((ours - theirs).abs() <= rounding * bound + 1e-4).all()
    torch.testing.assert_close(found.lse.double(), scores.logsumexp(-1), rtol=3e-7, atol=1e-5)
    assert found.grad_query.isfinite().all()
    assert found.grad_key.isfinite().all()


@pytest.mark.parametrize("exponent", [0, 3, 7, 14, 30])
@pytest.mark.parametrize(("head_dim", "scale"), [(64, 0.125), (128, 0.0883), (192, 0.07), (256, 1)])
def test_the_greatest_scores_take_all_the_weight(device, exponent, head_dim, scale):
    if device == "cpu":
        scale = 0.125  # It scales the queries first, which is exact only for a power of two.
    shape = Shape(150, 300, batch=1, head_dim=head_dim, value_dim=128 if head_dim == 192 else None)
    assert_exact(peaked_inputs(device, torch.bfloat16, shape, [2.0**exponent]), scale)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries", [3, 200])
def test_large_and_small_rows_share_a_tile(device, dtype, queries):
    inputs = peaked_inputs(device, dtype, Shape(queries, 260, head_dim=64), [2.0**-12] * 18 + [16])
    assert_exact(inputs, 0.125, causal=queries > 3)
    assert_exact(inputs, 0.125, lambda s, b, h, q, k: s + (q < 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("jump", [6, 12, 100, 2048, -100])
def test_a_few_keys_may_score_far_from_those_around_them(device, dtype, jump):
    inputs = random_inputs(Shape(150, 1200, batch=1, head_dim=64), device, dtype)
    inputs.query[..., 0], inputs.key[..., 0] = 0, 0
    inputs.query[..., 5::7, 0] = 8
    inputs.key[..., 640:, 0] = min(jump, 0)
    inputs.key[..., [3, 400, 401], 0] = jump
    assert_accurate(inputs)
    assert_accurate(inputs, lambda s, b, h, q, k: torch.where((q < 9) & (k > 500), -torch.inf, s))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keys", "head_dim", "factor"),
    # At a width of 128 and a factor of 1e5, FlashAttention-2's own gradients are NaN.
    [(64, 64, x) for x in (30, 1e3, 1e4, 1e5)] + [(300, 128, x) for x in (30, 1e3, 1e4)],
)
def test_random_inputs_are_as_accurate_as_in_flash_attention_2(keys, head_dim, factor):
    inputs = random_inputs(Shape(256, keys, head_dim=head_dim), "cuda")
    inputs = inputs._replace(query=inputs.query * factor, key=inputs.key * factor)

    def by_torch(backend, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs[:3]]
        with torch.nn.attention.sdpa_kernel(backend):
            output = torch.nn.functional.scaled_dot_product_attention(*leaves)
        return output, *torch.autograd.grad(output, leaves, inputs.grad_output.to(dtype))

    backends = torch.nn.attention.SDPBackend
    exact = by_torch(backends.MATH, torch.float64)
    peer = by_torch(backends.FLASH_ATTENTION, torch.bfloat16)
    output, _, *gradients = run(inputs)
    for ours, theirs, right in zip([output, *gradients], peer, exact, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm() + 2**-9 * right.norm()
