"""Runs `scaled_linear` and holds it to the float64 oracle."""

import contextlib

import torch
from operands import packed
from poison import poisoned_outputs

from torchkeel.sparse import scaled_linear
from torchkeel.testing.sparse import Oracle
from torchkeel.testing.tolerance import Mismatch


def run(arguments, out_dtype, fast_accum):
    with poisoned_outputs(arguments[0].device):
        output = scaled_linear(*arguments, out_dtype, fast_accum=fast_accum)
    assert output.dtype == out_dtype
    return output


@contextlib.contextmanager
def noting(operands, *details):
    """A failure gives the case, since most tests loop over several."""
    try:
        yield
    except AssertionError as error:
        sides = [f"{list(x.shape)} {x.dtype}" for x in (operands.input, operands.weight)]
        raise Mismatch(f"input {sides[0]}, weight {sides[1]}, {details}: {error}") from None


def assert_accurate(operands, out_dtype, fast_accum):
    output = run(packed(operands), out_dtype, fast_accum)
    with noting(operands, out_dtype):
        Oracle(operands).check(output, fast_accum)
    return output


def assert_equals_exact(output, operands):
    """For `integer_operands`, where only the last conversion may round."""
    with noting(operands, output.dtype):
        expected = Oracle(operands).exact.to(output.dtype)
        torch.testing.assert_close(output, expected, rtol=0, atol=0)


def assert_exact(operands, out_dtype, fast_accum):
    assert_equals_exact(run(packed(operands), out_dtype, fast_accum), operands)
