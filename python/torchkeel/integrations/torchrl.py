"""TorchRL's `LSTMModule` and `GRUModule`, on torchkeel's layers."""

from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchrl import modules

from torchkeel import rnn

__all__ = ["GRUModule", "LSTMModule"]

_PRESETS = {"fast": "tf32", "high-prec": "tf32x3"}  # What TorchRL means by them on Hopper.

_Layer = rnn.LSTM | rnn.GRU


class LSTMModule(modules.LSTMModule):  # type: ignore[misc]
    """Has the arguments, keys, state dict and results of `torchrl.modules.LSTMModule`."""

    lstm: nn.RNNBase

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.lstm = _adopt(self.lstm, self.recurrent_matmul_precision, self.recurrent_backend)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> Any:
        if isinstance(self.lstm, rnn.LSTM):
            return _forward(self, self.lstm, tensordict)
        return super().forward(tensordict)


class GRUModule(modules.GRUModule):  # type: ignore[misc]
    """Has the arguments, keys, state dict and results of `torchrl.modules.GRUModule`."""

    gru: nn.RNNBase

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.gru = _adopt(self.gru, self.recurrent_matmul_precision, self.recurrent_backend)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> Any:
        if isinstance(self.gru, rnn.GRU):
            return _forward(self, self.gru, tensordict)
        return super().forward(tensordict)


def _adopt(layer: nn.RNNBase, precision: str, backend: str) -> nn.RNNBase:
    """torchkeel's layer with the very parameters of torch's. Any other kind was asked for."""
    if type(layer) not in (nn.LSTM, nn.GRU):
        return layer
    names = ["input_size", "hidden_size", "num_layers", "bias", "dropout", "bidirectional"]
    options = {name: getattr(layer, name) for name in names}
    if layer.proj_size:
        options["proj_size"] = layer.proj_size
    kind = rnn.LSTM if layer.mode == "LSTM" else rnn.GRU
    precision = _PRESETS.get(precision, precision)
    ours = kind(**options, batch_first=True, device="meta", precision=precision)
    for name, parameter in layer.named_parameters():
        setattr(ours, name, parameter)
    if backend in ("scan", "triton"):
        ours._resolve_precision = _resolve_as_torchrl
    return ours.train(layer.training)


class _Settings(ModuleType):
    """Dynamo cannot trace TorchRL's function, but it reads and guards a module's attributes."""

    @property
    def precision(self) -> str:
        return str(modules.get_recurrent_matmul_precision())


_settings = _Settings("torchrl_settings")


def _resolve_as_torchrl(mode: str) -> str:
    """Those two back ends do not follow cuDNN's flag, and by default do not use TF32."""
    if mode == "auto" and rnn.get_precision() == "auto":
        mode = _settings.precision
    return rnn.resolve_precision(mode)


def _forward(module: Any, layer: _Layer, tensordict: TensorDictBase) -> TensorDictBase:
    name, shape = type(module).__name__, tensordict.shape
    value_key, *state_keys, _ = module.in_keys
    value, is_init = tensordict[value_key], tensordict["is_init"]
    found = [tensordict.get(key, None) for key in state_keys]
    stored = [part for part in found if part is not None]
    if len(stored) not in (0, len(state_keys)):
        raise ValueError(f"{name}: the input must have both of {state_keys} or neither, got one")
    if module.recurrent_mode and not shape:
        raise ValueError(f"{name}: in recurrent mode the input must have a time dimension, got []")

    rows = (shape[:-1].numel(), shape[-1]) if module.recurrent_mode else (shape.numel(), 1)
    value, *stored = (x.reshape(*rows, *x.shape[len(shape) :]) for x in (value, *stored))
    arguments = layer, value, is_init.reshape(rows), stored
    if not module.recurrent_mode:
        results = _step(*arguments)
    elif module.recurrent_recompute == "full":
        results = checkpoint(_sequences, *arguments, use_reentrant=False)
    else:
        results = _sequences(*arguments)
    for key, result in zip(module.out_keys, results, strict=True):
        tensordict.set(key, result.reshape(*shape, *result.shape[2:]))
    return tensordict


def _step(layer: _Layer, value: Tensor, is_init: Tensor, stored: list[Tensor]) -> list[Tensor]:
    """The stored state of a new episode's first step is the last episode's, and is dropped."""
    first = [part[:, 0].transpose(0, 1) for part in stored]
    if layer.bidirectional:  # No boundary precedes the only step of the reverse direction.
        first = [part.masked_fill(is_init, 0) for part in first]
    output, *last = _call(layer, value, first, is_init, [], all_states=False)
    return [output, *(part.transpose(0, 1).unsqueeze(1) for part in last)]


def _sequences(layer: _Layer, value: Tensor, is_init: Tensor, stored: list[Tensor]) -> list[Tensor]:
    """An episode's state is read at its first step and written at its last. The rest are zero."""
    first, entering = [part[:, 0] for part in stored], stored
    if layer.bidirectional:
        # The reverse direction enters an episode at its end, and leaves at its start.
        steps = torch.arange(value.shape[1], device=value.device)
        starts = (steps * is_init).cummax(1).values
        previous_starts = starts.roll(1, 1)  # Step 0 gets the start of the last episode.
        entering = [_take_reverse_from(part, previous_starts) for part in stored]
        first = [part[:, 0] for part in entering]
    first = [part.transpose(0, 1) for part in first]
    output, *states = _call(layer, value, first, is_init, entering, all_states=True)
    if layer.bidirectional:
        states = [_take_reverse_from(part, starts) for part in states]
    goes_on = nn.functional.pad(~is_init[:, 1:], (0, 1))[..., None, None]
    return [output, *(part.masked_fill(goes_on, 0) for part in states)]


def _take_reverse_from(states: Tensor, steps: Tensor) -> Tensor:
    """Each state of the reverse direction is replaced by that at `steps`."""
    forward, reverse = states[:, :, 0::2], states[:, :, 1::2]
    reverse = reverse.gather(1, steps[..., None, None].expand_as(reverse))
    return torch.stack([forward, reverse], 3).flatten(2, 3)


def _call(
    layer: nn.Module,
    value: Tensor,
    first: list[Tensor],
    resets: Tensor,
    entering: list[Tensor],
    all_states: bool,
) -> list[Tensor]:
    """Hides that an LSTM's state is a pair and a GRU's a tensor."""
    hx, reset_states = (
        parts[0] if len(parts) == 1 else parts or None for parts in (first, entering)
    )
    output, state = layer(
        value, hx, resets=resets, reset_states=reset_states, all_states=all_states
    )
    return [output, state] if isinstance(state, Tensor) else [output, *state]
