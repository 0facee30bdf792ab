"""Saves sparse models, and loads them and other libraries' 2:4 checkpoints."""

import itertools
import os
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from . import _archive, _meta_device
from ._archive import CheckpointError
from ._foreign import ATTENTION_SCALES, foreign_layers
from ._formats import FLOAT_DTYPES, take, take_packed
from ._linear import PACKED_NAMES, SparseLinear
from ._manifest import Manifest
from ._naming import Naming
from ._sites import Site, find_sites
from ._state import prefix_of, require_memory, state_of, tied_names

_Model = TypeVar("_Model", bound=nn.Module)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the model's whole state to `sparse_model.safetensors` in `folder`, atomically."""
    state = state_of(model, "save")
    require_memory(state, "save")
    tensors, storages = {}, set()
    for name, *_ in tied_names(state):
        tensor = state[name].detach().contiguous()
        # safetensors refuses tensors that overlap.
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    _archive.write(
        Path(folder, _archive.FILE_NAME), tensors, Manifest.of(model, state).to_metadata()
    )


def load_(
    model: _Model, folder: str | os.PathLike[str], *, fast_accum: bool | None = None
) -> _Model:
    """Loads a checkpoint into a dense or sparse model, in place, and returns the model.

    Layers that are 2:4 in the checkpoint become `SparseLinear`. It reads what `save` and
    `save_pretrained` wrote, compressed-tensors' `sparse-24-bitmask`, and 2:4 weights that were
    stored dense, from one safetensors file or from shards. `fast_accum` overrides what was saved.
    `folder` is a local folder, or the path of one such file or of an index of shards. Tensors on
    the meta device are loaded to the CPU.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit. The model is as it was.
    """
    expected = state_of(model, "load_")
    # Adapters could not be trained over inference tensors.
    with _archive.errors_of("load_"), torch.inference_mode(False):
        stored, metadata = _archive.read(Path(folder))
        sites = find_sites(model)
        naming = Naming(model, sites)
        if manifest := Manifest.from_metadata(metadata):
            tensors = {naming.current(key): x for key, x in manifest.state_dict(stored).items()}
            layers = own_layers(sites, tensors, naming.update(manifest))
        else:
            tensors = naming.convert(stored)
            layers = foreign_layers(sites, tensors)
            for key in tensors.keys() - expected.keys():
                if key.rpartition(".")[2] in ATTENTION_SCALES:
                    del tensors[key]
        for site in layers:
            packed = (prefix_of(name) + key for name in site.names for key in PACKED_NAMES)
            for key in (*site.weight_keys, *packed):
                expected.pop(key, None)
        state = _match(expected, tensors)
        if manifest:
            manifest.verify(stored)  # The slowest check comes last.
        allocated = list(_meta_device.allocate(model, {site.layer for site in layers}))

    # Everything has been checked and allocated. Only now does the model change.
    for module, name, tensor in allocated:
        setattr(module, name, tensor)
    with torch.inference_mode():  # The one mode in which every kind of tensor may be written.
        model.load_state_dict(state, strict=False)
    for site, layer in layers.items():
        if fast_accum is not None:
            layer.fast_accum = fast_accum
        if isinstance(current := site.layer, SparseLinear):
            for key in (*PACKED_NAMES, "fast_accum"):
                setattr(current, key, getattr(layer, key))
        else:
            site.replace(layer)
    return model


def own_layers(
    sites: list[Site],
    tensors: dict[str, Tensor],
    manifest: Manifest,
    device: torch.device | None = None,
) -> dict[Site, SparseLinear]:
    """The manifest's layers, on `device` or else their sites'. Their tensors leave `tensors`."""
    layers = {}
    for site in (site for site in sites if site.name in manifest.layers):
        prefix, settings = prefix_of(site.name), manifest.layers[site.name]
        if site.why_not and not isinstance(site.layer, SparseLinear):
            raise CheckpointError(
                f"{prefix}values needs a sparse layer, but the model's has to stay dense: "
                f"{site.why_not}"
            )
        if settings.in_features != site.shape[1]:
            raise CheckpointError(
                f"{prefix}values must have {site.shape[1]} input features, "
                f"got {settings.in_features}"
            )
        layers[site] = take_packed(tensors, prefix, site.shape, device or site.device)
        layers[site].fast_accum = bool(settings.fast_accum)
        for alias, key in itertools.product(site.names[1:], PACKED_NAMES):
            name, first = prefix_of(alias) + key, prefix + key
            if manifest.aliases.get(name) != first:
                raise CheckpointError(f"{name} must be {first}, as the model shares them")
            tensors.pop(name, None)
    return layers


def _match(expected: dict[str, Tensor], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The checkpoint's tensor for each of the model's. One name is enough for tied tensors."""
    state = {}
    for names in tied_names(expected):
        target = expected[names[0]]
        dtypes = FLOAT_DTYPES if target.dtype in FLOAT_DTYPES else (target.dtype,)
        first, *others = [name for name in names if name in tensors] or names
        source = take(tensors, first, target.shape, dtypes)
        for name in others:
            other = take(tensors, name, target.shape, dtypes)
            if other is not source and not torch.equal(other, source):
                raise CheckpointError(f"{name} must equal {first}, as the model ties them")
        state[first] = source
    if tensors:
        more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
        raise CheckpointError(f"the model has no place for {min(tensors)}{more}")
    return state
