"""Recurrent layers as a plain loop over steps, with a choice of how each matrix product rounds.

Nothing here shares code with the back ends, and the gradients are autograd's.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = tuple[Tensor, ...]  # The hidden state, then an LSTM's cell state.
Results = dict[str, Tensor]  # The OUTPUTS, then "grad " and the name of each input.
Rounding = Callable[[Tensor], Tensor]

OUTPUTS = ("output", "hidden", "cell")


class Inputs(NamedTuple):
    """The arguments of a layer that is not batch-first, and the gradients of what it returns."""

    weights: dict[str, Tensor]  # torch.nn's state dict, which also says what the layer is.
    input: Tensor
    upstream: dict[str, Tensor]  # For any of the OUTPUTS.
    hx: State = ()
    resets: Tensor | None = None
    reset_states: State = ()
    all_states: bool = False
    nonlinearity: str = "tanh"  # Of a plain RNN.
    lengths: Tensor | None = None  # On the CPU. Past them, what is returned for a step is zero.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        """Applies `change` to every floating-point tensor."""
        return self._replace(
            weights={name: change(weight) for name, weight in self.weights.items()},
            input=change(self.input),
            upstream={name: change(gradient) for name, gradient in self.upstream.items()},
            hx=tuple(map(change, self.hx)),
            reset_states=tuple(map(change, self.reset_states)),
        )

    def to(self, device: str | torch.device) -> "Inputs":
        resets = None if self.resets is None else self.resets.to(device)
        return self.map(lambda x: x.to(device))._replace(resets=resets)

    def differentiable(self) -> dict[str, Tensor]:
        return {
            "input": self.input,
            **self.weights,
            **dict(zip(("first hidden", "first cell"), self.hx, strict=False)),
            **dict(zip(("reset hidden", "reset cell"), self.reset_states, strict=False)),
        }


class Product(NamedTuple):
    weight: str  # "ih", "hh" or "hr", as in the weight's name.
    result: str  # "forward", "data gradient" or "weight gradient".


PRODUCTS = [
    Product(weight, result)
    for weight in ("ih", "hh", "hr")
    for result in ("forward", "data gradient", "weight gradient")
]


class Format(NamedTuple):
    """What a product does to its operands and to its result. The sum between is exact."""

    operands: Rounding
    result: Rounding

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        # In float64, which no global flag lowers.
        return self.result(self.operands(a).double() @ self.operands(b).double()).to(a.dtype)


def _keep_bits(count: int) -> Rounding:
    """Rounds float32 to the nearest number with so many significant bits."""
    unit = 1 << (24 - count)
    return lambda x: ((x.view(torch.int32) + unit // 2) & -unit).view(torch.float32)


FORMATS = {
    "ieee": Format(Tensor.float, Tensor.float),
    "tf32x3": Format(_keep_bits(22), Tensor.float),  # An operand is the sum of two TF32 numbers.
    "tf32": Format(_keep_bits(11), Tensor.float),
    "float16": Format(Tensor.half, Tensor.half),
    "bfloat16": Format(Tensor.bfloat16, Tensor.bfloat16),
}


def differentiate(inputs: Inputs, output: Tensor, state: State) -> Results:
    """What a forward pass over `inputs` returned, and all its gradients."""
    outputs = dict(zip(OUTPUTS, (output, *state), strict=False))
    leaves = inputs.differentiable()
    used = [name for name in inputs.upstream if outputs[name].requires_grad]
    gradients = torch.autograd.grad(
        [outputs[name] for name in used],
        list(leaves.values()),
        [inputs.upstream[name] for name in used],
        materialize_grads=True,
    )
    return {
        **{name: tensor.detach() for name, tensor in outputs.items()},
        **{f"grad {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)},
    }


def evaluate(inputs: Inputs, formats: Mapping[Product, Format] | None = None) -> Results:
    """In float64, or in float32 with each product in its format."""
    dtype = torch.float64 if formats is None else torch.float32
    inputs = inputs.map(lambda x: x.detach().to(dtype).requires_grad_())
    with torch.enable_grad():
        return differentiate(inputs, *step_loop(inputs, formats))


def step_loop(
    inputs: Inputs, formats: Mapping[Product, Format] | None = None
) -> tuple[Tensor, State]:
    """The output, and the last state or all of them."""
    suffixes = ["", "_reverse"] if "weight_ih_l0_reverse" in inputs.weights else [""]
    layers = sum(name.startswith("weight_ih") for name in inputs.weights) // len(suffixes)
    x = inputs.input
    states: list[State] = []  # One for each layer and direction.
    for layer in range(layers):
        outputs = []
        for suffix in suffixes:
            cell = _Cell(inputs, f"_l{layer}{suffix}", formats)
            steps, last = _scan(cell, x, inputs, len(states), reverse=bool(suffix))
            outputs.append(steps[0])
            states.append(steps if inputs.all_states else last)
        x = torch.cat(outputs, -1)
    dim = -2 if inputs.all_states else 0
    return x, tuple(torch.stack(parts, dim) for parts in zip(*states, strict=True))


class _Cell:
    """One layer and direction."""

    def __init__(
        self, inputs: Inputs, suffix: str, formats: Mapping[Product, Format] | None
    ) -> None:
        weights = self._weights = inputs.weights
        self._suffix, self._formats = suffix, formats
        self._nonlinearity = getattr(torch, inputs.nonlinearity)
        self._projects = f"weight_hr{suffix}" in weights
        rows, outputs = weights[f"weight_hh{suffix}"].shape
        self._is_lstm = self._projects or rows == 4 * outputs
        self._is_plain = not self._projects and rows == outputs
        self.state_sizes = (outputs, rows // 4) if self._is_lstm else (outputs,)

    def linear(self, name: str, x: Tensor) -> Tensor:
        weight = self._weights[f"weight_{name}{self._suffix}"]
        if self._formats is None:
            product = x @ weight.T
        else:
            formats = [self._formats[product] for product in PRODUCTS if product.weight == name]
            product = _RoundedLinear.apply(x, weight, formats)
        bias = self._weights.get(f"bias_{name}{self._suffix}")
        return product if bias is None else product + bias

    def step(self, from_input: Tensor, state: State) -> State:
        from_state = self.linear("hh", state[0])
        if self._is_plain:
            return (self._nonlinearity(from_input + from_state),)
        if self._is_lstm:
            admit, keep, candidate, emit = (from_input + from_state).chunk(4, -1)
            cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            return self.linear("hr", hidden) if self._projects else hidden, cell
        new, old = from_input.chunk(3, -1), from_state.chunk(3, -1)
        recall, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        return (keep * state[0] + (1 - keep) * (new[2] + recall * old[2]).tanh(),)


def _scan(cell: _Cell, x: Tensor, inputs: Inputs, slot: int, reverse: bool) -> tuple[State, State]:
    """The state after each step, and the last. `slot` counts layers and directions."""
    steps, batch, _ = x.shape
    zeros = tuple(x.new_zeros(batch, size) for size in cell.state_sizes)
    state = tuple(part[slot] for part in inputs.hx) or zeros
    stored = [part[:, :, slot].unbind() for part in inputs.reset_states]
    from_input = torch.unflatten(cell.linear("ih", x.flatten(0, 1)), 0, (steps, batch)).unbind()
    if steps == 0:
        return tuple(part.expand(0, -1, -1) for part in state), state

    lengths = None if inputs.lengths is None else inputs.lengths.to(x.device)[:, None]
    after = {}
    for step in reversed(range(steps)) if reverse else range(steps):
        boundary = step + 1 if reverse else step
        if inputs.resets is not None and boundary < steps:
            fresh = tuple(part[boundary] for part in stored) or zeros
            reset = inputs.resets[boundary, :, None]
            if lengths is not None:
                reset = reset & (boundary < lengths)
            state = tuple(new.where(reset, old) for new, old in zip(fresh, state, strict=True))
        after[step] = moved = cell.step(from_input[step], state)
        if lengths is not None:
            after[step] = tuple(new.where(step < lengths, 0) for new in moved)
            moved = tuple(
                new.where(step < lengths, old) for new, old in zip(moved, state, strict=True)
            )
        state = moved
    in_order = (after[step] for step in range(steps))
    return tuple(torch.stack(parts) for parts in zip(*in_order, strict=True)), state


class _RoundedLinear(torch.autograd.Function):
    """`x @ weight.T`, with a format for it and for each of its two gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, formats: list[Format]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.formats = formats
        return formats[0].multiply(x, weight.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (gradient,), (x, weight) = upstream, ctx.saved_tensors
        _, for_data, for_weight = ctx.formats
        return for_data.multiply(gradient, weight), for_weight.multiply(gradient.T, x), None
