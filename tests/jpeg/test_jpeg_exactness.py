"""Generated files against libjpeg-turbo, bit for bit, each on the device's own back end."""

import functools
import itertools

import numpy as np
import pytest
import torch
from decoding import assert_exact, assert_none, decode, difference
from encoder import TABLE_KINDS, Layout, block_grids, encode, write
from samples import MODES, SAMPLINGS, SCANS, extremes, libjpeg, noise, patches, random_file, save

from torchkeel.image import decode_jpeg

# Around the edges of blocks and MCUs, and where chroma is too narrow to interpolate.
SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 49, 64, 65)


@functools.cache
def random_files():
    random = np.random.default_rng(0)
    files = {}
    for sampling in SAMPLINGS.values():
        sizes = [(1, 1), *zip(SIDES, random.permutation(SIDES).tolist(), strict=True)]
        sizes += [*random.integers(1, 140, (3, 2)).tolist(), (3, 1031), (531, 5)]
        files |= dict(random_file(random, *size, sampling) for size in sizes)
    return files


@pytest.mark.parametrize("mode", MODES)
def test_any_size_sampling_quality_tables_restarts_and_scans_are_exact(device, mode):
    assert_exact(random_files(), device, mode)


def test_files_alone_and_in_small_batches_are_exact(device):
    names = list(random_files())
    random = np.random.default_rng(1)
    for count in (1, 1, 1, 1, 2, 2, 3, 5, 31, 33):
        chosen = random.choice(len(names), count, replace=False)
        assert_exact({names[i]: random_files()[names[i]] for i in chosen}, device)


def test_libjpeg_turbos_own_files_at_every_quality_are_exact(device):
    random = np.random.default_rng(2)
    files = {}
    for quality in range(1, 101):
        options = {
            "quality": quality,
            "subsampling": quality % 3,
            "optimize": quality % 2 == 0,
            "restart_marker_blocks": int(random.choice([0, 0, 1, 5])),
        }
        files[str(options)] = save(patches(random, *random.integers(1, 90, 2)), **options)
    assert_exact(files, device)


def test_largest_coefficients_that_pixels_can_give_are_exact(device):
    random = np.random.default_rng(3)
    cases = itertools.product((1, 50, 100), TABLE_KINDS, ("4:4:4", "4:2:0", "grey"))
    assert_exact(
        {
            (quality, tables, name): encode(
                extremes(random, 40, 56), Layout(SAMPLINGS[name], tables=tables), quality
            )
            for quality, tables, name in cases
        },
        device,
    )


def from_blocks(blocks, layout, step=1):
    """A file one MCU high, whose every component cycles through `blocks`."""
    width = 8 * len(blocks)
    grids = block_grids(width, 8, layout)
    coefficients = [np.resize(blocks, (*grid, 64)) for grid in grids]
    return write(width, 8, coefficients, [np.full(64, step)] * len(grids), layout)


def test_every_run_and_size_of_a_coefficient_is_exact(device):
    """Runs of up to 62 zeros, blocks with no end-of-block code, and DC steps of 11 bits."""
    values = [
        sign * v for bits in range(10) for v in (2**bits, 2 ** (bits + 1) - 1) for sign in (1, -1)
    ]
    blocks = np.concatenate([np.eye(64, dtype=int) * value for value in values])
    blocks[:, 0] = np.resize([-1024, 1023, 0, *values], len(blocks))
    layouts = [Layout(SAMPLINGS["grey"], tables=tables) for tables in TABLE_KINDS]
    assert_exact({layout: from_blocks(blocks, layout) for layout in layouts}, device, "GRAY")


def test_coefficients_that_overflow_the_transform_give_the_librarys_pixels(device):
    """No picture gives these. The CPU may take them, but the pixels must still be the library's."""
    random = np.random.default_rng(4)
    files = {}
    for limit, step, density in itertools.product((64, 1024, 16384), (1, 255, 40000), (0, 0.05, 1)):
        blocks = random.integers(-limit + 1, limit, (24, 64))
        blocks[:, 1:] *= random.random((24, 63)) < density
        layout = Layout(SAMPLINGS["4:2:0"], tables="optimised")
        files[limit, step, density] = from_blocks(blocks, layout, step)
    images, _ = decode(files.values(), device)
    pairs = zip(files.items(), images, strict=True)
    assert_none({name: difference(image, libjpeg(file)) for (name, file), image in pairs})


