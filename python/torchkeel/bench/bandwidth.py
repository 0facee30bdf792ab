"""The bytes that calls move in a second, beside those of a copy, with no help from caches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchkeel.bench.case import Call, Case, Clock, Contender, Entries, Json, Run

_Copy = TypeVar("_Copy")

CACHE_OVERFLOW = 3  # Rotated tensors together fill the last cache this many times.
MAX_COPIES = 64  # Only tensors far smaller than a language model's weights would need more.


def rotation(make_copy: Callable[[], _Copy], bytes_each: int, device: str) -> list[_Copy]:
    """So many copies that each has left the cache before its next use."""
    count = math.ceil(CACHE_OVERFLOW * _last_cache_bytes(device) / bytes_each)
    return [make_copy() for _ in range(min(count, MAX_COPIES))]


def _last_cache_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(file.read_text().rstrip("K\n")) * 2**10 for file in files), default=2**26)


def moving(tensors: Sequence[Tensor], calls: Sequence[Call], check: Callable[[Any], Json]) -> Run:
    """A run whose calls each read or write tensors like these."""
    bytes_moved, rated = sum(x.nbytes for x in tensors), _rated_bandwidth(tensors[0].device)

    def figures(entry: Json) -> Json:
        rate = bytes_moved / entry["microseconds"] * 1e6
        shares = {"rated_bytes_per_second": rated, "share_of_rated": rated and rate / rated}
        return {"bytes_per_second": rate, "gb_per_s": rate / 1e9, **shares}

    return Run(calls, check, figures=figures)


def _rated_bandwidth(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    transfers_per_second = 2 * 1e3 * gpu.memory_clock_rate  # Both edges of a clock given in kHz.
    return float(transfers_per_second * gpu.memory_bus_width / 8)


def _copying(negates: bool, inputs: Any) -> Run:
    def call(source: Tensor, target: Tensor) -> Tensor:
        return torch.neg(source, out=target) if negates else target.copy_(source)

    calls = [partial(call, source, torch.empty_like(source)) for source in inputs.sources]
    return moving(inputs.sources[:1] * 2, calls, lambda _: {})


def case(name: str, inputs: Callable[[], Any], *ours: Contender) -> Case:
    """With two ways to copy the inputs' `sources`, of which `beside_a_copy` keeps the faster."""
    # In a graph a plain copy may go to a copy engine, which is slower than an elementwise kernel.
    copies = (Contender(x, partial(_copying, x == "negate")) for x in ("copy", "negate"))
    return Case(name, inputs, [*ours, *copies], clock=Clock.GRAPH, laps=4)


def beside_a_copy(heats: Sequence[Entries]) -> Entries:
    (entries,) = heats
    copies = entries.pop("copy"), entries.pop("negate")
    copy = entries["copy"] = max(copies, key=lambda entry: entry.get("bytes_per_second", 0))
    for entry in entries.values():
        if "bytes_per_second" in entry.keys() & copy.keys():
            entry["share_of_copy"] = entry["bytes_per_second"] / copy["bytes_per_second"]
    return entries
