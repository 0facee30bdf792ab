"""Everything public in torch's module is here, and block masks can be cut up as torch's can."""

import inspect

import pytest
import torch
from operator_rules import compiled_whole
from reference import Shape, assert_matches, random_inputs, run
from test_block_mask import assert_same, uneven
from torch.nn.attention import flex_attention as torch_flex
from torch.utils import _pytree as pytree

from torchkeel import attention
from torchkeel.attention import BlockMask, create_block_mask, create_mask, flex_attention
from torchkeel.testing.attention.oracle import Oracle
from torchkeel.testing.attention.workloads import causal

METHODS = [
    name
    for name, member in inspect.getmembers(torch_flex.BlockMask, inspect.isroutine)
    if name in ("__init__", "__getitem__", "_adjust") or not name.startswith("_")
]


def assert_takes_the_same_calls(ours, theirs):
    def described(parameter):
        default = getattr(parameter.default, "__name__", parameter.default)
        return parameter.name, parameter.kind, default

    ours, theirs = (list(inspect.signature(f).parameters.values()) for f in (ours, theirs))
    assert len(ours) >= len(theirs)
    for mine, other in zip(ours, theirs, strict=False):
        required = other.default is other.empty
        assert described(mine.replace(default=mine.empty) if required else mine) == described(other)
    assert all(extra.default is not extra.empty for extra in ours[len(theirs) :])


@pytest.mark.parametrize("name", torch_flex.__all__)
def test_each_public_name_of_torch_takes_the_same_calls(name):
    assert name in attention.__all__
    if name == "FlexKernelOptions":
        assert attention.FlexKernelOptions(BLOCK_M=64) == torch_flex.FlexKernelOptions(BLOCK_M=64)
    else:
        assert_takes_the_same_calls(getattr(attention, name), getattr(torch_flex, name))


@pytest.mark.parametrize("name", METHODS)
def test_each_method_of_torchs_block_mask_takes_the_same_calls(name):
    assert_takes_the_same_calls(getattr(BlockMask, name), getattr(torch_flex.BlockMask, name))


def both(*sizes, block_size=32, **options):
    return [
        module.create_block_mask(uneven, *sizes, "cpu", block_size, **options)
        for module in (attention, torch_flex)
    ]


def test_a_block_mask_has_each_public_attribute_of_torchs():
    ours, theirs = both(1, 1, 64, 64)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


@pytest.mark.parametrize("flatten", [False, True])
def test_as_tuple_equals_torchs(flatten):
    ours, theirs = (mask.as_tuple(flatten) for mask in both(2, 3, 100, 200))
    assert ours[-1] is theirs[-1]
    torch.testing.assert_close(ours[:-1], theirs[:-1])


def test_pictures_equal_torchs():
    ours, theirs = both(2, 2, 352, 480, block_size=16)
    assert str(ours) == str(theirs)
    for grid_size in (3, (4, 7), 100):
        assert ours.to_string(grid_size) == theirs.to_string(grid_size)
    assert ours.to_string(-1) == theirs.to_string(100)
    assert ours.to_string(limit=1).startswith(ours[0, 0].to_string() + "\n...")


def test_sparsity_counts_blocks_even_at_an_edge():
    assert create_block_mask(causal, 1, 1, 129, 129, "cpu").sparsity() == 25


def test_full_blocks_can_be_left_partial():
    whole = create_block_mask(causal, 1, 1, 8, 8, "cpu", 2)
    mask = create_block_mask(causal, 1, 1, 8, 8, "cpu", 2, separate_full_blocks=False)
    assert mask.full_kv_indices is mask[0].full_q_num_blocks is None
    assert torch.equal(mask.kv_num_blocks, whole.kv_num_blocks + whole.full_kv_num_blocks)


def test_torch_runs_a_converted_block_mask():
    ours, theirs = both(2, 3, 100, 200)
    assert_same(ours.to_torch(), theirs)
    assert_same(BlockMask.from_torch(ours.to_torch()), theirs)


