"""Random modifications give torch's values and derivatives, and never lose a kept pair."""

import math

import pytest
import torch
from random_programs import BATCH, HEADS, LENGTH, random_function
from reference import Shape, assert_matches, default_dtype, indices, random_inputs, run

from torchkeel.attention import create_block_mask, create_mask, explain, flex_attention
from torchkeel.testing.attention.oracle import Oracle
from torchkeel.testing.attention.workloads import score_form

QUERIES, KEYS = LENGTH - 11, LENGTH
GROUPS = range(4)


def seeds(group, device, on_cpu):
    """A GPU compiles each program, so it gets few."""
    return range(1000 * group, 1000 * group + (on_cpu if device == "cpu" else 2))


def any_in_blocks(dense, size):
    return torch.max_pool2d(dense.float(), size, ceil_mode=True).bool()


@pytest.mark.parametrize("group", GROUPS)
def test_masks_equal_torchs_and_analysis_never_drops_a_kept_pair(device, group):
    query, key = (torch.empty(BATCH, HEADS, length, 8) for length in (QUERIES, KEYS))
    sizes = BATCH, HEADS, QUERIES, KEYS
    for seed in seeds(group, device, on_cpu=25):
        mask_mod = random_function("B", seed, device)
        on_cpu = random_function("B", seed, "cpu")
        kept = on_cpu(*indices(sizes))
        assert torch.equal(create_mask(mask_mod, *sizes, device).cpu(), kept), mask_mod.source

        block = [(16, 16), (5, 32), (64, 7)][seed % 3]
        states = create_block_mask(mask_mod, *sizes, device, block).states.cpu()
        assert torch.equal(states != 0, any_in_blocks(kept, block)), mask_mod.source
        assert not any_in_blocks(~kept, block)[states == 2].any(), mask_mod.source

        tiles = explain(query, key, key, score_form(on_cpu)).tiles.expand(BATCH, HEADS, -1, -1)
        assert not any_in_blocks(kept, 64)[tiles == 0].any(), mask_mod.source
        assert not any_in_blocks(~kept, 64)[tiles == 2].any(), mask_mod.source


@pytest.mark.parametrize("group", GROUPS)
def test_scores_have_torchs_values_and_derivatives(device, group):
    """With one key kept for each query, a row's LSE is its modified score."""
    dtype = default_dtype(device)
    b, h, q = indices((BATCH, HEADS, QUERIES))
    for seed in seeds(group, device, on_cpu=30):
        score_mod, generator = (
            random_function("F", seed, device),
            torch.Generator().manual_seed(seed),
        )
        k = torch.randint(KEYS, q.shape, generator=generator)
        scores = torch.randn(q.shape, generator=generator).to(dtype).double().requires_grad_()
        wanted = random_function("F", seed, "cpu")(scores, b, h, q, k) + 0 * scores
        (wanted_slopes,) = torch.autograd.grad(wanted.sum(), scores)

        query = torch.nn.functional.pad(scores.detach()[..., None], (0, 63)).to(device, dtype)
        key, chosen = torch.ones(BATCH, HEADS, KEYS, 64, dtype=dtype, device=device), k.to(device)
        _, actual = flex_attention(
            *(query.requires_grad_(), key, key, score_mod),
            mask_mod=lambda b, h, q, k, chosen=chosen: k == chosen[b, h, q],
            scale=1,
            return_lse=True,
        )
        slopes = torch.autograd.grad(actual.sum(), query)[0][..., 0]
        # Some tens of float32 operations, on values that may cancel; the slope is then rounded.
        for ours, theirs, rounding in [(actual, wanted, 0), (slopes, wanted_slopes, 2)]:
            tolerance = 256 * torch.finfo(torch.float32).eps + rounding * torch.finfo(dtype).eps
            error = (ours.detach().cpu() - theirs).abs() / theirs.abs().clamp(min=1)
            assert error.max() <= tolerance, score_mod.source


@pytest.mark.parametrize("group", GROUPS)
def test_attention_under_a_random_mask_in_the_score_is_accurate(device, group):
    inputs = random_inputs(Shape(QUERIES, KEYS, BATCH, HEADS, head_dim=16), device)
    for seed in seeds(group, device, on_cpu=4):
        modify, keep = (random_function(kind, seed + 500, device) for kind in "FB")

        def score_mod(score, *at, modify=modify, keep=keep):
            return torch.where(keep(*at), score + modify(score, *at).tanh(), -math.inf)

        note = f"{modify.source}, {keep.source}"
        assert_matches(Oracle(inputs, score_mod), run(inputs, score_mod), note)
