"""On a GPU a tile of dQ is zeroed, written directly or summed, as no, one or several tiles of keys
visit it. Each call here mixes the three.
"""

import pytest
import torch
from layouts import heads_interleaved
from nests import moved
from reference import Shape, assert_matches, mask_options, random_inputs, run

from torchkeel.testing.attention.oracle import Inputs, Oracle

TILE = (64, 128)  # Queries and keys in a tile of the GPU's backward pass.

# A block mask fixes the visitors, and otherwise range analysis finds them.
each_form = pytest.mark.parametrize(
    ("form", "dtype"), [("block_mask", torch.bfloat16), ("mask_mod", torch.float16)], ids=str
)


def choose_visitors(shape):
    """Two tiles of keys for each query, which may be the same one, or -1 for none."""
    last = (shape.keys - 1) // TILE[1]
    pairs = [(0, 0), (-1, -1), (0, last), (last, last), (0, 1), (1, 1), (last - 2, last - 1)]
    # The pairs go round, so that neighbouring tiles, heads and batches all differ.
    tiles = torch.arange(shape.queries) // TILE[0]
    slices = torch.arange(shape.batch * shape.heads).view(shape.batch, shape.heads, 1)
    return torch.tensor(pairs)[(slices * 3 + tiles) % len(pairs)]


def seeing(visitors):
    def mask_mod(b, h, q, k):
        tile = k // TILE[1]
        visits = (tile == visitors[b, h, q, 0]) | (tile == visitors[b, h, q, 1])
        return visits & ((q + k) % 5 != 0)

    return mask_mod


def check(device, shape, form, dtype, layout=torch.clone, poison=True):
    """The reference is made on the CPU, which keeps PyTorch's kernels out of a sanitizer's run."""
    inputs = Inputs(*map(layout, random_inputs(shape, "cpu", dtype)[:4]))
    visitors = choose_visitors(shape)
    on_device = moved(inputs, device)
    options = mask_options(form, seeing(visitors.to(device)), on_device, TILE)
    if form == "block_mask":
        counts = options["block_mask"].states.cpu().count_nonzero(dim=-1)
        assert counts.unique().tolist() == [0, 1, 2]

    results = run(on_device, poison=poison, **options)
    assert results.grad_query.stride() == inputs.query.stride()
    assert_matches(Oracle(inputs, mask_mod=seeing(visitors)), moved(results, "cpu"))


@each_form
@pytest.mark.parametrize("layout", [torch.clone, heads_interleaved], ids=["plain", "interleaved"])
@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(40, 40), (64, 64), (72, 72), (128, 128), (24, 128)]
)
def test_one_call_may_mix_no_one_and_several_visitors(
    device, head_dim, value_dim, layout, form, dtype
):
    # The last tile of queries ends inside its second warp.
    shape = Shape(147, 300, heads=4, key_heads=2, head_dim=head_dim, value_dim=value_dim)
    check(device, shape, form, dtype, layout)


@each_form
def test_visitors_of_a_single_query_add_up(device, form, dtype):
    check(device, Shape(1, 259, batch=1, heads=7, key_heads=1, head_dim=72), form, dtype)


@pytest.mark.gpu
@each_form
def test_visitors_add_up_when_each_block_takes_several_work_items(form, dtype):
    check("cuda", Shape(147, 300, batch=8, heads=14, head_dim=64), form, dtype)


# Visitors are counted 16,384 keys at a time. These have some on either side of that.
LONG = Shape(135, 16_384 + 165, batch=1, heads=3, key_heads=1, head_dim=40)


@pytest.mark.gpu
@each_form
def test_visitors_that_lie_far_apart_add_up(form, dtype):
    check("cuda", LONG, form, dtype, heads_interleaved)


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_every_kind_of_tile_stays_inside_its_tensors():
    short = (Shape(147, 300, key_heads=1, head_dim=dim) for dim in (40, 64, 72, 128))
    for shape in *short, LONG:
        check("cuda", shape, "block_mask", torch.bfloat16, heads_interleaved, poison=False)