def test_sixteen_bit_quantization_tables_are_exact(device):
    blocks = np.eye(64, dtype=int) * np.resize([1, -1], 64)
    layout = Layout(SAMPLINGS["4:2:2"])
    assert_exact({step: from_blocks(blocks, layout, step) for step in (256, 300, 1000)}, device)


def test_long_streams_of_noise_are_exact(device):
    random = np.random.default_rng(5)
    picture = noise(random, 301, 333)
    files = {
        layout: encode(picture, layout, quality=100)
        for layout in (
            Layout(tables="long"),
            Layout(tables="even"),
            Layout(restart_interval=1, tables="optimised"),
            Layout(scans=SCANS[0], restart_interval=700),
        )
    }
    for subsampling, rows in itertools.product((0, 2), (0, 3)):
        options = {"quality": 100, "subsampling": subsampling, "restart_marker_rows": rows}
        files[str(options)] = save(noise(random, 517, 771), **options)
    assert min(map(len, files.values())) > 300_000
    assert_exact(files, device)


def test_flat_and_periodic_pictures_are_exact(device):
    """Their streams repeat, so a decoder that starts out of step can stay so to the end."""
    random = np.random.default_rng(6)
    pictures = {
        "black": np.zeros((3, 2000, 2000), np.uint8),
        "colour": np.tile(noise(random, 1, 1), (1, 1001, 1003)),
        "stripes": np.tile(noise(random, 1, 8), (1, 900, 130)),
        "tiles of 8": np.tile(noise(random, 8, 8), (1, 50, 70)),
        "tiles of 16": np.tile(noise(random, 16, 16), (1, 30, 30)),
    }
    files = {
        (name, subsampling, optimize): save(
            picture, quality=95, subsampling=subsampling, optimize=optimize
        )
        for name, picture in pictures.items()
        for subsampling, optimize in ((0, False), (2, True))
    }
    files["flat grey"] = save(pictures["colour"], mode="L", optimize=True)
    files["even codes"] = encode(pictures["tiles of 8"][:, :200], Layout(tables="even"), 100)
    assert_exact(files, device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("mode", MODES)
def test_progressive_and_cmyk_files_are_exact(device, mode):
    random = np.random.default_rng(9)
    files = {}
    for index in range(48):
        picture = (noise, patches, extremes)[index % 3](random, *random.choice(SIDES, 2))
        options = {
            "mode": str(random.choice(["L", "RGB", "RGB", "CMYK"])),
            "quality": int(random.choice([1, 30, 75, 95, 100])),
            "subsampling": int(random.integers(3)),
            "restart_marker_blocks": int(random.choice([0, 0, 1, 5])),
        }
        options["progressive"] = options["mode"] != "CMYK" or index % 2 == 0
        files[f"{index}, {picture.shape}, {options}"] = save(picture, **options)
    files["long CMYK"] = save(noise(random, 200, 300), "CMYK", quality=95)
    files["flat"] = save(np.full((3, 1600, 1600), 9, np.uint8), progressive=True)  # Long runs.
    planes = np.concatenate([patches(random, 50, 70), noise(random, 50, 70)[:1]])
    for tables in TABLE_KINDS:
        files[f"CMYK with {tables} tables"] = encode(planes, Layout(((1, 1),) * 4, tables=tables))
    assert_exact(files, device, mode)


def test_longest_sides_are_exact(device):
    random = np.random.default_rng(7)
    sizes = (1, 65500), (65500, 1)
    assert_exact({size: save(patches(random, *size)) for size in sizes}, device)


@pytest.mark.gpu
def test_a_batch_may_have_more_files_than_a_grid_has_rows():
    files = [save(noise(np.random.default_rng(seed), 2, 3)) for seed in range(7)]
    repeats = 2**16 // len(files) + 1
    images = decode_jpeg(files * repeats, device="cuda")
    expected = torch.stack([libjpeg(file) for file in files]).repeat(repeats, 1, 1, 1)
    assert torch.equal(torch.stack(images).cpu(), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("mode", ["GRAY", "RGB"])
def test_a_few_files_of_each_sampling_are_exact(device, mode):
    random = np.random.default_rng(8)
    cases = itertools.product([(1, 1), (17, 35)], SAMPLINGS.values())
    files = dict(random_file(random, *size, sampling) for size, sampling in cases)
    files["long"] = save(noise(random, 280, 300), quality=100, subsampling=0)
    assert_exact(files, device, mode)
