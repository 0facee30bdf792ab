"""The output, the LSE and the three gradients are within the derived tolerance of float64.

On a GPU each program, dtype and head dimension costs a compile and lengths are free. So cases loop
over lengths, and share a few programs where the program is not their point.
"""

import functools
import math
from dataclasses import replace

import pytest
import torch
from layouts import (
    broadcast,
    heads_interleaved,
    misaligned_rows,
    rows_of_a_longer_cache,
    transposed,
)
from reference import (
    FORMS,
    Shape,
    assert_accurate,
    assert_matches,
    dense_bias,
    mask_options,
    random_inputs,
    run,
)

from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.oracle import Inputs, Oracle
from torchkeel.testing.attention.workloads import MASKS, SCORES, alibi, causal, score_form


def variant(device, dtype, head_dim):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    name = f"{device}-{str(dtype).removeprefix('torch.')}-{head_dim}"
    return pytest.param(device, dtype, head_dim, marks=marks, id=name)


SOME_VARIANTS = [
    variant("cpu", torch.float32, 64),
    variant("cpu", torch.bfloat16, 128),
    variant("cpu", torch.float16, 64),
    variant("cuda", torch.bfloat16, 128),
    variant("cuda", torch.float16, 64),
]
ALL_VARIANTS = [
    *SOME_VARIANTS,
    variant("cpu", torch.float32, 128),
    variant("cpu", torch.bfloat16, 64),
    variant("cpu", torch.float16, 128),
    variant("cuda", torch.bfloat16, 64),
    variant("cuda", torch.float16, 128),
]

SHAPES = [
    Shape(1, 1),
    Shape(1, 200),
    Shape(131, 1),
    Shape(128, 256, batch=1),
    Shape(301, 67, heads=3, key_heads=1),
    # Long enough for the window to have empty, partial and full tiles.
    Shape(397, 531, batch=1),
]


def by_name(workload):
    return workload.name


@functools.lru_cache(maxsize=len(SHAPES))
def case(workload, shape, device, dtype):
    """Cached, since the three forms of a mask have the same answer."""
    inputs = random_inputs(shape, device, dtype)
    return inputs, Oracle(inputs, workload.score_mod, workload.mask_mod)


@pytest.mark.parametrize("workload", SCORES, ids=by_name)
@pytest.mark.parametrize(("device", "dtype", "head_dim"), SOME_VARIANTS)
def test_reference_score_modification_is_accurate(workload, device, dtype, head_dim):
    for shape in SHAPES:
        inputs = random_inputs(replace(shape, head_dim=head_dim), device, dtype)
        assert_accurate(inputs, workload.score_mod)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workload", MASKS, ids=by_name)
@pytest.mark.parametrize(("device", "dtype", "head_dim"), SOME_VARIANTS)
def test_reference_mask_is_accurate(workload, form, device, dtype, head_dim):
    for shape in SHAPES:
        inputs, oracle = case(workload, replace(shape, head_dim=head_dim), device, dtype)
        assert_matches(oracle, run(inputs, **mask_options(form, workload.mask_mod, inputs)))


@pytest.mark.parametrize("modified", [False, True], ids=["plain", "causal_alibi"])
@pytest.mark.parametrize(("device", "dtype", "head_dim"), ALL_VARIANTS)
def test_lengths_around_the_tile_sizes_are_accurate(modified, device, dtype, head_dim):
    score_mod, mask_mod = (alibi, causal) if modified else (None, None)
    lengths = [1, 2, 7, 63, 64, 65, 127, 128, 129, 255, 257]
    for queries, keys in [
        *zip(lengths, lengths, strict=True),
        *zip(lengths, lengths[::-1], strict=True),
    ]:
        inputs = random_inputs(Shape(queries, keys, batch=1, head_dim=head_dim), device, dtype)
        assert_accurate(inputs, score_mod, mask_mod=mask_mod)


