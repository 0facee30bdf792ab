"""torchkeel's recurrent layers, `gae` and their peers, each ready to run on one case."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from torchkeel import rnn
from torchkeel.bench.case import Json, Run
from torchkeel.bench.checks import kept_bytes, share_beside_baseline
from torchkeel.testing.rnn.layers import Runner, Shape, call, random_inputs
from torchkeel.testing.rnn.oracle import Oracle
from torchkeel.testing.rnn.reference import Inputs, Results, State, differentiate, step_loop
from torchkeel.testing.tolerance import rms

CPU_THREADS = 2
RESET_RATE = 0.03
GAMMA, LAMBDA = 0.99, 0.95

Made = tuple[Inputs, Callable[[], tuple[Tensor, State]]]  # The leaves, and the forward pass.


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


class Layer:
    """One case's inputs, and the contenders on them. Peers that cannot reset run without resets."""

    def __init__(self, shape: Shape, device: str, dtype: str, group: str) -> None:
        torch.set_num_threads(CPU_THREADS)
        rate = None if group in ("real", "packed") else RESET_RATE
        place = device, getattr(torch, dtype)
        inputs = random_inputs(shape, *place, reset_rate=rate, reset_states=False)
        if group == "packed":  # No loss reads the padding.
            inputs.upstream["output"][torch.arange(shape.steps)[:, None] >= _lengths(shape)] = 0
        # A loss uses the outputs. After a single step, the next one uses the cell state too.
        used = ["output", "cell"] if shape.steps == 1 else ["output"]
        inputs = inputs._replace(upstream={k: x for k, x in inputs.upstream.items() if k in used})
        self._shape, self._format = shape, "tf32" if dtype == "float32" else dtype
        self._inputs = {True: inputs, False: inputs._replace(resets=None)}
        self._oracle = functools.cache(lambda resets: Oracle(self._inputs[resets]))

    def run(self, name: str) -> Run:
        """`name` is a kind (none for ours), a precision, and "forward" if there is no backward."""
        kind, *_ = words = name.split()
        mode = next((word for word in words if word in ("ieee", "tf32x3", "tf32")), None)
        inputs = self._inputs[resets := kind not in ("cuDNN", "torch.nn", "cell")]
        ours = functools.partial(_module, library=rnn, precision=mode or "auto")
        leaves, forward = _KINDS.get(kind, ours)(self._shape, inputs)

        def turn() -> Results:
            with torch.set_grad_enabled(trains := "forward" not in words):
                return differentiate(leaves, *forward()) if trains else {"output": forward()[0]}

        def check(results: Results) -> Json:
            if kind == "packed":  # These sum over the tokens, however those are laid out.
                results = {k: x for k, x in results.items() if "grad" in k and "input" not in k}
            oracle = self._oracle(resets and inputs.resets is not None)
            results = _from_torchrl(results, inputs) if kind == "TorchRL" else results
            results = {key: x.reshape_as(oracle.exact[key]) for key, x in results.items()}
            # A peer need only compute the same function. Its error is reported.
            share = oracle.check(results, kind if kind == mode else self._format)
            error = max(oracle.relative_errors(results).values())
            return {"share_of_tolerance": share, "relative_error": error}

        run = Run([turn], check, figures=lambda _: {"kept_bytes": kept_bytes(forward) or None})
        flags = functools.partial(tf32_allowed, mode == "tf32")
        return run._replace(context=flags) if mode and kind != mode else run


def _module(shape: Shape, inputs: Inputs, library: Any = nn, **options: str) -> Made:
    runner = Runner(library, shape, inputs, **options)
    return runner.inputs, runner.forward


def _lengths(shape: Shape) -> Tensor:
    return shape.steps - torch.arange(shape.batch) * shape.steps // shape.batch


def _packed(shape: Shape, inputs: Inputs) -> Made:
    def forward() -> tuple[Tensor, State]:
        output, state = call(runner.layer, runner.inputs._replace(input=cast(Any, packed)))
        return output.data, state

    runner, tensors = Runner(rnn, shape, inputs), (inputs.input, inputs.upstream["output"])
    packed, upstream = (pack_padded_sequence(x, _lengths(shape)) for x in tensors)
    leaves = runner.inputs._replace(input=packed.data.requires_grad_())
    return leaves._replace(upstream={"output": upstream.data}), forward


def _hoisted_loop(_: Shape, inputs: Inputs) -> Made:
    """One product for the inputs of all steps, at the cost of unfused gates."""
    leaves = inputs.map(lambda x: x.detach().requires_grad_())._replace(upstream=inputs.upstream)
    return leaves, lambda: step_loop(leaves)


def _torch_cell(shape: Shape, inputs: Inputs) -> tuple[Inputs, Callable[[Tensor, State], State]]:
    """torch.nn's fused cell, and leaves in its shapes, so that it pays for no views."""
    kind = nn.LSTMCell if shape.cell == "LSTM" else nn.GRUCell
    cell = kind(shape.hidden, shape.hidden, device=inputs.input.device)
    cell.load_state_dict({name.removesuffix("_l0"): x for name, x in inputs.weights.items()})
    leaves = inputs._replace(
        weights={f"{name}_l0": x for name, x in cell.named_parameters()},
        input=inputs.input.detach().requires_grad_(),
        hx=tuple(part[0].detach().requires_grad_() for part in inputs.hx),
    )
    return leaves, cell if shape.cell == "LSTM" else lambda x, state: (cell(x, state[0]),)


