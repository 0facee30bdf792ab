"""Raises the faults that GPU kernels have recorded."""

import torch

from torchkeel import _native
from torchkeel._internals import has_cuda_context
from torchkeel._library import never_traced


@never_traced
def check(device: torch.device | str | int | None = None) -> None:
    """Waits for a GPU, and raises `ValueError` if a kernel has met a wrong value on it.

    Raising clears the fault, and the GPU stays usable. `device` defaults to the current GPU. For
    the CPU, where each call raises by itself, and for a GPU that is not in use, nothing happens.
    """
    if device is not None and not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"check: device must be a device, a string or an int, got {device!r}")
    if isinstance(device, int):
        device = torch.device("cuda", device)
    device = torch.device("cuda" if device is None else device)
    # An AMD GPU also calls itself "cuda", but runs none of the kernels that record faults.
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"check: a GPU's index must be in [0, {count}), got {index}")
    # Asking torch for the current stream of an unused GPU would create its context.
    if has_cuda_context(index):
        _native.call(_native.ops._check_gpu, index)