@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(8, 8), (40, 24), (40, 64), (72, 120), (64, 128), (128, 32)]
)
def test_head_dimensions_that_are_multiples_of_eight_are_accurate(device, head_dim, value_dim):
    inputs = random_inputs(Shape(150, 203, head_dim=head_dim, value_dim=value_dim), device)
    assert_accurate(inputs, alibi, mask_mod=causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(1, 1), (3, 17), (33, 5), (100, 129), (300, 260)]
)
def test_odd_and_unequal_head_dimensions_are_accurate_on_the_cpu(dtype, head_dim, value_dim):
    inputs = random_inputs(Shape(70, 141, head_dim=head_dim, value_dim=value_dim), "cpu", dtype)
    assert_accurate(inputs, alibi, mask_mod=causal)


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 1), (10, 2), (14, 2), (8, 4)])
def test_grouped_heads_are_accurate(device, heads, key_heads):
    for queries, keys in (1, 140), (3, 3), (150, 135):
        inputs = random_inputs(Shape(queries, keys, heads=heads, key_heads=key_heads), device)
        assert_accurate(inputs, alibi, mask_mod=causal)
        assert_accurate(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 64)], ids=str
)
@pytest.mark.parametrize("name", ["plain", "window", "block_diagonal", "even_heads_causal"])
def test_persistent_blocks_take_several_work_items(name, dtype, head_dim):
    """Items of no, one and many tiles follow each other, so the barriers' phases fall every way."""
    mask_mod = None if name == "plain" else getattr(workloads, name)
    for shape in (
        Shape(650, 650, batch=3, heads=24),
        Shape(260, 900, batch=10, heads=15, key_heads=5),
        Shape(5, 9, batch=40, heads=20),
    ):
        inputs = random_inputs(replace(shape, head_dim=head_dim), "cuda", dtype)
        oracle = Oracle(inputs, mask_mod=mask_mod)
        assert_matches(oracle, run(inputs, mask_mod=mask_mod))
        if mask_mod is not None:
            options = mask_options("block_mask", mask_mod, inputs)
            assert_matches(oracle, run(inputs, **options), "with a block mask")


def test_rows_and_columns_of_many_tiles_are_accurate(device):
    lengths = [(3, 20_011), (20_011, 3)] + ([(4_301, 4_400)] if device == "cuda" else [])
    for queries, keys in lengths:
        inputs = random_inputs(Shape(queries, keys, batch=1, heads=1), device)
        for mask_mod in None, causal, workloads.dilated:
            assert_accurate(inputs, mask_mod=mask_mod)


@pytest.mark.parametrize(
    "layout", [heads_interleaved, transposed, misaligned_rows, rows_of_a_longer_cache, broadcast]
)
def test_any_strides_are_accurate(device, layout):
    inputs = Inputs(*map(layout, random_inputs(Shape(140, 170), device)[:4]))
    assert_accurate(inputs, alibi, mask_mod=causal)


def test_gradient_of_the_lse_is_accurate(device):
    for shape in Shape(1, 1), Shape(200, 150, heads=6, key_heads=2):
        inputs = random_inputs(shape, device, grad_lse=True)
        assert_accurate(inputs)
        assert_accurate(inputs, mask_mod=workloads.even_heads_causal)
        assert_accurate(inputs._replace(grad_output=0 * inputs.grad_output), workloads.decay)


@pytest.mark.parametrize("scale", [-0.1, 0.0, 1.0])
def test_any_scale_is_accurate(device, scale):
    inputs = random_inputs(Shape(200, 300), device)
    assert_accurate(inputs, scale=scale)
    assert_accurate(inputs, mask_mod=causal, scale=scale)
    assert_accurate(inputs, alibi, mask_mod=causal, scale=scale)


def test_soft_cap_has_a_slope_that_depends_on_the_score(device):
    def soft_cap(score, b, h, q, k):
        return 2 * torch.tanh(score / 2)

    assert_accurate(random_inputs(Shape(200, 300), device), soft_cap, mask_mod=causal)