def _one_cell(shape: Shape, inputs: Inputs) -> Made:
    upstream = {name: x[0] for name, x in inputs.upstream.items()}
    leaves, cell = _torch_cell(shape, inputs._replace(input=inputs.input[0], upstream=upstream))

    def forward() -> tuple[Tensor, State]:
        state = cell(leaves.input, leaves.hx)
        return state[0], state

    return leaves, forward


def _cell_loop(shape: Shape, inputs: Inputs) -> Made:
    leaves, cell = _torch_cell(shape, inputs)
    resets = inputs.resets
    assert resets is not None

    def forward() -> tuple[Tensor, State]:
        state, outputs = leaves.hx, []
        for x, keep in zip(leaves.input, (~resets).unsqueeze(-1).float(), strict=True):
            state = cell(x, tuple(part * keep for part in state))
            outputs.append(state[0])
        return torch.stack(outputs), tuple(part.unsqueeze(0) for part in state)

    return leaves, forward


def _torchrl(shape: Shape, inputs: Inputs) -> Made:
    """Its leaves are batch-first, and it takes a state to reset to at every step."""
    kernels = importlib.import_module("torchrl.modules.tensordict_module._rnn_triton")
    # What it chose while other cases shared the GPU may not be its best, so it tunes again.
    for kernel in vars(kernels).values():
        if type(kernel).__name__ == "Autotuner":
            kernel.cache.clear()
    assert inputs.resets is not None
    is_init = inputs.resets.T.contiguous()
    states = [part.new_zeros(shape.batch, shape.steps, shape.hidden) for part in inputs.hx]
    for state, first in zip(states, inputs.hx, strict=True):
        state[:, 0] = first[0] * ~is_init[:, :1]
    leaves = inputs._replace(input=inputs.input.transpose(0, 1).contiguous(), hx=tuple(states))
    upstream = {"output": inputs.upstream["output"].transpose(0, 1).contiguous()}
    leaves = leaves.map(lambda x: x.detach().requires_grad_())._replace(upstream=upstream)
    layer = getattr(kernels, f"{shape.cell.lower()}_triton")

    def forward() -> tuple[Tensor, State]:
        arguments = leaves.input, *leaves.hx, *leaves.weights.values(), is_init
        output, *rest = layer(*arguments, input_precision="tf32")
        return output, tuple(rest[-len(states) :])

    return leaves, forward


def _from_torchrl(results: Results, inputs: Inputs) -> Results:
    assert inputs.resets is not None
    kept = ~inputs.resets[0, :, None]
    steps = {name: results[name].transpose(0, 1) for name in ("output", "grad input")}
    return results | steps | {k: x[:, 0] * kept for k, x in results.items() if "first" in k}


_KINDS: dict[str, Callable[[Shape, Inputs], Made]] = {
    "packed": _packed,
    "TorchRL": _torchrl,
    "cuDNN": _module,
    "torch.nn": _module,
    "cell": _one_cell,
    "loop": _cell_loop,
    "hoisted": _hoisted_loop,
}


class Advantages:
    def __init__(self, shape: Shape, device: str, *_: str) -> None:
        torch.manual_seed(0)
        draw = torch.rand(shape.batch, shape.steps, 1, device=device)
        self._floats = [torch.randn_like(draw) for _ in range(3)]
        self._ends: Any = draw < RESET_RATE, draw < RESET_RATE / 2

    def run(self, name: str) -> Run:
        gae = functools.partial(rnn.gae, GAMMA, LAMBDA, *self._floats, *self._ends)
        return Run([gae if name == "gae" else lambda: self._loop(*self._floats)], self._check)

    def _loop(self, value: Tensor, next_value: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        """All but the recursion is outside the loop, which so has one operation a step."""
        done, terminated = self._ends
        errors = (reward + GAMMA * next_value.masked_fill(terminated, 0) - value).unbind(-2)
        decays = ((~done).to(value.dtype) * (GAMMA * LAMBDA)).unbind(-2)
        backwards = [errors[-1]]
        for error, decay in zip(errors[-2::-1], decays[-2::-1], strict=True):
            backwards.append(torch.addcmul(error, decay, backwards[-1]))
        advantage = torch.stack(backwards[::-1], -2)
        return advantage, advantage + value

    def _check(self, results: tuple[Tensor, Tensor]) -> Json:
        exact = torch.stack(self._loop(*(x.double() for x in self._floats)))
        actual, baseline = torch.stack(results), torch.stack(self._loop(*self._floats))
        ulp = torch.finfo(torch.float32).eps * exact.abs().max()
        share = share_beside_baseline("estimates", actual, exact, baseline, ulp)
        return {
            "share_of_tolerance": share,
            "relative_error": float(rms(actual - exact) / rms(exact)),
        }
