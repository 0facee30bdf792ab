"""Outputs and every gradient against the float64 step loop."""

import math

import pytest
import torch
from recurrences import (
    DEVICES_AND_FORMATS,
    DTYPES,
    LARGE_BATCH,
    MODES,
    SMALL_BATCH,
    assert_matches,
    check,
    every_kind,
    run,
    runner,
    shape_of,
)

from torchkeel.testing.rnn.layers import call, random_inputs

every_format = pytest.mark.parametrize(("where", "format_"), DEVICES_AND_FORMATS)
every_reset_rate = pytest.mark.parametrize(
    "reset_rate", [None, 0.2, 1], ids=["no resets", "random resets", "every step"]
)


@every_kind
@every_format
@every_reset_rate
def test_both_directions_match(kind, where, format_, reset_rate):
    check(shape_of(kind, SMALL_BATCH, 7, 24, bidirectional=True), where, format_, reset_rate)


@every_kind
@every_format
def test_all_states_of_two_layers_match(kind, where, format_):
    shape = shape_of(kind, SMALL_BATCH, 4, 24, layers=2, bidirectional=True)
    check(shape, where, format_, all_states=True)


@every_kind
@pytest.mark.parametrize("layout", ["batch-first", "packed"])
@pytest.mark.parametrize("all_states", [False, True], ids=["last", "all"])
@pytest.mark.parametrize("format_", ["tf32", "float64"])
def test_other_layouts_match(device, kind, layout, all_states, format_):
    shape = shape_of(kind, SMALL_BATCH, 7, 24, bidirectional=True)
    check(shape, device, format_, layout=layout, all_states=all_states)


@pytest.mark.parametrize("layout", ["batch-first", "packed"])
@pytest.mark.parametrize(("batch", "steps", "hidden"), [(100, 13, 16), (3, 4, 256)])
def test_other_layouts_match_where_the_cpu_shares_the_work(layout, batch, steps, hidden):
    check(
        shape_of("LSTM", batch, steps, hidden, bidirectional=True), "cpu", "bfloat16", layout=layout
    )


@pytest.mark.parametrize("format_", ["ieee", "float64"])
def test_relu_matches(device, format_):
    check(
        shape_of("RNN", SMALL_BATCH, 7, 24, bidirectional=True, nonlinearity="relu"),
        device,
        format_,
    )


@every_kind
@pytest.mark.parametrize("mode", MODES)
def test_resets_without_states_or_biases_give_zeros(device, kind, mode):
    shape = shape_of(kind, SMALL_BATCH, 5, 24, bidirectional=True, bias=False)
    check(shape, device, mode, hx=False, reset_states=False)


@every_kind
@pytest.mark.parametrize("all_states", [False, True], ids=["last", "all"])
def test_gradient_through_one_result_alone_matches(device, kind, all_states):
    shape = shape_of(kind, SMALL_BATCH, 4, 24, bidirectional=True)
    inputs = random_inputs(shape, device, reset_rate=0.2, all_states=all_states)
    for name, gradient in inputs.upstream.items():
        assert_matches(shape, inputs._replace(upstream={name: gradient}), "ieee")


@every_kind
@pytest.mark.parametrize("format_", ["ieee", "tf32", "bfloat16"])
@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "features"),
    [(300, 3, 1, 1), (17, 6, 5, 3), (1, 9, 100, 33), (17, 1, 100, 100), (3, 3, 256, 256)],
)
def test_awkward_sizes_match(device, kind, format_, batch, steps, hidden, features):
    check(shape_of(kind, batch, steps, hidden, features), device, format_)


@every_kind
@pytest.mark.parametrize(("batch", "steps"), [(3, 0), (0, 3)], ids=["no steps", "no sequences"])
def test_empty_input_passes_the_state_and_its_gradient_through(device, kind, batch, steps):
    check(shape_of(kind, batch, steps, 24, bidirectional=True), device, "ieee")


@every_kind
def test_large_batch_matches(device, kind):
    check(shape_of(kind, LARGE_BATCH, 2, 5), device, "ieee")


@every_kind
@pytest.mark.parametrize("format_", ["ieee", "bfloat16"])
def test_error_does_not_build_up_over_a_long_memory(device, kind, format_):
    shape = shape_of(kind, 3, 100, 24)
    inputs = random_inputs(shape, device, DTYPES[format_], reset_rate=0.005)
    inputs.weights["bias_hh_l0"][24:48] += 2  # The gate that keeps the state, in either cell.
    assert_matches(shape, inputs, format_)


@every_kind
@pytest.mark.parametrize("mode", ["ieee", "tf32"])
def test_saturated_gates_match(device, kind, mode):
    shape = shape_of(kind, SMALL_BATCH, 4, 24)
    inputs = random_inputs(shape, device, reset_rate=0.2)
    inputs.weights["bias_ih_l0"][::5] = 200  # exp overflows float32 from 89.
    inputs.weights["bias_ih_l0"][1::5] = -200
    assert_matches(shape, inputs, mode)


@every_kind
@every_format
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_does_not_cross_a_reset(kind, where, format_, poison):
    """One episode is poisoned, forward and backward. Nothing outside it changes by a bit."""
    shape = shape_of(kind, SMALL_BATCH, 6, 24, bidirectional=True)
    clean = random_inputs(shape, where, DTYPES[format_], reset_rate=0, all_states=True)
    row, episode = 3, slice(2, 4)
    clean.resets[[episode.start, episode.stop], row] = True
    dirty = clean.map(torch.clone)
    for tensor in dirty.input, *dirty.upstream.values():
        tensor[episode, row] = poison
    for part in dirty.reset_states:
        part[~clean.resets] = poison  # Never read.

    expected, actual = run(shape, clean, format_), run(shape, dirty, format_)
    assert not actual["grad input"][episode, row].isfinite().any()
    for name in expected.keys() - {f"grad {weight}" for weight in clean.weights}:
        for result in expected[name], actual[name]:
            if name.startswith("grad reset"):
                result[episode.start, row, 0] = result[episode.stop, row, 1] = 0
            elif not name.startswith("grad first"):
                result[episode, row] = 0
        assert actual[name].equal(expected[name]), name


@every_kind
@pytest.mark.parametrize("format_", ["ieee", "tf32", "bfloat16"])
def test_nan_in_a_dropped_first_state_reaches_no_gradient(device, kind, format_):
    shape = shape_of(kind, SMALL_BATCH, 3, 24)
    inputs = random_inputs(shape, device, DTYPES[format_], reset_rate=0.5)
    for part in inputs.hx:
        part[:, inputs.resets[0]] = math.nan
    for part in inputs.reset_states:
        part[~inputs.resets] = math.nan
    assert_matches(shape, inputs, format_)


@every_kind
@pytest.mark.parametrize("all_states", [False, True], ids=["last", "all"])
def test_passes_gradcheck(device, kind, all_states):
    shape = shape_of(kind, 2, 3, 2, features=2, bidirectional=True)
    inputs = random_inputs(shape, device, torch.float64, reset_rate=0, all_states=all_states)
    inputs.resets[0, 0] = inputs.resets[2, 0] = inputs.resets[1, 1] = True
    ours = runner(shape, inputs, "float64")

    def forward(*_):  # gradcheck changes the leaves in place.
        output, state = call(ours.layer, ours.inputs)
        return output, *state

    assert torch.autograd.gradcheck(forward, tuple(ours.inputs.differentiable().values()))
