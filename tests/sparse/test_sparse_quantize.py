"""quantize_rows, bit for bit against its documented formula."""

import math

import pytest
import torch
from operands import E4M3, FLOAT8, LAYOUTS, same_bytes

from torchkeel.sparse import quantize_rows

WIDE_FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def by_formula(x, dtype):
    x, largest = x.cpu().float(), torch.finfo(dtype).max
    peak = torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1)
    # Dividing by a Python number may multiply by its reciprocal.
    scale = (peak / torch.full_like(peak, largest)).clamp(min=2.0**-126)
    scaled = x * scale.reciprocal()[..., None]
    codes = scaled.clamp(-largest, largest).to(dtype).view(torch.uint8)
    return codes.masked_fill(scaled.isnan(), 0x7F).view(dtype), scale


def check(x, dtype=E4M3):
    quantized, scale = quantize_rows(x, dtype)
    expected, expected_scale = by_formula(x, dtype)
    assert (quantized.device, scale.device) == (x.device, x.device)
    assert quantized.is_contiguous()
    torch.testing.assert_close(scale.cpu(), expected_scale, rtol=0, atol=0, equal_nan=True)
    assert same_bytes(quantized, expected)
    return quantized, scale


def spread(*shape):
    """Magnitudes from far below the least FP8 denormal up to the row's peak."""
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-36, 4, shape, generator=generator)
    return torch.randn(shape, generator=generator) * 2.0**exponents


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("source", WIDE_FLOATS)
def test_zeros_denormals_extremes_and_nan_follow_the_formula(device, source, dtype):
    limits = torch.finfo(source)
    x = spread(12, 72).to(source)
    x[0], x[1] = 0, -0.0
    x[2] = torch.arange(-36, 36) * (limits.tiny * limits.eps)  # Denormals.
    x[3] = torch.arange(-36, 36) * limits.tiny
    x[4, 5], x[5, 71] = limits.max, limits.min
    x[6, 0], x[7, 70] = math.inf, -math.inf
    x[8, 3], x[9, 71] = math.nan, -math.nan
    x[10, 1], x[10, 40] = math.inf, math.nan
    quantized, scale = check(x.to(device), dtype)
    assert scale[:2].tolist() == [2.0**-126] * 2
    assert quantized[:6].float().isfinite().all()
    assert (quantized[6:11].float() * scale[6:11, None]).isnan().all()


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_value_is_kept_and_halves_round_to_even(device, dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    halves = (values[:-1] + values[1:]) / 2
    row = torch.cat([values, halves, halves.nextafter(values[:-1]), halves.nextafter(values[1:])])
    quantized, scale = check(torch.stack([row, -row]).to(device), dtype)
    assert scale.tolist() == [1, 1]
    assert torch.equal(quantized[0, : len(values)].float().cpu(), values)


@pytest.mark.parametrize(
    "columns", [0, 1, 7, 8, 9, 17, 255, 1024, 1025, 4096, 14336, 32768, 32776, 69999, 70000]
)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_the_peak_is_found_anywhere_in_a_row_of_any_length(device, source, columns):
    x = spread(4, columns)
    if columns:
        x[0, 0], x[1, columns // 2], x[2, -1] = 77, -1234, 99
    check(x.to(device, source))


@pytest.mark.parametrize(
    "shape", [(40,), (2, 3, 40), (1,) * 9 + (8,), (0, 8), (2, 0, 8), (900, 40)]
)
def test_takes_any_leading_dimensions(device, shape):
    check(spread(*shape).to(device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_takes_any_strides_and_storage_offset(device, layout):
    check(LAYOUTS[layout](spread(5, 72).to(device, torch.bfloat16)))


def test_takes_leading_dimensions_that_cannot_be_merged(device):
    check(spread(3, 4, 40).to(device).transpose(0, 1))
