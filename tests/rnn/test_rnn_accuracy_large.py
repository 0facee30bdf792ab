"""Sizes at which the GPU's kernels tile, stream their weights and need 64-bit offsets."""

import pytest
import torch
from operator_rules import assert_repeats_exactly
from recurrences import DTYPES, LARGE_BATCH, SMALL_BATCH, check, every_kind, runner, shape_of

from torchkeel.testing.rnn.layers import random_inputs
from torchkeel.testing.rnn.oracle import Oracle

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("return_gpu_memory")]

every_format = pytest.mark.parametrize("format_", [name for name in DTYPES if name != "float64"])


@every_kind
@every_format
@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "features"),
    [
        (300, 9, 256, 256),
        (LARGE_BATCH, 5, 256, 64),
        (LARGE_BATCH, 1, 100, 33),
        (SMALL_BATCH, 5, 1100, 40),  # The weights do not fit in shared memory.
    ],
)
def test_large_sizes_match(kind, format_, batch, steps, hidden, features):
    check(shape_of(kind, batch, steps, hidden, features, bidirectional=True), "cuda", format_)


@every_kind
@pytest.mark.parametrize("reset_rate", [None, 1], ids=["no resets", "every step"])
def test_all_states_of_a_large_batch_match(kind, reset_rate):
    shape = shape_of(kind, LARGE_BATCH, 3, 201, bidirectional=True)  # An odd number of tiles.
    check(shape, "cuda", "tf32x3", reset_rate, all_states=True)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@every_format
@pytest.mark.parametrize(("batch", "hidden", "features"), [(1, 8, 8), (300, 104, 200)])
def test_a_step_in_one_launch_matches(cell, format_, batch, hidden, features):
    shape = shape_of(cell, batch, 1, hidden, features, bidirectional=True)
    check(shape, "cuda", format_, reset_rate=0.3)
    check(shape, "cuda", format_, reset_rate=0.3, hx=False, all_states=True)
    check(shape._replace(bias=False), "cuda", format_, reset_rate=0.3, reset_states=False)


@pytest.mark.parametrize("steps", [1, 3])
def test_an_infinite_input_saturates_the_gates_in_tf32x3(steps):
    shape = shape_of("LSTM", SMALL_BATCH, steps, 24, 8)
    inputs = random_inputs(shape, "cuda", reset_rate=None)
    inputs.input[0, :, 3] = torch.inf
    exact, split = (runner(shape, inputs, mode).forward()[0] for mode in ("ieee", "tf32x3"))
    assert exact.isfinite().all()
    torch.testing.assert_close(split, exact)


@every_kind
def test_large_batch_with_large_weights_matches(kind):
    check(shape_of(kind, LARGE_BATCH, 3, 1100), "cuda", "tf32")


@pytest.mark.parametrize(
    ("cell", "format_"), [("LSTM", "tf32"), ("LSTM", "float16"), ("GRU", "bfloat16")]
)
def test_4096_units_match(cell, format_):
    check(shape_of(cell, 130, 3, 4096, 64), "cuda", format_)


@every_kind
@pytest.mark.parametrize("format_", ["ieee", "tf32", "bfloat16"])
@pytest.mark.parametrize(
    ("batch", "steps", "hidden"), [(300, 40, 256), (LARGE_BATCH, 4, 256), (SMALL_BATCH, 20, 1100)]
)
def test_repeats_give_the_same_bits(kind, format_, batch, steps, hidden):
    shape = shape_of(kind, batch, steps, hidden)
    ours = runner(shape, random_inputs(shape, "cuda", DTYPES[format_], reset_rate=0.1), format_)
    assert_repeats_exactly(ours.forward_and_backward(), ours.forward_and_backward, repeats=20)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_batch_times_steps_times_gates_may_pass_two_to_the_31(cell):
    shape = shape_of(cell, batch=180_000, steps=64, hidden=64, features=8)
    assert shape.batch * shape.steps * 3 * shape.hidden > 2**31
    check_some_rows(shape, "cuda")


def check_some_rows(shape, device):
    """Only they have upstream gradients, so the weights' gradients are theirs alone."""
    rows = torch.linspace(0, shape.batch - 1, 40, device=device).long()
    few = shape._replace(batch=len(rows))
    small = random_inputs(few, device, torch.bfloat16, reset_rate=0.1, reset_states=False)

    def among(make, tensor):
        size = len(tensor), shape.batch, *tensor.shape[2:]
        return make(size, dtype=tensor.dtype, device=device).index_copy_(1, rows, tensor)

    large = small._replace(
        input=among(torch.randn, small.input),
        hx=tuple(among(torch.randn, part) for part in small.hx),
        resets=among(torch.zeros, small.resets),
        upstream={name: among(torch.zeros, x) for name, x in small.upstream.items()},
    )
    results = runner(shape, large, "bfloat16").forward_and_backward()
    chosen = {name: x[:, rows] if x.dim() == 3 else x for name, x in results.items()}
    Oracle(small).check(chosen, "bfloat16")
    assert results["output"].isfinite().all()
    assert not results["grad input"].index_fill_(1, rows, 0).any()
