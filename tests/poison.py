"""Makes memory that a kernel should not read, or leaves unwritten, show as NaN."""

import contextlib
import math

import torch

MIB = 2**20
NAN_BYTE = 0xFF  # All bits set is NaN in every float type, FP8 included.


def poisoned(like, *shape):
    """A new tensor with the dtype and the device of `like`."""
    size = math.prod(shape) * like.itemsize
    storage = torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=like.device)
    return storage.view(like.dtype).view(shape)


@contextlib.contextmanager
def poisoned_outputs(device):
    """New tensors hold NaN until they are written. On the CPU, this turns determinism on."""
    if torch.device(device).type == "cuda":
        poison_free_memory(device)
        yield
        return
    # This mode fills `torch.empty`. Its public switch takes seconds to import the compiler.
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def poison_free_memory(device):
    """Fills the allocator's free blocks with NaN, so that an element left unwritten shows."""
    if torch.device(device).type != "cuda":
        return
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 512 * MIB:
        torch.cuda.empty_cache()  # The oracles' matrices. Other workers share the GPU.
    # Leaves room in both of its pools, so that outputs do not come fresh from the driver.
    spare = [torch.empty(size, dtype=torch.uint8, device=device) for size in [MIB] * 8 + [64 * MIB]]
    del spare
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            # The small pool's segments are 2 MiB, but it serves no request above 1 MiB.
            split = segment["segment_type"] == "small" and size > MIB
            sizes += [MIB, size - MIB] if split else [size]
    # Best fit hands each of those blocks back.
    blocks = [
        torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=device)
        for size in sorted(sizes, reverse=True)
    ]
    del blocks
