"""Only a crop is decoded. It has the whole image's pixels, and the whole file's errors."""

import numpy as np
import pytest
import torch
from samples import SAMPLINGS, exif, photo, random_file, with_segment

from torchkeel.image import decode_jpeg, decode_resized


def assert_crops_are_the_images(file, random, device, count=6, **options):
    options |= {"apply_exif_orientation": True, "device": device}
    image = decode_jpeg(file, "RGB", **options)
    sides = np.array(image.shape[1:])
    for _ in range(count):
        height, width = extent = random.integers(1, np.maximum(sides >> random.integers(4), 1) + 1)
        corners = [(0, 0), sides - extent, *random.integers(sides - extent + 1, size=(4, 2))]
        crops = [(*corner, height, width) for corner in corners]
        batch = decode_resized([file] * 6, extent, crops=crops, dtype=torch.uint8, **options)
        for actual, (top, left, _, _) in zip(batch, crops, strict=True):
            expected = image[:, top : top + height, left : left + width]
            assert torch.equal(actual, expected), (top, left, height, width)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_crops_of_every_sampling(device, sampling):
    random = np.random.default_rng(list(SAMPLINGS).index(sampling))
    for height, width in random.integers(70, 130, 2), random.integers(1, 40, 2):
        _, file = random_file(random, int(height), int(width), SAMPLINGS[sampling])
        assert_crops_are_the_images(file, random, device)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "kind",
    [{}, {"progressive": True}, {"mode": "CMYK"}, {"mode": "L", "progressive": True}],
    ids=str,
)
def test_crops_of_every_orientation_and_kind(device, orientation, kind):
    file = with_segment(photo(83, 121, **kind), 0xE1, exif(orientation))
    assert_crops_are_the_images(file, np.random.default_rng(orientation), device)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("share", [0.25, 0.6, 0.95])
def test_crops_of_partial_images(device, progressive, share):
    file = photo(83, 121, progressive=progressive)
    file = file[: int(share * len(file))]
    assert_crops_are_the_images(file, np.random.default_rng(0), device, partial=True)


@pytest.mark.parametrize("kind", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
def test_damage_outside_the_crop_is_still_an_error(device, kind):
    sound, random = photo(128, 96, **kind), np.random.default_rng(0)
    files = [sound[:-40] + b"\xff\xd9"]
    for place in random.integers(len(sound) // 4, len(sound), 60):
        files.append(sound[:place] + random.bytes(9) + sound[place + 9 :])
    expected = [image is not None for image in decode_jpeg(files, on_error="none")]
    assert not expected[0]
    for box in (0, 0, 8, 8), (60, 40, 8, 8), (120, 88, 8, 8):
        options = {"crops": [box] * len(files), "on_error": "mask", "device": device}
        assert decode_resized(files, 8, **options)[1].tolist() == expected
