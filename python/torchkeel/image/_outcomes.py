"""What became of each file: its back end, why it fell back, and why it failed."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkeel import _native

from ._inputs import Files
from ._options import BACKENDS

_logger = logging.getLogger("torchkeel.image")


class Outcome(NamedTuple):
    """What became of one file."""

    backend: str  # The one that had the last word. A bad file's is "cpu" or "pillow".
    declined: str | None = None  # Why the GPU back end passed the file on to the CPU.
    error: str | None = None  # Why there is no image.


class JpegError(ValueError, RuntimeError):
    """A file that cannot be decoded. It is a RuntimeError too, as torchvision's is."""

    # A DataLoader rebuilds a worker's exception from its message alone.
    index: int | None = None
    path: str | None = None
    cause: str | None = None


_records: ContextVar[tuple[list[Outcome], ...]] = ContextVar("records", default=())


@contextlib.contextmanager
def record_outcomes() -> Iterator[list[Outcome]]:
    """Collects an `Outcome` for each file that this thread decodes inside the block, in order.

    Examples:
        >>> with record_outcomes() as outcomes:
        ...     decode_jpeg(["baseline.jpg", "lossless.jpg"], device="cuda")
        >>> [outcome.backend for outcome in outcomes]
        ['cuda', 'cpu']
    """
    outcomes: list[Outcome] = []
    token = _records.set((*_records.get(), outcomes))
    try:
        yield outcomes
    finally:
        _records.reset(token)


def outcome_of(files: Files, index: int, fields: list[Any]) -> Outcome:
    backend, declined, error = fields
    if unreadable := files.unreadable.get(index):
        error = f"it cannot be read: {getattr(unreadable, 'strerror', None) or unreadable}"
    return Outcome(BACKENDS[backend], declined, error)


class Report:
    """The outcomes of a batch. Most files share one, which is not kept for each."""

    __slots__ = ("_files", "_usual", "notes")

    def __init__(self, files: Files) -> None:
        self._files = files
        self._usual = BACKENDS.index("cpu")
        self.notes: dict[int, Outcome] = {}

    def add(self, usual: int, notes: Tensor | None, first: int = 0) -> None:
        """Takes what a native operator said of the files from `first` on."""
        # It names the CPU if every file has a note, and all other back ends come after that.
        self._usual = max(self._usual, usual)
        if notes is not None:
            for index, fields in _native.load_json(notes):
                self.notes[first + index] = outcome_of(self._files, first + index, fields)

    def publish(self, op: str) -> None:
        """Tells the log and the recorders."""
        for record in _records.get():
            usual = Outcome(BACKENDS[self._usual])
            record.extend(self.notes.get(index, usual) for index in range(self._files.count))
        if self.notes and _logger.isEnabledFor(logging.INFO):
            for index, (_, declined, error) in self.notes.items():
                fate = "is bad" if error else "went to the CPU"
                name = name_of(self._files, index)
                _logger.info("%s: %s %s: %s", op, name, fate, error or declined)

    def errors(self) -> list[tuple[int, str]]:
        return [(index, note.error) for index, note in self.notes.items() if note.error]

    def raise_first_error(self, op: str) -> None:
        if errors := self.errors():
            raise error_of(op, self._files, *errors[0], others=len(errors) - 1)

    def valid(self) -> Tensor:
        """False for each bad file."""
        valid = np.ones(self._files.count, np.bool_)
        valid[[index for index, _ in self.errors()]] = False
        return torch.from_numpy(valid)


def error_of(op: str, files: Files, index: int, cause: str, others: int = 0) -> JpegError:
    more = f" (and {others} more in this batch)" if others else ""
    error = JpegError(f"{op}: cannot decode {name_of(files, index)}{more}: {cause}")
    error.index, error.path, error.cause = index, files.paths.get(index), cause
    error.__cause__ = files.unreadable.get(index)
    return error


def name_of(files: Files, index: int) -> str:
    return f"file {index} ({files.paths[index]})" if index in files.paths else f"file {index}"
