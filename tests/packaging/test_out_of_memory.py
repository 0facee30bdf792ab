"""Every family raises torch's own error when memory runs out, and works again afterwards."""

import contextlib
import gc

import pytest
import torch
from operator_rules import side_stream
from torch.multiprocessing.reductions import StorageWeakRef
from torch_settings import room_for

from torchkeel import _native, attention, image, rnn, sparse
from torchkeel.cache._sample_jpeg import sample_jpeg

MIB = 2**20

# Each of these makes its inputs and returns a call. With a `size` of 1024 the outputs have some
# megabytes each, so that the caching allocator cannot take them all from one segment.


def attend(device, size, **options):
    x = torch.randn(size, 1, 128, 64, dtype=torch.bfloat16, device=device, requires_grad=True)

    def call():
        output = attention.flex_attention(x, x, x, **options)
        return output.detach(), *torch.autograd.grad(output, x, output.detach())

    return call


def attend_in_blocks(device, size):
    mask = attention.create_block_mask(attention.mods.causal(), None, None, 128, 128, device)
    return attend(device, size, block_mask=mask)


def generate(device, size):
    query = torch.randn(size, 8, 1, 64, dtype=torch.bfloat16, device=device)
    keys = torch.randn(size, 1, 128, 64, dtype=torch.bfloat16, device=device)
    lengths = torch.full((size,), 128, device=device)
    return lambda: (attention.decode(query, keys, keys, lengths, splits=2),)


def multiply(device, size):
    dense = torch.nn.Linear(1024, 1024, device=device, dtype=torch.bfloat16)
    layer = sparse.SparseLinear.from_dense(dense)
    x = torch.randn(8 * size, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)

    def call():
        output = layer(x)
        return output.detach(), *torch.autograd.grad(output, x, output.detach())

    return call


def recur(device, size):
    layer = rnn.LSTM(64, 64, device=device)
    x = torch.randn(32, size, 64, device=device, requires_grad=True)

    def call():
        output = layer(x)[0]
        return output.detach(), *torch.autograd.grad(output, x, output.detach())

    return call


def estimate_advantages(device, size):
    x = torch.randn(size, 4096, 1, device=device)
    done = x > 2
    return lambda: rnn.gae(0.99, 0.95, x, x, x, done)


def decode_images(device, size):
    files = [sample_jpeg()] * size
    return lambda: (image.decode_resized(files, 32, device=device),)


def infer(device, size):
    call = torch.no_grad()(sparse.SparseLinear(1024, 1024, device=device))
    x = torch.randn(8 * size, 1024, device=device)
    return lambda: (call(x),)


FAMILIES = [attend, generate, multiply, infer, recur, estimate_advantages, decode_images]


@contextlib.contextmanager
def failing(operator):
    """A native operator throws as it does when it gets no scratch memory."""

    def fail(*arguments):
        raise RuntimeError("torchkeel: out of memory: could not allocate 8 bytes")

    with torch.library._scoped_library("torchkeel", "IMPL") as library:
        library.impl(operator, fail, "BackendSelect")  # Calls with no tensor pass it too.
        yield


@pytest.mark.parametrize(
    ("family", "operator"),
    [
        (attend, "_dense_attention"),
        (attend, "_dense_attention_backward"),
        (attend_in_blocks, "_flex_attention"),
        (attend_in_blocks, "_flex_attention_backward"),
        (generate, "_decode_attention"),
        (multiply, "_quantize_rows_into"),
        (multiply, "_scaled_linear_into"),
        (multiply, "_decompress_into"),
        (infer, "_quantized_linear"),
        (recur, "_rnn"),
        (recur, "_rnn_backward_into"),
        (estimate_advantages, "_gae_into"),
        (decode_images, "_measure_jpegs"),
        (decode_images, "_decode_resized_into"),
    ],
)
def test_native_failure_arrives_as_torchs_error_and_the_next_call_works(family, operator):
    call = family("cpu", 1)
    expected = call()
    with failing(operator), pytest.raises(torch.OutOfMemoryError, match="8 bytes"):
        call()
    torch.testing.assert_close(call(), expected)


def test_operator_that_throws_lets_go_of_its_arguments():
    tensors = [torch.zeros(2, 3) for _ in range(3)]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    with pytest.raises(ValueError, match="quantize_rows"):
        _native.call(_native.ops._quantize_rows_into, *tensors)
    del tensors
    assert all(storage.expired() for storage in storages)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_allocation_on_the_gpu_may_fail(family):
    call = family("cuda", 1024)
    # Free blocks that other tests left belong to other streams.
    with side_stream():
        expected = [tensor.cpu() for tensor in call()]
        gc.collect()
        held = torch.cuda.memory_allocated()
        errors, results = [], None
        while results is None:
            assert len(errors) < 100
            try:
                with room_for(len(errors) * 8 * MIB):
                    results = [tensor.cpu() for tensor in call()]
            except torch.OutOfMemoryError as error:
                errors.append(str(error))
    assert errors
    if family is attend:  # The float32 sums of its backward pass are the last straw.
        assert any("scratch space" in error for error in errors)
    gc.collect()
    assert torch.cuda.memory_allocated() <= held
    # A backward pass may add in any order.
    for result, wanted in zip(results, expected, strict=True):
        bound = 2 * torch.finfo(wanted.dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(result, wanted, rtol=0, atol=bound)
