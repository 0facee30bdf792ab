"""The reference agrees with torch.nn, and its tolerance rejects what it should."""

import itertools
import math

import pytest
import torch
from recurrences import DTYPES, every_kind, shape_of

from torchkeel.testing.rnn.layers import Runner, random_inputs
from torchkeel.testing.rnn.oracle import Oracle
from torchkeel.testing.rnn.reference import FORMATS, evaluate
from torchkeel.testing.tolerance import Mismatch


@every_kind
def test_reference_without_resets_is_torch_nn(kind):
    shape = shape_of(kind, 3, 4, 5, layers=2, bidirectional=True)
    inputs = random_inputs(shape, "cpu", torch.float64, reset_rate=None)
    Oracle(inputs).check(Runner(torch.nn, shape, inputs).forward_and_backward(), "float64")


@every_kind
def test_reference_with_resets_is_torch_nn_on_each_episode(kind):
    shape = shape_of(kind, 1, 7, 5, bidirectional=True)
    inputs = random_inputs(shape, "cpu", torch.float64, reset_rate=0)
    inputs.resets[[0, 2, 3]] = True
    episodes = []
    for start, stop in itertools.pairwise([0, 2, 3, 7]):
        hx = tuple(
            torch.stack([stored[start, :, 0], stored[stop, :, 1] if stop < 7 else first[1]])
            for first, stored in zip(inputs.hx, inputs.reset_states, strict=True)
        )
        alone = inputs._replace(input=inputs.input[start:stop], hx=hx, resets=None, reset_states=())
        episodes.append(Runner(torch.nn, shape, alone).forward()[0])
    torch.testing.assert_close(evaluate(inputs)["output"], torch.cat(episodes))


def test_tf32_rounds_to_the_nearest_of_eleven_bits():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    x = x[x.abs() > 1e-3]  # Where float16 has as many.
    assert FORMATS["tf32"].operands(x).equal(x.half().float())


@pytest.mark.parametrize("format_", FORMATS)
def test_tolerance_rejects_nan_a_tenth_too_much_and_one_missed_reset(format_):
    shape = shape_of("projected", 5, 6, 24)
    inputs = random_inputs(shape, "cpu", DTYPES[format_], reset_rate=0.2, reset_states=False)
    oracle = Oracle(inputs)
    right = oracle.baseline(format_)
    assert oracle.check(right, format_) <= 0.5

    for (name, x), factor in itertools.product(right.items(), [1.1, math.nan]):
        with pytest.raises(Mismatch, match=f"of {name} are wrong"):
            oracle.check(right | {name: x * factor}, format_)

    missed = inputs.resets.clone()
    missed[tuple(missed.nonzero()[-1])] = False
    with pytest.raises(Mismatch):
        oracle.check(Oracle(inputs._replace(resets=missed)).baseline(format_), format_)
