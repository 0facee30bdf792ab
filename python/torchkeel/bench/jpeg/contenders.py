"""Each way to get from files in host memory to finished RGB images."""

import collections
import functools
import importlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.bench import timing
from torchkeel.bench.case import Contender, Json, Run
from torchkeel.image import decode_jpeg, record_outcomes
from torchkeel.testing import jpeg
from torchkeel.testing.tolerance import Mismatch


class Load(NamedTuple):
    files: list[bytes]  # Distinct. They are repeated to make up the images.
    images: int
    batch: int  # Images in a call.
    threads: int

    @property
    def mean_bytes(self) -> int:
        return sum(map(len, self.files)) // len(self.files)


class Problem:
    def __init__(self, load: Load) -> None:
        torch.set_num_threads(load.threads)
        self.load = load
        # Every image has bytes of its own, so that no cache knows of the repeats.
        self.files = [
            torch.frombuffer(bytearray(load.files[index % len(load.files)]), dtype=torch.uint8)
            for index in range(load.images)
        ]
        self._expected = [jpeg.reference(file) for file in load.files]

    def run(
        self,
        decode: Callable[[list[Any]], Sequence[Any]],
        device: str,
        is_exact: bool = False,  # Whether it promises libjpeg-turbo's pixels.
        files: list[Any] | None = None,  # In the decoder's own form.
        as_tensor: Callable[[Any], Tensor] = torch.as_tensor,
    ) -> Run:
        files, size = files or self.files, self.load.batch
        batches = [files[start : start + size] for start in range(0, len(files), size)]

        def turn() -> list[Any]:
            images: list[Any] = []
            for batch in batches:
                images += decode(batch)
                timing.synchronize(device)
            return images

        def check(images: list[Any]) -> Json:
            if len(images) != len(files):
                raise Mismatch(f"{len(images)} images for {len(files)} files")
            expected = itertools.cycle([image.to(device) for image in self._expected])
            worst = [
                jpeg.worst_difference(f"image {index}", as_tensor(image), next(expected), is_exact)
                for index, image in enumerate(images)
            ]
            return {"equal_images": worst.count(0), "worst_difference": max(worst)}

        return Run([turn], check, figures=self.rates)

    def rates(self, entry: Json) -> Json:
        """A turn makes a call for each batch."""
        calls = math.ceil(self.load.images / self.load.batch)
        per_call = {unit: entry[unit] / calls for unit in ("milliseconds", "microseconds")}
        return {**per_call, "images_per_second": self.load.images / entry["milliseconds"] * 1e3}


def _ours(device: str, backend: str, problem: Problem) -> Run:
    def decode(files: list[Any]) -> Any:
        return decode_jpeg(files, "RGB", device, backend=backend)

    def backends(entry: Json) -> Json:
        with record_outcomes() as outcomes:
            run.once()
        counts = collections.Counter(outcome.backend for outcome in outcomes)
        passed_on = device == "cuda" and counts["cpu"]
        remark = f"{passed_on} of the images went to the CPU" if passed_on else None
        return {**problem.rates(entry), "backends": dict(counts), "remark": remark}

    run = problem.run(decode, device, is_exact=backend == "auto")
    return run._replace(figures=backends)


def _nvjpeg(problem: Problem) -> Run:
    try:
        with record_outcomes() as outcomes:
            decode_jpeg([jpeg.generate(64, 64, seed=0)], "RGB", "cuda", backend="nvjpeg")
    except (RuntimeError, ValueError) as error:
        raise NotImplementedError(error) from None
    if outcomes[0].declined:
        raise NotImplementedError(outcomes[0].declined)
    return _ours("cuda", "nvjpeg", problem)


def _torchvision(device: str, problem: Problem) -> Run:
    decode = functools.partial(_torchvision_decoder(), device=torch.device(device))
    return problem.run(decode, device)


def _torchvision_in_threads(problem: Problem) -> Run:
    """Its list call uses one core, but it releases the GIL."""
    pool, decode = ThreadPoolExecutor(problem.load.threads), _torchvision_decoder()
    return problem.run(lambda files: list(pool.map(decode, files)), "cpu")


def _torchvision_decoder() -> Any:
    library = importlib.import_module("torchvision.io")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision")
    return functools.partial(library.decode_jpeg, mode=library.ImageReadMode.RGB)


def _nvimagecodec(problem: Problem) -> Run:
    """Its images keep their channels last, and become tensors only for the check."""
    library = importlib.import_module("nvidia.nvimgcodec")
    decoder = library.Decoder(max_num_cpu_threads=problem.load.threads)
    upright = library.DecodeParams(apply_exif_orientation=False)  # As the others leave it.
    return problem.run(
        functools.partial(decoder.decode, params=upright),
        "cuda",
        files=[file.numpy().tobytes() for file in problem.files],
        as_tensor=lambda image: torch.as_tensor(image, device="cuda").permute(2, 0, 1),
    )


GPU = Contender("gpu", functools.partial(_ours, "cuda", "auto"))
CPU = Contender("cpu", functools.partial(_ours, "cpu", "auto"))
NVJPEG = Contender("nvjpeg", _nvjpeg, refusal="^NotImplementedError")
GPU_PEERS = (
    Contender("torchvision_gpu", functools.partial(_torchvision, "cuda"), needs="torchvision"),
    Contender("nvimagecodec", _nvimagecodec, needs="nvimagecodec"),
)
THREADS = Contender("torchvision_threads", _torchvision_in_threads, needs="torchvision")
LIST = Contender("torchvision_list", functools.partial(_torchvision, "cpu"), needs="torchvision")
