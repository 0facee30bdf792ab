"""torchkeel's recurrent layers and their peers, each ready to run on one case."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torchkeel import rnn
from torchkeel.bench.case import Json, Run
from torchkeel.testing.footprint import kept_bytes
from torchkeel.testing.rnn.layers import Runner, Shape, random_inputs
from torchkeel.testing.rnn.oracle import Oracle
from torchkeel.testing.rnn.reference import Inputs, Results, State, differentiate, step_loop

RESET_RATE = 0.03

Forward = Callable[[], tuple[Tensor, State]]


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


class Problem:
    """One case's inputs, and the contenders on them. Peers that cannot reset run without resets."""

    def __init__(self, shape: Shape, device: str) -> None:
        self._shape = shape
        inputs = random_inputs(shape, device, reset_rate=RESET_RATE, reset_states=False)
        # A loss uses the outputs. After a single step, the next one uses the cell state too.
        used = ["output", "cell"] if shape.steps == 1 else ["output"]
        self._inputs = inputs._replace(
            upstream={name: x for name, x in inputs.upstream.items() if name in used}
        )
        self._oracles: dict[bool, Oracle] = {}  # With resets, and without.

    def run(self, name: str, calls: int) -> Run:
        """`name` is a kind (none for ours), a precision, and "forward" if there is no backward."""
        words = name.split()
        mode = next((word for word in words if word in ("ieee", "tf32x3", "tf32")), None)
        is_peer = words[0] not in (mode, "default")
        resets = not is_peer or "loop" in words or "TorchRL" in words
        if is_peer:
            leaves, forward = _PEERS[words[0]](self._shape, self._with(resets))
        else:
            ours = Runner(rnn, self._shape, self._inputs, precision=mode or "auto")
            leaves, forward = ours.inputs, ours.forward

        def train() -> Results:
            return differentiate(leaves, *forward())

        def infer() -> Results:
            with torch.no_grad():
                return {"output": forward()[0]}

        def check(results: Results) -> Json:
            if resets not in self._oracles:
                self._oracles[resets] = Oracle(self._with(resets))
            oracle = self._oracles[resets]
            results = _from_torchrl(results, self._inputs) if "TorchRL" in words else results
            results = {key: x.reshape_as(oracle.exact[key]) for key, x in results.items()}
            # A peer need only compute the same function. Its error is reported.
            share = oracle.check(results, "tf32" if is_peer or mode is None else mode)
            error = max(oracle.relative_errors(results).values())
            return {"share_of_tolerance": share, "relative_error": error}

        memory = (lambda _: {"kept_bytes": kept_bytes(forward)}) if leaves.input.is_cuda else None
        run = Run([infer if "forward" in words else train] * calls, check, figures=memory)
        flags = functools.partial(tf32_allowed, mode == "tf32")
        return run._replace(context=flags) if is_peer and mode else run

    def _with(self, resets: bool) -> Inputs:
        return self._inputs if resets else self._inputs._replace(resets=None)


def _torch_layer(shape: Shape, inputs: Inputs) -> tuple[Inputs, Forward]:
    runner = Runner(nn, shape, inputs)
    return runner.inputs, runner.forward


def _hoisted_loop(_: Shape, inputs: Inputs) -> tuple[Inputs, Forward]:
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


def _one_cell(shape: Shape, inputs: Inputs) -> tuple[Inputs, Forward]:
    upstream = {name: x[0] for name, x in inputs.upstream.items()}
    leaves, cell = _torch_cell(shape, inputs._replace(input=inputs.input[0], upstream=upstream))

    def forward() -> tuple[Tensor, State]:
        state = cell(leaves.input, leaves.hx)
        return state[0], state

    return leaves, forward


def _cell_loop(shape: Shape, inputs: Inputs) -> tuple[Inputs, Forward]:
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


def _torchrl(shape: Shape, inputs: Inputs) -> tuple[Inputs, Forward]:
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


_PEERS = {
    "TorchRL": _torchrl,
    "cuDNN": _torch_layer,
    "torch.nn": _torch_layer,
    "cell": _one_cell,
    "loop": _cell_loop,
    "hoisted": _hoisted_loop,
}
