"""What the reports of all the benchmarks have in common."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

import torchkeel

Json = dict[str, Any]


def environment(device: str) -> Json:
    on_gpu = device == "cuda"
    return {
        "torchkeel": torchkeel.__version__,
        "torch": str(torch.__version__),
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} threads",
    }


def is_refusal(error: Exception) -> bool:
    """Whether one of torchkeel's operators has said that it cannot run a call."""
    return isinstance(error, NotImplementedError | ValueError) and bool(
        re.match(r"(flex_attention|create_block_mask|decode): ", str(error))
    )


def as_json(entries: Mapping[str, Any]) -> Json:
    return {name: dataclasses.asdict(entry) for name, entry in entries.items()}


def failed_probe(problem: str) -> Json:
    return {"problem": problem}


def ratio(peer: float | None, ours: float | None) -> float | None:
    return peer / ours if ours and peer is not None else None


def summary(ratios: Collection[float | None]) -> dict[str, float | None]:
    """With a ratio missing there is no mean and no minimum, which might flatter us."""
    known = [each for each in ratios if each is not None]
    if not known or len(known) < len(ratios):
        return {"geometric_mean": None, "minimum": None}
    return {"geometric_mean": statistics.geometric_mean(known), "minimum": min(known)}


def failures(cases: Iterable[tuple[str, Json]]) -> list[str]:
    """A line for each problem of each named case, with the contenders that it struck."""
    sufferers: dict[tuple[str, str], list[str]] = {}
    for case, contenders in cases:
        for name, entry in contenders.items():
            if entry["problem"]:
                sufferers.setdefault((case, entry["problem"]), []).append(name)
    return [f"{case}, {', '.join(names)}: {text}" for (case, text), names in sufferers.items()]


def brief(entries: Mapping[str, Any], show: Callable[[Any], str]) -> str:
    """A case's line of progress."""
    return ", ".join(
        f"{name} {'failed' if entry.problem else show(entry)}" for name, entry in entries.items()
    )
