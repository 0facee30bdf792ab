"""However often a captured number or tensor changes, it costs at most one more program."""

import pytest
import torch
from operator_rules import OperatorSpy, captured
from reference import Shape, assert_accurate, random_inputs
from torch.utils.checkpoint import checkpoint

from torchkeel import _native
from torchkeel.attention import create_mask, explain, flex_attention, mods

X = torch.randn(1, 2, 20, 8, generator=torch.Generator().manual_seed(0))


def program_of(operator, arguments, results):
    """What C++ compiles a program for."""
    return arguments[0], *[(tensor.dtype, tensor.dim()) for tensor in arguments[1]]


def gain_and_window(gain, window, table, layer):
    return {
        "score_mod": lambda s, b, h, q, k: s * gain + table[layer, h] * (q % window),
        "mask_mod": lambda b, h, q, k: (k <= q) & (q - k < window) | (k < window // 8),
    }


def test_numbers_that_change_in_turn_share_one_more_program(device):
    inputs = random_inputs(Shape(150, 150, head_dim=64), device)
    settings = [(0.5, 20, 0), (0.75, 20, 0), (0.75, 21, 0), (1, 1, 0), (0.0, 99, 2), (0.5, 20, 0)]
    settings += [(-1.25, 2**20, 1), (0.5, 64, -1)]
    with OperatorSpy(program_of) as programs:
        for step, (gain, window, layer) in enumerate(settings):
            table = torch.rand(3 + step, 2, generator=torch.Generator().manual_seed(step)) / 64
            assert_accurate(inputs, **gain_and_window(gain, window, table.to(device), layer))
            if step == 1:
                compiled = _native.jit_statistics()
    assert len(set(programs.seen)) == 2
    assert _native.jit_statistics() == compiled


@pytest.mark.parametrize("form", [int, torch.tensor, lambda value: torch.tensor([value])[0]])
def test_a_decoding_offset_needs_at_most_one_more_program(device, form):
    with OperatorSpy(program_of) as programs:
        for offset in range(40):
            mask_mod = mods.shift_mask(mods.sliding_window(5), form(offset))
            kept = create_mask(mask_mod, 1, 1, 1, 40, device).flatten().nonzero().flatten()
            assert kept.tolist() == list(range(max(offset - 4, 0), offset + 1))
    assert len(set(programs.seen)) <= (2 if form is int else 1)


def test_literals_stay_constants_and_tiles_are_still_skipped():
    def explained(window):
        def mask_mod(b, h, q, k):
            return (k % 4 == 0) & (abs(q - k) < window)

        x = torch.empty(1, 1, 1024, 8)
        return explain(x, x, x, mask_mod=mask_mod)

    first, second, again = explained(60), explained(61), explained(60)
    assert "60" in first.program
    assert "capture" in second.program
    assert "k & 3" in second.program
    assert again == first
    assert torch.equal(second.tiles, first.tiles)


def test_functions_that_differ_in_a_literal_each_keep_it():
    assert "7" in explain(X, X, X, lambda s, b, h, q, k: s * 7).program
    assert "9" in explain(X, X, X, lambda s, b, h, q, k: s * 9).program


@pytest.mark.parametrize(
    "values",
    [
        [3, 4, 2**31, -(2**63), 2**63 - 1, 5],
        [0.1, 0.2, 1e-40, 3.4028235e38, -0.0, float("inf"), 1e39, 0.3],
    ],
    ids=["int", "float"],
)
def test_a_loaded_number_keeps_its_exact_value(values):
    for value in values:
        wanted = torch.tensor([value])
        assert create_mask(lambda b, h, q, k: wanted[q] == value, 1, 1, 1, 1, "cpu").item()  # noqa: B023


def test_many_numbers_may_change_at_once(device):
    for first in range(3):
        keys = range(first, 600, 3)

        def listed(b, h, q, k, keys=keys):
            return sum(k == key for key in keys) > 0

        assert create_mask(listed, 1, 1, 1, 600, device).nonzero()[:, 3].tolist() == list(keys)


def test_a_backward_pass_uses_the_numbers_of_its_own_forward_pass():
    def attend(x, gain):
        return flex_attention(x, x, x, lambda s, b, h, q, k: s * gain)

    x, gains = X.clone().requires_grad_(), (0.5, 0.25, 2.0)
    outputs = [checkpoint(attend, x, gain, use_reentrant=False) for gain in gains]
    for gain, output in zip(gains, outputs, strict=True):
        wanted = flex_attention(x, x, x, scale=gain / 8**0.5)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (output, wanted)])


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_numbers_that_it_captured():
    def attend(low, high):
        return flex_attention(x, x, x, mask_mod=lambda b, h, q, k: (low <= k) & (k < high))

    x = X.to("cuda", torch.bfloat16)
    attend(1, 9)
    wanted = attend(2, 11)
    graph, output = captured(lambda: attend(2, 11))
    attend(3, 5)
    graph.replay()
    assert torch.equal(output, wanted)
