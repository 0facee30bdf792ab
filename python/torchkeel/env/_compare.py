"""`load` and `diff`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchkeel.env._snapshot import FORMAT, FORMAT_KEY

_SECTIONS = ("python", "system", "torch", "torchkeel", "gpus", "settings", "variables", "packages")


class SnapshotError(ValueError):
    """A snapshot's file is missing or damaged."""


class Change(NamedTuple):
    """One difference. A side that lacks the entry has None."""

    key: str  # Such as "packages.numpy.version".
    before: Any
    after: Any


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a saved snapshot, in UTF-8, UTF-16 or UTF-32.

    Raises:
        SnapshotError: With the file's name and the cause.
    """
    try:
        content = Path(path).read_bytes()
        record = json.loads(content)
    except OSError as error:
        cause = error.strerror
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON: {error}" if error.doc.strip() else "it is empty"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON text: {error}"
    else:
        if (cause := _why_no_snapshot(record)) is None:
            return dict(record)
    raise SnapshotError(f"cannot read {os.fspath(path)}: {cause}")


def diff(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """What differs between two snapshots. Something added or removed whole is one change."""
    return list(_changes((), before, after))


def _why_no_snapshot(record: object) -> str | None:
    if not isinstance(record, dict) or FORMAT_KEY not in record:
        return f"it is not a snapshot from `torchkeel env`, since it has no {FORMAT_KEY!r}"
    if record[FORMAT_KEY] != FORMAT:
        return f"its format is {record[FORMAT_KEY]!r}, and this torchkeel reads format {FORMAT}"
    for section in _SECTIONS:
        if not isinstance(record.get(section), dict):
            return f"its section {section!r} is missing or is not an object"
    return None


def _changes(path: tuple[str, ...], before: Any, after: Any) -> Iterator[Change]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _changes((*path, str(key)), before.get(key), after.get(key))
    elif before != after:
        yield Change(".".join(path), before, after)
