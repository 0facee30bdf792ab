"""Runs torchkeel's recurrent layers in each format, beside the oracle."""

import pytest
import torch
from poison import poisoned_outputs

from torchkeel import rnn
from torchkeel.testing.rnn.layers import Runner, Shape, random_inputs
from torchkeel.testing.rnn.oracle import Oracle

MODES = ["ieee", "tf32x3", "tf32"]
DTYPES = {
    **dict.fromkeys(MODES, torch.float32),
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}
KINDS = ["LSTM", "projected", "GRU"]
every_kind = pytest.mark.parametrize("kind", KINDS)

# From about 200 units the GPU tiles these differently, and compiles kernels for each tiling.
SMALL_BATCH, LARGE_BATCH = 17, 4100

# The CPU has one way to multiply float32, and the GPU has no float64.
DEVICES_AND_FORMATS = [
    *(("cpu", name) for name in ("ieee", "bfloat16", "float16", "float64")),
    *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in DTYPES if name != "float64"),
]


def shape_of(kind, batch, steps, hidden, features=7, **options):
    cell = "GRU" if kind == "GRU" else "LSTM"
    projection = hidden * 5 // 8 if kind == "projected" else 0
    return Shape(cell, batch, steps, hidden, features, projection, **options)


def runner(shape, inputs, format_):
    return Runner(rnn, shape, inputs, precision=format_ if format_ in MODES else "auto")


def run(shape, inputs, format_):
    ours = runner(shape, inputs, format_)
    with poisoned_outputs(inputs.input.device):
        return ours.forward_and_backward()


def assert_matches(shape, inputs, format_):
    results = run(shape, inputs, format_)
    # The CPU is exact whatever mode it is asked for.
    exact = format_ in MODES and not inputs.input.is_cuda
    Oracle(inputs).check(results, "ieee" if exact else format_)


def check(shape, device, format_, reset_rate=0.2, **options):
    inputs = random_inputs(shape, device, DTYPES[format_], reset_rate=reset_rate, **options)
    assert_matches(shape, inputs, format_)
