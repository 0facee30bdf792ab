"""`explain` shows which tiles a call computes, and draws its mask."""

import math

import pytest
import torch
from PIL import Image
from reference import default_dtype

from torchkeel.attention import AuxRequest, BlockMask, create_block_mask, create_mask, explain, mods
from torchkeel.testing.attention.workloads import (
    causal,
    checkerboard,
    even_heads_causal,
    score_form,
)


def explained(queries, keys=None, device="cpu", batch=1, heads=1, **options):
    query, key = (
        torch.empty(batch, heads, length, 8, device=device, dtype=default_dtype(device))
        for length in (queries, queries if keys is None else keys)
    )
    return explain(query, key, key, **options)


def test_each_form_of_a_mask_keeps_the_same_tiles(device):
    tile = 64 if device == "cpu" else 128
    ids = torch.arange(4 * tile, device=device) // (2 * tile)
    mask_mod = mods.documents(ids) & causal
    block_mask = create_block_mask(mask_mod, None, None, 4 * tile, 4 * tile, device)
    forms = {"mask_mod": mask_mod, "score_mod": score_form(mask_mod), "block_mask": block_mask}
    for name, form in forms.items():
        explanation = explained(4 * tile, device=device, batch=3, **{name: form})
        parts = 2 if explanation.backend == "sm80" else 1
        wanted = torch.tensor([[[[1, 0, 0, 0], [2, 1, 0, 0], [0, 0, 1, 0], [0, 0, 2, 1]]]])
        assert explanation.tile_size == (tile, tile // parts)
        assert explanation.tiles.tolist() == wanted.repeat_interleave(parts, 3).tolist()
        assert explanation.tiles_kept == 6 / 16


@pytest.mark.parametrize(
    ("queries", "keys", "options", "decodes"),
    [
        (8, 128, {}, True),
        (9, 128, {}, False),
        (8, 127, {}, False),
        (1, 128, {"dropout_p": 0.1}, False),
        (1, 128, {"return_aux": AuxRequest(lse=True)}, True),
        (1, 128, {"return_aux": AuxRequest(max_scores=True)}, False),
    ],
)
def test_it_says_when_the_decoding_kernels_serve_the_call(device, queries, keys, options, decodes):
    explanation = explained(queries, keys, device, **options)
    assert explanation.decodes is decodes
    assert ("decoding kernels" in str(explanation)) is decodes


def test_the_share_is_over_all_heads():
    assert explained(128, heads=3, mask_mod=even_heads_causal).tiles_kept == 6 / 12


def test_a_mask_that_analysis_cannot_see_through_keeps_every_tile_until_it_has_a_block_mask():
    dense = torch.eye(256, dtype=torch.bool)

    def lookup(b, h, q, k):
        return dense[q, k]

    assert explained(256, mask_mod=lookup).tiles_kept == 1
    assert explained(256, mask_mod=lookup).picture(2).splitlines()[1:3] == ["│░░  │", "│  ░░│"]
    block_mask = create_block_mask(lookup, 1, 1, 256, 256, "cpu", 64)
    assert explained(256, block_mask=block_mask).tiles_kept == 1 / 4


def test_printing_shows_the_tiles_and_the_picture():
    explanation = explained(128, mask_mod=causal)
    assert f"tiles of 64 x 64: 75.0% kept, 50.0% masked\n{explanation.picture(16)}" in str(
        explanation
    )
    assert explanation.picture(3) == "┌──────┐\n│░░    │\n│██░░  │\n│████░░│\n└──────┘"
    assert str(explained(100)).endswith("100.0% kept, 0.0% masked")


def test_the_picture_joins_the_block_lists_the_mask_and_the_score():
    counts, indices = (
        torch.tensor([[[1, 1]], [[2, 1]]]),
        torch.tensor([[[[0, 0]] * 2], [[[1, 0]] * 2]]),
    )
    explanation = explained(
        2,
        4,
        batch=2,
        block_mask=BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=(1, 2)),
        mask_mod=lambda b, h, q, k: k != 1,
        score_mod=lambda score, b, h, q, k: torch.where(q + k == 3, -math.inf, score),
    )
    assert explanation.picture().splitlines()[1:3] == ["│██      │", "│██      │"]
    assert explanation.picture(batch=1).splitlines()[1:3] == ["│██  ██  │", "│      ██│"]


def test_a_png_has_a_square_of_pixels_for_each_pair(tmp_path):
    mask_mod = mods.causal() & checkerboard
    explained(10, 25, mask_mod=mask_mod).save_png(tmp_path / "mask.png", 100)
    with Image.open(tmp_path / "mask.png") as image:
        assert (image.format, image.size) == ("PNG", (100, 40))
        dark = torch.tensor([*image.convert("L").tobytes()]).view(40, 100) < 128
    wanted = create_mask(mask_mod, 1, 1, 10, 25, "cpu")[0, 0]
    assert torch.equal(dark, wanted.repeat_interleave(4, 0).repeat_interleave(4, 1))


def test_a_long_context_is_drawn_without_its_dense_mask():
    picture = explained(2**18, mask_mod=causal).picture(64)
    assert (picture.count("██"), picture.count("░░")) == (64 * 63 // 2, 64)


def test_an_empty_call_has_no_tiles_and_no_picture():
    explanation = explained(0, 5, mask_mod=causal)
    assert explanation.tiles_kept == 0
    assert str(explanation).endswith(explanation.program)
    with pytest.raises(ValueError, match="a picture must not be empty"):
        explanation.picture()


def test_a_head_that_does_not_exist_is_named():
    with pytest.raises(IndexError, match="explain: head must be below 2, got 2"):
        explained(4, heads=2).picture(head=2)
