"""What every operator gets from bindings/torch/convert.cpp, seen through one of them."""

import pytest
import torch
from operator_rules import assert_same_after_fork

import torchkeel
from torchkeel import _native

AFTER_FORK = """
import torch
from torchkeel.attention import flex_attention

torch.set_num_threads(2)
x = torch.randn(1, 4, 128, 16)
run = lambda: flex_attention(x, x, x).tolist()
wanted = run()
"""


def convert(tensor):
    _native.call(_native.ops._classify_blocks_into, "", [], 1, 1, 1, 1, tensor)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(1, dtype=torch.complex64), "dtype must be .* got ComplexFloat"),
        (torch.zeros(1, dtype=torch.float8_e5m2fnuz), "dtype must be .* got Float8_e5m2fnuz"),
        (torch.zeros([1] * 9), "at most 8 dimensions, got 9"),
        (torch.zeros(1).to_sparse(), "must be dense"),
    ],
)
def test_tensor_that_the_core_cannot_view_is_a_value_error(tensor, message):
    with pytest.raises(ValueError, match=message):
        convert(tensor)


def test_threaded_call_works_after_fork():
    assert_same_after_fork(AFTER_FORK, OMP_NUM_THREADS=2)


@pytest.mark.parametrize(
    ("message", "expected"),
    [("torchkeel: out of memory: 8 bytes", torch.OutOfMemoryError), ("other", RuntimeError)],
)
def test_call_restores_only_the_out_of_memory_type(message, expected):
    def operator():
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message) as error:
        _native.call(operator)
    assert error.type is expected


@pytest.mark.gpu
def test_scratch_that_does_not_fit_is_an_out_of_memory_error():
    # The kernels for many queries need dense rows, so the call copies this key: 512 GiB.
    query = torch.zeros(1, 16, 256, 64, dtype=torch.bfloat16, device="cuda")
    key = query.new_zeros(()).expand(1, 16, 2**28, 64)
    with pytest.raises(torch.OutOfMemoryError, match="scratch space on cuda:0"):
        torchkeel.attention.flex_attention(query, key, key)
