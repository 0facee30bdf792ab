"""Any head dimension from 1 to 512, for the keys and the values apart."""

import pytest
import torch
from decode_reference import Case
from packed_reference import CAUSAL, Packed
from reference import Shape, assert_accurate, random_inputs

from torchkeel.testing.attention.workloads import alibi, causal


def case(head_dim, value_dim=None, dtype=torch.bfloat16, sanitizer=False):
    dims = head_dim, value_dim or head_dim
    name = f"{dims[0]}-{dims[1]}-{str(dtype).removeprefix('torch.')}"
    return pytest.param(dims, dtype, id=name, marks=[pytest.mark.sanitizer] if sanitizer else [])


every_case = pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        *[case(size) for size in (1, 80, 94, 96, 160, 320)],
        *[case(size, sanitizer=True) for size in (17, 72, 512)],
        case(121, dtype=torch.float16),
        case(192, 128, sanitizer=True),
        case(128, 192),
        case(64, 512),
        case(17, dtype=torch.float32),
        case(320, 512, torch.float32, sanitizer=True),
    ],
)


@every_case
def test_dense_attention_is_accurate(device, dims, dtype):
    for queries, keys in (1, 270), (150, 203):
        inputs = random_inputs(Shape(queries, keys, 1, 4, 2, *dims), device, dtype, grad_lse=True)
        assert_accurate(inputs, mask_mod=causal if queries > 1 else None)


@every_case
def test_packed_attention_is_accurate(device, dims, dtype):
    packed = Packed(device, [150, 1, 37], [203, 70, 30], spare=3, dtype=dtype, dims=dims)
    packed.assert_accurate(window_size=CAUSAL)


@every_case
def test_decoding_is_accurate(device, dims, dtype):
    decoding = Case(device, queries=2, dims=dims, dtype=dtype)
    decoding.check(decoding.run(splits=2))


@pytest.mark.parametrize(
    "dims", [(192, 128), (256, 256), (64, 256), (136, 200), (512, 512)], ids=str
)
def test_wide_heads_take_modifications(device, dims):
    for queries, keys in (1, 70), (150, 203):
        inputs = random_inputs(Shape(queries, keys, 2, 4, 2, *dims), device, grad_lse=True)
        assert_accurate(inputs)
        assert_accurate(inputs, alibi, mask_mod=causal)
