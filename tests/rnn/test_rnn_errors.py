"""A wrong argument names the layer, the requirement and the value."""

import re

import pytest
import torch
from layouts import every_other_element
from nests import each
from torch.nn.utils.parametrize import register_parametrization
from torch.nn.utils.rnn import pack_sequence
from torch.utils.flop_counter import FlopCounterMode
from twins import HIDDEN, INPUTS, every_cell, make, random_arguments

from torchkeel import _native, rnn


def raises(error, message):
    return pytest.raises(error, match=re.escape(message))


@every_cell
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("input", lambda x: x[None], "must have 2 or 3 dimensions, got shape [1, 4, 3, 6]"),
        ("input", lambda x: x[0, 0], "must have 2 or 3 dimensions, got shape [6]"),
        ("input", lambda x: x[0, 0, 0], "must have 2 or 3 dimensions, got shape []"),
        ("input", lambda x: x[..., 1:], "must be input_size, 6, got shape [4, 3, 5]"),
        ("hx", lambda x: x[:, :1], "must have shape [1, 3, 10], got [1, 1, 10]"),
        ("hx", lambda x: x[0], "must have shape [1, 3, 10], got [3, 10]"),
        ("hx", torch.Tensor.half, "must have dtype torch.float32, got torch.float16"),
        ("hx", lambda x: x.to("meta"), "got meta"),
        ("resets", lambda x: x.T, "must have shape [4, 3], got [3, 4]"),
        ("resets", torch.Tensor.cfloat, "must have dtype torch.bool, got torch.complex64"),
        ("resets", lambda x: x.to("meta"), "got meta"),
        ("reset_states", lambda x: x[:, :, 0], "must have shape [4, 3, 1, 10], got [4, 3, 10]"),
        ("reset_states", torch.Tensor.double, "must have dtype torch.float32, got torch.float64"),
        ("reset_states", lambda x: x.to("meta"), "got meta"),
    ],
)
def test_wrong_shape_dtype_or_device_is_named(device, cell, name, change, message):
    layer = make(cell, device)
    arguments = random_arguments(layer)
    arguments[name] = each(change, arguments[name])
    # Without reset states, the call goes straight to C++.
    for call in arguments, {"reset_states": None, name: arguments[name]}:
        with pytest.raises(ValueError, match=f"^{cell}: .*{name}.*{re.escape(message)}$"):
            layer(**arguments | call)


@every_cell
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("fault", ["input", "hx", "weights"])
def test_handler_written_for_torch_nn_catches_a_wrong_argument(cell, bidirectional, fault):
    layer = make(cell, "meta" if fault == "weights" else "cpu", bidirectional=bidirectional)
    arguments = random_arguments(make(cell, bidirectional=bidirectional))
    if fault in arguments:
        arguments[fault] = each(lambda x: x[..., 1:], arguments[fault])
    with pytest.raises(RuntimeError, match=" must ") as caught:
        layer(arguments["input"], arguments["hx"])
    assert isinstance(caught.value, ValueError)


def test_error_of_a_parametrisation_keeps_its_type():
    class Failing(torch.nn.Module):
        def forward(self, weight):
            raise UnicodeError

    layer = make("GRU")
    register_parametrization(layer, "weight_hh_l0", Failing(), unsafe=True)
    with pytest.raises(UnicodeError):
        layer(torch.zeros(2, INPUTS))


def test_cell_state_is_checked_apart_from_a_projected_hidden_state():
    hidden = torch.zeros(1, 3, 4)
    with raises(ValueError, "LSTM: hx[1] must have shape [1, 3, 10], got [1, 3, 4]"):
        make("LSTM", proj_size=4)(torch.zeros(2, 3, INPUTS), (hidden, hidden))


@pytest.mark.parametrize(
    ("cell", "name", "value", "message"),
    [
        ("GRU", "input", [1.0], "input must be a tensor, got list"),
        ("GRU", "input", torch.zeros(4, 3, INPUTS).to_sparse(), "input must be a dense tensor"),
        ("GRU", "hx", torch.zeros(1, 3, HIDDEN).to_sparse(), "hx must be a dense tensor"),
        ("GRU", "hx", (torch.zeros(1),) * 2, "hx must be a tensor, got tuple"),
        ("GRU", "resets", True, "resets must be a tensor, got bool"),
        ("LSTM", "hx", torch.zeros(2), "hx must be a pair of hidden and cell states, got Tensor"),
        ("LSTM", "hx", (torch.zeros(1, 3, HIDDEN), None), "hx[1] must be a tensor, got NoneType"),
        ("LSTM", "hx", [None], "hx must be a pair of hidden and cell states, got 1 items"),
        ("LSTM", "reset_states", (None, None), "reset_states[0] must be a tensor, got NoneType"),
    ],
)
def test_wrong_type_is_named(cell, name, value, message):
    layer = make(cell)
    with raises(TypeError, f"{cell}: {message}"):
        layer(**random_arguments(layer) | {"reset_states": None, name: value})


