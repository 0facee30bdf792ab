"""Offsets past 2^31 elements do not wrap."""

import pytest
import torch
from layouts import spread
from reference import Shape, assert_accurate, assert_matches, dense_bias, random_inputs, run

from torchkeel.testing.attention.oracle import Inputs, Oracle
from torchkeel.testing.attention.workloads import alibi, causal

pytestmark = pytest.mark.usefixtures("return_gpu_memory")


def test_strides_may_reach_past_two_to_the_31(device):
    inputs = random_inputs(Shape(150, 150, batch=3, heads=3), device, torch.bfloat16)
    oracle = Oracle(inputs, alibi, causal)
    for dim in range(3):
        results = run(Inputs(*spread(inputs[:4], dim)), alibi, mask_mod=causal)
        assert_matches(oracle, results, f"spread along dimension {dim}")


def test_bias_may_reach_past_two_to_the_31(device):
    inputs = random_inputs(Shape(150, 140, batch=3, heads=3), device)
    bias = torch.randn(3, 3, 150, 140, generator=torch.Generator().manual_seed(0))
    for dim in range(4):
        assert_accurate(inputs, dense_bias(*spread([bias.to(device, torch.bfloat16)], dim)))


@pytest.mark.gpu
def test_contiguous_tensors_may_have_more_than_two_to_the_31_elements():
    # One after the other, in one test: each takes about 25 GB.
    for queries, keys in (8192, 128), (128, 8192):
        check_first_and_last_head(65, 32, queries, keys)
        torch.cuda.empty_cache()


def check_first_and_last_head(batch, heads, queries, keys):
    generator = torch.Generator("cuda").manual_seed(0)
    tensors = [
        torch.randn(batch, heads, n, 128, generator=generator, device="cuda", dtype=torch.bfloat16)
        for n in (queries, keys, keys, queries)
    ]
    assert max(tensor.numel() for tensor in tensors) > 2**31
    results = run(Inputs(*tensors), poison=False)
    for b, h in (0, 0), (batch - 1, heads - 1):
        at = (slice(b, b + 1), slice(h, h + 1))
        oracle = Oracle(Inputs(*(tensor[at] for tensor in tensors)))
        assert_matches(oracle, results._make(x[at] for x in results), f"at batch {b}, head {h}")
