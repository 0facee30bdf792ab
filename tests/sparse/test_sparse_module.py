"""`SparseLinear` behaves as a module should."""

import copy

import pytest
import torch
from copies import through_pickle, through_torch_save
from tiny_models import assert_rounds_to, keep_top_two, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchkeel.sparse import SparseLinear, quantize_rows

IN, OUT = 70, 19  # No tile divides either, and the last group is partial.


@pytest.fixture
def dense(device):
    torch.manual_seed(0)
    return nn.Linear(IN, OUT, device=device)


@pytest.fixture
def layer(dense):
    return SparseLinear.from_dense(dense)


@pytest.fixture
def x(dense):
    return torch.randn(2, 3, IN, device=dense.weight.device)


def test_from_dense_keeps_the_two_largest_of_every_four(dense):
    before = snapshot(dense)
    assert_rounds_to(SparseLinear.from_dense(dense), keep_top_two(dense.weight, dense.weight.abs()))
    assert snapshot(dense) == before


def test_equal_weights_still_give_two_of_every_four(dense):
    nn.init.ones_(dense.weight)
    kept = SparseLinear.from_dense(dense).dequantize() != 0
    assert (kept == (torch.arange(IN, device=kept.device) % 4 < 2)).all()


@pytest.mark.parametrize("shape", [(IN,), (0, IN), (2, 3, IN)])
@pytest.mark.parametrize("fast_accum", [False, True])
def test_output_is_the_product_of_the_rounded_operands(dense, device, shape, fast_accum):
    layer = SparseLinear.from_dense(dense, fast_accum=fast_accum)
    x = torch.randn(shape, device=device)
    quantized, scale = quantize_rows(x)
    rounded, weight = quantized.double() * scale[..., None], layer.dequantize(torch.float64)
    output = layer(x)
    assert (output.shape, output.dtype) == ((*shape[:-1], OUT), x.dtype)
    # Hopper's and Ada's accumulators have about 14 bits.
    bound = 2**-11 * (rounded.abs() @ weight.abs().T) + 1e-6
    assert ((output - (rounded @ weight.T + dense.bias)).abs() <= bound).all()


def test_zero_rows_give_the_bias(dense, x):
    dense.weight.data[3] = 0
    x[0, 0] = 0
    output = SparseLinear.from_dense(dense)(x)
    assert torch.equal(output[0, 0], dense.bias)
    assert (output[..., 3] == dense.bias[3]).all()


def test_a_layer_without_inputs_gives_its_bias_and_trains_it(device):
    layer = SparseLinear(0, 4, device=device)
    layer.bias.data.fill_(2)
    output = layer(torch.ones(2, 3, 0, device=device))
    output.sum().backward()
    assert torch.equal(output, layer.bias.expand(2, 3, 4))
    assert layer.bias.grad.tolist() == [6] * 4


def test_holds_five_eighths_of_a_byte_for_each_weight(device):
    layer = SparseLinear.from_dense(nn.Linear(256, 64, bias=False, device=device))
    layer(torch.randn(1, 256, device=device, requires_grad=True)).sum().backward()
    held = [*layer.buffers(), *layer.parameters(), *filter(torch.is_tensor, vars(layer).values())]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == 0.625 * 256 * 64 + 4 * 64


@pytest.mark.parametrize("shape", [(IN,), (0, IN), (2, 3, IN)])
def test_gradients_are_those_of_the_dequantised_layer(layer, device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    grad = torch.randn(*shape[:-1], OUT, device=device)
    plain = nn.functional.linear(x, layer.dequantize(), layer.bias)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x).relu_(), (x, layer.bias), grad),
        torch.autograd.grad(plain, (x, layer.bias), grad * (layer(x) > 0)),
    )


def test_inference_mode_changes_nothing(dense, layer, x):
    with torch.inference_mode():
        outputs = layer(x), SparseLinear.from_dense(dense)(x)
    assert all(torch.equal(output, layer(x)) for output in outputs)


def test_autocast_sets_the_output_dtype(layer, x, device):
    x.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        output = layer(x)
    torch.testing.assert_close(output, layer(x).bfloat16())
    output.sum().backward()
    assert (x.grad.dtype, layer.bias.grad.dtype) == (torch.float32, torch.float32)


