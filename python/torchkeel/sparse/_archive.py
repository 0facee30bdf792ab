"""Reads and writes safetensors files. Nothing here unpickles."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

FILE_NAME = "sparse_model.safetensors"  # Not transformers' name, so no dense model is overwritten.
_INDEX_SUFFIX = ".safetensors.index.json"
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.
_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit the model."""


@contextlib.contextmanager
def errors_of(operator: str) -> Iterator[None]:
    """Puts the name of the user's call before the message of a `CheckpointError`."""
    try:
        yield
    except CheckpointError as error:
        error.args = (f"{operator}: {error}",)
        raise


def write(target: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """A reader, even after a crash, finds the old file or the new one, never a part."""
    from safetensors.torch import save_file

    folder = target.parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        path = Path(scratch, "partial")
        path.touch()
        mode = path.stat().st_mode  # Some versions of safetensors ignore the umask.
        save_file(tensors, path, metadata)
        path.chmod(mode)
        _sync(path)
        path.replace(target)
    _sync(folder)


def read(path: Path) -> tuple[dict[str, Tensor], list[dict[str, str]]]:
    """The tensors, mapped into memory, and each file's metadata, of a folder, index or file."""
    if not path.exists():
        raise FileNotFoundError(f"load_: {path} does not exist")
    if path.is_dir():
        path = _entry_point(path)
    return _read_shards(path) if path.name.endswith(_INDEX_SUFFIX) else read_files([path])


def read_files(paths: Iterable[Path]) -> tuple[dict[str, Tensor], list[dict[str, str]]]:
    files = [read_file(path) for path in paths]
    tensors = {name: tensor for held, _ in files for name, tensor in held.items()}
    return tensors, [metadata for _, metadata in files]


def _entry_point(folder: Path) -> Path:
    for pattern in (FILE_NAME, "model.safetensors", f"*{_INDEX_SUFFIX}", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise CheckpointError(f"{folder} must hold one checkpoint, got {names}")
        if found:
            return found[0]
    raise FileNotFoundError(f"load_: {folder} has no safetensors file; pickles are never read")


def _read_shards(index: Path) -> tuple[dict[str, Tensor], list[dict[str, str]]]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        files = {name: index.with_name(file) for name, file in weight_map.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{index} must map tensors to files in its own folder: {error!r}"
        ) from error
    shards = {file: read_file(file) for file in sorted(set(files.values())) if file.is_file()}
    for name, file in files.items():
        if file not in shards or name not in shards[file][0]:
            fault = "does not hold it" if file in shards else "is missing"
            raise CheckpointError(f"{name} should be in {file}, which {fault}")
    tensors = {name: shards[file][0][name] for name, file in files.items()}
    return tensors, [metadata for _, metadata in shards.values()]


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except SafetensorError as error:
        if name := _first_cut_tensor(path):
            raise CheckpointError(f"{path} is cut off in the tensor {name}") from error
        raise CheckpointError(
            f"{path} is cut off in its header, damaged, or not a safetensors file: {error}"
        ) from error


def _first_cut_tensor(path: Path) -> str | None:
    """The tensor in which the file ends too early. safetensors does not say."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    available = path.stat().st_size - _LENGTH_BYTES - length
    try:
        header: dict[str, Any] = json.loads(text)
        header.pop("__metadata__", None)
        ends = sorted((entry["data_offsets"][1], name) for name, entry in header.items())
        return next((name for end, name in ends if end > available), None)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
