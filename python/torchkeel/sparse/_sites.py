"""Finds a model's linear layers, and says which of them cannot be replaced."""

import contextlib
import dis
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ._adapters import adapter_parts, follow_base_layer, why_not_under
from ._dense import bias_of, is_dense, weight_of
from ._linear import SparseLinear
from ._trainable import SPARSE_LAYERS, TrainableSparseLinear

# Reasons to stay dense that surprise nobody.
ADAPTER = "it belongs to an adapter"
OUTPUT_HEAD = "it is the output head"
REJECTED = "filter_fn rejects it"


@dataclass(eq=False)
class Site:
    """A linear layer, dense or sparse, with every name that it has in its model."""

    model: nn.Module
    names: list[str]
    why_not: str | None  # Why it has to stay dense.

    @property
    def name(self) -> str:
        return self.names[0]

    # Looked up each time, so that a layer's memory is freed as soon as it is replaced.
    @property
    def layer(self) -> nn.Module:
        return self.model.get_submodule(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(out_features, in_features)`."""
        if isinstance(layer := self.layer, SPARSE_LAYERS):
            return layer.out_features, layer.in_features
        return tuple(weight_of(layer).shape)

    @property
    def device(self) -> torch.device:
        """Where a weight that is loaded here goes: the CPU, if the layer has no memory yet."""
        layer = self.layer
        weight = layer.values if isinstance(layer, SparseLinear) else weight_of(layer)
        return torch.device("cpu") if weight.is_meta else weight.device

    def replace(self, sparse: SparseLinear | TrainableSparseLinear) -> None:
        """Puts `sparse` here. It takes over the bias, which an optimiser may refer to."""
        bias = bias_of(self.layer)
        if bias is not None:
            sparse.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, False)
        if isinstance(sparse, SparseLinear) and is_dense(self.layer):
            sparse._stand_in_for(self.layer)
        sparse.train(self.layer.training)
        for name in self.names:
            parent, _, child = name.rpartition(".")
            setattr(self.model.get_submodule(parent), child, sparse)
            follow_base_layer(self.model.get_submodule(parent))


def find_sites(model: nn.Module) -> list[Site]:
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    owners: dict[object, set[nn.Module]] = defaultdict(set)
    for module in names:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            owners[address(tensor)].add(module)
    read_directly = {kind: set(_weights_read_by(kind)) for kind in set(map(type, names))}
    adapters = adapter_parts(model)

    def why_not(layer: nn.Module) -> str | None:
        if layer is model:
            return "it is the model itself; put it in an nn.Sequential"
        if isinstance(layer, SPARSE_LAYERS):
            return None
        if layer in adapters:
            return ADAPTER
        if reason := why_not_under(model.get_submodule(names[layer][0].rpartition(".")[0])):
            return reason
        if isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward:
            return "it has a forward of its own"
        if has_hooks(layer):
            return "it has hooks"
        weight = layer._parameters.get("weight")
        if type(weight) is not nn.Parameter or not weight.is_floating_point():
            return "its weight is not a plain floating-point parameter"
        if others := owners[address(weight)] - {layer}:
            return f"its weight is tied to that of {min(names[other][0] for other in others)!r}"
        # An adapter stands in its layer's place, and passes on a read of the weight.
        for *parents, child in (x.removesuffix(".base_layer").split(".") for x in names[layer]):
            for depth in range(len(parents) + 1):
                kind = type(model.get_submodule(".".join(parents[:depth])))
                if child in read_directly[kind]:
                    return f"{kind.__name__} reads its weight directly"
        return None

    layers = (module for module in names if is_dense(module) or isinstance(module, SPARSE_LAYERS))
    return [Site(model, names[layer], why_not(layer)) for layer in layers]


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def address(tensor: Tensor) -> object:
    """Equal for tensors that start at the same place in memory."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return (tensor.device, tensor.data_ptr()) if tensor.data_ptr() else id(tensor)


@contextlib.contextmanager
def watch_weights(sites: list[Site]) -> Iterator[None]:
    """While the model runs, finds the direct reads of a weight that its code did not show."""
    with contextlib.ExitStack() as undo:
        for site in sites:
            layer = site.layer
            undo.callback(vars(layer).update, _parameters=layer._parameters)
            vars(layer)["_parameters"] = watched = _WatchedParameters(site)
            undo.enter_context(layer.register_forward_pre_hook(watched.enter))
            undo.enter_context(layer.register_forward_hook(watched.leave))
        yield


class _WatchedParameters(dict[str, Any]):
    """A layer's parameters, as `layer.weight` looks them up."""

    def __init__(self, site: Site) -> None:
        super().__init__(site.layer._parameters)
        self._site, self._is_running = site, False

    def enter(self, *_: Any) -> None:
        self._is_running = True

    def leave(self, *_: Any) -> None:
        self._is_running = False

    def __getitem__(self, name: str) -> Any:
        if name == "weight" and not self._is_running:
            self._site.why_not = "the model reads its weight directly"
        return super().__getitem__(name)


def _weights_read_by(kind: type[nn.Module]) -> Iterator[str]:
    """Each `x` for which `forward`, or a method that it names, contains `.x.weight`.

    Running the model would need an input, and would miss the branches that it does not take.
    """
    pending, seen = list(_methods(kind, "forward")), set()
    while pending:
        if (code := pending.pop()) in seen:
            continue
        seen.add(code)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        pending += [method for name in code.co_names for method in _methods(kind, name)]
        if "weight" in code.co_names:
            steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
            for owner, member in itertools.pairwise(steps):
                if owner.opname == member.opname == "LOAD_ATTR" and member.argval == "weight":
                    yield owner.argval


def _methods(kind: type[nn.Module], name: str) -> Iterator[CodeType]:
    for base in kind.__mro__:
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and inspect.isfunction(inner := inspect.unwrap(function)):
            yield inner.__code__