@pytest.mark.parametrize("how", ["compile", "checkpoint", "reentrant checkpoint"])
def test_wrapped_layer_has_the_same_output_and_gradients(layer, x, how):
    def wrapped(x):
        if how == "compile":
            return torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)(x)
        return checkpoint(layer, x, use_reentrant=how != "checkpoint")

    def results(function):
        leaf, layer.bias.grad = x.clone().requires_grad_(), None
        output = function(leaf)
        output.square().sum().backward()
        return output, leaf.grad, layer.bias.grad

    torch.testing.assert_close(results(wrapped), results(layer))


def through_state_dict(layer):
    empty = SparseLinear(IN, OUT, device=layer.values.device, weight_dtype=layer.values.dtype)
    empty.load_state_dict(through_torch_save(layer.state_dict(), weights_only=True))
    return empty


@pytest.mark.parametrize("weight_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_pickle, through_torch_save, through_state_dict]
)
def test_a_copy_is_equal_and_independent(dense, x, duplicate, weight_dtype):
    layer = SparseLinear.from_dense(dense, weight_dtype=weight_dtype)
    other = duplicate(layer)
    assert snapshot(other) == snapshot(layer)
    assert torch.equal(other(x), layer(x))
    assert other.values.dtype == weight_dtype
    assert other.values.data_ptr() != layer.values.data_ptr()


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.half(), torch.float16),
        (lambda model: model.double().float(), torch.float32),
        (lambda model: model.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda model: model.type(torch.float16), torch.float16),
    ],
)
def test_casts_change_only_the_bias(layer, x, device, cast, dtype):
    before = snapshot(layer)
    cast(nn.Sequential(layer)).to(device)
    after = snapshot(layer)
    assert (before.pop("bias")[0], after.pop("bias")[0]) == (torch.float32, dtype)
    assert after == before
    assert layer(x.to(dtype)).dtype == dtype


def test_a_cast_that_also_moves_takes_every_tensor_along(layer):
    assert all(tensor.is_meta for tensor in layer.to("meta", torch.half).state_dict().values())


@pytest.mark.parametrize(
    ("name", "dtype"), [("values", torch.float8_e5m2), ("weight_scale", torch.float16)]
)
def test_state_dict_of_another_dtype_is_refused(layer, name, dtype):
    state, before = layer.state_dict(), snapshot(layer)
    with pytest.raises(RuntimeError, match=f"{name} must be .*, got {dtype}"):
        layer.load_state_dict(state | {name: state[name].to(dtype)})
    assert snapshot(layer) == before


def test_state_dict_with_impossible_positions_is_refused(layer):
    state, before = layer.state_dict(), snapshot(layer)
    with pytest.raises(RuntimeError, match="meta is damaged"):
        layer.load_state_dict(state | {"meta": torch.full_like(state["meta"], 0x55)})
    assert snapshot(layer) == before


@torch.no_grad()
def test_values_that_a_loader_has_cast_are_refused(layer, device):
    layer._buffers["values"] = layer._buffers["values"].half()
    with pytest.raises(ValueError, match="must hold bytes, got float16"):
        layer(torch.ones(2, 70, device=device))


def test_input_that_only_fits_the_padding_is_refused(layer, device):
    with pytest.raises(ValueError, match=r"must be 70, got shape \[2, 72\]"):
        layer(torch.ones(2, 72, device=device))


def test_wrong_sources_are_refused(dense):
    with pytest.raises(TypeError, match="got Conv1d"):
        SparseLinear.from_dense(nn.Conv1d(4, 4, 1))
    with pytest.raises(ValueError, match="meta device"):
        SparseLinear.from_dense(nn.Linear(4, 4, device="meta"))
    with pytest.raises(ValueError, match=r"weight_dtype .* got torch\.int8"):
        SparseLinear.from_dense(dense, weight_dtype=torch.int8)
    with pytest.raises(ValueError, match=r"weight_scale must have shape \[2\], got \[2, 1\]"):
        SparseLinear.from_quantized(torch.zeros(2, 4, dtype=torch.float8_e5m2), torch.ones(2, 1))
    dense.weight.data[2, 5] = torch.inf
    with pytest.raises(ValueError, match=r"must be finite, got inf at \[2, 5\]"):
        SparseLinear.from_dense(dense)
