"""float32 has kernels of its own on the GPU, and they are held to float32's tolerances.

The tests start with the fewest moving parts, so the first that fails is the one to look into.
"""

import math

import autograd_reference
import pytest
import torch
from layouts import broadcast, heads_interleaved, misaligned_rows, spread, surrounded, transposed
from operator_rules import assert_repeats_exactly
from reference import (
    Shape,
    assert_accurate,
    assert_matches,
    dense_bias,
    document_ids,
    mask_options,
    random_inputs,
    run,
)
from torch_settings import deterministic

from torchkeel.attention import AuxRequest, create_block_mask, flex_attention
from torchkeel.testing.attention.oracle import Inputs, Oracle
from torchkeel.testing.attention.workloads import alibi, causal, causal_documents


def inputs_on(device, queries, keys, head_dim=32, value_dim=None, heads=2, key_heads=1, batch=2):
    shape = Shape(queries, keys, batch, heads, key_heads, head_dim, value_dim)
    return random_inputs(shape, device, torch.float32, grad_lse=True)


def test_one_key_gives_its_dot_product_and_its_value(device):
    """Small integers are exact. The LSE shows the first product, and the output the second."""
    query, key, value = (x.mul(3).round() for x in inputs_on(device, 64, 1)[:3])
    output, lse = flex_attention(query, key, value, scale=1, enable_gqa=True, return_lse=True)
    torch.testing.assert_close(lse, (query * key).sum(-1), rtol=0, atol=0)
    torch.testing.assert_close(output, value.expand_as(output), rtol=0, atol=0)


def test_lengths_around_the_tile_sizes_are_accurate(device):
    lengths = [32, 64, 1, 2, 15, 17, 33, 63, 65, 129]
    for queries, keys in zip(lengths * 2, lengths + lengths[::-1], strict=True):
        assert_accurate(inputs_on(device, queries, keys, batch=1))


@pytest.mark.parametrize(
    "dims",
    [
        [(1, 1), (3, 17), (32, 5)],
        [(64, 64), (33, 40)],
        [(80, 96)],
        [(128, 128), (100, 7)],
        [(192, 128), (20, 129)],
        [(256, 256), (255, 1)],
    ],
    ids=lambda dims: f"width_{max(map(max, dims))}",
)
def test_head_dimensions_from_1_to_256_are_accurate(device, dims):
    for head_dim, value_dim in dims:
        inputs = inputs_on(device, 150, 141, head_dim, value_dim, batch=1)
        assert_accurate(inputs, alibi, mask_mod=causal)


def test_grouped_heads_are_accurate(device):
    for heads, key_heads in (3, 3), (3, 1), (10, 2):
        inputs = inputs_on(device, 70, 45, heads=heads, key_heads=key_heads)
        assert_accurate(inputs, alibi, mask_mod=causal)


def test_rows_and_columns_of_many_tiles_are_accurate(device):
    for queries, keys in (3, 20_011), (5_003, 3):
        inputs = inputs_on(device, queries, keys, heads=1, batch=1)
        assert_accurate(inputs)
        assert_accurate(inputs, alibi, mask_mod=causal)


def test_any_scale_is_accurate(device):
    inputs = inputs_on(device, 70, 100)
    for scale in -0.1, 0.0, 1.0, 30.0:
        assert_matches(Oracle(inputs, scale=scale), run(inputs, scale=scale), f"scale {scale}")


def test_any_strides_are_accurate(device):
    inputs = inputs_on(device, 70, 45, head_dim=20, value_dim=28, heads=4, key_heads=2)
    for layout in heads_interleaved, transposed, misaligned_rows, surrounded, broadcast:
        laid_out = Inputs(*map(layout, inputs[:4]), transposed(inputs.grad_lse))
        assert_matches(Oracle(laid_out), run(laid_out), layout.__name__)


@pytest.mark.usefixtures("return_gpu_memory")
def test_strides_may_reach_past_two_to_the_31(device):
    inputs = inputs_on(device, 32, 32, heads=3, key_heads=3, batch=3)._replace(grad_lse=None)
    for dim in range(4):
        results = run(Inputs(*spread(inputs[:4], dim)), poison=False)
        assert_matches(Oracle(inputs), results, f"spread along dimension {dim}")


