"""What became of each file: its back end, why it fell back, and why it failed."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from ._inputs import Files
from ._options import BACKENDS

_logger = logging.getLogger("torchkeel.image")


class Outcome(NamedTuple):
    """What became of one file."""

    backend: str  # The one that had the last word. It is "cpu" for every bad file.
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
        ...     decode_jpeg(["baseline.jpg", "progressive.jpg"], device="cuda")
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


def publish(op: str, files: Files, usual: int, notes: dict[int, Outcome]) -> None:
    """Tells the log and the recorders. `notes` has each file that back end `usual` did not take."""
    for record in _records.get():
        record.extend(notes.get(index, Outcome(BACKENDS[usual])) for index in range(files.count))
    if notes and _logger.isEnabledFor(logging.INFO):
        for index, (_, declined, error) in notes.items():
            fate = "is bad" if error else "went to the CPU"
            _logger.info("%s: %s %s: %s", op, _name(files, index), fate, error or declined)


def error_of(op: str, files: Files, index: int, cause: str, others: int = 0) -> JpegError:
    more = f" (and {others} more in this batch)" if others else ""
    error = JpegError(f"{op}: cannot decode {_name(files, index)}{more}: {cause}")
    error.index, error.path, error.cause = index, files.paths.get(index), cause
    error.__cause__ = files.unreadable.get(index)
    return error


def _name(files: Files, index: int) -> str:
    return f"file {index} ({files.paths[index]})" if index in files.paths else f"file {index}"
