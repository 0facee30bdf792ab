"""Runs the JPEG benchmark and gathers its report.

The cases run in a worker process, so that one which faults or hangs does not take the rest along.
"""

import functools
from collections.abc import Callable, Iterator

from torchkeel.bench import report
from torchkeel.bench.jpeg import pictures, race
from torchkeel.bench.jpeg.contenders import RIVALS
from torchkeel.bench.jpeg.race import Case, Entry
from torchkeel.bench.jpeg.settings import Settings
from torchkeel.bench.report import Json
from torchkeel.bench.worker import Crew

LARGE_BATCH = 8
SINGLE_CALLS = 25  # In a turn, each with another photograph.
# A turn on the GPU is tens of times shorter than one on the CPU, and so is noisier.
GPU_REPEATS_FACTOR = 5


def run(settings: Settings, crew: Crew) -> Json:
    def failed(names: list[str], problem: str) -> dict[str, Entry]:
        return {name: Entry(problem=problem) for name in names}

    worker, rows = crew.hire(), []
    cases = dict(_cases(settings, crew.log))  # While the worker starts.
    with_nvjpeg = settings.device == "cuda"
    if with_nvjpeg and (reason := worker.call_or(str, race.why_no_nvjpeg)):
        crew.log(f"nvjpeg: left out: {reason}")
        with_nvjpeg = False
    for name, case in cases.items():
        entries: dict[str, Entry] = {}
        for names, repeats in _heats(name, settings, with_nvjpeg=with_nvjpeg):
            on_failure = functools.partial(failed, names)
            entries |= worker.call_or(on_failure, race.race, case, names, repeats)
        rows.append(make_row(name, case, entries))
        crew.log(f"{name}: {report.brief(entries, '{0.milliseconds:.2f} ms'.format)}")
    return {
        **report.environment(settings.device),
        "settings": report.settings_as_json(settings),
        "rows": rows,
        "problems": report.failures((row["case"], row["contenders"]) for row in rows),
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


def make_row(name: str, case: Case, entries: dict[str, Entry]) -> Json:
    """A speed-up is a peer's time over ours on the same device. A wrong output is not timed."""
    return {
        "case": name,
        "distinct_files": len(case.files),
        "mean_bytes": sum(map(len, case.files)) // len(case.files),
        "images": case.images,
        "batch": case.batch,
        "threads": case.threads,
        "contenders": report.as_json(entries),
        "speedup": {
            peer: report.ratio(entries[peer].milliseconds, entries[ours].milliseconds)
            for peer, ours in RIVALS.items()
            if peer in entries
        },
    }
