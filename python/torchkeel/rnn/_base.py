"""What the layers share: layouts, and the loop over layers and directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from torchkeel._internals import has_autocast
from torchkeel._library import autocast_dtype, needs_dispatch, needs_grad, never_traced

from ._autocast import cast
from ._autograd import run_layer, run_plain
from ._checks import ArgumentError, check_call, name_of
from ._flags import as_flags
from ._operators import Layout, run_stack
from ._precision import checked, resolve_precision
from ._states import State, apply, concatenate, separate

_TIME_MAJOR, _BATCH_FIRST = Layout(), Layout(batch_first=True)


class Recurrent(nn.RNNBase):
    """Inherits torch's parameters. Not from nn.LSTM and its kin, which Dynamo refuses to trace."""

    # A layer that stands in for another library's follows that library's settings in its place.
    _resolve_precision: Callable[[str], str] = staticmethod(resolve_precision)

    def __init__(self, mode: str, *arguments: Any, precision: str) -> None:
        super().__init__(mode, *arguments)
        self.precision = checked(name_of(mode), "precision", precision)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it is."""

    def extra_repr(self) -> str:
        own = "" if self.precision == "auto" else f", precision={self.precision!r}"
        return super().extra_repr() + own

    def _run(
        self, input: Any, hx: Any, resets: Any, reset_states: Any, all_states: bool
    ) -> tuple[Any, State]:
        try:
            return self._check_and_run(input, hx, as_flags(resets), reset_states, all_states)
        except ValueError as error:
            if type(error) is not ValueError:  # The caller's own, from a parametrisation.
                raise
            raise ArgumentError(*error.args).with_traceback(error.__traceback__) from None

    def _check_and_run(
        self, input: Any, hx: Any, resets: Any, reset_states: Any, all_states: bool
    ) -> tuple[Any, State]:
        if reset_states is None and not all_states:
            try:
                if results := self._run_directly(input, hx, resets):
                    return results
            except (IndexError, ValueError, RuntimeError):
                check_call(self, input, hx, resets, None)  # Names a fault in the caller's terms.
                raise

        initial, entering = check_call(self, input, hx, resets, reset_states)
        arguments = input, initial, resets, entering, bool(all_states)
        if isinstance(input, PackedSequence):
            return self._run_packed(*arguments)
        if input.dim() == 2:
            return self._run_unbatched(*arguments)
        if not self.batch_first:
            return self._run_layers(*arguments)
        if not input.is_contiguous() and _swap(input).is_contiguous():
            return self._run_swapped(*arguments)
        return self._run_layers(*arguments, _BATCH_FIRST)

    def _run_directly(self, input: Any, hx: Any, resets: Any) -> tuple[Tensor, State] | None:
        """Runs a plain call in one direction as one call of C++, which also checks it.

        A step of a rollout takes a GPU less time than the general path takes Python.
        """
        if is_dynamo_compiling() or type(input) is not Tensor or input.dim() != 3:
            return None
        if hx is None or self.mode != "LSTM":
            hx = hx, None
        elif type(hx) is not tuple or len(hx) != 2 or hx[0] is None or hx[1] is None:
            return None
        if self.bidirectional or has_autocast() or (self.batch_first and not input.is_contiguous()):
            return None
        is_stack = len(self._all_weights) > 1
        weights = (
            self._stack_weights(input, *hx) if is_stack else self._weights(self._all_weights[0])
        )
        if not weights or needs_dispatch(None, input, *hx, resets, *weights):
            return None

        layout = _BATCH_FIRST if self.batch_first else _TIME_MAJOR
        options = self.mode, self._precision_for(input)
        if is_stack:
            stack = input, weights, bool(self.bias), (*hx, resets)
            output, h_n, c_n = run_stack(*stack, *options, layout.batch_first)
        else:
            tensors = input, *weights, *hx, None, None, resets
            output, _, h_n, c_n = run_plain(tensors, layout, *options, False, False)
        return output, (h_n, c_n)

    def _stack_weights(self, *inputs: Any) -> list[Any]:
        """Those of every layer, or none if `run_stack` cannot take the call."""
        if self.proj_size or (self.training and self.dropout > 0):
            return []
        weights = [*map(self._parameters.get, self._flat_weights_names)]
        # A parametrisation has taken the place of a weight that is missing.
        return [] if needs_grad(*inputs, *weights) or any(x is None for x in weights) else weights

    def _run_unbatched(
        self, input: Tensor, initial: State, resets: Tensor | None, entering: State, every: bool
    ) -> tuple[Tensor, State]:
        resets = None if resets is None else _add_batch(resets)
        initial, entering = apply(_add_batch, initial), apply(_add_batch, entering)
        output, state = self._run_layers(_add_batch(input), initial, resets, entering, every)
        return _drop_batch(output), apply(_drop_batch, state)

    @never_traced  # The shapes depend on the values of `batch_sizes`.
    def _run_packed(
        self,
        input: PackedSequence,
        initial: State,
        resets: Tensor | None,
        entering: State,
        every: bool,
    ) -> tuple[PackedSequence, State]:
        data, batch_sizes, order, inverse_order = input
        if order is not None:
            initial = apply(lambda part: part.index_select(1, order), initial)
        layout = Layout(batch_sizes=batch_sizes.long().contiguous())
        output, state = self._run_layers(data, initial, resets, entering, every, layout)
        if inverse_order is not None and not every:
            state = apply(lambda part: part.index_select(1, inverse_order), state)
        return PackedSequence(output, batch_sizes, order, inverse_order), state

    def _run_swapped(
        self, input: Tensor, initial: State, resets: Tensor | None, entering: State, every: bool
    ) -> tuple[Tensor, State]:
        """For a batch-first view of steps that follow each other in memory."""
        resets = None if resets is None else _swap(resets)
        entering = apply(_swap, entering)
        output, state = self._run_layers(_swap(input), initial, resets, entering, every)
        return _swap(output), apply(_swap, state) if every else state

    def _run_layers(
        self,
        input: Tensor,
        initial: State,
        resets: Tensor | None,
        entering: State,
        every: bool,
        layout: Layout = _TIME_MAJOR,
    ) -> tuple[Tensor, State]:
        """Takes and gives sequences in `layout`. With `every`, gives the state after each step."""
        weights = [self._weights(names) for names in self._all_weights]
        if dtype := autocast_dtype(input):
            input, *states = cast((input, *initial, *entering), dtype)
            initial, entering = (states[0], states[1]), (states[2], states[3])
            weights = [cast(layer, dtype) for layer in weights]
        precision = self._precision_for(input)

        count = len(weights)
        if count == 1 and entering[0] is None and not every:  # Nothing to split or join.
            tensors = input, *weights[0], *initial, None, None, resets
            output, _, h_n, c_n = run_layer(tensors, layout, self.mode, precision, False, False)
            return output, (h_n, c_n)

        initials = separate(lambda part: part.chunk(count), initial, count)
        enterings = separate(lambda part: part.unbind(-2), entering, count)
        directions = 2 if self.bidirectional else 1
        results: list[State] = []
        for first in range(0, count, directions):
            if first > 0 and self.training and self.dropout > 0:
                input = nn.functional.dropout(input, self.dropout)
            outputs = []
            for index in range(first, first + directions):
                tensors = input, *weights[index], *initials[index], *enterings[index], resets
                reverse = index > first
                output, cells, h_n, c_n = run_layer(
                    tensors, layout, self.mode, precision, reverse, every
                )
                outputs.append(output)
                results.append(apply(_add_layer, (output, cells)) if every else (h_n, c_n))
            input = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return input, concatenate(results, -2 if every else 0)

    def _weights(self, names: list[str]) -> list[Any]:
        """Reads by name each time, as parametrisations, pruning and `functional_call` need."""
        plain = self._parameters  # Module.__getattr__ takes a microsecond.
        weights = [plain[name] if name in plain else getattr(self, name) for name in names]
        if not self.bias:
            weights[2:2] = None, None
        return weights if self.proj_size else [*weights, None]

    def _precision_for(self, input: Tensor) -> str:
        has_modes = input.is_cuda and input.dtype is torch.float32
        return self._resolve_precision(self.precision) if has_modes else "ieee"


def _add_batch(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(1)


def _drop_batch(tensor: Tensor) -> Tensor:
    return tensor.squeeze(1)


def _add_layer(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(-2)


def _swap(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)
