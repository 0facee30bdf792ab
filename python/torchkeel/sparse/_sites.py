"""Finds a model's linear layers, and says which of them cannot be replaced."""

import contextlib
import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ._adapters import adapter_parts, follow_base_layer, is_adapted, why_not_under
from ._dense import bias_of, is_dense, weight_of
from ._experts import SparseExperts, has_hooks, is_experts, projections_of
from ._grouped import GroupedLinear, GroupedSparseLinear
from ._linear import SparseLinear
from ._trainable import SPARSE_LAYERS, TrainableSparseLinear

# Reasons to stay dense that surprise nobody.
ADAPTER = "it belongs to an adapter"
OUTPUT_HEAD = "it is the output head"
REJECTED = "filter_fn rejects it"

_GROUP_ROW_MULTIPLE = 8  # As in src/sparse/packing.h.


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
    def module(self) -> nn.Module:
        """What the model calls in order to run the layer."""
        return self.layer

    @property
    def weight_keys(self) -> list[str]:
        """Of the dense weight, in the state dict."""
        return [f"{name}.weight".removeprefix(".") for name in self.names]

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


@dataclass(eq=False)
class ExpertSite(Site):
    """One projection of a module of fused experts. While dense, it is only a parameter there."""

    _stand_in: GroupedLinear | None = None

    @property
    def module(self) -> Any:
        return self.model.get_submodule(self.name.rpartition(".")[0])

    @property
    def projection(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def layer(self) -> nn.Module:
        held: nn.Module | nn.Parameter = getattr(self.module, self.projection)
        if isinstance(held, nn.Module):
            return held
        if self._stand_in is None:
            self._stand_in = GroupedLinear(held, transposed=self.module.is_transposed)
        return self._stand_in

    @property
    def weight_keys(self) -> list[str]:
        return self.names

    def replace(self, sparse: SparseLinear | TrainableSparseLinear) -> None:
        assert isinstance(sparse, SparseLinear)
        sparse._dense_dtype = self.layer.get_parameter("weight").dtype
        sparse.__class__, self._stand_in = GroupedSparseLinear, None
        sparse.train((experts := self.module).training)
        SparseExperts._adopt(experts)
        delattr(experts, self.projection)
        setattr(experts, self.projection, sparse)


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

    def why_not_weight(module: nn.Module, name: str) -> str | None:
        weight = module._parameters.get(name)
        if type(weight) is not nn.Parameter or not weight.is_floating_point():
            return "its weight is not a plain floating-point parameter"
        if others := owners[address(weight)] - {module}:
            return f"its weight is tied to that of {min(names[other][0] for other in others)!r}"
        return None

    def why_not_experts(experts: Any, name: str) -> str | None:
        if name in experts._modules:
            return None
        if experts in adapters or is_adapted(
            model.get_submodule(names[experts][0].rpartition(".")[0])
        ):
            return "its experts have an adapter"
        if "forward" in vars(experts):
            return "it has a forward of its own"
        if getattr(experts, "_is_expert_parallel", False):
            return "its experts are spread over ranks"
        if getattr(experts, name).shape[2 if experts.is_transposed else 1] % _GROUP_ROW_MULTIPLE:
            return f"each expert's out_features are not a multiple of {_GROUP_ROW_MULTIPLE}"
        return why_not_weight(experts, name)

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
        if reason := why_not_weight(layer, "weight"):
            return reason
        # An adapter stands in its layer's place, and passes on a read of the weight.
        for *parents, child in (x.removesuffix(".base_layer").split(".") for x in names[layer]):
            for depth in range(len(parents) + 1):
                kind = type(model.get_submodule(".".join(parents[:depth])))
                if child in read_directly[kind]:
                    return f"{kind.__name__} reads its weight directly"
        return None

    sites: list[Site] = []
    for module, paths in names.items():
        if is_experts(module):
            for name in filter(functools.partial(_is_fused, module), projections_of(module)):
                keys = [f"{path}.{name}".removeprefix(".") for path in paths]
                sites.append(ExpertSite(model, keys, why_not_experts(module, name)))
        elif is_dense(module) or (
            isinstance(module, SPARSE_LAYERS) and type(module) is not GroupedSparseLinear
        ):
            sites.append(Site(model, paths, why_not(module)))
    return sites


def _is_fused(experts: nn.Module, name: str) -> bool:
    """Another library's quantiser, for one, may have put something else in its place."""
    held = getattr(experts, name, None)
    return isinstance(held, GroupedSparseLinear) or (
        isinstance(held, nn.Parameter) and held.ndim == 3
    )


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
