"""The usual dense call has operators of its own, which give what the general ones do."""

import contextlib

import pytest
import torch
from reference import default_dtype
from torch.utils.flop_counter import FlopCounterMode

from torchkeel.attention import _dense, flex_attention, mods

LAYOUTS = [_dense.HEADS_FIRST, _dense.TOKENS_FIRST, _dense.OUTPUT_TOKENS_FIRST]


def both_ways(device, layout, score_mod=None, watcher=contextlib.nullcontext, trained=()):
    """The output and the gradients of the short way, and then those of the general one."""
    torch.manual_seed(0)
    options = {"device": device, "dtype": default_dtype(device), "requires_grad": True}
    sizes = (4, 37, 64), (2, 50, 64), (2, 50, 32)
    leaves = [torch.randn(3, *size, **options) for size in sizes]
    mask = mods.key_padding(torch.arange(50, device=device) % 7 > 0)
    operands = [x.transpose(1, 2) for x in leaves] if layout == _dense.TOKENS_FIRST else leaves
    short = _dense.attend_dense("flex_attention", (score_mod, mask, None), *operands, 0.1, layout)
    assert layout != _dense.OUTPUT_TOKENS_FIRST or short.is_contiguous()
    short = short if layout == _dense.HEADS_FIRST else short.transpose(1, 2)
    general, _ = flex_attention(*leaves, score_mod, None, 0.1, True, True, mask_mod=mask)
    upstream = torch.randn_like(general)
    with watcher():
        return [
            (x, *torch.autograd.grad(x, [*leaves, *trained], upstream)) for x in (short, general)
        ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_general_results(device, layout):
    torch.testing.assert_close(*both_ways(device, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mode_that_starts_after_the_forward_pass_sees_the_backward_pass(layout):
    watcher = FlopCounterMode(
        display=False,
        custom_mapping={torch.ops.torchkeel.flex_attention_backward: lambda *_, **__: 1},
    )
    torch.testing.assert_close(*both_ways("cpu", layout, watcher=lambda: watcher))
    assert watcher.get_total_flops() == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_trainable_capture_gets_its_gradient(layout):
    slopes = torch.rand(4, requires_grad=True)
    torch.testing.assert_close(*both_ways("cpu", layout, mods.alibi(slopes), trained=[slopes]))
