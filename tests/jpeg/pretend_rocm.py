"""Makes this torch pass for a ROCm build with three GPUs, whose memory is the host's."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

STREAM = 70  # Plus the GPU's index.


class HostAsGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.moves = []  # The device of each Tensor.to.

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function is torch.Tensor.to and isinstance(arguments[-1], torch.device):
            self.moves.append(arguments[-1])
            return arguments[0]
        if "device" in options:
            options["device"] = "cpu"
        return function(*arguments, **options)


@contextlib.contextmanager
def pretend_rocm():
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 3,
        "current_device": lambda: 0,
        "device": contextlib.nullcontext,
        "current_stream": lambda device: SimpleNamespace(cuda_stream=STREAM + device.index),
        "is_current_stream_capturing": lambda: False,
    }
    with (
        mock.patch.multiple(torch.version, hip="7.1", cuda=None),
        mock.patch.multiple(torch.cuda, **cuda),
        HostAsGpu() as mode,
    ):
        yield mode
