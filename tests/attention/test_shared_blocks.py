"""A block mask that was made for one sequence or head, in a call that has several."""

import pytest
import torch
from operator_rules import compiled_whole

from torchkeel.attention import (
    BlockMask,
    create_block_mask,
    explain,
    flex_attention,
    mods,
    noop_mask,
)

SHIFTED = {
    "batch": lambda b, h, q, k: k <= q + 200 * b,
    "head": mods.Mask(lambda b, h, q, k: k <= q + 200 * h),
}


def tokens(device, batch=2):
    return torch.randn(batch, 2, 256, 16, generator=torch.Generator().manual_seed(0)).to(device)


def made(mask_mod, batch=None, device="cpu"):
    return create_block_mask(mask_mod, batch, None, 256, 256, device)


def uses_blocks(mask, batch):
    x = tokens("cpu", batch)
    return explain(x, x, x, block_mask=mask)._call.block_states is not None


@pytest.mark.parametrize("compiles", ["nothing", "the mask", "the call", "each", "both at once"])
@pytest.mark.parametrize("name", SHIFTED)
def test_the_others_get_their_own_pairs(device, name, compiles):
    def make():
        return made(SHIFTED[name], None, device).to(device)

    x = tokens(device)
    if compiles == "both at once":
        output = compiled_whole(lambda: flex_attention(x, x, x, block_mask=make()))()
    else:
        mask = compiled_whole(make)() if compiles in ("the mask", "each") else make()
        is_compiled = compiles in ("the call", "each")
        output = (compiled_whole(flex_attention) if is_compiled else flex_attention)(
            x, x, x, block_mask=mask
        )
    torch.testing.assert_close(output, flex_attention(x, x, x, mask_mod=SHIFTED[name]))


@pytest.mark.parametrize("name", SHIFTED)
def test_a_part_of_the_mask_gives_them_their_own_too(device, name):
    x, mask = tokens(device), made(SHIFTED[name], None, device)
    wanted = flex_attention(x, x, x, mask_mod=SHIFTED[name])[:, :, :128]
    for part in mask[:, :, :1], mask[:, :, torch.tensor([0])], mask._adjust(128, 256):
        torch.testing.assert_close(flex_attention(x[:, :, :128], x, x, block_mask=part), wanted)


CHANGES = {
    "mask_mod": lambda mask: setattr(mask, "mask_mod", noop_mask) or mask,
    "lists": lambda mask: (mask.kv_num_blocks.zero_(), mask)[1],
    "states": lambda mask: (mask.states.data.zero_(), mask)[1],
    "new states": lambda mask: setattr(mask, "states", torch.ones(1, 1, 2, 2).byte()) or mask,
    "pytree": lambda mask: BlockMask._unflatten(*mask._flatten()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_their_blocks_are_unknown(change):
    x, mask = tokens("cpu"), CHANGES[change](made(SHIFTED["batch"]))
    for changed in mask, mask[:, :, :], mask.to("cpu"):
        with pytest.raises(ValueError, match=r"made for one sequence .* the real B"):
            flex_attention(x, x, x, block_mask=changed)
    assert uses_blocks(mask, 1)
    assert uses_blocks(CHANGES[change](made(mods.causal())), 2)


def test_blocks_count_where_they_serve_the_call():
    ones = torch.ones(256)

    def alike(b, h, q, k):
        return (ones[q] == ones[k]) & (q - k < 2)

    assert uses_blocks(made(alike), 2)
    assert uses_blocks(compiled_whole(made)(alike), 2)
    assert uses_blocks(made(SHIFTED["batch"]), 1)
    assert uses_blocks(made(SHIFTED["batch"], 2), 2)
    assert uses_blocks(made(SHIFTED["batch"], 2)[1], 2)
    assert not uses_blocks(made(SHIFTED["batch"]), 2)
