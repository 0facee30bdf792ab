"""On a ROCm torch the CPU back ends work, and operators with only NVIDIA kernels say so."""

from unittest import mock

import pytest
import torch
from jpeg.pretend_rocm import pretend_rocm

from torchkeel import attention, rnn, sparse


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def packed_weight():
    return torch.zeros(64, 64).to(torch.float8_e4m3fn), torch.zeros(64, 16, dtype=torch.uint8)


def scaled_linear():
    inputs = noise(2, 128).to(torch.float8_e4m3fn)
    return sparse.scaled_linear(inputs, noise(2), *packed_weight(), noise(64))


def recurrent():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return rnn.GRU(4, 8)(noise(3, 2, 4))[0].detach()


CALLS = {
    "flex_attention": lambda: attention.flex_attention(*noise(3, 1, 2, 9, 16)),
    "explain_attention": lambda: attention.explain(*noise(3, 1, 2, 9, 16)),
    "decode_attention": lambda: attention.decode(
        noise(1, 2, 1, 16), *noise(2, 1, 2, 9, 16), torch.tensor([9], dtype=torch.int32)
    ),
    "quantize_rows": lambda: sparse.quantize_rows(noise(2, 128)),
    "compress": lambda: sparse.compress(torch.eye(64).to(torch.float8_e4m3fn)),
    "decompress": lambda: sparse.decompress(*packed_weight()),
    "scaled_linear": scaled_linear,
    "rnn": recurrent,
    "gae": lambda: rnn.gae(0.9, 0.8, *noise(3, 5, 1), noise(5, 1) > 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_cpu_tensors_give_the_same_results(name):
    expected = CALLS[name]()
    with pretend_rocm():
        assert repr(CALLS[name]()) == repr(expected)


@pytest.mark.parametrize("name", CALLS)
def test_amd_tensors_are_refused_by_name(name):
    message = rf"^{name}: tensors must be on the CPU or an NVIDIA GPU, got an AMD GPU .*ROCm 7\.1"
    with (
        pretend_rocm(),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        pytest.raises(ValueError, match=message),
    ):
        CALLS[name]()
