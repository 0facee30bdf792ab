"""The folder in which `recover_` keeps its finished work, so that a later call can go on."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchkeel._internals import pytree

from . import _archive
from ._archive import CheckpointError
from ._manifest import checksum

_START = "start"
_SUFFIX = ".recovery"  # Not .safetensors, which load_ would take for a model.


class Journal:
    """Named sets of tensors, each in a file that is written whole or not at all."""

    def __init__(self, folder: Path, model: nn.Module, conditions: Mapping[str, Any]) -> None:
        """Refuses a folder that was written for another model, or under other `conditions`."""
        self._folder = folder
        start = {name: _digest(value) for name, value in conditions.items()}
        present = _checksums(model.state_dict())
        if not self._path(_START).exists():
            _archive.write(self._path(_START), {}, start | {"checksums": json.dumps(present)})
            return
        stored = {path.stem: _archive.read_file(path)[1] for path in folder.glob(f"*{_SUFFIX}")}
        different = [name for name in start if stored[_START].get(name) != start[name]]
        # The model may be the one that was interrupted, and already hold some of the results.
        known = {x for entry in stored.values() for x in _stored_checksums(entry).values()}
        if not known.issuperset(present.values()):
            different.append("model")
        if different:
            raise CheckpointError(
                f"{folder} must be of a run with the same {' and '.join(different)}. "
                "Remove it to start again"
            )

    def read(self, name: str) -> dict[str, Tensor] | None:
        if not (path := self._path(name)).exists():
            return None
        tensors, metadata = _archive.read_file(path)
        if _checksums(tensors) != _stored_checksums(metadata):
            raise CheckpointError(f"{path} is damaged. Remove it, and its work is done again")
        return tensors

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        _archive.write(self._path(name), tensors, {"checksums": json.dumps(_checksums(tensors))})

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{_SUFFIX}"


def _checksums(state: Mapping[str, Any]) -> dict[str, str]:
    return {name: checksum(value) for name, value in state.items() if isinstance(value, Tensor)}


def _stored_checksums(metadata: Mapping[str, str]) -> dict[str, str]:
    try:
        return dict(json.loads(metadata["checksums"]))
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the checkpoint's metadata is damaged: {error!r}") from error


def _digest(value: Any) -> str:
    """Of the tensors, numbers and strings in `value`."""
    leaves = [checksum(x) if isinstance(x, Tensor) else x for x in pytree.tree_leaves(value)]
    text = json.dumps(leaves, default=lambda other: type(other).__name__)
    return f"{zlib.crc32(text.encode()):08x}"
