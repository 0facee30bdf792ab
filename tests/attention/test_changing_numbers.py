"""A few values of a number each keep their constants, and many values cost a few programs."""

import functools
import itertools
import math
import random

import pytest
import torch
from operator_rules import OperatorSpy, captured
from reference import Shape, assert_accurate, random_inputs
from torch.utils.checkpoint import checkpoint

from torchkeel import _native
from torchkeel.attention import create_mask, explain, flex_attention, mods
from torchkeel.attention._tracer import families, memo

X = torch.randn(1, 2, 20, 8, generator=torch.Generator().manual_seed(0))


def program_of(operator, arguments, results):
    """What C++ compiles a program for."""
    return arguments[0], *[(tensor.dtype, tensor.dim()) for tensor in arguments[1]]


def gain_and_window(gain, window, table, layer):
    return {
        "score_mod": lambda s, b, h, q, k: s * gain + table[layer, h] * (q % window),
        "mask_mod": lambda b, h, q, k: (k <= q) & (q - k < window) | (k < window // 8),
    }


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    monkeypatch.setattr(families, "_families", {})
    monkeypatch.setattr(families, "_kept_constant", set())
    monkeypatch.setattr(memo, "_traces", {})
    monkeypatch.setattr(memo, "_frozen", {})


def program_for(**modifications):
    return explain(X, X, X, **modifications).program


def strided(stride):
    return lambda b, h, q, k: k % stride == 0


def test_loaded_numbers_give_the_right_results_and_compile_nothing(device):
    inputs = random_inputs(Shape(150, 150, head_dim=64), device)
    for step in range(5):
        program_for(**gain_and_window(step / 4, 8 * step + 8, torch.ones(5, 2), step))
    settings = [(0.75, 21, 0), (1, 1, 0), (0.0, 99, 2), (-1.25, 2**20, 1), (0.5, 64, -1)]
    with OperatorSpy(program_of) as programs:
        for step, (gain, window, layer) in enumerate(settings):
            table = torch.rand(3 + step, 2, generator=torch.Generator().manual_seed(step)) / 64
            assert_accurate(inputs, **gain_and_window(gain, window, table.to(device), layer))
            if step == 0:
                compiled = _native.jit_statistics()
    assert len(set(programs.seen)) == 1
    assert _native.jit_statistics() == compiled


@pytest.mark.parametrize("form", [int, torch.tensor, lambda value: torch.tensor([value])[0]])
def test_a_decoding_offset_needs_few_programs(device, form):
    with OperatorSpy(program_of) as programs:
        for offset in range(40):
            mask_mod = mods.shift_mask(mods.sliding_window(5), form(offset))
            kept = create_mask(mask_mod, 1, 1, 1, 40, device).flatten().nonzero().flatten()
            assert kept.tolist() == list(range(max(offset - 4, 0), offset + 1))
    assert len(set(programs.seen)) == (5 if form is int else 1)


def test_numbers_that_change_at_random_need_few_programs():
    chance, table = random.Random(0), torch.ones(4, 2)
    settings = [(chance.random(), chance.randint(1, 4), table, n % 4) for n in range(100)]
    assert len({program_for(**gain_and_window(*setting)) for setting in settings}) <= 9


def test_the_strides_of_a_few_layers_each_stay_a_constant():
    for _ in range(2):
        for stride, formula in {4: "k & 3", 2: "k & 1", 3: "k % 3", 8: "k & 7"}.items():
            assert formula in program_for(mask_mod=strided(stride))


def test_strides_stay_constants_beside_a_float_that_changes_on_every_step():
    programs = set()
    for step, stride in itertools.product(range(20), (3, 5, 7)):
        program = program_for(score_mod=mods.soft_cap(30.5 + step), mask_mod=strided(stride))
        assert f"k % {stride}" in program
        programs.add(program)
    assert len(programs) == 7


def test_unchanged_numbers_stay_constants_and_tiles_are_still_skipped():
    def explained(window):
        def mask_mod(b, h, q, k):
            return (k % 4 == 0) & (abs(q - k) < window)

        x = torch.empty(1, 1, 1024, 8)
        return explain(x, x, x, mask_mod=mask_mod)

    first, *_, last = map(explained, range(56, 62))
    assert "56" in first.program
    assert "capture" in last.program
    assert "k & 3" in last.program
    assert explained(56) == first
    assert torch.equal(last.tiles, first.tiles)


def test_a_process_with_very_many_functions_still_needs_few_programs(monkeypatch):
    monkeypatch.setattr(families, "_MOST_FAMILIES", 0)
    assert len({program_for(mask_mod=strided(stride)) for stride in range(1, 9)}) == 1


def test_functions_that_differ_in_a_literal_each_keep_it():
    assert "7" in explain(X, X, X, lambda s, b, h, q, k: s * 7).program
    assert "9" in explain(X, X, X, lambda s, b, h, q, k: s * 9).program


@pytest.mark.parametrize(
    "values",
    [
        [3, 4, 6, 7, 8, 2**31, -(2**63), 2**63 - 1, 5],
        [0.1, 0.2, 0.4, 0.5, 0.6, 1e-40, 3.4028235e38, -0.0, float("inf"), 1e39, 0.3],
    ],
    ids=["int", "float"],
)
def test_a_loaded_number_keeps_its_exact_value(values):
    for value in values:
        wanted = torch.tensor([value])
        assert create_mask(lambda b, h, q, k: wanted[q] == value, 1, 1, 1, 1, "cpu").item()  # noqa: B023


def test_a_zero_keeps_its_sign():
    for zero in (0.0, -0.0):
        negative = create_mask(lambda b, h, q, k: (q + 1) / zero < 0, 1, 1, 1, 1, "cpu")  # noqa: B023
        assert negative.item() == (math.copysign(1, zero) < 0)


def test_many_numbers_may_change_at_once(device):
    for first in range(6):
        keys = range(first, 600, 6)

        def listed(b, h, q, k, keys=keys):
            return sum(k == key for key in keys) > 0

        assert create_mask(listed, 1, 1, 1, 600, device).nonzero()[:, 3].tolist() == list(keys)


def test_a_backward_pass_uses_the_numbers_of_its_own_forward_pass():
    def attend(x, gain):
        return flex_attention(x, x, x, lambda s, b, h, q, k: s * gain)

    x, gains = X.clone().requires_grad_(), (0.5, 0.25, 2.0, 0.75, 1.5, 1.25)
    outputs = [checkpoint(attend, x, gain, use_reentrant=False) for gain in gains]
    for gain, output in zip(gains, outputs, strict=True):
        wanted = flex_attention(x, x, x, scale=gain / 8**0.5)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (output, wanted)])


