"""torch's own block masks are converted once, and again whenever they change."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from operator_rules import captured_after_warm_up
from reference import Shape, random_inputs
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import BlockMask, flex_attention

BLOCK = 128


def diagonal_mask(device):
    counts = torch.ones(1, 1, 2, dtype=torch.int32, device=device)
    indices = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32, device=device)
    return torch_flex.BlockMask.from_kv_blocks(counts, indices, counts * 0, indices.flip(-1))


@pytest.fixture
def inputs(device):
    return random_inputs(Shape(2 * BLOCK, 2 * BLOCK, 1, 1, head_dim=64), device)[:3]


def assert_follows(inputs, mask):
    wanted = flex_attention(*inputs, block_mask=BlockMask.from_torch(mask))
    assert torch.equal(flex_attention(*inputs, block_mask=mask), wanted)
    return wanted


def test_an_unchanged_mask_is_converted_once(inputs, device):
    mask = diagonal_mask(device)
    with mock.patch.object(BlockMask, "from_torch", wraps=BlockMask.from_torch) as convert:
        first, second = (flex_attention(*inputs, block_mask=mask) for _ in range(2))
    assert convert.call_count == 1
    assert torch.equal(first, second)


CHANGES = {
    "counts in place": lambda mask: mask.kv_num_blocks.fill_(2),
    "indices through a view": lambda mask: mask.kv_indices[0, 0, 0].copy_(mask.kv_indices[0, 0, 1]),
    "full counts in place": lambda mask: mask.full_kv_num_blocks.fill_(1),
    "indices replaced": lambda mask: setattr(mask, "kv_indices", mask.kv_indices.flip(-1)),
    "memory replaced": lambda mask: setattr(mask.kv_indices, "data", mask.kv_indices.flip(-1)),
    "mask_mod replaced": lambda mask: setattr(mask, "mask_mod", lambda b, h, q, k: k <= q),
    "block size replaced": lambda mask: setattr(mask, "BLOCK_SIZE", (BLOCK, 2 * BLOCK)),
}


@pytest.mark.parametrize("inferring", [False, True], ids=["plain", "inference mode"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_mask_gives_the_new_result(inputs, device, change, inferring):
    with torch.inference_mode(inferring):
        mask = diagonal_mask(device)
        before = assert_follows(inputs, mask)
        CHANGES[change](mask)
        assert not torch.equal(assert_follows(inputs, mask), before)


def test_a_mask_first_used_in_inference_mode_serves_training(inputs, device):
    mask = diagonal_mask(device)
    with torch.inference_mode():
        flex_attention(*inputs, block_mask=mask)
    query = inputs[0].requires_grad_()
    actual, wanted = (
        torch.autograd.grad(flex_attention(*inputs, block_mask=blocks).sum(), query)
        for blocks in (mask, BlockMask.from_torch(mask))
    )
    torch.testing.assert_close(actual, wanted)


def test_a_mask_is_not_kept_alive():
    mask, x = diagonal_mask("cpu"), torch.ones(1, 1, 2 * BLOCK, 8)
    mask.mask_mod = lambda b, h, q, k, owner=mask: k <= q
    flex_attention(x, x, x, block_mask=mask)
    indices = weakref.ref(mask.kv_indices)
    del mask
    gc.collect()
    assert indices() is None


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_lists_on_each_replay():
    inputs = random_inputs(Shape(2 * BLOCK, 2 * BLOCK, 1, 1, head_dim=64), "cuda")[:3]
    mask = diagonal_mask("cuda")
    graph, output = captured_after_warm_up(lambda: flex_attention(*inputs, block_mask=mask))
    mask.kv_num_blocks.fill_(2)
    graph.replay()
    assert torch.equal(output, assert_follows(inputs, mask))
