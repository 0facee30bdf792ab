"""Checks of torch, the build, the libraries opened at run time, the CPU and the kernel cache."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import metadata

import torch

import torchkeel
from torchkeel import _native, cache
from torchkeel.cache._contents import is_compiling_forbidden, why_not_writable
from torchkeel.doctor._backend import attention_backend
from torchkeel.doctor._finding import Finding, one_line
from torchkeel.env._host import cores
from torchkeel.image import _nvjpeg, _rocm
from torchkeel.topology import Topology

_OPTIONAL_PACKAGES = {
    "transformers": "sparse checkpoints of its models, and the pruning example",
    "torchrl": "torchkeel.integrations.torchrl",
    "matplotlib": "plots",
}


def check_torch(machine: Topology) -> Iterator[Finding]:
    built_for = "nvidia" if torch.version.cuda else "amd" if torch.version.hip else None
    build = {"nvidia": f"CUDA {torch.version.cuda}", "amd": f"ROCm {torch.version.hip}"}
    summary = f"{torch.__version__}, built for {build.get(built_for or '', 'the CPU')}"
    if not machine.devices or torch.cuda.is_available():
        yield Finding("torch", "ok", summary)
    elif built_for != machine.vendor:
        remedy = f"Install a {'ROCm' if machine.vendor == 'amd' else 'CUDA'} build of torch."
        yield Finding("torch", "warning", f"{summary}, so it cannot use the GPU", remedy)
    elif machine.cuda_version and _major(machine.cuda_version) < _major(str(torch.version.cuda)):
        summary += f", but the driver runs CUDA only up to {machine.cuda_version}"
        remedy = f"Update the driver, or install torch for CUDA {_major(machine.cuda_version)}."
        yield Finding("torch", "fault", summary, remedy)
    else:
        remedy = (
            "Mend any fault of the driver. `python -c 'import torch; torch.cuda.init()'` says more."
        )
        yield Finding("torch", "fault", f"{summary}, but it cannot start the GPU", remedy)


def check_build(machine: Topology) -> Iterator[Finding]:
    with_cuda = _native.build_info().with_cuda
    summary = f"{torchkeel.__version__}, built for the CPU {'and CUDA' if with_cuda else 'only'}"
    if with_cuda or machine.vendor != "nvidia":
        yield Finding("torchkeel", "ok", summary)
    else:
        remedy = "Install the wheel, or rebuild with CUDA's headers: docs/reference/building.md."
        yield Finding("torchkeel", "warning", f"{summary}, so it cannot use the GPU", remedy)


def check_built_in_versions() -> Iterator[Finding]:
    yield Finding("built with", "ok", _text_of(_native.ops._built_in_versions))


def check_nvrtc(machine: Topology) -> Iterator[Finding]:
    if not _native.build_info().with_cuda:
        yield Finding("NVRTC", "ok", "not needed by this build")
        return
    try:
        yield Finding("NVRTC", "ok", _text_of(_native.ops._nvrtc_identity))
    except RuntimeError as error:
        is_needed = machine.vendor == "nvidia" and torch.cuda.is_available()
        remedy = "pip install nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for CUDA 12)"
        yield Finding("NVRTC", "fault" if is_needed else "note", one_line(error), remedy)


def check_optional_libraries() -> Iterator[Finding]:
    if torch.version.hip:
        _rocm.prefer_packaged_library()
        yield _library("rocJPEG", _native.ops._rocjpeg_path, "Install ROCm's rocjpeg package.")
    elif _native.build_info().with_cuda:
        _nvjpeg.prefer_packaged_library()
        remedy = "pip install nvidia-nvjpeg (nvidia-nvjpeg-cu12 for CUDA 12)"
        yield _library("nvJPEG", _native.ops._nvjpeg_path, remedy)
    for name, use in _OPTIONAL_PACKAGES.items():
        try:
            yield Finding(name, "ok", metadata.version(name))
        except metadata.PackageNotFoundError:
            yield Finding(name, "note", f"not installed. It is for {use}", f"pip install {name}")


def check_cpu() -> Iterator[Finding]:
    backend = attention_backend("cpu")
    summary = f"back end {backend}, {torch.get_num_threads()} thread(s)"
    cpus = cores()
    if "sse" in backend or "scalar" in backend:
        remedy = "Use a CPU with AVX2 or NEON. In a virtual machine, pass the host's CPU through."
        yield Finding("CPU", "warning", f"{summary}, without wide vectors", remedy)
    elif torch.get_num_threads() > cpus:
        remedy = f"Set OMP_NUM_THREADS={cpus}."
        yield Finding("CPU", "warning", f"{summary}, on only {cpus} CPU(s)", remedy)
    else:
        yield Finding("CPU", "ok", summary)


def check_kernel_cache() -> Iterator[Finding]:
    subject = "kernel cache"
    if not _native.build_info().with_cuda:
        yield Finding(subject, "ok", "not needed by this build")
        return
    try:
        is_sealed = is_compiling_forbidden()
    except ValueError as error:
        yield Finding(subject, "fault", one_line(error), "Set it to 0 or 1, or unset it.")
        return
    why_read_only = why_not_writable()
    try:
        entries = cache.entries()
    except RuntimeError as error:
        remedy = "Set TORCHKEEL_CACHE_DIR to a folder of yours, or run `torchkeel cache share`."
        yield Finding(subject, "warning", why_read_only or one_line(error), remedy)
        return

    states = Counter(entry.state for entry in entries)
    size = sum(entry.bytes for entry in entries) / 2**20
    summary = f"{cache.folder()}: {states['ready']} kernel(s), {size:.1f} MiB"
    summary += ". TORCHKEEL_NO_COMPILE forbids compiling others" if is_sealed else ""
    if shared := states["untrusted"] + states["unreadable"]:
        summary += f". {shared} more cannot be read, or another user could have written them"
        remedy = "Give each user a TORCHKEEL_CACHE_DIR, or let root own and share one."
        yield Finding(subject, "warning", summary, remedy)
    elif is_sealed and not states["ready"]:
        yield Finding(subject, "warning", summary, "Run `torchkeel cache fill`.")
    elif why_read_only and not is_sealed:
        summary = f"{why_read_only}, so each process compiles the GPU kernels that it lacks"
        yield Finding(subject, "warning", summary, "Set TORCHKEEL_CACHE_DIR to a folder of yours.")
    else:
        yield Finding(subject, "ok", summary)


def check_forced_backend() -> Iterator[Finding]:
    if (backend := os.environ.get("TORCHKEEL_BACKEND", "")) not in ("", "auto"):
        summary = f"TORCHKEEL_BACKEND={backend} overrides the choice of the GPU back end"
        yield Finding("back end", "note", summary, "Unset it to get the fastest one for the GPU.")


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _text_of(operator: Callable[[], torch.Tensor]) -> str:
    return os.fsdecode(_native.bytes_of(_native.call(operator)))


def _library(name: str, path: Callable[[], torch.Tensor], remedy: str) -> Finding:
    try:
        return Finding(name, "ok", _text_of(path))
    except RuntimeError as error:
        return Finding(name, "note", one_line(error), remedy)
