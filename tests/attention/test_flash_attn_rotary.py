"""flash-attn's `layers.rotary` and `bert_padding`."""

import layouts
import pytest
import torch
from faults import results_despite_fault
from flash_reference import integers, normal, plainly_rotated, rotary_tables, slices
from operator_rules import assert_refuses_transforms, compiled_whole
from poison import poison_free_memory

from torchkeel.flash_attn import bert_padding
from torchkeel.flash_attn.layers import rotary
from torchkeel.flash_attn.ops.triton.rotary import apply_rotary


def batch_rotated(x, tables, offsets=(0, 0), interleaved=False):
    rows = [
        plainly_rotated(row, *tables, offset + torch.arange(len(row)), interleaved)
        for row, offset in zip(x, offsets, strict=True)
    ]
    return torch.stack(rows)


def assert_same_with_gradients(actual, wanted, leaves, wanted_leaves=None):
    torch.testing.assert_close(actual, wanted)
    grad = torch.randn_like(wanted)
    wanted_grads = torch.autograd.grad(wanted, wanted_leaves or leaves, grad)
    torch.testing.assert_close(torch.autograd.grad(actual, leaves, grad), wanted_grads)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary_dim", [6, 32, 80])
@pytest.mark.parametrize("offsets", [3, [11, 0]])
def test_pairs_turn_by_their_positions_angles(device, interleaved, rotary_dim, offsets):
    x, tables = normal(device, 2, 9, 3, 80, grad=True), rotary_tables(device, 20, rotary_dim)
    each = offsets if isinstance(offsets, list) else [offsets] * 2
    given = integers(device, *each) if isinstance(offsets, list) else offsets
    actual = rotary.apply_rotary_emb(x, *tables, interleaved, False, given)
    assert_same_with_gradients(actual, batch_rotated(x, tables, each, interleaved), [x])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_other_forms_agree(interleaved):
    x, (cos, sin) = normal("cpu", 2, 9, 3, 16), rotary_tables("cpu", 9, 16)
    wanted = batch_rotated(x, (cos, sin), interleaved=interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), wanted)
    back = apply_rotary(wanted, cos, sin, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(back, x)
    right_angle = batch_rotated(x, (cos * 0, sin * 0 + 1), interleaved=interleaved)
    torch.testing.assert_close(rotary.rotate_half(x, interleaved), right_angle)


def test_packed_sequences_count_from_their_own_offsets(device):
    x, tables = normal(device, 20, 3, 16), rotary_tables(device, 14, 8)
    starts, offsets = integers(device, 0, 5, 5, 17), [9, 99, 2]
    wanted = x.clone()
    for rows, offset in zip(slices(starts), offsets, strict=True):
        wanted[rows] = plainly_rotated(x[rows], *tables, offset + torch.arange(len(x[rows])), False)
    for function in rotary.apply_rotary_emb, compiled_whole(rotary.apply_rotary_emb):
        actual = function(x, *tables, False, False, integers(device, *offsets), starts, 12)
        torch.testing.assert_close(actual, wanted)


SOURCES = {
    "leaf": lambda x: x,
    "result": lambda x: x * 1,
    "slice": lambda x: (x * 1)[:, :, 1:],
    "slice_of_a_leaf": lambda x: x[:, :, 1:],
    "chunk": lambda x: (x * 1).chunk(2, 2)[1],
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_in_place_rotation_takes_any_tensor_of_a_training_step(source):
    leaf, tables = normal("cpu", 2, 9, 4, 16, grad=True), rotary_tables("cpu", 9, 8)
    twin, x = leaf.detach().clone().requires_grad_(), source(leaf)
    actual, wanted = (
        rotary.apply_rotary_emb(x, *tables, inplace=True),
        batch_rotated(source(twin), tables),
    )
    assert torch.equal(x, actual)
    assert_same_with_gradients(actual, wanted, [leaf], [twin])


def tables_of_the_paper(positions, dim, scale_base=None):
    index, t = torch.arange(0, dim, 2).double(), torch.arange(positions).double()[:, None]
    angles, decay = t / 100 ** (index / dim), 1
    if scale_base:
        decay = ((index + 0.4 * dim) / (1.4 * dim)) ** ((t - positions // 2) / scale_base)
    return [[f(angles) * factor for f in (torch.cos, torch.sin)] for factor in (decay, 1 / decay)]


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["stacked", "side_by_side", "apart"])
def test_the_module_rotates_queries_and_keys_in_place(form, scale_base):
    module = rotary.RotaryEmbedding(8, 100, scale_base=scale_base)
    leaf = normal("cpu", 2, 9, 3, 2, 16, grad=True)
    with torch.inference_mode():  # Its tables cannot serve the training step below.
        module(leaf.clone(), seqlen_offset=3)
    qkv = leaf.clone()
    if form == "apart":
        module(qkv[:, :, 0], qkv[:, :, 1:], 3)
    elif form == "stacked":
        module(qkv, seqlen_offset=integers("cpu", 3, 3), max_seqlen=12)
    else:
        module(qkv.flatten(2, 3), seqlen_offset=3, num_heads_q=2)
    tables = tables_of_the_paper(12, 8, scale_base)
    turned = [batch_rotated(leaf[:, :, i], tables[i], (3, 3)) for i in range(2)]
    assert_same_with_gradients(qkv, torch.stack([*turned, leaf[:, :, 2]], 2), [leaf])


def test_a_16_bit_module_keeps_float32_angles():
    x = normal("cpu", 2, 1, 3, 1, 8, dtype=torch.bfloat16)
    results = [
        module(x.clone(), seqlen_offset=30_000)
        for module in (rotary.RotaryEmbedding(8), rotary.RotaryEmbedding(8).bfloat16())
    ]
    assert torch.equal(*results)


def test_a_position_outside_the_tables_is_never_left_unturned(device):
    x, tables = normal(device, 2, 4, 1, 8), rotary_tables(device, 6, 8)
    with pytest.raises(ValueError, match="within the 6 rows of cos and sin, got 6"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=3)
    offsets = integers(device, 3, 0)
    output = results_despite_fault(
        device,
        "within the 6 rows of cos and sin, got 6",
        lambda: rotary.apply_rotary_emb(x, *tables, seqlen_offsets=offsets),
    )
    assert output is None or output.isnan().any(-1).nonzero().tolist() == [[0, 3, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "layout", [layouts.heads_interleaved, layouts.transposed, layouts.misaligned]
)
def test_any_strides_and_dtypes_are_rotated(device, layout, dtype):
    x, tables = (
        normal(device, 2, 9, 3, 80, dtype=dtype),
        rotary_tables(device, 9, 64, torch.float32),
    )
    wanted = batch_rotated(x, tables)
    poison_free_memory(x.device)
    torch.testing.assert_close(rotary.apply_rotary_emb(layout(x), *tables), wanted)
    torch.testing.assert_close(rotary.apply_rotary_emb(layout(x), *tables, inplace=True), wanted)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_stacked_leaves_are_rotated_in_place_but_for_their_values(device, is_compiled, grad):
    qkv, tables = normal(device, 2, 9, 3, 2, 16, grad=grad), rotary_tables(device, 9, 16)
    twin = qkv.detach().clone().requires_grad_()
    function = rotary.apply_rotary_emb_qkv_
    actual = (compiled_whole(function) if is_compiled else function)(qkv, *tables)
    wanted = torch.stack(
        [*[batch_rotated(twin[:, :, i], tables) for i in (0, 1)], twin[:, :, 2]], 2
    )
    torch.testing.assert_close([actual, qkv], [wanted, wanted])
    if grad:
        assert_same_with_gradients(actual, wanted, [qkv], [twin])


def test_the_operator_follows_torchs_rules():
    x, tables = normal("cpu", 2, 9, 3, 16, grad=True), rotary_tables("cpu", 12, 8)
    rest = integers("cpu", 2, 0), None, 1, 2, True, True, False
    torch.library.opcheck(torch.ops.torchkeel.rotate.default, (x, *tables, *rest))
    assert_refuses_transforms("apply_rotary", lambda y: apply_rotary(y, *tables), x.detach())
    assert apply_rotary(x[:, :0], *tables).shape == (2, 0, 3, 16)
    with pytest.raises(NotImplementedError, match="cos and sin get no gradient"):
        apply_rotary(x, tables[0].requires_grad_(), tables[1])


def test_unpadding_and_padding_undo_each_other(device):
    x = normal(device, 3, 4, 2, 5, grad=True)
    mask = integers(device, [1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1])
    unused = integers(device, [0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0])
    rows, indices, starts, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (starts.dtype, used.dtype, type(longest)) == (torch.int32, torch.int32, int)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 3, 3, 6], 3, [2, 0, 3])
    assert torch.equal(rows, x[(mask + unused).bool()])
    padded = bert_padding.pad_input(rows, indices, 3, 4)
    assert_same_with_gradients(padded, x * (mask + unused)[..., None, None], [x])


def test_a_row_may_hold_several_sequences():
    x, lengths = normal("cpu", 2, 4, 5), torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    rows, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
    assert torch.equal(rows, x.flatten(0, 1)[indices])
    with pytest.raises(ValueError, match="add up to at most 4"):
        bert_padding.unpad_input_for_concatenated_sequences(x, lengths + 1)
    with pytest.raises(ValueError, match=r"attention_mask must be \[2, 4\], got shape \[2, 3\]"):
        bert_padding.unpad_input(x, lengths[:, :3])