@every_cell
def test_reset_states_without_resets_are_refused(cell):
    layer = make(cell)
    with raises(ValueError, f"{cell}: reset_states must come with resets"):
        layer(**random_arguments(layer) | {"resets": None})


def test_packed_sequences_are_checked_too():
    layer, packed = make("GRU"), pack_sequence([torch.zeros(3, INPUTS), torch.zeros(1, INPUTS)])
    with raises(ValueError, "GRU: hx must have shape [1, 2, 10], got [1, 3, 10]"):
        layer(packed, torch.zeros(1, 3, HIDDEN))
    with raises(ValueError, "GRU: resets must have shape [4], got [3, 2]"):
        layer(packed, resets=torch.zeros(3, 2, dtype=torch.bool))
    with raises(ValueError, "GRU: input must have 2 dimensions, got shape [4, 1, 6]"):
        layer(packed._replace(data=packed.data[:, None]))
    with raises(ValueError, "GRU: input must have the 4 rows of its batch_sizes, got 3"):
        layer(packed._replace(data=packed.data[1:]))
    for sizes in [1, 3], []:
        with raises(ValueError, f"GRU: batch_sizes must not be empty or increase, got {sizes}"):
            layer(packed._replace(batch_sizes=torch.tensor(sizes, dtype=torch.int64)))


@every_cell
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int64"])
def test_input_of_another_dtype_than_the_weights_is_refused(device, cell, dtype):
    input = torch.zeros(2, INPUTS, device=device, dtype=getattr(torch, dtype))
    with raises(ValueError, f"{cell}: input must have dtype float32, got {dtype}"):
        make(cell, device)(input)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("weight_ih", (40, 5), "have shape [40, 6], got [40, 5]"),
        ("weight_hh", (40, 9), "have shape [40, 10], got [40, 9]"),
        ("weight_hh", (41, 10), "have a multiple of 4 rows and not be empty, got shape [41, 10]"),
        ("weight_hh", (0, 0), "have a multiple of 4 rows and not be empty, got shape [0, 0]"),
        ("bias_ih", (39,), "have shape [40], got [39]"),
        ("bias_hh", (40, 1), "have shape [40], got [40, 1]"),
    ],
)
def test_weight_replaced_by_one_of_another_shape_is_named(name, shape, message):
    layer = make("LSTM")
    setattr(layer, f"{name}_l0", torch.nn.Parameter(torch.zeros(shape)))
    with raises(ValueError, f"LSTM: {name} must {message}"):
        layer(torch.zeros(2, INPUTS))


def test_weights_left_on_meta_are_refused_whether_or_not_a_mode_is_watching():
    layer = make("GRU", "meta")
    with raises(ValueError, "must be on the CPU or a CUDA device, got meta"):
        layer(torch.zeros(2, INPUTS))
    with FlopCounterMode(display=False), raises(ValueError, "on one device, got cpu and meta"):
        layer(torch.zeros(2, INPUTS))


@pytest.mark.gpu
@every_cell
def test_tensors_split_between_the_cpu_and_a_gpu_are_refused(cell):
    layer = make(cell, "cuda")
    arguments = random_arguments(layer)
    for name in "hx", "resets", "reset_states":
        with raises(ValueError, "must be on the input's device, cuda:0, got cpu"):
            layer(**arguments | {name: each(torch.Tensor.cpu, arguments[name])})
    with raises(ValueError, f"{cell}: input must be on device cuda:0, got cpu"):
        layer(arguments["input"].cpu())


def test_constructor_checks_the_nonlinearity():
    with raises(ValueError, "RNN: nonlinearity must be 'tanh' or 'relu', got 'gelu'"):
        rnn.RNN(2, 2, nonlinearity="gelu")


@pytest.mark.parametrize("cell", ["GRU", "RNN"])
def test_only_an_lstm_takes_a_projection(cell):
    with raises(ValueError, f"{cell}: proj_size must be 0, since only an LSTM has one, got 3"):
        getattr(rnn, cell)(2, 4, proj_size=3)


def test_plain_layer_goes_by_its_class_in_errors():
    layer = make("RNN", nonlinearity="relu")
    with raises(ValueError, "RNN: hx must have shape [1, 10], got [1, 9]"):
        layer(torch.zeros(2, INPUTS), torch.zeros(1, 9))
    with raises(ValueError, "RNN: input must have dtype float32, got float64"):
        layer(torch.zeros(2, INPUTS).double())


