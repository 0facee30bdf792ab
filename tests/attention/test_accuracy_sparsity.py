"""Block masks of any size are obeyed, and empty tiles are never visited."""

import math

import pytest
import torch
from reference import (
    FORMS,
    Shape,
    assert_matches,
    document_ids,
    mask_options,
    random_inputs,
    run,
)

from torchkeel.attention import BlockMask
from torchkeel.testing.attention.oracle import Oracle
from torchkeel.testing.attention.workloads import (
    causal,
    causal_documents,
    checkerboard,
    even_heads_causal,
    window,
)

EMPTY, PARTIAL, FULL = range(3)


@pytest.mark.parametrize("block_size", [16, 64, 256, (64, 256), (100, 37), 1024], ids=str)
def test_several_block_sizes_are_obeyed(device, block_size):
    inputs = random_inputs(Shape(300, 430, heads=1), device)
    for mask_mod in causal, causal_documents(document_ids(2, 430, device)):
        results = run(inputs, **mask_options("block_mask", mask_mod, inputs, block_size))
        assert_matches(Oracle(inputs, mask_mod=mask_mod), results)


def shuffled_lists(chosen, generator):
    """The count and the indices of the chosen blocks of each row, in no order."""
    rank = torch.rand(chosen.shape, generator=generator) + ~chosen
    return chosen.sum(-1).int(), rank.argsort(-1).int()


@pytest.mark.parametrize("block_size", [(128, 128), (32, 64), (200, 50)], ids=str)
@pytest.mark.parametrize("leading", [(2, 2), (1, 2), (2, 1)], ids=str)
def test_block_lists_override_the_mask(device, block_size, leading):
    """Unlisted blocks keep nothing and full ones everything, though not past the lengths."""
    queries, keys = 270, 390
    rows, columns = block_size
    generator = torch.Generator().manual_seed(rows)
    grid = (*leading, math.ceil(queries / rows), math.ceil(keys / columns))
    states = torch.randint(3, grid, generator=generator)
    states[0, 0, -1, -1] = FULL
    lists = [x for state in (PARTIAL, FULL) for x in shuffled_lists(states == state, generator)]
    block_mask = BlockMask.from_kv_blocks(
        *(x.to(device) for x in lists),
        BLOCK_SIZE=block_size,
        mask_mod=checkerboard,
        seq_lengths=(queries, keys),
    )
    states = states.to(device).expand(2, 2, -1, -1)

    def listed(b, h, q, k):
        state = states[b, h, q // rows, k // columns]
        return (state == FULL) | ((state == PARTIAL) & checkerboard(b, h, q, k))

    inputs = random_inputs(Shape(queries, keys), device)
    assert_matches(Oracle(inputs, mask_mod=listed), run(inputs, block_mask=block_mask))


# A visited tile lets NaN through even where it is masked, since 0 * NaN is NaN.


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("mask_mod", "first_unseen"), [(causal, 256), (window, 512)])
def test_key_tiles_out_of_reach_are_skipped(device, form, mask_mod, first_unseen):
    inputs = random_inputs(Shape(256, 900, batch=1), device)
    oracle = Oracle(inputs, mask_mod=mask_mod)
    inputs.key[:, :, first_unseen:] = inputs.value[:, :, first_unseen:] = math.nan
    assert_matches(oracle, run(inputs, **mask_options(form, mask_mod, inputs)))


@pytest.mark.parametrize("form", FORMS)
def test_masked_heads_are_skipped(device, form):
    inputs = random_inputs(Shape(200, 200, batch=1, heads=4), device)
    oracle = Oracle(inputs, mask_mod=even_heads_causal)
    for tensor in inputs[:3]:
        tensor[:, 1::2] = math.nan
    assert_matches(oracle, run(inputs, **mask_options(form, even_heads_causal, inputs)))


def test_tiles_of_other_documents_are_skipped_in_score_form(device):
    query_ids = torch.ones(200, dtype=torch.int64, device=device)
    key_ids = torch.tensor([0, 1, 2, 1], device=device).repeat_interleave(256)[:900]

    def mask_mod(b, h, q, k):
        return query_ids[q] == key_ids[k]

    inputs = random_inputs(Shape(200, 900, batch=1), device)
    oracle = Oracle(inputs, mask_mod=mask_mod)
    inputs.key[:, :, key_ids != 1] = inputs.value[:, :, key_ids != 1] = math.nan
    assert_matches(oracle, run(inputs, **mask_options("score_form", mask_mod, inputs)))
