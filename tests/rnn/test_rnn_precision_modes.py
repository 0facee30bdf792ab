"""Each mode has its own error in every result, and no one product of a layer falls below it.

Each check of the GPU is followed by the proof that it notices a single lowered product.
"""

import pytest
import torch
from recurrences import LARGE_BATCH, MODES, SMALL_BATCH, every_kind, run, shape_of

from torchkeel.testing.rnn.layers import Shape, random_inputs
from torchkeel.testing.rnn.oracle import Oracle
from torchkeel.testing.rnn.reference import FORMATS, PRODUCTS, evaluate

both_tilings = pytest.mark.parametrize("batch", [SMALL_BATCH, LARGE_BATCH])


def balanced(kind, batch, steps, device):
    """Frequent resets to states of unit scale make the recurrent product count as the input's."""
    shape = shape_of(kind, batch, steps, hidden=80, features=64)
    return shape, random_inputs(shape, device, reset_rate=0.5)


def beyond_limits(oracle, results, mode):
    errors, limits = oracle.relative_errors(results), oracle.relative_limits(mode)
    return {
        name: f"{errors[name]:.1e} > {limit:.1e}"
        for name, limit in limits.items()
        if not errors[name] <= limit
    }


def emulate(inputs, mode, lowered=None):
    formats = dict.fromkeys(PRODUCTS, mode) | (lowered or {})
    return evaluate(inputs, {product: FORMATS[name] for product, name in formats.items()})


@pytest.mark.gpu
@every_kind
@both_tilings
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("mode", MODES)
def test_every_result_has_the_error_of_its_mode(kind, batch, steps, mode):
    shape, inputs = balanced(kind, batch, steps, "cuda")
    oracle, results = Oracle(inputs), run(shape, inputs, mode)
    assert beyond_limits(oracle, results, mode) == {}
    if mode == "tf32":  # It does trade accuracy away, so the argument has an effect.
        assert beyond_limits(oracle, results, "tf32x3").keys() == results.keys()


@every_kind
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    ("mode", "lower"), [("ieee", "tf32"), ("tf32x3", "tf32"), ("tf32", "bfloat16")]
)
def test_limits_notice_any_one_product_in_a_lower_format(kind, steps, mode, lower):
    _, inputs = balanced(kind, SMALL_BATCH, steps, "cpu")
    oracle = Oracle(inputs)
    for product in PRODUCTS:
        noticed = beyond_limits(oracle, emulate(inputs, mode, {product: lower}), mode)
        assert bool(noticed) == (f"weight_{product.weight}_l0" in inputs.weights), product


def last_bit_probe(product, batch, device):
    """A step in which one result shows the last bit of an operand of `product`, and its name.

    Random inputs cannot tell `ieee` from `tf32x3`, since float32 sums lose as much as the split
    does. Here every sum is exact: all is zero but for powers of two and one 24-bit operand.
    """
    shape = Shape("LSTM", batch, steps=1, hidden=24, features=16, projection=16)
    noise = random_inputs(shape, device, reset_rate=None)
    inputs = noise.map(torch.zeros_like)
    name = f"weight_{product.weight}_l0"
    weight, random_weight = inputs.weights[name], noise.weights[name]

    if product.weight == "hr":
        if product.result == "data gradient":  # Gates are 1/2, and tanh has a slope of 1.
            weight.copy_(random_weight)
            inputs.upstream["output"][..., 0] = 1
            return shape, inputs, "grad first cell"
        inputs.weights["bias_ih_l0"].view(4, -1)[[1, 3]] = 200  # Opens two gates fully,
        inputs.hx[1][:, 0, 0] = 200  # so that one unit of one sequence is 1.
        if product.result == "forward":
            weight.copy_(random_weight)
            return shape, inputs, "output"
        inputs.upstream["output"].copy_(noise.upstream["output"])
        return shape, inputs, f"grad {name}"

    data, data_name = (
        (inputs.input, "input") if product.weight == "ih" else (inputs.hx[0], "first hidden")
    )
    if product.result == "forward":  # A bias cancels the last bit, or a gate saturates.
        weight[24:48, 0], weight[24:48, 1] = 1 + 3 * 2**-13, 1 + 3 * 2**-13 + 2**-23
        data[..., 0], data[..., 1] = 2**31, -(2**31)
        inputs.weights["bias_ih_l0"][24:48] = 2 ** (31 - 23)
        inputs.hx[1].fill_(1)
        return shape, inputs, "cell"
    inputs.upstream["cell"][:, 0, 0] = 1
    if product.result == "data gradient":
        weight.copy_(random_weight)
        return shape, inputs, f"grad {data_name}"
    data.copy_(noise.input)
    return shape, inputs, f"grad {name}"


def keeps_last_bit(inputs, results, name):
    exact = evaluate(inputs)[name]
    return results[name].allclose(exact.float(), rtol=0, atol=1e-30)


every_product = pytest.mark.parametrize("product", PRODUCTS, ids=" ".join)


@pytest.mark.gpu
@both_tilings
@every_product
def test_ieee_keeps_the_last_bit_of_every_product(product, batch):
    shape, inputs, name = last_bit_probe(product, batch, "cuda")
    assert keeps_last_bit(inputs, run(shape, inputs, "ieee"), name)


@every_product
def test_last_bit_probe_passes_the_cpu_and_notices_its_product_in_tf32x3(product):
    shape, inputs, name = last_bit_probe(product, SMALL_BATCH, "cpu")
    assert keeps_last_bit(inputs, run(shape, inputs, "ieee"), name)
    assert not keeps_last_bit(inputs, emulate(inputs, "ieee", {product: "tf32x3"}), name)


@pytest.mark.gpu
@every_kind
def test_the_smallest_layers_are_exact_even_in_tf32(kind):
    shape = shape_of(kind, SMALL_BATCH, 4, hidden=32, features=64)
    inputs = random_inputs(shape, "cuda", reset_rate=0.5)
    assert beyond_limits(Oracle(inputs), run(shape, inputs, "tf32"), "ieee") == {}
