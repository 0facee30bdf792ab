"""Modifications that read captured tensors give the right results."""

import math

import pytest
import torch
from layouts import surrounded
from reference import (
    FORMS,
    Shape,
    assert_accurate,
    assert_matches,
    dense_bias,
    document_ids,
    mask_options,
    random_inputs,
    run,
)

from torchkeel.testing.attention.oracle import Oracle
from torchkeel.testing.attention.workloads import causal_documents


def normal(*size, device):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size))).to(device)


@pytest.mark.parametrize("form", FORMS)
def test_packed_documents_are_accurate(device, form):
    for length in 1, 130, 520:
        inputs = random_inputs(Shape(length, length, heads=1), device)
        mask_mod = causal_documents(surrounded(document_ids(2, length, device), poison=0))
        results = run(inputs, **mask_options(form, mask_mod, inputs))
        assert_matches(Oracle(inputs, mask_mod=mask_mod), results)


def test_document_ids_need_not_be_sorted(device):
    ids = document_ids(2, 520, device) * 7 % 3 - 1
    assert_accurate(random_inputs(Shape(520, 520, heads=1), device), mask_mod=causal_documents(ids))


def test_slope_for_each_head_with_documents_is_accurate(device):
    slopes = surrounded(torch.exp2(-torch.arange(1.0, 7.0, device=device)))
    assert_accurate(
        random_inputs(Shape(270, 270, heads=6, key_heads=2, head_dim=64), device),
        lambda score, b, h, q, k: score - slopes[h] * (q - k),
        mask_mod=causal_documents(document_ids(2, 270, device)),
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_dense_biases_and_masks_may_have_any_layout(device, dtype):
    """Hopper reads two keys at once where rows are contiguous and aligned."""
    inputs = random_inputs(Shape(70, 262, batch=1, heads=70, head_dim=64), device)
    even, odd = (normal(2, 70, width, device=device).to(dtype) for width in (526, 527))
    views = [lambda x: x[..., :262], lambda x: x[..., 1:263], lambda x: x[..., :524:2]]
    for whole, view in [*((even, view) for view in views), (odd, views[0])]:
        bias, kept = view(whole), view(whole > -1)[1]
        assert_accurate(
            inputs,
            lambda score, b, h, q, k: score + bias[h % 2, q, k],  # noqa: B023
            mask_mod=lambda b, h, q, k: kept[q, k],  # noqa: B023
        )


def test_dense_bias_may_hold_minus_infinity(device):
    for queries, keys in (1, 1), (131, 300), (300, 131):
        bias = normal(2, 2, queries, keys, device=device)
        bias[bias < -0.5] = -math.inf
        bias[0, 0, 1::5] = -math.inf
        bias[0, 1, :, :128] = -math.inf  # The running maximum is still -inf after a whole tile.
        bias[1, 0, :, 128:] = -math.inf
        assert_accurate(random_inputs(Shape(queries, keys), device), dense_bias(bias))


def test_captures_may_have_any_strides(device):
    inputs = random_inputs(Shape(131, 150), device)
    for bias in (
        normal(150, 131, 2, 2, device=device).permute(3, 2, 1, 0),
        normal(2, 2, 262, 451, device=device)[:, :, ::2, 1::3],
        normal(2, 1, 1, 150, device=device).expand(2, 2, 131, 150),
        surrounded(normal(131, 150, device=device)).expand(2, 2, 131, 150),
    ):
        assert_accurate(inputs, dense_bias(bias))


def test_captures_may_have_any_dtype(device):
    tables = []
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for seed, dtype in enumerate([*floats, *integers, torch.bool]):
        generator = torch.Generator().manual_seed(seed)
        if dtype.is_floating_point or dtype == torch.bool:
            table, unit = torch.randint(-64, 64, (200,), generator=generator).relu() / 64, 1.0
        else:
            limits = torch.iinfo(dtype)
            table = torch.randint(limits.min, limits.max, (200,), generator=generator)
            unit = float(limits.max)
        tables.append((table.to(device, dtype), unit))

    def every_table(score, b, h, q, k):
        for table, unit in tables:
            score = score + table[k].to(torch.float32) / unit
        return score

    assert_accurate(random_inputs(Shape(70, 200), device), every_table)


def test_nested_and_chained_indexing_read_the_same_elements(device):
    ids = document_ids(1, 300, device)[0]
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0)).to(device)
    table = normal(int(ids.max()) + 1, 200, device=device)
    gain = torch.tensor(0.5, device=device)

    def chained(score, b, h, q, k):
        return score * gain + table[ids[q]][order[k]]

    def at_once(score, b, h, q, k):
        return score * gain + table[ids[q], order[k]]

    inputs = random_inputs(Shape(300, 200), device)
    assert_matches(Oracle(inputs, at_once), run(inputs, chained))


def test_table_of_relative_positions_is_accurate(device):
    for queries, keys in (1, 1), (300, 140), (140, 300):
        table = surrounded(normal(2, queries + keys - 1, device=device))

        def relative(score, b, h, q, k, *, table=table):
            return score + table[h, q - k]  # Negative distances count from the end.

        assert_accurate(random_inputs(Shape(queries, keys), device), relative)


def test_negative_index_counts_from_the_end_of_a_bias(device):
    table = surrounded(normal(3, 170, device=device))
    far = torch.tensor([0, 7, -7, 169, -170], device=device)

    def score_mod(score, b, h, q, k):
        return score + table[3 * h - 2 * b - 1, q - k] + table[q % 6 - 3, far[(q + k) % 5]]

    assert_accurate(random_inputs(Shape(150, 170), device), score_mod)


@pytest.mark.parametrize("form", FORMS)
def test_document_ids_may_end_where_the_padding_starts(device, form):
    ids = surrounded(document_ids(1, 200, device), poison=-1)
    inputs = random_inputs(Shape(400, 400, batch=1, heads=1), device)

    def unpadded(ids):
        return lambda b, h, q, k: causal_documents(ids)(b, h, q, k) & (q < 200)

    results = run(inputs, **mask_options(form, unpadded(ids), inputs))
    assert_matches(Oracle(inputs, mask_mod=unpadded(ids.repeat(1, 2))), results)
