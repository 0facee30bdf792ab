"""Widths, heads, sources of keys and programs in seeded combinations that no other test names."""

import contextlib
import random

import pytest
import torch
from packed_reference import Packed, Paged
from reference import Shape, assert_accurate, random_inputs
from torch_settings import deterministic

from torchkeel.testing.attention import workloads

HEADS = [(1, 1), (2, 2), (4, 2), (3, 1), (12, 2), (8, 1), (16, 1)]
LENGTHS = [0, 1, 2, 8, 9, 16, 17, 63, 64, 100, 128, 129, 257, 300]
WINDOWS = [(-1, -1), (-1, 0), (0, 0), (70, 0), (5, 140), (20, -1)]
SCORES = [None, None, workloads.alibi, workloads.doubled, lambda s, b, h, q, k: 5 * (s / 5).tanh()]
MASKS = [None, None, workloads.strided, workloads.even_heads_causal, workloads.block_diagonal]


def check_random_call(device, seed):
    dice = random.Random(seed)

    def dimension():
        return dice.choice([8 * dice.randint(1, 16), dice.randint(1, 256), dice.randint(1, 512)])

    dims = (dimension(),) * 2 if dice.random() < 0.5 else (dimension(), dimension())
    dtype = dice.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    heads, window = dice.choice(HEADS), dice.choice(WINDOWS)
    program = {"score_mod": dice.choice(SCORES), "mask_mod": dice.choice(MASKS)}
    queries, keys = ([*dice.choices(LENGTHS, k=3), dice.randint(20, 300)] for _ in range(2))
    slots = dice.choice([None, [length + dice.choice([0, 3, 130]) for length in keys]])
    packed = Packed(device, queries, keys, slots=slots, dtype=dtype, dims=dims, heads=heads)

    with dice.choice([deterministic, contextlib.nullcontext, contextlib.nullcontext])():
        if seed % 3 == 0:
            shape = Shape(queries[-1], keys[-1], 2, *heads, *dims)
            assert_accurate(random_inputs(shape, device, dtype, grad_lse=True), **program)
        elif seed % 3 == 1:
            packed.assert_accurate(window_size=window, **program)
        else:
            paged = Paged(packed, dice.choice([1, 5, 8, 24, 32, 128, 384]))
            paged.assert_accurate(window_size=window, **program)


@pytest.mark.parametrize("seed", range(9))
def test_a_random_call_is_accurate(device, seed):
    check_random_call(device, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(9, 60))
def test_more_random_calls_are_accurate_on_the_gpu(seed):
    check_random_call("cuda", seed)
