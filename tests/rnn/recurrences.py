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
KINDS = ["LSTM", "projected", "GRU", "RNN"]
LAYOUTS = ["time-major", "batch-first", "packed"]
every_kind = pytest.mark.parametrize("kind", KINDS)

# From about 200 units the GPU tiles these differently, and compiles kernels for each tiling.
SMALL_BATCH, LARGE_BATCH = 17, 4100

# The CPU has one way to multiply float32.
DEVICES_AND_FORMATS = [
    *(("cpu", name) for name in ("ieee", "bfloat16", "float16", "float64")),
    *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in DTYPES),
]


def shape_of(kind, batch, steps, hidden, features=7, **options):
    cell = "LSTM" if kind == "projected" else kind
    projection = hidden * 5 // 8 if kind == "projected" else 0
    return Shape(cell, batch, steps, hidden, features, projection, **options)


def runner(shape, inputs, format_, **options):
    return Runner(rnn, shape, inputs, precision=format_ if format_ in MODES else "auto", **options)


def run(shape, inputs, format_, **options):
    ours = runner(shape, inputs, format_, **options)
    with poisoned_outputs(inputs.input.device):
        return ours.forward_and_backward()


def assert_matches(shape, inputs, format_, **options):
    results = run(shape, inputs, format_, **options)
    # The CPU is exact whatever mode it is asked for.
    exact = format_ in MODES and not inputs.input.is_cuda
    return Oracle(inputs).check(results, "ieee" if exact else format_)


def check(shape, device, format_, reset_rate=0.2, layout="time-major", **options):
    inputs = random_inputs(shape, device, DTYPES[format_], reset_rate=reset_rate, **options)
    if layout == "packed":
        generator = torch.Generator().manual_seed(0)
        lengths = torch.randint(shape.steps, (shape.batch,), generator=generator) + 1
        inputs = inputs._replace(lengths=lengths)
    return assert_matches(shape, inputs, format_, batch_first=layout == "batch-first")
