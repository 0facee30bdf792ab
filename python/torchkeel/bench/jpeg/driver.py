"""Runs the JPEG benchmark and gathers its report.

The cases run in a worker process, so that one which faults or hangs does not take the rest along.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from torchkeel.bench.jpeg import pictures, race
from torchkeel.bench.jpeg.contenders import RIVALS
from torchkeel.bench.jpeg.race import Case, Entry
from torchkeel.bench.jpeg.settings import Settings
from torchkeel.bench.report import Json, environment
from torchkeel.bench.worker import Worker, WorkerError

LARGE_BATCH = 8
SINGLE_CALLS = 25  # In a turn, each with another photograph.
# A turn on the GPU is tens of times shorter than one on the CPU, and so is noisier.
GPU_REPEATS_FACTOR = 5


def run(settings: Settings, *, timeout: float, log: Callable[[str], None]) -> Json:
    start = time.perf_counter()
    rows = []
    with contextlib.closing(Worker(timeout, {})) as worker:
        with_nvjpeg = settings.device == "cuda" and _has_nvjpeg(worker, log)
        for name, case in _cases(settings, log):
            entries: dict[str, Entry] = {}
            for names, repeats in _heats(name, settings, with_nvjpeg=with_nvjpeg):
                try:
                    entries |= worker.call(race.race, case, names, repeats)
                except WorkerError as error:
                    entries |= {contender: Entry(problem=str(error)) for contender in names}
            rows.append(make_row(name, case, entries))
            log(f"{name}: {_brief(entries)}")
    return {
        **environment(settings.device),
        "settings": {**vars(settings), "folder": settings.folder and str(settings.folder)},
        "rows": rows,
        "problems": _problems(rows),
        "seconds": time.perf_counter() - start,
    }


def _cases(settings: Settings, log: Callable[[str], None]) -> Iterator[tuple[str, Case]]:
    source = pictures.Pictures(settings.folder, settings.batch, log)
    for name in settings.cases:
        files = source.large(LARGE_BATCH) if name == "large" else source.photos
        images = batch = LARGE_BATCH if name == "large" else settings.batch
        if name == "444":
            files = [pictures.without_subsampling(file) for file in files]
        if name == "single":
            files = files[:SINGLE_CALLS]
            images, batch = len(files), 1
        if files:
            yield name, Case(files, images, batch, 2 if name == "two-cores" else settings.threads)
        else:
            log(f"{name}: left out, since the folder has no such pictures")


def _heats(case: str, settings: Settings, *, with_nvjpeg: bool) -> list[tuple[list[str], int]]:
    """Who takes turns with whom, and how often. The GPU does not idle through the CPU's turns."""
    cpu_peers = {
        "single": ["torchvision_list"],
        "two-cores": ["torchvision_threads", "torchvision_list"],
    }.get(case, ["torchvision_threads"])
    heats = [(["cpu", *cpu_peers], settings.repeats)]
    if settings.device == "cuda" and case != "two-cores":
        repeats = settings.repeats * GPU_REPEATS_FACTOR
        heats.insert(0, (["gpu", "torchvision_gpu"], repeats))
        if with_nvjpeg:
            heats.insert(1, (["nvjpeg"], settings.repeats))
    return [
        ([name for name in names if settings.peers or name not in RIVALS], repeats)
        for names, repeats in heats
    ]


def _has_nvjpeg(worker: Worker, log: Callable[[str], None]) -> bool:
    try:
        reason = worker.call(race.why_no_nvjpeg)
    except WorkerError as error:
        reason = str(error)
    if reason:
        log(f"nvjpeg: left out: {reason}")
    return not reason


def make_row(name: str, case: Case, entries: dict[str, Entry]) -> Json:
    """A speed-up is a peer's time over ours on the same device. A wrong output is not timed."""

    def speedup(ours: Entry, peer: Entry) -> float | None:
        if ours.milliseconds is None or peer.milliseconds is None:
            return None
        return peer.milliseconds / ours.milliseconds

    return {
        "case": name,
        "distinct_files": len(case.files),
        "mean_bytes": sum(map(len, case.files)) // len(case.files),
        "images": case.images,
        "batch": case.batch,
        "threads": case.threads,
        "contenders": {name: dataclasses.asdict(entry) for name, entry in entries.items()},
        "speedup": {
            peer: speedup(entries[ours], entries[peer])
            for peer, ours in RIVALS.items()
            if peer in entries
        },
    }


def _problems(rows: list[Json]) -> list[str]:
    """Everything that failed or gave a wrong result."""
    return [
        f"{row['case']}, {name}: {entry['problem']}"
        for row in rows
        for name, entry in row["contenders"].items()
        if entry["problem"]
    ]


def _brief(entries: dict[str, Entry]) -> str:
    return ", ".join(
        f"{name} " + ("failed" if entry.problem else f"{entry.milliseconds:.2f} ms")
        for name, entry in entries.items()
    )
