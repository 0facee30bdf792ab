"""A call follows what has been written to a block mask, ours or torch's."""

import gc
import weakref

import pytest
import torch
from operator_rules import captured_after_warm_up, compiled_whole
from reference import Shape, random_inputs
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import BlockMask, create_block_mask, explain, flex_attention, mods
from torchkeel.attention._block_lists import BlockLists, _scattered, states_of

BLOCK = 128


def diagonal_mask(device, kind=torch_flex.BlockMask):
    counts = torch.ones(1, 1, 2, dtype=torch.int32, device=device)
    indices = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32, device=device)
    return kind.from_kv_blocks(counts, indices, counts * 0, indices.flip(-1))


def created_mask(device):
    states = torch.eye(2, dtype=torch.uint8, device=device).view(1, 1, 2, 2)
    mask = create_block_mask(torch_flex.noop_mask, 1, 1, 2 * BLOCK, 2 * BLOCK, device)
    mask.states = states
    return mask


MASKS = {
    "torch's": diagonal_mask,
    "from lists": lambda device: diagonal_mask(device, BlockMask),
    "created": created_mask,
}


@pytest.fixture
def inputs(device):
    return random_inputs(Shape(2 * BLOCK, 2 * BLOCK, 1, 1, head_dim=64), device)[:3]


def assert_keeps(output, inputs, blocks):
    mask = created_mask(output.device)
    mask.states.copy_(torch.tensor(blocks))
    assert torch.equal(output, flex_attention(*inputs, block_mask=mask))


# Each has the states that it leaves.
WRITES = {
    "counts": (lambda mask: mask.kv_num_blocks.fill_(2), [[1, 1], [1, 1]]),
    "indices": (lambda mask: mask.kv_indices.fill_(1), [[0, 1], [0, 1]]),
    "through a view": (lambda mask: mask.kv_indices[0, 0, 1].fill_(0), [[1, 0], [1, 0]]),
    "through .data": (lambda mask: mask.kv_indices.data.fill_(0), [[1, 0], [1, 0]]),
    "full counts": (lambda mask: mask.full_kv_num_blocks.fill_(2), [[2, 2], [2, 2]]),
    "new memory": (
        lambda mask: setattr(mask.kv_indices, "data", mask.kv_indices.flip(-1)),
        [[0, 1], [1, 0]],
    ),
}


@pytest.mark.parametrize("inferring", [False, True], ids=["plain", "inference mode"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", MASKS)
def test_written_lists_give_the_new_mask(inputs, device, kind, write, inferring):
    change, wanted = WRITES[write]
    with torch.inference_mode(inferring):
        mask = MASKS[kind](device)
        assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, [[1, 0], [0, 1]])
        change(mask)
        assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, wanted)
    if kind != "torch's":
        assert mask.states[0, 0].tolist() == wanted
        columns = (torch.tensor(wanted) == 1).sum(0)
        assert mask.q_num_blocks[0, 0].tolist() == columns.tolist()


def test_torchs_mask_may_get_new_attributes(inputs, device):
    mask = diagonal_mask(device)
    flex_attention(*inputs, block_mask=mask)
    mask.kv_indices = mask.kv_indices.flip(-1)
    assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, [[0, 1], [1, 0]])
    mask.mask_mod = lambda b, h, q, k: k < 0
    assert not flex_attention(*inputs, block_mask=mask).any()


@pytest.mark.parametrize("kind", ["from lists", "created"])
def test_writes_to_the_states_and_to_the_lists_both_count(inputs, device, kind):
    mask = MASKS[kind](device)
    states, counts = mask.states, mask.kv_num_blocks
    states[0, 0, 1, 0] = 2
    counts[0, 0, 0] = 2
    assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, [[1, 1], [2, 1]])
    mask.states[mask.states == 2] = 0
    assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, [[1, 1], [0, 1]])


def test_looking_at_a_mask_before_the_backward_pass_changes_nothing():
    x, mask = torch.randn(1, 1, 2 * BLOCK, 8, requires_grad=True), created_mask("cpu")
    assert mask.states.any()
    output = flex_attention(x, x, x, block_mask=mask)
    assert mask.kv_num_blocks.sum() == mask.states.sum()
    output.sum().backward()


@pytest.mark.parametrize("kind", MASKS)
def test_a_compiled_call_follows_the_lists(kind):
    torch.compiler.reset()
    inputs, mask = [torch.randn(1, 1, 2 * BLOCK, 8)] * 3, MASKS[kind]("cpu")
    attend = compiled_whole(flex_attention)
    assert_keeps(attend(*inputs, block_mask=mask), inputs, [[1, 0], [0, 1]])
    for column, wanted in enumerate([[1, 0], [0, 1]]):
        mask.kv_indices.fill_(column)
        assert_keeps(attend(*inputs, block_mask=mask), inputs, [wanted, wanted])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_the_kernel_and_torchs_operators_read_lists_alike(device, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 3, 90), (2, 3, 90, 200), (2, 3, 90), (2, 3, 7, 90)]
    ranges = [(0, 201), (-1, 301), (0, 8), (-1, 301)]
    parts = [
        torch.randint(*ends, shape, generator=generator, dtype=dtype)
        for ends, shape in zip(ranges, shapes, strict=True)
    ]
    lists = BlockLists(*[part.to(device) for part in (*parts[:3], parts[3].mT)])
    assert torch.equal(states_of(lists, 300), _scattered(lists, 300))


@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_empty_block_mask_is_no_mask(inputs, compiled):
    mask = torch_flex._create_empty_block_mask(*inputs[:2])
    attend = compiled_whole(flex_attention) if compiled else flex_attention
    assert torch.equal(attend(*inputs, block_mask=mask), flex_attention(*inputs))
    assert explain(*inputs, block_mask=mask) == explain(*inputs)
    mask.mask_mod = mods.causal()
    wanted = flex_attention(*inputs, mask_mod=mask.mask_mod)
    assert torch.equal(attend(*inputs, block_mask=mask), wanted)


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
@pytest.mark.parametrize("kind", MASKS)
def test_a_cuda_graph_reads_the_lists_on_each_replay(kind):
    inputs = random_inputs(Shape(2 * BLOCK, 2 * BLOCK, 1, 1, head_dim=64), "cuda")[:3]
    mask = MASKS[kind]("cuda")
    counts = mask.kv_num_blocks
    graph, output = captured_after_warm_up(lambda: flex_attention(*inputs, block_mask=mask))
    counts.fill_(2)
    graph.replay()
    assert_keeps(output, inputs, [[1, 1], [1, 1]])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MASKS)
def test_a_call_follows_lists_that_a_cuda_graph_writes(kind):
    inputs = random_inputs(Shape(2 * BLOCK, 2 * BLOCK, 1, 1, head_dim=64), "cuda")[:3]
    mask = MASKS[kind]("cuda")
    counts, source = mask.kv_num_blocks, mask.kv_num_blocks.clone()
    graph, _ = captured_after_warm_up(lambda: counts.copy_(source))
    assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, [[1, 0], [0, 1]])
    source.fill_(2)
    graph.replay()
    assert_keeps(flex_attention(*inputs, block_mask=mask), inputs, [[1, 1], [1, 1]])