@pytest.mark.parametrize(
    "windows",
    [
        [(32, 0), (64, 0), (64, 64)],
        [*[(n, 0) for n in range(1, 7)], *[(3, n) for n in range(1, 7)], (2**40, 1), (9, 9)],
    ],
    ids=["few", "many"],
)
def test_later_layers_do_not_disturb_the_recomputation_of_earlier_ones(windows):
    def layer(x, left, right):
        return flex_attention(
            x, x, x, mask_mod=lambda b, h, q, k: (q - left <= k) & (k <= q + right)
        )

    def gradient(call):
        y = x = X.clone().requires_grad_()
        for window in windows:
            y = call(y, *window)
        return torch.autograd.grad(y.square().sum(), x)

    checkpointed = gradient(functools.partial(checkpoint, layer, use_reentrant=False))
    torch.testing.assert_close(checkpointed, gradient(layer), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_numbers_that_it_captured():
    def attend(low, high):
        return flex_attention(x, x, x, mask_mod=lambda b, h, q, k: (low <= k) & (k < high))

    x = X.to("cuda", torch.bfloat16)
    for low in range(3, 8):
        attend(low, low + 9)
    wanted = attend(2, 11)
    graph, output = captured(lambda: attend(2, 11))
    attend(1, 5)
    graph.replay()
    assert torch.equal(output, wanted)