@pytest.mark.parametrize("form", FORMS)
def test_fully_masked_row_gives_zeros_and_an_lse_of_minus_infinity(device, form):
    def some_rows(b, h, q, k):
        return (q % 3 != 0) & (k < q - 140)

    inputs = random_inputs(Shape(400, 300), device, grad_lse=True)
    results = run(inputs, **mask_options(form, some_rows, inputs))
    assert_matches(Oracle(inputs, mask_mod=some_rows), results)

    rows = torch.arange(400, device=device)
    masked = (rows % 3 == 0) | (rows <= 140)
    assert (results.lse[:, :, masked] == -math.inf).all()
    for zeros in results.output[:, :, masked], results.grad_query[:, :, masked]:
        assert (zeros == 0).all()
    for unseen in results.grad_key[:, :, 259:], results.grad_value[:, :, 259:]:
        assert (unseen == 0).all()


@pytest.mark.parametrize(
    "low", [-1e9, torch.finfo(torch.bfloat16).min, torch.finfo(torch.float32).min]
)
def test_row_with_a_huge_negative_bias_throughout_attends_evenly(device, low):
    inputs = random_inputs(Shape(200, 300), device)
    bias = torch.zeros(200, 300, device=device)
    bias[::3] = low
    bias[1::3, :150] = low
    score_mod = dense_bias(bias.expand(2, 2, -1, -1))

    # Scores are float32, in which such a bias absorbs them. In float64 it would not.
    oracle = Oracle(inputs, lambda *arguments: score_mod(*arguments).float())
    assert_matches(oracle, run(inputs, score_mod))


def test_huge_negative_bias_throughout_a_row_may_be_scaled(device):
    """If the last product is rounded in one pass and fused in the other, they differ by far."""
    inputs = random_inputs(Shape(200, 300), device)
    bias = torch.zeros(200, device=device)
    bias[::3], bias[1::3] = -1e12, torch.finfo(torch.float32).min

    def tempered(score, b, h, q, k):
        return (score + bias[q]).float() * 0.3

    assert_accurate(inputs, tempered)


def test_slope_may_be_nan_where_the_score_is_minus_infinity(device):
    def squared_with_bias(score, b, h, q, k):
        return -((score + bias[k]) ** 2)

    bias = torch.zeros(300, device=device)
    bias[::3] = -math.inf
    assert_accurate(random_inputs(Shape(200, 300), device), squared_with_bias)


def test_a_condition_in_a_score_mod_rounds_each_product(device):
    """Fused with the difference, one product would leave its rounding error where q == k."""

    def earlier(score, b, h, q, k):
        return torch.where(q * 0.1 - k * 0.1 >= 0, score, -30.0)

    assert_accurate(random_inputs(Shape(200, 300), device), earlier)


def test_finite_fill_value_is_not_a_mask(device):
    def filled(score, b, h, q, k):
        return torch.where(k < q - 150, score, -1e9)

    assert_accurate(random_inputs(Shape(300, 400), device), filled)


def test_modification_may_be_nan_where_masked(device):
    def root(score, b, h, q, k):
        return score * torch.sqrt((q - k) / 64)

    def root_in_score_form(score, b, h, q, k):
        return score_form(causal)(root(score, b, h, q, k), b, h, q, k)

    inputs = random_inputs(Shape(200, 300), device)
    assert_accurate(inputs, root, mask_mod=causal)
    assert_accurate(inputs, root_in_score_form)


def test_modification_may_be_nan_past_the_lengths(device):
    for queries, keys in (1, 1), (70, 200), (200, 70):
        lengths = torch.tensor([queries, keys], device=device)

        def fading(score, b, h, q, k, *, lengths=lengths):
            return score * (torch.log(lengths[0] - q) + torch.log(lengths[1] - k)) / 8

        assert_accurate(random_inputs(Shape(queries, keys), device), fading)
