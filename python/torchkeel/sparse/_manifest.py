"""What a checkpoint of ours says about its tensors, in the metadata of its safetensors files."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._archive import CheckpointError
from ._functions import FP8_DTYPES
from ._linear import SparseLinear
from ._state import prefix_of, tied_names

FORMAT_VERSION = "2"
_UNCHECKED_VERSION = "1"  # It has no checksums.
_NAMESPACE = "torchkeel.sparse."
_VERSION, _LAYERS, _ALIASES, _CHECKSUMS, _OWN_CHECKSUM = (
    _NAMESPACE + key for key in ("version", "layers", "aliases", "checksums", "metadata_checksum")
)


class Settings(NamedTuple):
    """What a layer's tensors do not tell. Padding hides the number of inputs."""

    in_features: int
    fast_accum: bool
    weight_dtype: str | None = None  # For values that are stored as bytes.


@dataclass(frozen=True)
class Manifest:
    layers: dict[str, Settings]
    aliases: dict[str, str]  # From each further name of a tied tensor to its first.
    checksums: dict[str, str] | None

    @classmethod
    def of(cls, model: nn.Module, state: dict[str, Tensor]) -> "Manifest":
        layers = {
            name: Settings(layer.in_features, layer.fast_accum, str(layer.values.dtype))
            for name, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, SparseLinear)
        }
        groups = tied_names(state)
        aliases = {other: first for first, *others in groups for other in others}
        return cls(layers, aliases, {first: checksum(state[first]) for first, *_ in groups})

    def to_metadata(self) -> dict[str, str]:
        metadata = {
            "format": "pt",
            _VERSION: FORMAT_VERSION,
            _LAYERS: json.dumps({name: layer._asdict() for name, layer in self.layers.items()}),
            _ALIASES: json.dumps(self.aliases),
            _CHECKSUMS: json.dumps(self.checksums),
        }
        return metadata | {_OWN_CHECKSUM: _metadata_checksum(metadata)}

    @classmethod
    def from_metadata(cls, shards: list[dict[str, str]]) -> "Manifest | None":
        """None for another library's checkpoint. Each shard of ours holds the whole manifest."""
        if not any(key.startswith(_NAMESPACE) for metadata in shards for key in metadata):
            return None
        metadata, *others = shards
        if any(other != metadata for other in others):
            raise CheckpointError("the shards' metadata differ: one is damaged, or of another save")
        version = metadata.get(_VERSION, FORMAT_VERSION)
        if version not in (_UNCHECKED_VERSION, FORMAT_VERSION):
            raise CheckpointError(
                f"the format version must be {_UNCHECKED_VERSION} or {FORMAT_VERSION}, "
                f"got {version}; a later torchkeel may read it"
            )
        is_checked = version != _UNCHECKED_VERSION
        if is_checked and metadata.get(_OWN_CHECKSUM) != _metadata_checksum(metadata):
            raise CheckpointError("the checkpoint's metadata is damaged: its checksum differs")
        try:
            layers = json.loads(metadata[_LAYERS])
            return cls(
                {name: Settings(**fields) for name, fields in layers.items()},
                dict(json.loads(metadata[_ALIASES])),
                json.loads(metadata[_CHECKSUMS]) if is_checked else None,
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the checkpoint's metadata is damaged: {error!r}") from error

    def state_dict(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The saved model's state dict, undoing what `save` or `save_pretrained` did to it."""
        state = {self.aliases.get(name, name): tensor for name, tensor in stored.items()}
        state |= {alias: state[first] for alias, first in self.aliases.items() if first in state}
        for name, settings in self.layers.items():
            for dense in name, prefix_of(name) + "weight":  # It is there to stop other loaders.
                state.pop(dense, None)
            values = state.get(key := prefix_of(name) + "values")
            for dtype in FP8_DTYPES:
                is_bytes = values is not None and values.dtype == torch.uint8
                if is_bytes and str(dtype) == settings.weight_dtype:
                    state[key] = state[key].view(dtype)
        return state

    def verify(self, stored: dict[str, Tensor]) -> None:
        """Reads every tensor. Each must be there, under one of its names, as it was written."""
        if self.checksums is None:
            return
        for name, tensor in stored.items():
            if checksum(tensor) != self.checksums.get(self.aliases.get(name, name)):
                raise CheckpointError(f"{name} is damaged: its checksum differs")
        if missing := self.checksums.keys() - {self.aliases.get(name, name) for name in stored}:
            raise CheckpointError(f"the checkpoint lacks {min(missing)}")


def checksum(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    description = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode())
    return f"{zlib.crc32(flat.view(torch.uint8).numpy().data, description):08x}"


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    entries = sorted(entry for entry in metadata.items() if entry[0] != _OWN_CHECKSUM)
    return f"{zlib.crc32(json.dumps(entries).encode()):08x}"
