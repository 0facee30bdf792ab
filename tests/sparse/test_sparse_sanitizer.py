"""Small runs of every kernel path, to be watched by compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \\
        python -m pytest -m "sanitizer and gpu" tests/sparse

Without the caching allocator each tensor is an allocation of its own, so a step outside it shows.
Inputs and references are made on the CPU, which keeps PyTorch's kernels out of the slow run.
"""

import pytest
import torch
from nests import moved
from operands import E4M3, E5M2, SAME_VALUE_LAYOUTS, integer_operands, packed
from products import assert_equals_exact

from torchkeel.sparse import compress, decompress, quantize_rows, scaled_linear
from torchkeel.sparse._functions import apply_pattern

pytestmark = pytest.mark.sanitizer

BF16 = torch.bfloat16


def check(device, shape, fast_accum, out_dtype=BF16, pairing=(E4M3, E4M3), bias_dtype=BF16):
    operands = integer_operands(shape, "cpu", pairing, bias_dtype)
    output = scaled_linear(*packed(moved(operands, device)), out_dtype, fast_accum=fast_accum)
    assert_equals_exact(output.cpu(), operands)


@pytest.mark.parametrize("fast_accum", [False, True], ids=["accurate", "fast"])
def test_narrow_ragged_tiles_and_split_sums_are_exact(device, fast_accum):
    for shape in (1, 1, 1), (1, 70, 4130), (17, 3000, 800), (300, 131, 75), (500, 136, 800):
        check(device, shape, fast_accum)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "fast_accum"),
    [
        ((7, 40000, 32), False),
        ((33, 8456, 160), True),
        ((200, 1030, 1500), False),
        ((1000, 1032, 160), True),
        ((500, 1030, 8209), True),
        ((200, 8456, 160), False),
        ((200, 9001, 160), True),
        ((2100, 4360, 160), False),
        ((700, 16392, 800), True),
    ],
    ids=str,
)
def test_wide_tiles_clusters_and_several_tiles_for_each_block_are_exact(shape, fast_accum):
    check("cuda", shape, fast_accum)


def test_other_dtypes_are_exact(device):
    check(device, (33, 132, 203), False, torch.float32, (E5M2, E4M3), torch.float16)
    check(device, (130, 65, 96), True, torch.float16, (E4M3, E5M2), None)


@pytest.mark.parametrize("layout", SAME_VALUE_LAYOUTS)
def test_strided_and_misaligned_arguments_are_exact(device, layout):
    arrange = SAME_VALUE_LAYOUTS[layout]
    operands = integer_operands((17, 70, 160), "cpu", bias_dtype=BF16)
    x, x_scale, weight, *rest = (arrange(x.to(device)) for x in operands)
    values, meta = map(arrange, compress(weight))
    output = scaled_linear(x, x_scale, values, meta, *rest, BF16)
    assert_equals_exact(output.cpu(), operands)


@pytest.mark.parametrize("shape", [(1, 1), (70, 203), (65, 256), (3, 20000)], ids=str)
def test_quantising_packing_and_unpacking_give_the_cpus_values(device, shape):
    dense = integer_operands((1, *shape), "cpu").weight.to(BF16)
    expected, expected_scale = quantize_rows(dense)
    quantized, scale = quantize_rows(dense.to(device))
    unpacked = decompress(*compress(quantized), shape[1])
    assert scale.cpu().equal(expected_scale)
    assert unpacked.cpu().float().equal(expected.float())


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (70, 203), (65, 264)], ids=str)
def test_a_pattern_keeps_exactly_the_places_that_unpacking_fills(device, shape, dtype):
    values, meta = compress(integer_operands((1, *shape), "cpu").weight)
    ones = torch.ones(values.shape).to(E4M3)
    kept = decompress(ones, meta)[:, : shape[1]].float() == 1
    dense = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    given = dense.where(kept, torch.nan).to(device)
    for weight in given, SAME_VALUE_LAYOUTS["transposed"](given):
        assert apply_pattern(weight, meta.to(device)).cpu().equal(dense * kept)
