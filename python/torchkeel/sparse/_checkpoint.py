"""Saves sparse models, and loads them and other libraries' 2:4 checkpoints."""

import itertools
import json
import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchkeel._library import has_dtensor

from . import _archive
from ._archive import CheckpointError
from ._dense import is_conv1d, quantizable, weight_of
from ._formats import FLOAT_DTYPES, take, take_packed, take_scale, take_weight
from ._functions import quantize_rows
from ._linear import PACKED_NAMES, SparseLinear
from ._pruning import is_two_of_four
from ._sites import Site, address, find_sites

FORMAT_VERSION = "1"
_VERSION_KEY = "torchkeel.sparse.version"
_LAYERS_KEY = "torchkeel.sparse.layers"
_ALIASES_KEY = "torchkeel.sparse.aliases"

_Model = TypeVar("_Model", bound=nn.Module)
_logger = logging.getLogger("torchkeel.sparse")


class _Settings(NamedTuple):
    """What a layer's tensors do not tell: padding hides the number of inputs."""

    in_features: int
    fast_accum: bool


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the model's whole state to `sparse_model.safetensors` in `folder`, atomically."""
    state = _state_of(model, "save")
    tensors, aliases, storages = {}, {}, set()
    for first, *others in _tied_names(state):
        tensor = state[first].detach().contiguous()
        # safetensors refuses tensors that overlap.
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        tensors[first] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
        aliases.update(dict.fromkeys(others, first))
    layers = {
        name: _Settings(layer.in_features, layer.fast_accum)._asdict()
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, SparseLinear)
    }
    metadata = {
        "format": "pt",
        _VERSION_KEY: FORMAT_VERSION,
        _LAYERS_KEY: json.dumps(layers),
        _ALIASES_KEY: json.dumps(aliases),
    }
    _archive.write(Path(folder), tensors, metadata)


def load_(
    model: _Model, folder: str | os.PathLike[str], *, fast_accum: bool | None = None
) -> _Model:
    """Loads a checkpoint into a dense or sparse model, in place, and returns the model.

    Layers that are 2:4 in the checkpoint become `SparseLinear`. It reads what `save` wrote,
    compressed-tensors' `sparse-24-bitmask`, and 2:4 weights that were stored dense, from one
    safetensors file or from shards. `fast_accum` overrides what was saved.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit. The model is as it was.
    """
    expected = _state_of(model, "load_")
    tensors, metadata = _archive.read(Path(folder))
    with torch.inference_mode(False):  # Adapters could not be trained over inference tensors.
        sites = find_sites(model)
        if _VERSION_KEY in metadata:
            layers = _own_layers(sites, tensors, metadata)
        else:
            layers = _foreign_layers(sites, tensors)
    for site, layer in layers.items():
        if fast_accum is not None:
            layer.fast_accum = fast_accum
        for name, key in itertools.product(site.names, ("weight", *PACKED_NAMES)):
            expected.pop(_prefix(name) + key, None)
    state = _match(expected, tensors)

    # Everything has been checked and allocated. Only now does the model change.
    with torch.inference_mode():  # The one mode in which every kind of tensor may be written.
        model.load_state_dict(state, strict=False)
    for site, layer in layers.items():
        if isinstance(current := site.layer, SparseLinear):
            for key in (*PACKED_NAMES, "fast_accum"):
                setattr(current, key, getattr(layer, key))
        else:
            site.replace(layer)
    return model


def _own_layers(
    sites: list[Site], tensors: dict[str, Tensor], metadata: dict[str, str]
) -> dict[Site, SparseLinear]:
    if (version := metadata[_VERSION_KEY]) != FORMAT_VERSION:
        raise CheckpointError(
            f"load_: the format version must be {FORMAT_VERSION}, got {version}; "
            "a later torchkeel may read it"
        )
    try:
        stored = json.loads(metadata[_LAYERS_KEY])
        settings = {name: _Settings(**fields) for name, fields in stored.items()}
        aliases = json.loads(metadata[_ALIASES_KEY]).items()
        tensors.update({alias: tensors[name] for alias, name in aliases if name in tensors})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"load_: the checkpoint's metadata is damaged: {error!r}") from error

    layers = {}
    for site in (site for site in sites if site.name in settings):
        prefix, (shape, device) = _prefix(site.name), _shape_and_device(site)
        in_features, fast_accum = settings[site.name]
        if site.why_not and not isinstance(site.layer, SparseLinear):
            raise CheckpointError(
                f"load_: {prefix}values needs a sparse layer, but the model's has to stay dense: "
                f"{site.why_not}"
            )
        if in_features != shape[1]:
            raise CheckpointError(
                f"load_: {prefix}values must have {shape[1]} input features, got {in_features}"
            )
        layers[site] = take_packed(tensors, prefix, shape, device)
        layers[site].fast_accum = bool(fast_accum)
        for alias, key in itertools.product(site.names[1:], PACKED_NAMES):
            name, first = _prefix(alias) + key, prefix + key
            if (name, first) not in aliases:
                raise CheckpointError(f"load_: {name} must be {first}, as the model shares them")
            tensors.pop(name, None)
    return layers


