"""The cases of `torchkeel bench jpeg`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from torchkeel.bench.case import Case, Clock, Comparison, Suite
from torchkeel.bench.jpeg import contenders
from torchkeel.bench.jpeg.contenders import CPU, GPU, GPU_PEERS, LIST, THREADS, Load, Problem
from torchkeel.testing.jpeg import without_subsampling

LARGE_BATCH = 8
SINGLE_CALLS = 25  # In a turn, each with another photograph.
# A turn on the GPU is tens of times shorter than one on the CPU, and so is noisier.
GPU_REPEATS_FACTOR = 5
COLUMNS = {"a second": "{images_per_second:,.0f}", "equal": "{equal_images} ({worst_difference})"}


def suite(loads: Mapping[str, Load], device: str) -> Suite:
    """A row has a heat for each device, so that the GPU does not idle through the CPU's turns."""
    cases = []
    for name, load in loads.items():
        # By the wall clock on either device, since the host's share is part of the work.
        heat = partial(Case, name, partial(Problem, load), clock=Clock.HOST)
        if device == "cuda" and name != "two-cores":
            cases += [heat([GPU], GPU_PEERS, repeats_factor=GPU_REPEATS_FACTOR)]
            cases += [heat([contenders.NVJPEG])]
        cpu_peers = {"single": [LIST], "two-cores": [THREADS, LIST]}.get(name, [THREADS])
        cases.append(heat([CPU], cpu_peers))
    rivals = {GPU.name: GPU_PEERS, CPU.name: (THREADS, LIST)}
    comparisons = [Comparison(x.name, ours, (x.name,)) for ours in rivals for x in rivals[ours]]
    sizes = "; ".join(f"{k}, {x.batch} x {x.mean_bytes / 1e3:,.0f} kB" for k, x in loads.items())
    title = f"Images, and those equal to libjpeg-turbo's (the worst difference)\n{sizes}"
    return Suite(title, cases, COLUMNS, comparisons)


def loads(
    names: Iterable[str], photos: int, threads: int, find: Callable[[str, int], list[bytes]]
) -> Iterator[tuple[str, Load]]:
    """Of the cases for which `find` has files."""
    for name in names:
        files = find("large", LARGE_BATCH) if name == "large" else find("photos", photos)
        images = batch = LARGE_BATCH if name == "large" else photos
        if name == "444":
            files = [without_subsampling(file) for file in files]
        if name == "single":
            files = files[:SINGLE_CALLS]
            images, batch = len(files), 1
        if files:
            yield name, Load(files, images, batch, 2 if name == "two-cores" else threads)
