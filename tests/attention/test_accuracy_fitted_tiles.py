"""Masks that change the shape of Hopper's tiles: periodic ones and narrow bands."""

import math

import pytest
import torch
from layouts import heads_interleaved
from reference import Shape, assert_matches, mask_options, random_inputs, run

from torchkeel.testing.attention.oracle import Inputs, Oracle
from torchkeel.testing.attention.workloads import checkerboard, strided


def every_third_nearby(b, h, q, k):
    return ((q - k).abs() % 3 == 0) & ((q - k).abs() < 1200)


def every_sixteenth_key(b, h, q, k):
    return k % 16 == 5


def band(b, h, q, k):
    return (q - k).abs() <= 32


@pytest.mark.parametrize(
    ("mask_mod", "period", "form", "head_dim"),
    [
        (strided, 4, "block_mask", 128),
        (checkerboard, 2, "score_form", 256),
        (every_sixteenth_key, 8, "mask_mod", 40),
    ],
)
def test_periodic_masks_are_accurate_at_lengths_that_leave_residues_short(
    device, mask_mod, period, form, head_dim
):
    span = 128 * period
    for queries, keys in (span, span + 1), (span + 1, span + 150), (span + 70, span):
        shape = Shape(queries, keys, batch=1, key_heads=1, head_dim=head_dim)
        inputs = random_inputs(shape, device, grad_lse=True)
        inputs = Inputs(*map(heads_interleaved, inputs))
        results = run(inputs, **mask_options(form, mask_mod, inputs))
        assert_matches(Oracle(inputs, mask_mod=mask_mod), results)


def test_tables_of_each_axis_under_a_periodic_mask_are_accurate(device):
    values = torch.randn(3, 2, 1400, generator=torch.Generator().manual_seed(0)).to(device)
    by_query, by_key, by_distance = values

    def score_mod(score, b, h, q, k):
        return score + by_query[h, q] + by_key[h, k] + by_distance[h, q - k + 700]

    inputs = random_inputs(Shape(530, 691, head_dim=64), device)
    results = run(inputs, score_mod, mask_mod=every_third_nearby)
    assert_matches(Oracle(inputs, score_mod, every_third_nearby), results)


def test_a_narrow_band_is_accurate(device):
    inputs = random_inputs(Shape(300, 333), device)
    assert_matches(Oracle(inputs, mask_mod=band), run(inputs, mask_mod=band))


# A visited tile lets NaN through even where it is masked. Only Hopper's tiles pass these keys by.


@pytest.mark.gpu
def test_keys_between_the_periods_are_never_read(gpu_backend):
    inputs = random_inputs(Shape(1100, 1100, batch=1, key_heads=1, head_dim=40), "cuda")
    oracle = Oracle(inputs, mask_mod=every_sixteenth_key)
    if gpu_backend == "sm90":
        unread = torch.arange(1100) % 8 != 5
        inputs.key[:, :, unread] = inputs.value[:, :, unread] = math.nan
    assert_matches(oracle, run(inputs, mask_mod=every_sixteenth_key))


@pytest.mark.gpu
def test_half_a_tile_past_a_narrow_band_is_not_read_by_the_forward_pass(gpu_backend):
    inputs = random_inputs(Shape(128, 256), "cuda")
    expected = run(inputs, mask_mod=band).output
    inputs.value[:, :, 192:] = math.nan if gpu_backend == "sm90" else 1e30
    assert torch.equal(run(inputs, mask_mod=band).output, expected)
