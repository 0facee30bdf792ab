"""What the reports of all the benchmarks have in common."""

import dataclasses
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import torchkeel
from torchkeel.bench.tolerance import Mismatch
from torchkeel.bench.worker import describe

Json = dict[str, Any]

STATISTICS = ("geometric_mean", "minimum")


def environment(device: str) -> Json:
    on_gpu = device == "cuda"
    return {
        "torchkeel": torchkeel.__version__,
        "torch": str(torch.__version__),
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} threads",
    }


def settings_as_json(settings: object) -> Json:
    def plain(value: object) -> object:
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        return str(value) if isinstance(value, Path) else value

    return {name: plain(value) for name, value in vars(settings).items()}


def as_json(entries: Mapping[str, Any]) -> Json:
    return {name: dataclasses.asdict(entry) for name, entry in entries.items()}


def problem_of(error: Exception) -> str:
    """What a report says of a contender that raised, or that failed its check."""
    return f"wrong: {error}" if isinstance(error, Mismatch) else describe(error)


def all_failed(entries: Mapping[str, Any]) -> bool:
    return all(entry.problem for entry in entries.values())


def failed_probe(problem: str) -> Json:
    return {"problem": problem}


def ratio(peer: float | None, ours: float | None) -> float | None:
    return peer / ours if ours and peer is not None else None


def summary(ratios: Collection[float | None]) -> dict[str, float | None]:
    """With a ratio missing there is no mean and no minimum, which might flatter us."""
    known = [each for each in ratios if each is not None]
    if not known or len(known) < len(ratios):
        return dict.fromkeys(STATISTICS)
    return {"geometric_mean": statistics.geometric_mean(known), "minimum": min(known)}


def summaries(speedups: Collection[Json | None], columns: Iterable[str]) -> Json:
    """Each of the STATISTICS for each column of ratios. A row that is None lacks them all."""
    found = {
        column: summary([row[column] if row else None for row in speedups]) for column in columns
    }
    return {name: {column: found[column][name] for column in found} for name in STATISTICS}


def failures(cases: Iterable[tuple[str, Json]], key: str = "problem") -> list[str]:
    """A line for each problem of each named case, with the contenders that it struck."""
    sufferers: dict[tuple[str, str], list[str]] = {}
    for case, contenders in cases:
        for name, entry in contenders.items():
            if entry[key]:
                sufferers.setdefault((case, entry[key]), []).append(name)
    return [f"{case}, {', '.join(names)}: {text}" for (case, text), names in sufferers.items()]


def probe_failures(probes: Json, key: str = "problem") -> list[str]:
    return [f"{name}: {probe[key]}" for name, probe in probes.items() if key in probe]


def brief(entries: Mapping[str, Any], show: Callable[[Any], str]) -> str:
    """A case's line of progress."""
    return ", ".join(
        f"{name} {'failed' if entry.problem else show(entry)}" for name, entry in entries.items()
    )


def brief_probe(name: str, probe: Json) -> str:
    return f"{name}: {probe.get('problem') or probe.get('refused') or 'done'}"
