"""Under torch.use_deterministic_algorithms, every result has the same bits on every run."""

import functools
import math

import pytest
import torch
from autograd_reference import assert_matches, differentiate, fused
from operator_rules import assert_repeats_exactly
from reference import Shape, random_inputs
from torch_settings import deterministic, threads

from torchkeel.testing.attention.workloads import causal, window

# On the GPU, more work items than multiprocessors, with several key tiles for each query.
SHAPES = {"cpu": Shape(130, 140, 1, 2, 1, head_dim=16), "cuda": Shape(777, 900, 4, 18, 6)}
REPEATS = {"cpu": 30, "cuda": 1000}


@pytest.fixture(autouse=True)
def _on_several_threads():
    with threads(3):
        yield


def assert_repeats(
    device, make_score_mod=None, parameters=(), mask_mod=None, shape=None, repeats=None, **options
):
    inputs = random_inputs(shape or SHAPES[device], device, grad_lse=True, **options)
    run = functools.partial(
        differentiate, fused(make_score_mod, mask_mod=mask_mod), inputs, parameters
    )
    with deterministic():
        first = run()
        assert_repeats_exactly(dict(enumerate(first)), run, repeats or REPEATS[device])
    assert_matches(first, inputs, make_score_mod, parameters, mask_mod)


@pytest.mark.parametrize("mask_mod", [None, causal, window], ids=["plain", "causal", "window"])
def test_gradients_repeat(device, mask_mod):
    assert_repeats(device, mask_mod=mask_mod)


def biases(gain, by_query, by_key, by_distance, by_pair):
    """A load for each way in which the GPU sums a gradient."""
    return lambda s, b, h, q, k: (
        s * gain + by_query[q % 5] * by_key[k % 6] + by_distance[(q - k) % 7] + by_pair[q * k % 9]
    )


def tables(device):
    return [
        torch.tensor(0.5, device=device),
        *(torch.linspace(-1, 1, n, device=device) for n in (5, 6, 7, 9)),
    ]


def test_gradients_of_learned_biases_repeat(device):
    shape = Shape(300, 333, 2, 4, 2) if device == "cuda" else None
    assert_repeats(device, biases, tables(device), causal, shape)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.float16, 64), (torch.bfloat16, 256), (torch.float32, 32)],
    ids=str,
)
def test_narrow_wide_and_float32_kernels_repeat_the_gradients_of_learned_biases(dtype, head_dim):
    shape = Shape(200, 270, 2, 4, 2, head_dim=head_dim)
    assert_repeats("cuda", biases, tables("cuda"), shape=shape, dtype=dtype, repeats=3)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100, math.inf])
def test_gradient_of_a_bias_scales_with_the_incoming_gradient(device, size):
    query, key, value, *_ = random_inputs(SHAPES["cpu"], device, dtype=torch.float32)
    table = torch.zeros(3, device=device, requires_grad=True)
    attend = fused(lambda t: lambda s, b, h, q, k: s + t[k % 2])
    with deterministic():
        _, lse = attend(query, key, value, table)
        plain, scaled = (
            torch.autograd.grad(lse, table, torch.full_like(lse, x), retain_graph=True)[0]
            for x in (1, size)
        )
    if math.isfinite(size):
        assert torch.equal(scaled, plain * size)
    else:  # A loss scaler must see the overflow.
        assert not scaled[:2].isfinite().any()
    assert scaled[2] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 80, 256])
def test_gradients_of_narrow_and_wide_heads_repeat(head_dim):
    assert_repeats("cuda", mask_mod=causal, shape=Shape(300, 333, 4, 12, 6, head_dim=head_dim))
