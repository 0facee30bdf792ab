"""torchkeel.check by itself. Each operator's tests cover the faults that it records."""

import pytest
import torch

import torchkeel


@pytest.mark.parametrize("device", [None, "cpu", "cuda", 0, torch.device("cpu")])
def test_check_without_a_fault_does_not_start_cuda(device):
    was_started = torch.cuda.is_initialized()
    torchkeel.check(device)
    assert torch.cuda.is_initialized() == was_started


def test_check_refuses_what_is_no_device():
    with pytest.raises(TypeError, match="check: device must be a device"):
        torchkeel.check(1.5)


@pytest.mark.gpu
def test_check_waits_for_every_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
    torchkeel.check()
    assert stream.query()


@pytest.mark.gpu
def test_check_refuses_a_gpu_that_does_not_exist():
    torch.cuda.init()
    with pytest.raises(ValueError, match="check: a GPU's index must be in"):
        torchkeel.check(torch.cuda.device_count())
