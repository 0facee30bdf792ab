"""Hopper picks its tiles, and splits its work items, by the sizes of a call.

`sm90/plan_test.cpp` shows which choice each of these shapes gets on 132 multiprocessors.
"""

from dataclasses import replace

import pytest
import torch
from packed_reference import Packed
from reference import Shape, assert_accurate, random_inputs
from torch_settings import deterministic

from torchkeel import _native
from torchkeel.testing.attention.workloads import alibi, causal
from torchkeel.testing.footprint import peak_bytes

pytestmark = pytest.mark.gpu

TALL = Shape(750, 777, batch=2, heads=33)
SQUARE = Shape(250, 1000, batch=2, heads=33)
SHORT = Shape(49, 49, batch=70, heads=6)
SPLIT = Shape(1300, 300, batch=2, heads=7, key_heads=1)


@pytest.mark.parametrize("mask_mod", [None, causal], ids=["plain", "causal"])
@pytest.mark.parametrize("head_dim", [64, 72, 96, 128])
def test_each_tiling_is_accurate_and_only_the_first_compiles(head_dim, mask_mod):
    compiled = []
    for shape in SHORT, SQUARE, TALL, SPLIT:
        assert_accurate(random_inputs(replace(shape, head_dim=head_dim), "cuda"), mask_mod=mask_mod)
        compiled.append(sum(_native.jit_statistics()))
    assert len(set(compiled)) == 1


def test_square_tiles_of_narrow_heads_take_tables():
    assert_accurate(random_inputs(replace(SQUARE, head_dim=64), "cuda"), alibi, mask_mod=causal)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("head_dim", "value_dim"), [(40, 64), (192, 128), (256, 256), (512, 200)])
def test_split_items_add_up(head_dim, value_dim):
    inputs = random_inputs(replace(SPLIT, head_dim=head_dim, value_dim=value_dim), "cuda")
    with deterministic():
        results = [assert_accurate(inputs, mask_mod=causal) for _ in range(2)]
    assert torch.equal(results[0].grad_key, results[1].grad_key)


def test_split_items_add_up_in_periodic_tiles():
    inputs = random_inputs(replace(SPLIT, keys=600), "cuda")
    assert_accurate(inputs, mask_mod=lambda b, h, q, k: (q - k) % 4 == 0)


@pytest.mark.sanitizer
def test_split_items_add_up_in_packed_sequences():
    packed = Packed("cuda", [900, 70], [333, 150], slots=[400, 150], spare=30, heads=(8, 1))
    packed.assert_accurate(window_size=(-1, 0))


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_blocks_share_the_tiles_of_many_short_sequences(dtype):
    lengths = [1, 2, 0, 3] * 40 + [135, 1, 140] + [0] * 9
    Packed("cuda", lengths, dtype=dtype, heads=(2, 1)).assert_accurate(window_size=(-1, 0))


def test_empty_sequences_take_no_sums_of_the_query_gradient():
    def peak(empty):
        packed = Packed("cuda", [150] * 4 + [0] * empty, heads=(8, 8), dims=(128, 128))
        tensors = packed.tensors()
        return peak_bytes(lambda: packed.differentiate(tensors), "cuda")

    assert peak(600) - peak(0) < 600 * 8 * 1024  # A strip of sums would take 8 KiB a head.
