"""Random inputs for a layer of some shape, and a module's results on them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from torchkeel.testing.rnn.reference import OUTPUTS, Inputs, Results, State, differentiate


class Shape(NamedTuple):
    cell: str  # "LSTM", "GRU" or "RNN"
    batch: int
    steps: int
    hidden: int
    features: int | None = None  # Of the input, if not as many as `hidden`.
    projection: int = 0
    layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    nonlinearity: str = "tanh"  # Of an RNN.

    def __str__(self) -> str:
        return f"{self.cell} {self.batch}x{self.steps}, {self.hidden}"

    def construct(self, library: ModuleType, **options: Any) -> nn.Module:
        """`library` is torch.nn or torchkeel.rnn."""
        if self.projection:
            options["proj_size"] = self.projection
        if self.cell == "RNN":
            options["nonlinearity"] = self.nonlinearity
        layer: nn.Module = getattr(library, self.cell)(
            self.features or self.hidden,
            self.hidden,
            self.layers,
            bias=self.bias,
            bidirectional=self.bidirectional,
            **options,
        )
        return layer


def random_inputs(
    shape: Shape,
    device: str,
    dtype: torch.dtype = torch.float32,
    *,
    reset_rate: float | None,
    hx: bool = True,
    reset_states: bool = True,
    all_states: bool = False,
) -> Inputs:
    """The same on every device. Weights have torch.nn's initial range, and the rest unit scale."""
    generator = torch.Generator().manual_seed(0)
    directions = 2 if shape.bidirectional else 1
    slots, rows = shape.layers * directions, (shape.steps, shape.batch)
    sizes = [shape.projection or shape.hidden, shape.hidden][: 2 if shape.cell == "LSTM" else 1]

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator)

    def states(*leading: int) -> State:
        return tuple(normal(*leading, size) for size in sizes)

    bound = shape.hidden**-0.5
    weights = {
        name: torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)
        for name, weight in shape.construct(nn, device="meta").named_parameters()
    }
    grad_state = states(*rows, slots) if all_states else states(slots, shape.batch)
    upstream = normal(*rows, directions * sizes[0]), *grad_state
    inputs = Inputs(
        weights,
        normal(*rows, shape.features or shape.hidden),
        dict(zip(OUTPUTS, upstream, strict=False)),
        states(slots, shape.batch) if hx else (),
        None if reset_rate is None else torch.rand(rows, generator=generator) < reset_rate,
        states(*rows, slots) if reset_states and reset_rate is not None else (),
        all_states,
        shape.nonlinearity,
    )
    return inputs.to(device).map(lambda x: x.to(dtype))


class Runner:
    """A module that holds the weights of `inputs`, and is called on the rest."""

    def __init__(self, library: ModuleType, shape: Shape, inputs: Inputs, **options: Any) -> None:
        x = inputs.input
        self.layer = shape.construct(library, device=x.device, dtype=x.dtype, **options)
        self.layer.load_state_dict(inputs.weights)
        self.inputs = inputs.map(lambda x: x.detach().requires_grad_())._replace(
            weights=dict(self.layer.named_parameters()), upstream=inputs.upstream
        )

    def forward(self) -> tuple[Tensor, State]:
        if self.inputs.lengths is not None:
            return _call_packed(self.layer, self.inputs, self.inputs.lengths)
        if self.layer.batch_first:
            return _call_batch_first(self.layer, self.inputs)
        return call(self.layer, self.inputs)

    def forward_and_backward(self) -> Results:
        return differentiate(self.inputs, *self.forward())


def call(layer: nn.Module, inputs: Inputs) -> tuple[Tensor, State]:
    """Passes only the keywords that are in use, so that torch.nn's layers can be called too."""
    options: dict[str, Any] = {}
    if inputs.resets is not None:
        options["resets"] = inputs.resets
    if inputs.reset_states:
        options["reset_states"] = _as_argument(inputs.reset_states)
    if inputs.all_states:
        options["all_states"] = True
    output, state = layer(inputs.input, _as_argument(inputs.hx), **options)
    return output, (state,) if isinstance(state, Tensor) else tuple(state)


def _call_batch_first(layer: nn.Module, inputs: Inputs) -> tuple[Tensor, State]:
    output, state = call(layer, _rearranged(inputs, lambda x: x.transpose(0, 1).contiguous()))
    if inputs.all_states:
        state = tuple(part.transpose(0, 1) for part in state)
    return output.transpose(0, 1), state


def _call_packed(layer: nn.Module, inputs: Inputs, lengths: Tensor) -> tuple[Tensor, State]:
    packed = pack_padded_sequence(inputs.input, lengths, enforce_sorted=False)
    rows = _rearranged(
        inputs, lambda x: pack_padded_sequence(x, lengths, enforce_sorted=False).data
    )
    output, state = call(layer, rows._replace(input=packed))  # type: ignore[arg-type]

    def pad(data: Tensor) -> Tensor:
        return pad_packed_sequence(packed._replace(data=data), total_length=len(inputs.input))[0]

    return pad(output.data), tuple(map(pad, state)) if inputs.all_states else state


def _rearranged(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    """Applies `change` to the arguments that have a row for each step of each sequence."""
    return inputs._replace(
        input=change(inputs.input),
        resets=None if inputs.resets is None else change(inputs.resets),
        reset_states=tuple(map(change, inputs.reset_states)),
    )


def _as_argument(state: State) -> Tensor | State | None:
    return state[0] if len(state) == 1 else state or None