S = slice
INDICES = [
    1,
    (-1, 2),
    (S(None), S(1, 3)),
    (0, S(None, None, 2), S(1, 3)),
    (S(None), S(None), -1),
    (S(None), S(None), S(1, None, 2)),
    (S(None), torch.tensor([2, -3]), S(2, None)),
    (1, 1, torch.tensor([2, 0], dtype=torch.int32)),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_slice_has_torchs_lists(index):
    ours, theirs = (mask[index] for mask in both(2, 3, 128, 160))
    torch.testing.assert_close(ours.as_tuple(False)[1:9], theirs.as_tuple(False)[1:9])


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_slice_keeps_the_pairs_that_it_selects(device, index):
    queries, keys, block = 110, 150, 32
    batch, heads, rows = (*(index if isinstance(index, tuple) else (index,)), S(None), S(None))[:3]
    positions = torch.arange(128).view(-1, block)[rows].flatten()
    dense = create_mask(uneven, 2, 3, queries, keys, "cpu")
    dense = dense[torch.arange(2)[batch].view(-1)][:, torch.arange(3)[heads].view(-1)]
    dense = dense[:, :, positions[positions < queries]].to(device)

    mask = create_block_mask(uneven, 2, 3, queries, keys, device, block)[index]
    assert mask.shape == dense.shape
    inputs = random_inputs(Shape(*dense.shape[2:], *dense.shape[:2], head_dim=16), device)
    oracle = Oracle(inputs, mask_mod=lambda b, h, q, k: dense[b, h, q, k])
    assert_matches(oracle, run(inputs, block_mask=mask))


def test_one_selected_sequence_serves_a_whole_batch():
    mask = create_block_mask(uneven, 2, 3, 64, 160, "cpu", 32)[1]
    inputs = random_inputs(Shape(64, 160, batch=3, heads=3, head_dim=8), "cpu")
    oracle = Oracle(inputs, mask_mod=lambda b, h, q, k: uneven(1, h, q, k))
    assert_matches(oracle, run(inputs, block_mask=mask))


@pytest.mark.parametrize("module", [attention, torch_flex], ids=["ours", "torchs"])
@pytest.mark.parametrize("compiled", [False, True])
def test_decoding_with_a_row_of_a_block_mask_matches_the_whole_call(module, compiled):
    x = torch.randn(1, 2, 24, 8)
    whole = module.create_block_mask(causal, None, None, 24, 24, "cpu", 8)

    def step(query, position):
        mask = whole[:, :, position // 8]
        mask.mask_mod = lambda b, h, q, k: causal(b, h, q + position[0], k)
        mask.seq_lengths = 1, 24
        return flex_attention(query, x, x, block_mask=mask)

    if compiled:
        step = compiled_whole(step, "eager")
    steps = [step(x[:, :, [position]], torch.tensor([position])) for position in range(24)]
    torch.testing.assert_close(torch.cat(steps, 2), flex_attention(x, x, x, mask_mod=causal))


def test_torchs_slice_without_a_new_mask_mod_is_refused():
    x = torch.randn(1, 1, 64, 8)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex_attention(x, x, x, block_mask=both(2, 1, 64, 64)[1][1])


def test_a_mask_for_another_length_is_refused_until_it_is_cropped(device):
    inputs = random_inputs(Shape(70, 100, heads=3, head_dim=16), device)
    mask = create_block_mask(uneven, 2, 3, 96, 300, device, 32)
    for wrong in (mask, mask.to_torch(), mask[:, :, :2], mask._adjust(70, 101)):
        with pytest.raises(ValueError, match=r"block_mask was made for .* got 70 and 100"):
            run(inputs, block_mask=wrong)
    assert_matches(Oracle(inputs, mask_mod=uneven), run(inputs, block_mask=mask._adjust(70, 100)))


def test_lengths_that_are_set_to_need_other_blocks_are_refused():
    x, mask = torch.randn(1, 1, 64, 8), create_block_mask(causal, 1, 1, 32, 32, "cpu", 32)
    mask.seq_lengths = 64, 64
    with pytest.raises(ValueError, match="must have 2 x 2 blocks"):
        flex_attention(x, x, x, block_mask=mask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda mask: mask[2], IndexError, r"batch index must be in \[-2, 2\), got 2"),
        (lambda mask: mask[0, torch.tensor([-4])], IndexError, "head index .* got -4"),
        (lambda mask: mask[0, 0, 0, 0], IndexError, "got 4 indices"),
        (lambda mask: mask[torch.arange(2), torch.arange(2)], IndexError, "only one index"),
        (lambda mask: mask[::-1], ValueError, "must be positive, got -1"),
        (lambda mask: mask[None], TypeError, "got None"),
        (lambda mask: mask[torch.ones(2) > 0], TypeError, "got torch.bool"),
        (lambda mask: mask._adjust(64, 65), ValueError, r"at most \(64, 64\), got \(64, 65\)"),
        (lambda mask: mask.to_string(0), ValueError, "grid_size must be a positive"),
    ],
)
def test_a_wrong_selection_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(create_block_mask(uneven, 2, 3, 64, 64, "cpu"))


def test_a_block_mask_can_be_registered_as_a_pytree():
    class Layer(torch.nn.Module):
        def forward(self, x, mask):
            return flex_attention(x, x, x, block_mask=mask)

    x, mask = torch.randn(1, 1, 64, 8), create_block_mask(causal, 1, 1, 64, 64, "cpu", 16)
    pytree.register_pytree_node(
        BlockMask,
        BlockMask._flatten,
        BlockMask._unflatten,
        flatten_with_keys_fn=BlockMask._flatten_with_keys,
    )
    try:
        assert_same(pytree.tree_map(torch.clone, {"mask": mask})["mask"], mask)
        exported = torch.export.export(Layer(), (x, mask)).module()
        mask.states = mask.states.clamp(max=1).triu()
        assert torch.equal(exported(x, mask), Layer()(x, mask))
    finally:
        pytree._deregister_pytree_node(BlockMask)
