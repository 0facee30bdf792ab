"""Checks a call's arguments in the caller's layout. C++ checks the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.utils.rnn import PackedSequence

from torchkeel._arguments import require_tensor, wrong_rank

from ._autocast import are_cast_alike
from ._states import ZERO, State

_Shape = tuple[int, ...]


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype or device. torch.nn's layers raise either of the two for those."""


def name_of(mode: str) -> str:
    """The class of one of torch's modes, such as "RNN_TANH"."""
    return mode.partition("_")[0]


def refuse_projection(op: str, proj_size: int) -> None:
    if proj_size:
        raise ValueError(f"{op}: proj_size must be 0, since only an LSTM has one, got {proj_size}")


def check_call(
    layer: RNNBase, input: Any, hx: Any, resets: Any, reset_states: Any
) -> tuple[State, State]:
    """Returns `hx` and `reset_states` as pairs."""
    op, count = name_of(layer.mode), len(layer._all_weights)
    if isinstance(input, PackedSequence):
        input, batch_sizes = input[:2]
        leading = _check_input(layer, input, (2,))
        sizes = batch_sizes.tolist()
        if not sizes or sizes != sorted(sizes, reverse=True):
            raise ValueError(f"{op}: batch_sizes must not be empty or increase, got {sizes}")
        if leading[0] != (rows := sum(sizes)):
            raise ValueError(
                f"{op}: input must have the {rows} rows of its batch_sizes, got {leading[0]}"
            )
        batch: _Shape = (sizes[0],)
    else:
        leading = _check_input(layer, input, (2, 3))
        batch = leading[:-1] if layer.batch_first else leading[1:]

    if resets is not None:
        _check_tensor(op, "resets", resets, leading, torch.bool, input)
    elif reset_states is not None:
        raise ValueError(f"{op}: reset_states must come with resets, got None")
    return (
        _check_state(layer, "hx", hx, (count, *batch), input),
        _check_state(layer, "reset_states", reset_states, (*leading, count), input),
    )


def _check_input(layer: RNNBase, input: Any, ranks: tuple[int, ...]) -> _Shape:
    """Returns the input's shape less its last dimension."""
    op = name_of(layer.mode)
    require_tensor(op, "input", input)
    shape = tuple(input.shape)
    if len(shape) not in ranks:
        raise wrong_rank(op, "input", input, ranks)
    if shape[-1] != layer.input_size:
        raise ValueError(
            f"{op}: the last dimension of input must be input_size, {layer.input_size}, "
            f"got shape {list(shape)}"
        )
    return shape[:-1]


def _check_state(layer: RNNBase, name: str, state: Any, leading: _Shape, input: Tensor) -> State:
    if state is None:
        return ZERO
    op, dtype = name_of(layer.mode), input.dtype
    hidden_shape = *leading, layer.proj_size or layer.hidden_size
    if op != "LSTM":
        _check_tensor(op, name, state, hidden_shape, dtype, input)
        return state, None
    is_sequence = isinstance(state, (tuple, list))
    if not is_sequence or len(state) != 2:
        got = f"{len(state)} items" if is_sequence else type(state).__name__
        raise TypeError(f"{op}: {name} must be a pair of hidden and cell states, got {got}")
    hidden, cell = state
    _check_tensor(op, f"{name}[0]", hidden, hidden_shape, dtype, input)
    _check_tensor(op, f"{name}[1]", cell, (*leading, layer.hidden_size), dtype, input)
    return hidden, cell


def _check_tensor(
    op: str, name: str, tensor: Any, shape: _Shape, dtype: torch.dtype, input: Tensor
) -> None:
    require_tensor(op, name, tensor)
    if tensor.shape != shape:
        problem = f"have shape {list(shape)}, got {list(tensor.shape)}"
    elif tensor.device != input.device:
        problem = f"be on the input's device, {input.device}, got {tensor.device}"
    elif tensor.dtype is not dtype and not are_cast_alike(tensor, dtype):
        problem = f"have dtype {dtype}, got {tensor.dtype}"
    else:
        return
    raise ValueError(f"{op}: {name} must {problem}")
