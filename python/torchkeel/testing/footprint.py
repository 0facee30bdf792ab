"""How much memory is in use, and the most that an action takes."""

import gc
import mmap
import threading
from collections.abc import Callable
from pathlib import Path

import torch

# For a process whose peak on the CPU is measured, so that freed blocks leave its resident set.
RETURNS_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}


def kept_bytes(make: Callable[[], object]) -> int:
    """What the GPU's tensors have asked for while the result lives, beyond what they had before."""

    def requested() -> int:  # The allocator may serve these with larger blocks.
        gc.collect()
        return int(torch.cuda.memory_stats().get("requested_bytes.all.current", 0))

    before, _result = requested(), make()
    return requested() - before


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def peak_bytes(action: Callable[[], object], device: str) -> int:
    return _peak_allocated(action) if device == "cuda" else _peak_resident(action)


def _peak_allocated(action: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def _peak_resident(action: Callable[[], object]) -> int:
    """Sampled, because the kernel's own high-water mark cannot be reset everywhere."""

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(resident_bytes())

    samples, done = [resident_bytes()], threading.Event()
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    return max(*samples, resident_bytes()) - samples[0]