def test_empty_tensors_give_zeros(device):
    for size in {"queries": 0}, {"keys": 0}, {"batch": 0}, {"heads": 0}:
        results = run(inputs_on(device, **{"queries": 5, "keys": 7, **size}))
        assert results.lse.isneginf().all(), size
        for name, result in results._asdict().items():
            assert name == "lse" or (result == 0).all(), (size, name)


def test_an_infinite_value_stays_infinite(device):
    query, key, value, *_ = inputs_on(device, 5, 40, heads=1)
    value[:, :, 3, 0] = -math.inf
    output = flex_attention(query, key, value)
    assert output[..., 0].isneginf().all()
    assert output[..., 1:].isfinite().all()


@pytest.mark.parametrize(
    ("form", "block_size"), [("score_form", 0), ("block_mask", 128), ("block_mask", 24)]
)
def test_packed_documents_with_fully_masked_rows_are_accurate(device, form, block_size):
    in_document = causal_documents(document_ids(2, 400, device))

    def mask_mod(b, h, q, k):
        return in_document(b, h, q, k) & (q % 50 != 7)

    inputs = inputs_on(device, 400, 330)
    results = run(inputs, **mask_options(form, mask_mod, inputs, block_size))
    assert_matches(Oracle(inputs, mask_mod=mask_mod), results)
    assert (results.output[:, :, 7::50] == 0).all()
    assert (results.grad_query[:, :, 7::50] == 0).all()


def test_empty_tiles_are_not_read(device):
    inputs = inputs_on(device, 128, 300, batch=1)
    oracle = Oracle(inputs, mask_mod=causal)
    inputs.key[:, :, 128:], inputs.value[:, :, 128:] = math.nan, math.nan
    block_mask = create_block_mask(causal, 1, 1, 128, 300, device)
    assert_matches(oracle, run(inputs, block_mask=block_mask))


def test_modification_may_be_nan_where_masked_and_have_any_slope(device):
    def capped(score, b, h, q, k):
        return 2 * torch.tanh(score / 2) * torch.sqrt((q - k) / 64) + torch.log(100 - q)

    assert_accurate(inputs_on(device, 100, 130), capped, mask_mod=causal)


def test_row_with_a_huge_negative_bias_throughout_attends_evenly(device):
    inputs = inputs_on(device, 70, 100)
    for low in -1e9, torch.finfo(torch.float32).min, -math.inf:
        bias = torch.zeros(70, 100, device=device)
        bias[::3], bias[1::3, :50] = low, low
        score_mod = dense_bias(bias.expand(2, 2, -1, -1))
        oracle = Oracle(inputs, lambda *arguments, mod=score_mod: mod(*arguments).float())
        assert_matches(oracle, run(inputs, score_mod), f"bias {low}")


def test_max_scores_are_each_rows_greatest(device):
    query, key, value, *_ = inputs_on(device, 70, 100, key_heads=2)
    _, aux = flex_attention(query, key, value, scale=-0.5, return_aux=AuxRequest(max_scores=True))
    wanted = (query.double() @ key.double().mT * -0.5).amax(-1).float()
    torch.testing.assert_close(aux.max_scores, wanted)


@pytest.mark.parametrize("head_dim", [32, 160])
def test_dropout_matches_the_rebuilt_mask(device, head_dim):
    inputs = inputs_on(device, 70, 85, head_dim)
    autograd_reference.check_dropout(0.3, autograd_reference.fused(dropout_p=0.3), inputs)


@pytest.mark.parametrize("head_dim", [32, 160])
def test_gradients_of_captures_along_each_axis_are_accurate(device, head_dim):
    """The parameters are numbered from 0 in a failure's message."""

    def learned(gain, by_query, by_key, by_distance, by_pair):
        return lambda s, b, h, q, k: (
            gain[h] * s + by_query[b, q] + by_key[k] + by_distance[q - k + 84] + by_pair[q, k]
        )

    generator = torch.Generator().manual_seed(1)
    shapes = (2,), (2, 70), (85,), (154,), (70, 85)
    parameters = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    autograd_reference.check(inputs_on(device, 70, 85, head_dim), learned, parameters, causal)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_many_blocks_give_the_same_bits_every_time(head_dim):
    inputs = inputs_on("cuda", 777, 900, head_dim, heads=12, key_heads=6, batch=4)
    first = assert_accurate(inputs, alibi, mask_mod=causal)

    def again():
        return run(inputs, alibi, mask_mod=causal, poison=False)._asdict()

    with deterministic():
        assert_repeats_exactly(first._asdict(), again, repeats=1000)
