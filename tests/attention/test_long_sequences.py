"""Masks that keep a thin band of a long sequence, whose tiles are found coarse to fine."""

import contextlib

import pytest
import torch
from packed_reference import WITH_LSE
from reference import Shape, assert_matches, mask_options, random_inputs, run
from torch_settings import deterministic

from torchkeel.attention import varlen_attn
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results

WINDOW = 100
DOCUMENT = 190
SLICE = 3 * DOCUMENT


def length_on(device):
    return 41_003 if device == "cpu" else 270_003


def sliding_window(b, h, q, k):
    return (k <= q) & (q - k < WINDOW)


class SlidingWindow:
    margin = WINDOW  # The rows at each end of a slice that depend on tokens outside it.

    def __init__(self, positions):
        self.mask_mod = sliding_window
        self.counts = (positions + 1).clamp(max=WINDOW)


class Documents:
    margin = 0

    def __init__(self, positions):
        ids = positions // DOCUMENT
        self.mask_mod = lambda b, h, q, k: ids[q] == ids[k]
        self.counts = ids.bincount()[ids]


def long_inputs(device):
    length = length_on(device)
    return random_inputs(Shape(length, length, batch=1, heads=1, head_dim=64), device)


def assert_slices_match(inputs, results, mask):
    """The slices start on a document's first token. One holds a power of two, where runs end."""
    length = inputs.query.size(2)
    for near in 0, 4096, 2 ** (length.bit_length() - 1), length - SLICE + 2 * DOCUMENT:
        first = max(near // DOCUMENT - 1, 0) * DOCUMENT
        end = min(first + SLICE, length)
        oracle = Oracle(Inputs(*[x[:, :, first:end] for x in inputs[:4]]), None, mask.mask_mod)
        inside = slice(mask.margin if first else 0, SLICE - mask.margin if end < length else None)
        found = [exact.clone() for exact in oracle.exact]
        for target, source in zip(found, results, strict=True):
            target[:, :, inside] = source[:, :, first:end][:, :, inside]
        assert_matches(oracle, Results(*found), f"from token {first}")


@pytest.mark.parametrize("make_mask", [SlidingWindow, Documents])
@pytest.mark.parametrize(
    ("form", "mode"),
    [
        ("mask_mod", contextlib.nullcontext),
        ("mask_mod", deterministic),
        ("block_mask", contextlib.nullcontext),
    ],
    ids=["mask_mod", "deterministic", "block_mask"],
)
def test_slices_of_a_long_sequence_are_accurate(device, make_mask, form, mode):
    inputs = long_inputs(device)
    mask = make_mask(torch.arange(length_on(device), device=device))
    with mode():
        results = run(inputs, **mask_options(form, mask.mask_mod, inputs))
    assert_slices_match(inputs, results, mask)


@pytest.mark.parametrize("make_mask", [SlidingWindow, Documents])
def test_no_tile_of_a_long_sequence_is_lost(device, make_mask):
    """With equal scores, the LSE counts a query's keys, and a key's weights add up to 1."""
    inputs = long_inputs(device)
    positions = torch.arange(length_on(device), device=device)
    mask = make_mask(positions)
    inputs.query.zero_()
    inputs.grad_output.fill_(1)
    results = run(inputs, mask_mod=mask.mask_mod)
    assert torch.equal(results.lse[0, 0].exp().round().long(), mask.counts)
    inside = slice(mask.margin, len(positions) - mask.margin)
    # Each weight and their sum are rounded to the dtype, and the sum runs in float32.
    tolerance = torch.finfo(inputs.query.dtype).eps + DOCUMENT * torch.finfo(torch.float32).eps
    assert (results.grad_value[0, 0, inside].float() - 1).abs().max() <= tolerance


def test_a_window_over_one_long_packed_sequence_is_accurate(device):
    inputs = long_inputs(device)
    leaves = [x[0].transpose(0, 1).requires_grad_() for x in inputs[:3]]
    starts = torch.tensor([0, length_on(device)], device=device)
    output, lse = varlen_attn(*leaves, starts, window_size=(WINDOW - 1, 0), **WITH_LSE)
    gradients = torch.autograd.grad(output, leaves, inputs.grad_output[0].transpose(0, 1))
    output, *gradients = [x.detach().transpose(0, 1)[None] for x in (output, *gradients)]
    results = Results(output, lse.detach()[None], *gradients)
    assert_slices_match(inputs, results, SlidingWindow(starts))


@pytest.mark.parametrize("is_packed", [False, True])
def test_each_long_sequence_and_head_keeps_its_own_documents(device, is_packed):
    """With equal scores, the LSE counts a query's keys, and the values' gradients add up to 1."""
    length = 20_011
    sizes = torch.tensor([[150, 61], [97, 333]], device=device)
    ids = torch.arange(length, device=device) // sizes[..., None]
    counts = torch.stack([row.bincount()[row] for row in ids.flatten(0, 1)]).view_as(ids)
    inputs = random_inputs(Shape(length, length, 2, 2, 1, head_dim=64), device)
    inputs.query.zero_()
    inputs.grad_output.fill_(1)

    def same_document(b, h, q, k):
        return ids[b, h, q] == ids[b, h, k]

    if is_packed:
        leaves = [x.transpose(1, 2).flatten(0, 1).requires_grad_() for x in inputs[:3]]
        starts = torch.arange(3, device=device) * length
        output, lse = varlen_attn(*leaves, starts, mask_mod=same_document, **WITH_LSE)
        (grad_value,) = torch.autograd.grad(output.sum(), leaves[2])
        lse = lse.view(2, 2, length).transpose(0, 1)
    else:
        _, lse, _, _, grad_value = run(inputs, mask_mod=same_document)
    assert torch.equal(lse.exp().round().long(), counts)
    tolerance = torch.finfo(inputs.query.dtype).eps + 333 * torch.finfo(torch.float32).eps
    assert (grad_value.float() / 2 - 1).abs().max() <= tolerance