def _foreign_layers(sites: list[Site], tensors: dict[str, Tensor]) -> dict[Site, SparseLinear]:
    """The layers that are 2:4. The weights of the others go back into `tensors`, dequantised."""
    layers, reasons = {}, []
    for site in sites:
        shape, device = _shape_and_device(site)
        stored = [
            prefix
            for prefix in map(_prefix, site.names)
            if any(prefix + key in tensors for key in ("weight", "compressed", "bitmask", "values"))
        ]
        if not stored:
            continue  # It may be tied to a tensor that is there. If not, _match names it.
        prefix, transposed = stored[0], is_conv1d(site.layer)
        if prefix + "values" in tensors:
            raise CheckpointError(
                f"load_: {prefix}values needs the format version that save writes"
            )
        weight = take_weight(tensors, prefix, shape[::-1] if transposed else shape)
        weight = weight.T if transposed else weight
        scale = take_scale(tensors, prefix, weight)
        if why_not := site.why_not or _why_not_sparse(weight):
            if isinstance(site.layer, SparseLinear):
                raise CheckpointError(f"load_: {prefix}weight must fit a sparse layer: {why_not}")
            _logger.info("%r stays dense: %s", site.name, why_not)
            reasons.append(f"{prefix}weight stays dense because {why_not}")
            weight = weight if scale is None else weight.float() * scale[:, None]
            tensors[prefix + "weight"] = weight.T if transposed else weight
            continue
        weight = weight.to(device)
        if scale is None:
            weight, scale = quantize_rows(quantizable(weight))
            if not scale.isfinite().all():
                raise CheckpointError(f"load_: {prefix}weight must be finite")
        layers[site] = SparseLinear.from_quantized(weight, scale)
        for alias in stored[1:]:
            tensors.pop(alias + "weight", None)
    if reasons and not layers:
        raise CheckpointError(
            f"load_: the checkpoint must have a 2:4 layer, but {reasons[0]}; "
            "sparsify_ prunes a dense model"
        )
    return layers


def _why_not_sparse(weight: Tensor) -> str | None:
    if not is_two_of_four(weight):
        return "it is not 2:4"
    # Packing would freeze a weight that starts at zero, such as an adapter's.
    return None if weight.itemsize == 1 or weight.any() else "it is all zeros"


def _match(expected: dict[str, Tensor], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The checkpoint's tensor for each of the model's. One name is enough for tied tensors."""
    state = {}
    for names in _tied_names(expected):
        target = expected[names[0]]
        dtypes = FLOAT_DTYPES if target.dtype in FLOAT_DTYPES else (target.dtype,)
        first, *others = [name for name in names if name in tensors] or names
        source = take(tensors, first, target.shape, dtypes)
        for name in others:
            other = take(tensors, name, target.shape, dtypes)
            if other is not source and not torch.equal(other, source):
                raise CheckpointError(f"load_: {name} must equal {first}, as the model ties them")
        state[first] = source
    if tensors:
        more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
        raise CheckpointError(f"load_: the model has no place for {min(tensors)}{more}")
    return state


def _state_of(model: nn.Module, operator: str) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operator}: model must be an nn.Module, got {type(model).__name__}")
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operator}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_meta:
            raise ValueError(f"{operator}: {name} must have memory, got one on the meta device")
        if has_dtensor(tensor):
            raise TypeError(
                f"{operator}: {name} must be a whole tensor, got a DTensor. Call it before "
                "sharding the model, or use torch.distributed.checkpoint"
            )
    return state


def _tied_names(state: dict[str, Tensor]) -> list[list[str]]:
    groups = defaultdict(list)
    for name, tensor in state.items():
        groups[address(tensor), tensor.dtype, tensor.shape, tensor.stride()].append(name)
    return list(groups.values())


def _shape_and_device(site: Site) -> tuple[tuple[int, ...], torch.device]:
    if isinstance(layer := site.layer, SparseLinear):
        return (layer.out_features, layer.in_features), layer.values.device
    weight = weight_of(layer)
    return tuple(weight.shape), weight.device


def _prefix(name: str) -> str:
    return f"{name}." if name else ""