def test_constructor_checks_the_precision():
    with raises(
        ValueError, "GRU: precision must be 'auto', 'ieee', 'tf32x3' or 'tf32', got 'high'"
    ):
        rnn.GRU(2, 2, precision="high")


LAYER = "input weight_ih weight_hh bias_ih bias_hh weight_hr h_0 c_0 h_reset c_reset resets".split()  # noqa: SIM905
UPSTREAM = ["output", "cells", "gates", "grad_output", "grad_cells", "grad_h_n", "grad_c_n"]
LAYOUT = ["batch_first", "batch_sizes"]
OWN_ARGUMENTS = {
    "_rnn": ["all_states", "for_backward", *LAYOUT],
    "_rnn_backward_into": LAYOUT + UPSTREAM + [f"grad_{name}" for name in LAYER[:-1]],
}


def native_arguments(operator):
    """A valid call of a projecting LSTM that has every tensor, by name."""
    steps, batch, inputs, hidden, outputs = 2, 3, 5, 7, 4
    shapes = {
        "input": (steps, batch, inputs),
        "weight_ih": (4 * hidden, inputs),
        "weight_hh": (4 * hidden, outputs),
        "weight_hr": (outputs, hidden),
        "gates": (steps, batch, 4 * hidden),
        **dict.fromkeys(["bias_ih", "bias_hh"], (4 * hidden,)),
        **dict.fromkeys(["h_0", "h_n"], (1, batch, outputs)),
        **dict.fromkeys(["c_0", "c_n"], (1, batch, hidden)),
        **dict.fromkeys(["h_reset", "output"], (steps, batch, outputs)),
        **dict.fromkeys(["c_reset", "cells"], (steps, batch, hidden)),
    }
    others = {"cell": "LSTM", "precision": "ieee", "reverse": False}
    others |= {"all_states": False, "for_backward": True, "batch_first": False, "batch_sizes": None}
    others["resets"] = torch.zeros(steps, batch, dtype=torch.bool)
    return {
        name: others[name] if name in others else torch.zeros(shapes[name.removeprefix("grad_")])
        for name in (*LAYER, "cell", "precision", "reverse", *OWN_ARGUMENTS[operator])
    }


@pytest.mark.parametrize("name", OWN_ARGUMENTS)
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[..., 1:].clone(), torch.Tensor.half, every_other_element],
    ids=["shape", "dtype", "strides"],
)
def test_cpp_checks_every_tensor_before_a_back_end_sees_it(name, spoil):
    operator = getattr(_native.ops, name).default
    arguments = native_arguments(name)
    _native.call(operator, *arguments.values())
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(ValueError, match=r"^LSTM: .* must "):
                _native.call(operator, *(arguments | {key: spoil(value)}).values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cell": "RNN"}, "cell must be 'LSTM', 'GRU', 'RNN_TANH' or 'RNN_RELU', got 'RNN'"),
        ({"batch_first": True}, "the initial hidden state must have shape [2, 4], got [3, 4]"),
        ({"batch_sizes": torch.tensor([3, 3])}, "input must have 2 dimensions"),
        ({"batch_sizes": torch.tensor([3, 3]).int()}, "batch_sizes must have dtype int64"),
        (
            {"batch_sizes": torch.tensor([2, 4]), "input": torch.zeros(6, 5)},
            "never increase, got [2, 4]",
        ),
        ({"batch_sizes": torch.tensor([7, -1]), "input": torch.zeros(6, 5)}, "must be positive"),
        ({"batch_sizes": torch.tensor([3, 2]), "input": torch.zeros(6, 5)}, "got 6 for [3, 2]"),
        ({"precision": "auto"}, "precision must be 'ieee', 'tf32x3' or 'tf32', got 'auto'"),
        ({"cells": None}, "the backward pass must have the cells"),
        ({"resets": None}, "reset states must come with resets"),
        (
            dict.fromkeys(["resets", "h_reset", "c_reset"]),
            "gradient of reset states must come with",
        ),
        (
            {"cell": "GRU", "weight_ih": torch.zeros(21, 5), "weight_hh": torch.zeros(21, 4)}
            | dict.fromkeys(["bias_ih", "bias_hh"]),
            "GRU: weight_hr must be left out, since only an LSTM has it",
        ),
    ],
)
def test_cpp_checks_that_the_arguments_belong_together(changes, message):
    operator = _native.ops._rnn_backward_into.default
    with raises(ValueError, message):
        _native.call(operator, *(native_arguments("_rnn_backward_into") | changes).values())
