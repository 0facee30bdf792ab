"""Small runs of every kernel path, to be watched by compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \\
        python -m pytest -m "sanitizer and gpu" tests/rnn

Without the caching allocator each tensor is an allocation of its own, so a step outside it shows.
Inputs and references are made on the CPU, which keeps PyTorch's kernels out of the slow run.
"""

import pytest
from nests import moved
from recurrences import DTYPES, LARGE_BATCH, SMALL_BATCH, runner, shape_of

from torchkeel.testing.rnn.layers import random_inputs
from torchkeel.testing.rnn.oracle import Oracle

pytestmark = [pytest.mark.sanitizer, pytest.mark.gpu]


@pytest.mark.parametrize(
    ("loop", "kind", "format_", "batch", "steps", "hidden"),
    [
        ("sm80", "LSTM", "tf32", SMALL_BATCH, 3, 100),
        ("sm80", "LSTM", "tf32", 1, 1, 5),
        ("sm80", "LSTM", "tf32", 3, 2, 1100),
        ("sm80", "LSTM", "tf32", SMALL_BATCH, 1, 104),
        ("sm80", "GRU", "bfloat16", SMALL_BATCH, 1, 104),
        ("sm80", "projected", "tf32x3", SMALL_BATCH, 3, 100),
        ("sm80", "GRU", "ieee", SMALL_BATCH, 3, 100),
        ("sm80", "GRU", "bfloat16", LARGE_BATCH, 2, 201),
        ("narrow", "GRU", "ieee", SMALL_BATCH, 3, 50),
        ("resident", "LSTM", "tf32", SMALL_BATCH, 3, 50),
        ("resident", "GRU", "bfloat16", SMALL_BATCH, 3, 201),
        ("sm90-rows", "LSTM", "float16", 37, 3, 100),
        ("sm90-steps", "GRU", "tf32", 130, 3, 201),
        ("stepwise", "projected", "float64", SMALL_BATCH, 3, 25),
    ],
)
def test_ragged_tiles_in_both_directions_match(
    monkeypatch, loop, kind, format_, batch, steps, hidden
):
    monkeypatch.setenv("TORCHKEEL_RNN_LOOP", loop)
    shape = shape_of(kind, batch, steps, hidden, 8 if steps == 1 else 7, bidirectional=True)
    inputs = random_inputs(shape, "cpu", DTYPES[format_], reset_rate=0.3)
    results = runner(shape, inputs.to("cuda"), format_).forward_and_backward()
    Oracle(inputs).check(moved(results, "cpu"), format_)
