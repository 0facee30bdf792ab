"""What `LSTM` and `GRU` share: checks, layouts, and the loop over layers and directions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ._autograd import run_layer
from ._packed import run_packed
from ._precision import checked, resolve_precision
from ._states import ZERO, State, apply, concatenate, separate

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Recurrent(nn.RNNBase):
    """Inherits torch's parameters. Not from nn.LSTM or nn.GRU, which Dynamo refuses to trace."""

    def __init__(self, mode: str, *arguments: Any, precision: str) -> None:
        super().__init__(mode, *arguments)
        self.precision = checked(mode, "precision", precision)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it is."""

    def extra_repr(self) -> str:
        own = "" if self.precision == "auto" else f", precision={self.precision!r}"
        return super().extra_repr() + own

    def _run(
        self, input: Any, hx: Any, resets: Any, reset_states: Any, all_states: bool
    ) -> tuple[Any, State]:
        is_packed = isinstance(input, PackedSequence)
        data = input.data if is_packed else input
        leading = self._check_input(data, is_packed)
        if is_packed and leading[0] != (rows := int(input.batch_sizes.sum())):
            raise ValueError(
                f"{self.mode}: input must have the {rows} rows of its batch_sizes, got {leading[0]}"
            )
        layers = len(self._all_weights)
        initial = entering = ZERO
        if hx is not None:
            if is_packed:
                batch: tuple[int, ...] = (int(input.batch_sizes[0]),)
            else:
                batch = leading[:-1] if self.batch_first else leading[1:]
            initial = self._check_state("hx", hx, (layers, *batch), data)
        if resets is not None:
            self._check_tensor("resets", resets, leading, torch.bool, data)
        if reset_states is not None:
            if resets is None:
                raise ValueError(f"{self.mode}: reset_states must come with resets, got None")
            entering = self._check_state("reset_states", reset_states, (*leading, layers), data)

        arguments = input, initial, resets, entering, bool(all_states)
        if is_packed:
            return run_packed(self._run_layers, self.bidirectional, *arguments)
        if len(leading) == 1:
            return self._run_unbatched(*arguments)
        if self.batch_first:
            return self._run_batch_first(*arguments)
        return self._run_layers(*arguments)

    def _run_unbatched(
        self, input: Tensor, initial: State, resets: Tensor | None, entering: State, every: bool
    ) -> tuple[Tensor, State]:
        resets = None if resets is None else _add_batch(resets)
        initial, entering = apply(_add_batch, initial), apply(_add_batch, entering)
        output, state = self._run_layers(_add_batch(input), initial, resets, entering, every)
        return _drop_batch(output), apply(_drop_batch, state)

    def _run_batch_first(
        self, input: Tensor, initial: State, resets: Tensor | None, entering: State, every: bool
    ) -> tuple[Tensor, State]:
        resets = None if resets is None else _swap(resets)
        entering = apply(_swap, entering)
        output, state = self._run_layers(_swap(input), initial, resets, entering, every)
        return _swap(output), apply(_swap, state) if every else state

    def _run_layers(
        self, input: Tensor, initial: State, resets: Tensor | None, entering: State, every: bool
    ) -> tuple[Tensor, State]:
        """Takes and gives `[steps, batch, ...]`. With `every`, gives the state after each step."""
        weights = [self._weights(names) for names in self._all_weights]
        if dtype := _autocast_dtype(input):
            input, *states = _cast((input, *initial, *entering), dtype)
            initial, entering = (states[0], states[1]), (states[2], states[3])
            weights = [_cast(layer, dtype) for layer in weights]
        has_modes = input.is_cuda and input.dtype is torch.float32
        precision = resolve_precision(self.precision) if has_modes else "ieee"

        count = len(weights)
        if count == 1 and entering[0] is None and not every:
            # A step of a rollout takes microseconds, so it is spared the splitting and joining.
            tensors = input, *weights[0], *initial, None, None, resets
            output, _, h_n, c_n = run_layer(tensors, self.mode, precision, False, False)
            return output, (h_n, c_n)

        initials = separate(lambda part: part.chunk(count), initial, count)
        enterings = separate(lambda part: part.unbind(2), entering, count)
        directions = 2 if self.bidirectional else 1
        results: list[State] = []
        for first in range(0, count, directions):
            if first > 0 and self.training and self.dropout > 0:
                input = nn.functional.dropout(input, self.dropout)
            outputs = []
            for index in range(first, first + directions):
                tensors = input, *weights[index], *initials[index], *enterings[index], resets
                reverse = index > first
                output, cells, h_n, c_n = run_layer(tensors, self.mode, precision, reverse, every)
                outputs.append(output)
                results.append(apply(_add_layer, (output, cells)) if every else (h_n, c_n))
            input = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
        return input, concatenate(results, 2 if every else 0)

    def _weights(self, names: list[str]) -> list[Any]:
        """Reads by name each time, as parametrisations, pruning and `functional_call` need."""
        plain = self._parameters  # Module.__getattr__ takes a microsecond.
        weights = [plain[name] if name in plain else getattr(self, name) for name in names]
        if not self.bias:
            weights[2:2] = None, None
        return weights if self.proj_size else [*weights, None]

    def _check_input(self, input: Any, is_packed: bool) -> tuple[int, ...]:
        """Returns the input's shape less its last dimension."""
        self._check_type("input", input)
        *leading, size = input.shape or (0,)
        if len(leading) != 1 and (is_packed or len(leading) != 2):
            raise ValueError(
                f"{self.mode}: input must have {'2' if is_packed else '2 or 3'} dimensions, "
                f"got shape {list(input.shape)}"
            )
        if size != self.input_size:
            raise ValueError(
                f"{self.mode}: the last dimension of input must be input_size, {self.input_size}, "
                f"got shape {list(input.shape)}"
            )
        return tuple(leading)

    def _check_state(self, name: str, state: Any, leading: tuple[int, ...], input: Tensor) -> State:
        dtype = input.dtype
        if self.mode == "GRU":
            self._check_tensor(name, state, (*leading, self.hidden_size), dtype, input)
            return state, None
        is_sequence = isinstance(state, (tuple, list))
        if not is_sequence or len(state) != 2:
            got = f"{len(state)} items" if is_sequence else type(state).__name__
            raise TypeError(f"LSTM: {name} must be a pair of hidden and cell states, got {got}")
        hidden, cell = state
        outputs = self.proj_size or self.hidden_size
        self._check_tensor(f"{name}[0]", hidden, (*leading, outputs), dtype, input)
        self._check_tensor(f"{name}[1]", cell, (*leading, self.hidden_size), dtype, input)
        return hidden, cell

    def _check_tensor(
        self, name: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, input: Tensor
    ) -> None:
        self._check_type(name, tensor)
        if tensor.shape != shape:
            problem = f"have shape {list(shape)}, got {list(tensor.shape)}"
        elif tensor.device != input.device:
            problem = f"be on the input's device, {input.device}, got {tensor.device}"
        elif tensor.dtype is not dtype and not _cast_alike(tensor, dtype):
            problem = f"have dtype {dtype}, got {tensor.dtype}"
        else:
            return
        raise ValueError(f"{self.mode}: {name} must {problem}")

    def _check_type(self, name: str, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.mode}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise TypeError(f"{self.mode}: {name} must be a dense tensor, not sparse or nested")


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = tensor.device.type
    is_enabled = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None


def _cast_alike(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether autocast will give `tensor` and one of `dtype` the same dtype."""
    are_eligible = tensor.dtype in _AUTOCAST_DTYPES and dtype in _AUTOCAST_DTYPES
    return are_eligible and _autocast_dtype(tensor) is not None


def _cast(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any]:
    return [
        tensor.to(dtype) if tensor is not None and tensor.dtype in _AUTOCAST_DTYPES else tensor
        for tensor in tensors
    ]


def _add_batch(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(1)


def _drop_batch(tensor: Tensor) -> Tensor:
    return tensor.squeeze(1)


def _add_layer(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2)


def _swap(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)
