"""Operators on a share of a GPU's multiprocessors give what they give on all of them."""

import contextlib

import pytest
import torch
from torch_settings import deterministic

from torchkeel import attention, image, rnn
from torchkeel.cache._sample_jpeg import sample_jpeg

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def green():
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    torch.zeros(1, device="cuda")
    return green_contexts.GreenContext.create(num_sms=16, device_id=0)


@contextlib.contextmanager
def on_its_stream(green):
    torch.cuda.synchronize()
    with torch.cuda.stream(green.Stream()):
        yield
    torch.cuda.synchronize()


def test_recurrent_layer_fits_in_both_passes(green):
    layer = rnn.LSTM(64, 256, device="cuda", precision="ieee")
    x = torch.randn(8, 256, 64, device="cuda")

    def run():
        leaf = x.clone().requires_grad_()
        output = layer(leaf)[0]
        return output.detach(), *torch.autograd.grad(output, leaf, torch.ones_like(output))

    expected = run()
    with on_its_stream(green):
        results = run()
    torch.testing.assert_close(results, expected)


def test_deterministic_attention_fits(green):
    x = torch.randn(4, 8, 1024, 64, device="cuda", dtype=torch.bfloat16)

    def run():
        leaf = x.clone().requires_grad_()
        output = attention.flex_attention(leaf, leaf, leaf)
        return output.detach(), *torch.autograd.grad(output, leaf, x)

    with deterministic():
        expected = run()
        with on_its_stream(green):
            results = run()
    torch.testing.assert_close(results, expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # torch now prefers the context's streams.
def test_work_keeps_the_order_of_a_current_contexts_default_stream(green):
    layer = rnn.GRU(64, 256, device="cuda", precision="ieee").requires_grad_(False)
    x = torch.randn(8, 256, 64, device="cuda")
    stale = torch.zeros_like(x)
    files = [sample_jpeg()] * 512
    expected = layer(x)[0], torch.stack(image.decode_jpeg(files, device="cuda"))
    torch.cuda.synchronize()
    green.set_context()
    try:
        torch.cuda._sleep(20_000_000)
        results = layer(stale.copy_(x))[0], torch.stack(image.decode_jpeg(files, device="cuda"))
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    torch.testing.assert_close(results, expected)
