"""Each of the GPU's time loops against the float64 step loop, whichever the planner would pick."""

import math

import pytest
import torch
from operator_rules import assert_repeats_exactly
from recurrences import DTYPES, LAYOUTS, check, run, runner, shape_of

from torchkeel.testing.rnn.layers import random_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("return_gpu_memory")]


LOOPS = ["narrow", "resident", "sm90-rows", "sm90-steps", "sm80", "stepwise"]


@pytest.fixture(params=LOOPS, autouse=True)
def _loop(request, monkeypatch):
    """A layer that the loop cannot take runs on the planner's choice."""
    monkeypatch.setenv("TORCHKEEL_RNN_LOOP", request.param)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "format_", "batch", "steps", "hidden"),
    [
        ("LSTM", "tf32", 8, 40, 64),  # One thread block holds the weights.
        ("GRU", "float16", 1100, 5, 29),
        ("GRU", "bfloat16", 37, 6, 100),
        ("RNN", "float16", 17, 6, 201),  # No strip is aligned.
        ("LSTM", "tf32", 20, 6, 650),
        ("LSTM", "float16", 130, 5, 1024),  # Clusters split the terms.
        ("GRU", "tf32", 4100, 4, 256),  # There are more tiles than multiprocessors.
    ],
)
def test_both_directions_match(layout, kind, format_, batch, steps, hidden):
    shape = shape_of(kind, batch, steps, hidden, 8, bidirectional=True)
    check(shape, "cuda", format_, layout=layout, all_states=layout == "batch-first")


@pytest.mark.parametrize("_loop", ["narrow"], indirect=True)
@pytest.mark.parametrize("layout", ["time-major", "packed"])
@pytest.mark.parametrize(("kind", "hidden"), [("LSTM", 20), ("GRU", 50), ("RNN", 32)])
def test_a_few_sequences_of_a_small_layer_may_have_any_length(layout, kind, hidden):
    """Two teams of threads take such a layer's turns, and either may take the last."""
    for steps in range(1, 5):
        shape = shape_of(kind, 5, steps, hidden, bidirectional=True)
        check(shape, "cuda", "tf32", reset_rate=0.3, layout=layout)


def test_a_packed_batch_may_be_longer_than_one_table_of_steps():
    check(shape_of("GRU", 5, 1300, 40), "cuda", "tf32", reset_rate=0.05, layout="packed")


def test_relu_keeps_small_whole_numbers_exact():
    shape = shape_of("RNN", 9, 4, 160, 8, nonlinearity="relu")
    inputs = random_inputs(shape, "cpu", reset_rate=0.2).map(torch.round)
    inputs.weights["weight_ih_l0"].copy_(torch.eye(8).repeat(20, 1))
    inputs.weights["weight_hh_l0"].copy_(torch.eye(160).roll(37, 0) - torch.eye(160).roll(90, 0))
    wanted = run(shape, inputs, "ieee")
    for name, result in run(shape, inputs.to("cuda"), "tf32").items():
        assert result.cpu().equal(wanted[name]), name


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_sequence_changes_no_other(poison):
    shape = shape_of("RNN", 17, 6, 201, 8, bidirectional=True)
    clean = random_inputs(shape, "cuda", torch.float16, reset_rate=0.1)
    dirty = clean.map(torch.clone)
    for tensor in dirty.input, *dirty.hx, *dirty.upstream.values():
        tensor[:, 3] = poison
    others = [row for row in range(shape.batch) if row != 3]
    wanted, results = run(shape, clean, "float16"), run(shape, dirty, "float16")
    for name in "output", "hidden", "grad input", "grad first hidden":
        assert results[name][:, others].equal(wanted[name][:, others]), name


@pytest.mark.parametrize(
    ("kind", "format_", "batch", "hidden"),
    [("LSTM", "float16", 130, 1024), ("GRU", "tf32", 4100, 256), ("LSTM", "tf32", 5, 20)],
)
def test_repeats_give_the_same_bits(kind, format_, batch, hidden):
    shape = shape_of(kind, batch, 9, hidden, 8)
    ours = runner(shape, random_inputs(shape, "cuda", DTYPES[format_], reset_rate=0.1), format_)
    assert_repeats_exactly(ours.forward_and_backward(), ours.forward_and_backward, repeats=20)
