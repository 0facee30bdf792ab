"""The cases of `torchkeel bench jpeg`. Times are by the wall clock, as the host's work counts."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torchkeel.bench.case import Case, Clock, Comparison, Contender, Json, Suite, against
from torchkeel.bench.jpeg import contenders, loading, pictures
from torchkeel.bench.jpeg.contenders import CPU, GPU, GPU_PEERS, LIST, NVJPEG, THREADS, Load

LARGE_BATCH = 8
SINGLE_CALLS = 25  # In a turn, each with another photograph.
PASS = 40  # Batches in a pass of the loader.


class Job(NamedTuple):
    name: str
    device: str
    files: list[bytes]
    batch: int
    threads: int

    def case(self, ours: list[Contender], load: type[Load] = Load, **options: Any) -> Case:
        images = len(self.files) if self.name == "single" else self.batch
        facts = {"images": images, "batch": self.batch, "threads": self.threads}
        facts["distinct_files"] = len(self.files)
        facts["mean_bytes"] = sum(map(len, self.files)) // len(self.files)
        inputs = partial(load, self.files, images, self.batch, self.threads)
        if load is loading.Folder:  # It gives up cores, so it needs a process of its own.
            options["environment"] = {"OMP_NUM_THREADS": str(self.threads)}
        return Case(self.name, inputs, ours, clock=Clock.HOST, facts=facts, **options)


def decoding(job: Job) -> Iterator[Case]:
    """A row has a heat for each device, so that the GPU does not idle through the CPU's turns."""
    if job.name == "444":
        job = job._replace(files=[pictures.saved_again(x, subsampling="4:4:4") for x in job.files])
    changes: Json = {"large": {"batch": LARGE_BATCH}, "two-cores": {"threads": 2}}
    changes["single"] = {"batch": 1, "files": job.files[:SINGLE_CALLS]}
    job = job._replace(**changes.get(job.name, {}))
    if job.device == "cuda" and job.name != "two-cores":
        yield job.case([GPU], peers=GPU_PEERS, repeats_factor=5)  # Short turns are noisy.
        yield job.case([NVJPEG])
    peers = {"single": [LIST], "two-cores": [THREADS, LIST]}.get(job.name, [THREADS])
    yield job.case([CPU], peers=peers)


def busy(job: Job) -> Iterator[Case]:
    makers = {"ours": contenders.on_a_busy_host, "idle": contenders.ours}
    sides = [Contender(name, partial(make, job.device)) for name, make in makers.items()]
    for count in LARGE_BATCH, job.batch:
        yield job._replace(name=f"busy, {count} files", batch=count).case(sides, laps=20)


def flat(job: Job) -> Iterator[Case]:
    photograph = pictures.save(pictures.noise(*pictures.LARGE, seed=0))
    for name, picture in pictures.flat().items():
        for side, file in ("photograph", photograph), ("ours", picture):
            own = Contender(side, partial(contenders.ours, job.device))
            yield job._replace(name=name, files=[file], batch=1).case([own])


def loader(job: Job) -> Iterator[Case]:
    jobs, batches = [job], 1 if job.name == "loader-large" else PASS
    if job.name == "loader":
        files = [job.files[index % len(job.files)] for index in range(job.batch)]
        files[::10] = [pictures.saved_again(file, progressive=True) for file in files[::10]]
        jobs += [job._replace(name="a tenth progressive", files=files)]
        jobs += [job._replace(name="four cores", threads=4)]
    own = [Contender("ours", partial(loading.alone, job.device, batches))]
    return (each.case(own, loading.Folder, with_peak=True) for each in jobs)


def training(job: Job) -> Iterator[Case]:
    for model in loading.MODELS:
        step = partial(loading.training, job.device, model)
        sides = [Contender(x, partial(step, x == "ours")) for x in ("ours", "synthetic")]
        case = job._replace(name=model).case(sides, loading.Folder, laps=10)
        yield case._replace(clock=Clock.IDLE)


def suite(jobs: list[Job]) -> Suite:
    others = {each.__name__: each for each in (busy, flat, loader, training)}
    cases = [x for job in jobs for x in others.get(job.name.split("-")[0], decoding)(job)]
    rivals = [*((GPU, peer) for peer in GPU_PEERS), (CPU, THREADS), (CPU, LIST)]
    ratios = [Comparison(peer.name, ours.name, (peer.name,)) for ours, peer in rivals]
    title = "Images, and those equal to libjpeg-turbo's"
    return Suite(title, cases, ratios + against("idle", "photograph", "synthetic"))
