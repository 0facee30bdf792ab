"""A kernel's first use on a GPU that has no room for its code."""

import contextlib
import os
import sys

import pytest
import torch
from processes import run_python

from torchkeel import image, sparse
from torchkeel.cache._sample_jpeg import sample_jpeg


def fill_the_gpu():
    """Leaves torch's cache enough for a small call, and the driver nothing."""
    spare = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in [2**19] * 32 + [2**26]]
    held = []
    for size in (2**power for power in range(36, 18, -1)):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    del spare
    return held


def fail_and_retry():
    dense = torch.nn.Linear(256, 256, dtype=torch.bfloat16)
    layer = sparse.SparseLinear.from_dense(dense).cuda()
    x = torch.zeros(16, 256, dtype=torch.bfloat16, device="cuda")
    calls = lambda: image.decode_jpeg(sample_jpeg(), device="cuda"), lambda: layer(x)
    held = fill_the_gpu()
    for call in calls * 2:
        with contextlib.suppress(torch.OutOfMemoryError):
            call()
    held.clear()
    torch.cuda.empty_cache()
    pixels, output = (call().cpu() for call in calls)
    assert torch.equal(pixels, image.decode_jpeg(sample_jpeg()))
    assert torch.equal(output, dense.bias.expand_as(output))


@pytest.mark.gpu
@pytest.mark.alone
def test_first_use_works_once_memory_is_freed():
    run_python(__file__, PYTHONPATH=os.pathsep.join(sys.path))  # No kernel is loaded there yet.


if __name__ == "__main__":
    fail_and_retry()
