"""The oracle admits what a right kernel gives, and rejects what a slightly wrong one does."""

import pytest
import torch
from operands import random_operands, without_signs

from torchkeel.testing import sparse as oracle
from torchkeel.testing.sparse import Oracle
from torchkeel.testing.tolerance import Mismatch


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Oracle, "_has_short_accumulator", lambda self: True)


def short_accumulator_product(operands, run):
    """As a tensor core adds: 64 features at a time, each term cut to 14 bits of the largest.

    After `run` features the sum moves to float32.
    """

    def truncated(terms, largest):
        ulp = 2.0 ** (largest.frexp().exponent.double() - 14)
        return (terms / ulp).trunc() * ulp

    total = 0
    for part in (operands.input.double()[:, None] * operands.weight.double()).split(run, -1):
        partial = torch.zeros_like(part[..., :1])
        for step in part.split(64, -1):
            terms = torch.cat([partial, step], -1)
            partial = truncated(terms, terms.abs().amax(-1, True)).sum(-1, True)
            partial = truncated(partial, partial)
        total = total + partial.squeeze(-1).float()
    return total * operands.weight_scale * operands.input_scale[:, None]


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("positive", [False, True], ids=["signed", "positive"])
@pytest.mark.parametrize("in_features", [20, 300, 8192])
def test_bound_admits_a_short_accumulator(in_features, positive):
    operands = random_operands((12, 24, in_features), "cpu")
    operands = without_signs(operands) if positive else operands
    for run, fast_accum in (oracle.SHORT_RUN, False), (in_features, True):
        output = short_accumulator_product(operands, run)
        assert 0.03 < Oracle(operands).check_against_bound(output, fast_accum) < 0.5


@pytest.mark.usefixtures("as_on_a_gpu")
def test_accurate_bound_rejects_fast_accumulation():
    operands = without_signs(random_operands((12, 24, 8192), "cpu"))
    with pytest.raises(Mismatch):
        Oracle(operands).check_against_bound(short_accumulator_product(operands, 8192), False)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_loosest_bound_rejects_one_missing_step_of_a_long_sum():
    operands = random_operands((12, 24, 14336), "cpu")
    cut = operands._replace(input=operands.input[:, :-64], weight=operands.weight[:, :-64])
    with pytest.raises(Mismatch):
        Oracle(operands).check_against_bound(Oracle(cut).exact.bfloat16(), fast_accum=True)


@pytest.mark.parametrize("factor", [torch.nan, torch.inf, 0, 1.05])
def test_one_wrong_element_is_named_even_in_the_smallest_row(factor):
    operands = random_operands((9, 32, 64), "cpu")
    operands.input_scale[7] *= 1e-6
    output = Oracle(operands).exact.bfloat16()
    assert Oracle(operands).check(output, fast_accum=False) <= 0.5
    feature = int((output[7] / operands.weight_scale).abs().argmax())
    output[7, feature] *= factor
    with pytest.raises(Mismatch, match=rf"output\[1::3\]\[2, {feature}\] is .* \(1 of 96 "):
        Oracle(operands, slice(1, None, 3)).check(output, fast_accum=False)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_error_may_be_twice_pytorchs_unless_that_is_wrong(monkeypatch):
    operands = random_operands((9, 32, 1024), "cpu")
    reference = Oracle(operands)
    error = short_accumulator_product(operands, 1024) - reference.exact

    def with_error(factor):
        return (reference.exact + factor * error).float()

    monkeypatch.setattr(oracle, "dense_fp8", lambda *_: with_error(1))
    reference.check(with_error(1.99), fast_accum=True)
    with pytest.raises(Mismatch):
        reference.check(with_error(2.01), fast_accum=True)

    monkeypatch.setattr(oracle, "dense_fp8", lambda *_: with_error(100))
    with pytest.raises(Mismatch):
        reference.check(with_error(100), fast_accum=True)
