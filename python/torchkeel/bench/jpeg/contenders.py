"""Each way to get from files in host memory to finished RGB images."""

import collections
import functools
import importlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchkeel.bench.case import Contender, Json, Run
from torchkeel.bench.jpeg import pictures
from torchkeel.bench.jpeg.problem import Problem
from torchkeel.image import decode_jpeg, record_outcomes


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
            decode_jpeg([pictures.generate(64, 64, seed=0)], "RGB", "cuda", backend="nvjpeg")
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
