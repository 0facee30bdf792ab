"""Layouts are plain arithmetic, so these need no processes."""

import pickle

import pytest
import torch
from copies import through_pickle
from hypothesis import given, settings
from hypothesis import strategies as st

from torchkeel.attention import BlockMask, create_block_mask, mods
from torchkeel.distributed import SequenceLayout, context_parallel_attention, set_rank_checks

LENGTH = 32768
OFFSETS = torch.tensor([0, 900, 1000, 14000, 15000, 29000])
MASKS = {
    "causal": mods.causal(),
    "window": mods.sliding_window(2000) | mods.sinks(4),
    "prefix": mods.prefix_lm(9000),
    "documents": mods.packed_documents(OFFSETS, LENGTH, within=mods.causal()),
    # Dealing blocks in turn, or to and fro, would give all of its long rows to one rank.
    "global rows": lambda b, h, q, k: ((q // 128) % 16 == 0) | ((q - k).abs() < 128),
}


@pytest.mark.parametrize("name", MASKS)
def test_balanced_layout_evens_out_the_work_of_the_usual_masks(name):
    mask = create_block_mask(MASKS[name], None, None, LENGTH, LENGTH, "cpu")
    layout = SequenceLayout.balanced(mask, LENGTH, 8)
    work = layout.work(mask)
    assert sum(work) == mask.states.count_nonzero()
    assert max(work) <= 1.01 * sum(work) / 8
    assert layout.lengths == (LENGTH // 8,) * 8
    assert layout == SequenceLayout.balanced(MASKS[name], LENGTH, 8, device="cpu")


def test_contiguous_causal_layout_gives_the_last_rank_nearly_twice_its_share():
    mask = create_block_mask(mods.causal(), None, None, LENGTH, LENGTH, "cpu")
    work = SequenceLayout.contiguous(LENGTH, 8).work(mask)
    assert work == sorted(work)
    assert work[-1] / (sum(work) / 8) == pytest.approx(15 / 8, abs=0.01)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=40), st.integers(1, 9))
def test_ranks_differ_by_at_most_one_block_and_one_row_of_work(costs, ranks):
    indices = torch.arange(40).expand(len(costs), -1)
    mask = BlockMask.from_kv_blocks(torch.tensor(costs), indices, BLOCK_SIZE=4)
    layout = SequenceLayout.balanced(mask, 4 * len(costs), ranks, 4)
    work = layout.work(mask)
    assert max(work) - min(work) <= max(costs)
    assert max(layout.lengths) - min(layout.lengths) <= 4


def test_survey_covers_every_sequence_and_head():
    def mask(b, h, q, k):
        return torch.where((b == 1) & (h == 2), (q // 8) % 2 == 0, q == k)

    layout = SequenceLayout.balanced(mask, 64, 2, 8, batch=2, heads=3, device="cpu")
    first, second = layout.work(create_block_mask(mask, 2, 3, 64, 64, "cpu", 8))
    assert first == second


@pytest.mark.parametrize("length", [0, 1, 5, 9, 12])
def test_contiguous_layout_cuts_as_torch_chunk_does(length):
    layout = SequenceLayout.contiguous(length, 4)
    chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(4)]
    assert [layout.positions(rank).tolist() for rank in range(4)] == (chunks + [[]] * 3)[:4]


def test_positions_follow_the_owners_and_survive_pickling():
    layout = SequenceLayout([1, 0, 0, 1], 7, 3, block_size=2)
    layout.positions(0).zero_()
    copy = through_pickle(layout)
    assert (copy, hash(copy), copy.lengths) == (layout, hash(layout), (4, 3, 0))
    assert [layout.positions(rank).tolist() for rank in range(3)] == [[2, 3, 4, 5], [0, 1, 6], []]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SequenceLayout([0], 200, 2), ValueError, "need 2 owners, got 1"),
        (lambda: SequenceLayout([2], 9, 2), ValueError, "owner must be below 2, got 2"),
        (lambda: SequenceLayout([-1], 9, 2), ValueError, "must not be negative, got -1"),
        (lambda: SequenceLayout.contiguous(9, 0), ValueError, "ranks must be positive"),
        (lambda: SequenceLayout.contiguous(9.0, 2), TypeError, "length must be an int"),
        (lambda: SequenceLayout.contiguous(2**31, 2), ValueError, r"below 2\*\*31"),
        (lambda: SequenceLayout.contiguous(9, 2).positions(2), IndexError, "below 2, got 2"),
        (lambda: SequenceLayout.balanced("causal", 9, 2), TypeError, "must be a BlockMask"),
        (lambda: set_rank_checks("no"), TypeError, "must be a bool"),
        (lambda: context_parallel_attention(0, 0, 0), RuntimeError, "init_process_group first"),
    ],
)
def test_wrong_argument_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_mask_must_fit_the_layout():
    mask = create_block_mask(mods.causal(), None, None, 256, 256, "cpu")
    for length, block_size in [(255, 128), (256, 64)]:
        with pytest.raises(ValueError, match="got 256 in blocks of 128"):
            SequenceLayout.balanced(mask, length, 2, block_size)


def test_a_layout_that_version_0_1_0_pickled_opens():
    layout = SequenceLayout.contiguous(256, 2)
    stored = pickle.dumps(layout, protocol=0).replace(b"attention._parallel.", b"distributed._")
    assert b"torchkeel.distributed._layout" in stored
    assert pickle.loads(stored) == layout
