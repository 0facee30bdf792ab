"""Each way to get from files in host memory to finished RGB images."""

import collections
import contextlib
import importlib
import itertools
import subprocess
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchkeel.bench import timing
from torchkeel.bench.case import Contender, Json, Run
from torchkeel.bench.jpeg import pictures
from torchkeel.image import decode_jpeg, record_outcomes
from torchkeel.testing.tolerance import Mismatch

# Other decoders upsample chroma otherwise, which moves a photograph's mean by a level or two.
# Swapped channels or unfinished pixels move it by tens.
MEAN_DIFFERENCE_LIMIT = 8
Decode = Callable[[list[Any]], Any]


class Load:
    def __init__(self, distinct: list[bytes], images: int, batch: int, threads: int) -> None:
        torch.set_num_threads(threads)
        self.distinct, self.batch, self.threads = distinct, batch, threads
        # Every image has bytes of its own, so that no cache knows of the repeats.
        self.files = [*map(bytearray, itertools.islice(itertools.cycle(distinct), images))]

    def run(self, decode: Decode, device: str, is_exact: bool = False, is_raw: bool = False) -> Run:
        """If exact, it has libjpeg-turbo's pixels. If raw, it reads bytes, with channels last."""

        def call(batch: list[Any]) -> Any:
            images = decode(batch)
            timing.synchronize(device)
            return images

        def check(last: Sequence[Any]) -> Json:
            images = [*(image for each in calls[:-1] for image in each()), *last]
            expected = itertools.cycle([pictures.pixels(x).to(device) for x in self.distinct])
            if is_raw:
                images = [torch.as_tensor(x, device=device).permute(2, 0, 1) for x in images]
            return compare(images, [next(expected) for _ in files], is_exact)

        files = [bytes(x) if is_raw else torch.frombuffer(x, dtype=torch.uint8) for x in self.files]
        calls = [partial(call, files[i : i + self.batch]) for i in range(0, len(files), self.batch)]
        return Run(calls, check, figures=self.figures)

    def figures(self, entry: Json, batches: int = 1) -> Json:
        return {"images_per_second": batches * self.batch / entry["milliseconds"] * 1e3}


def compare(images: Sequence[Tensor], expected: Sequence[Tensor], is_exact: bool) -> Json:
    if [(x.shape, x.device) for x in images] != [(x.shape, x.device) for x in expected]:
        raise Mismatch("the images have the wrong number, sizes or device")
    worst = []
    for index, pair in enumerate(zip(images, expected, strict=True)):
        difference = torch.maximum(*pair) - torch.minimum(*pair)
        worst.append(int(difference.max()))
        mean = float(difference.mean(dtype=torch.float32))
        if mean > (0 if is_exact else MEAN_DIFFERENCE_LIMIT):
            raise Mismatch(f"image {index} is off by up to {worst[-1]}, and {mean:.2g} on average")
    return {"equal_images": worst.count(0), "worst_difference": max(worst)}


def ours(device: str, load: Load, backend: str = "auto") -> Run:
    def backends(_: Json) -> Json:
        with record_outcomes() as outcomes:
            for call in run.calls:
                call()
        counts = collections.Counter(outcome.backend for outcome in outcomes)
        remark = device == "cuda" and counts["cpu"] and f"{counts['cpu']} images went to the CPU"
        return {"backends": dict(counts), "remark": remark or None}

    decode = partial(decode_jpeg, mode="RGB", device=device, backend=backend)
    run = load.run(decode, device, is_exact=backend == "auto")
    return run.adding(backends)


def on_a_busy_host(device: str, load: Load) -> Run:
    @contextlib.contextmanager
    def spinning() -> Iterator[None]:
        spin = "sh", "-c", "echo; while kill -0 $PPID; do :; done"
        with contextlib.ExitStack() as stack:
            for _ in range(0, load.threads, 4):
                process: Any = stack.enter_context(subprocess.Popen(spin, stdout=subprocess.PIPE))
                stack.callback(process.kill)
                process.stdout.readline()
            yield

    return ours(device, load)._replace(context=spinning)


def _torchvision(device: str, load: Load, in_threads: bool = False) -> Run:
    """On the CPU its list call uses one core, but it releases the GIL."""
    library, pool = importlib.import_module("torchvision.io"), ThreadPoolExecutor(load.threads)
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision")
    decode = partial(library.decode_jpeg, mode=library.ImageReadMode.RGB, device=device)
    return load.run((lambda files: [*pool.map(decode, files)]) if in_threads else decode, device)


def _nvimagecodec(load: Load) -> Run:
    library = importlib.import_module("nvidia.nvimgcodec")
    decoder = library.Decoder(max_num_cpu_threads=load.threads)
    upright = library.DecodeParams(apply_exif_orientation=False)  # As the others leave it.
    return load.run(partial(decoder.decode, params=upright), "cuda", is_raw=True)


GPU, CPU = Contender("gpu", partial(ours, "cuda")), Contender("cpu", partial(ours, "cpu"))
NVJPEG = Contender("nvjpeg", partial(ours, "cuda", backend="nvjpeg"), "needs nvJPEG")
_torchvisions = partial(Contender, needs="torchvision")
GPU_PEERS = (
    _torchvisions("torchvision_gpu", partial(_torchvision, "cuda")),
    Contender("nvimagecodec", _nvimagecodec, needs="nvimagecodec"),
)
THREADS = _torchvisions("torchvision_threads", partial(_torchvision, "cpu", in_threads=True))
LIST = _torchvisions("torchvision_list", partial(_torchvision, "cpu"))
