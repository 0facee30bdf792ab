"""A copy of a sparse module that gradient steps can change, and its optimiser.

Its sparse layers are plain dense ones with zeros, so nothing is rounded or packed between steps.
The model itself changes only when it is given the result.
"""

import copy
import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ._functions import compress, quantize_rows
from ._grouped import GroupedLinear, GroupedSparseLinear
from ._linear import SparseLinear
from ._product import dequantized
from ._state import prefix_of
from ._trainable import SPARSE_LAYERS, TrainableSparseLinear, kept_by

Loss = Callable[[nn.Module, int], Tensor | None]  # Of a module, on the call of that index.

# The copy, its gradient and its mask, and in float32 a master, its gradient and Adam's two moments.
BYTES_PER_WEIGHT = 21
_WARM_UP = 0.05  # Of the steps.
_JUDGED_CALLS = 8  # That decide whether training has helped.
_logger = logging.getLogger("torchkeel.sparse")


class Student:
    """Trains the kept weights, and the vectors that require grad, such as biases and norms."""

    def __init__(self, source: nn.Module, loss: Loss, calls: int) -> None:
        self._loss, self._calls, self.steps_taken = loss, calls, 0
        self._layers = {
            name: layer
            for name, layer in source.named_modules()
            if isinstance(layer, SPARSE_LAYERS)
        }
        self._module = _dense_copy(source)
        self._kept = {
            f"{prefix_of(name)}weight": kept_by(layer.meta, layer.out_features, layer.in_features)
            for name, layer in self._layers.items()
        }
        self._weights = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        self._masters = {name: p.detach().float() for name, p in self._weights.items()}
        # Weights differ a hundredfold in size between models, so the steps are relative to it.
        self._sizes = [float(x.square().mean().sqrt()) for x in self._masters.values()]
        groups = [{"params": [master]} for master in self._masters.values()]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        first, *_ = self._weights.values()
        is_half = any(weight.dtype == torch.float16 for weight in self._weights.values())
        self._scaler = torch.amp.GradScaler(first.device.type, enabled=is_half)
        self._first_loss = self._mean_loss()

    def train(self, steps: int, learning_rate: float) -> Iterator[None]:
        """Pauses after each step. The rate rises briefly, and then falls linearly to zero."""
        shuffler, order = random.Random(0), list[int]()
        while len(order) < steps:
            order += shuffler.sample(range(self._calls), self._calls)
        for step in range(self.steps_taken, steps):
            rate = learning_rate * min((step + 1) / (_WARM_UP * steps + 1), 1 - step / steps)
            for group, size in zip(self._optimizer.param_groups, self._sizes, strict=True):
                group["lr"] = rate * size
            with torch.enable_grad():
                if (loss := self._loss(self._module, order[step])) is not None:
                    self._descend(loss)
            self.steps_taken += 1
            yield

    def finish(self, name: str) -> dict[str, Tensor]:
        """What changes in the source's state dict: nothing, unless training has helped."""
        state = self._round()
        before, after = self._first_loss, self._mean_loss()
        _logger.info("recover_: the loss of %s went from %.4g to %.4g", name, before, after)
        return state if after < before else {}

    def state_dict(self) -> dict[str, Tensor]:
        """The masters and the optimiser's state, from which training can go on."""
        state = {f"{name}:master": master for name, master in self._masters.items()}
        for name, master in self._masters.items():
            state |= {f"{name}:{key}": x for key, x in self._optimizer.state[master].items()}
        return state | {"steps": torch.tensor(self.steps_taken)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.steps_taken = int(state["steps"])
        for key in state.keys() - {"steps"}:
            (name, _, part), tensor = key.rpartition(":"), state[key]
            master = self._masters[name]
            if part == "master":
                master.copy_(tensor)
            else:
                self._optimizer.state[master][part] = tensor.to(master.device, copy=True)
        self._follow_masters()

    def _mean_loss(self) -> float:
        judged = range(0, self._calls, math.ceil(self._calls / _JUDGED_CALLS))
        with torch.enable_grad():
            losses = (self._loss(self._module, index) for index in judged)
            return sum(loss.item() for loss in losses if loss is not None) / len(judged)

    def _descend(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward(inputs=list(self._weights.values()))  # type: ignore[no-untyped-call]
        for name, weight in self._weights.items():
            if (grad := weight.grad) is not None:
                # Adam leaves a weight at zero as long as its gradient is.
                grad = grad.mul_(self._kept[name]) if name in self._kept else grad
                self._masters[name].grad, weight.grad = grad.float(), None
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._follow_masters()

    def _round(self) -> dict[str, Tensor]:
        """The trained tensors as the source holds them. The copy is rounded to match."""
        state = {name: weight.detach() for name, weight in self._weights.items()}
        for name, layer in self._layers.items():
            prefix = prefix_of(name)
            weight = state.pop(f"{prefix}weight")
            if isinstance(layer, TrainableSparseLinear):
                state[f"{prefix}weight"] = weight.T.contiguous() if layer.transposed else weight
                continue
            quantized, scale = quantize_rows(self._masters[f"{prefix}weight"], layer.values.dtype)
            values, meta = compress(quantized, check=False)
            weight.copy_(dequantized(values, meta, scale, layer.in_features))
            packed = {"values": values, "meta": meta, "weight_scale": scale}
            state |= {prefix + key: tensor for key, tensor in packed.items()}
        return state

    def _follow_masters(self) -> None:
        for name, weight in self._weights.items():
            weight.detach().copy_(self._masters[name])


def _dense_copy(source: nn.Module) -> nn.Module:
    """It shares the memory of the parameters that do not train."""
    copies: dict[int, object] = {}
    for parameter in source.parameters():
        trains = parameter.ndim == 1 and parameter.requires_grad
        is_copied = trains or parameter.is_inference()
        data = parameter.detach().clone() if is_copied else parameter.detach()
        copies[id(parameter)] = nn.Parameter(data, requires_grad=trains)
    for layer in source.modules():
        if isinstance(layer, SPARSE_LAYERS):
            weight = nn.Parameter(_dense_weight(layer))
            if isinstance(layer, GroupedSparseLinear):
                copies[id(layer)] = GroupedLinear(weight)
                continue
            dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
            dense.weight = weight
            dense.bias = copy.deepcopy(layer.bias, copies)  # type: ignore[assignment]
            copies[id(layer)] = dense
    return copy.deepcopy(source, copies)


def _dense_weight(layer: SparseLinear | TrainableSparseLinear) -> Tensor:
    if isinstance(layer, SparseLinear):
        return layer.dequantize(layer._dense_dtype)
    return layer._pruned_rows().to(layer.weight.dtype).contiguous()
