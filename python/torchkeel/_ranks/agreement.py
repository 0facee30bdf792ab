"""Makes one rank's wrong argument an error on every rank, before any of them waits for data."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# What other ranks raise for a rank's error: the first of these that it is an instance of.
_ERROR_TYPES = (TypeError, ValueError, IndexError, NotImplementedError, RuntimeError)
_FAILED = -1  # No digest is negative.

_enabled = True


def set_rank_checks(enabled: bool) -> None:
    """Sets whether ranks compare their arguments on each call. Set it alike on every rank.

    The comparison is a small all-reduce that the host waits for. Without it, a rank with a wrong
    argument raises alone, and the others wait until their process group times out.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"set_rank_checks: enabled must be a bool, got {enabled!r}")
    global _enabled
    _enabled = enabled


def get_rank_checks() -> bool:
    """Whether ranks compare their arguments on each call."""
    return _enabled


def digest(value: object) -> int:
    """The same in every process, which `hash` is not."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def member_group(operator: str, group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group` or the default one, which this process must belong to."""
    if not dist.is_initialized():
        raise RuntimeError(f"{operator}: call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{operator}: group must be a ProcessGroup that this rank belongs to, got {group!r}"
        )
    return group


class _Report(NamedTuple):
    rank: int
    facts: dict[str, str]
    error: tuple[type[Exception], str] | None = None


@contextmanager
def agreement(operator: str, groups: Sequence[dist.ProcessGroup]) -> Iterator[dict[str, Any]]:
    """Raises on every rank if the body raised on any, or if the facts that it noted differ.

    The body must not communicate. `groups` is one group, or those along each dimension of a mesh.
    """
    facts: dict[str, Any] = {}
    if not _enabled or is_capturing():
        yield facts
        return
    try:
        yield facts
    except Exception as error:
        kind = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), RuntimeError)
        _all_equal(_FAILED, groups)
        _gather(_Report(dist.get_rank(), {}, (kind, str(error))), groups)
        raise
    texts = {name: str(fact) for name, fact in facts.items()}
    if not _all_equal(digest(texts), groups):
        raise _first_fault(operator, _gather(_Report(dist.get_rank(), texts), groups))


def is_capturing() -> bool:
    """A CUDA graph cannot hold the host's wait."""
    has_context = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return bool(has_context) and torch.cuda.is_current_stream_capturing()


def device_for_numbers(group: dist.ProcessGroup) -> str:
    """For what the host has to read. The CPU spares it a wait for the GPU."""
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"


def _all_equal(number: int, groups: Sequence[dist.ProcessGroup]) -> bool:
    extremes = torch.tensor([number, -number], device="cpu")
    for group in groups:
        extremes = extremes.to(device_for_numbers(group))
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return sum(extremes.tolist()) == 0


def _gather(report: _Report, groups: Sequence[dist.ProcessGroup]) -> list[_Report]:
    reports = [report]
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, reports, group)
        reports = [report for part in gathered for report in part]
    return reports


def _first_fault(operator: str, reports: list[_Report]) -> Exception:
    for report in reports:
        if report.error is not None:
            kind, message = report.error
            return kind(f"{operator}: rank {report.rank} refused its arguments: {message}")
    first = reports[0]
    other = next(report for report in reports if report.facts != first.facts)
    name = next(name for name in first.facts if first.facts[name] != other.facts.get(name))
    return ValueError(
        f"{operator}: {name} must be the same on every rank, got {first.facts[name]} on rank "
        f"{first.rank} and {other.facts.get(name)} on rank {other.rank}"
    )
