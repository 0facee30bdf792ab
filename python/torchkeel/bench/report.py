"""What the reports of all the benchmarks have in common."""

import re
from typing import Any

import torch

import torchkeel

Json = dict[str, Any]


def environment(device: str) -> Json:
    on_gpu = device == "cuda"
    return {
        "torchkeel": torchkeel.__version__,
        "torch": str(torch.__version__),
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} threads",
    }


def is_refusal(error: Exception) -> bool:
    """Whether one of torchkeel's operators has said that it cannot run a call."""
    return isinstance(error, NotImplementedError | ValueError) and bool(
        re.match(r"(flex_attention|create_block_mask|decode): ", str(error))
    )
