"""Files that are not what they claim to be, or that bend the format."""

import struct

import numpy as np
import pytest
import torch
from decoding import assert_exact, assert_none, decode, difference
from encoder import Layout, encode, segment, segments
from samples import (
    MODES,
    SAMPLINGS,
    as_tensor,
    exif,
    libjpeg,
    patches,
    photo,
    save,
    with_segment,
    without_segments,
)

from torchkeel.image import JpegError, decode_jpeg

ORIENTATIONS = {
    1: lambda image: image,
    2: lambda image: image.flip(2),
    3: lambda image: image.flip(1, 2),
    4: lambda image: image.flip(1),
    5: lambda image: image.mT,
    6: lambda image: image.mT.flip(2),
    7: lambda image: image.mT.flip(1, 2),
    8: lambda image: image.mT.flip(1),
}


def start_of(file, wanted):
    return next(start for marker, start, _ in segments(file) if marker == wanted)


def test_one_bad_file_among_hundreds_is_named_with_its_path_and_cause(device, tmp_path):
    (path := tmp_path / "picture.jpg").write_bytes(photo(format="PNG"))
    files = [photo(8, 8)] * 300
    files[217] = path
    with pytest.raises(JpegError, match=r"file 217 \(.*picture\.jpg\): .*PNG"):
        decode_jpeg(files, device=device)


def test_bad_files_among_hundreds_leave_the_others_decoded(device):
    good = [photo(16, 24, seed) for seed in range(3)]
    files = good * 100
    bad = {0: b"", 150: good[0][:-20], 151: photo(format="PNG"), 299: good[1][:200]}
    for index, file in bad.items():
        files[index] = file
    images, outcomes = decode(files, device)
    expected = [None if i in bad else image for i, image in enumerate([*map(libjpeg, good)] * 100)]
    assert_none(dict(enumerate(map(difference, images, expected))))
    assert {outcome.backend for outcome in outcomes if not outcome.error} == {device}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: photo(format="PNG"), "PNG"),
        (lambda: photo(format="GIF"), "GIF"),
        (lambda: photo(format="WEBP"), "WebP"),
        (lambda: b"<!DOCTYPE html><title>404</title>", "HTML"),
        (lambda: b"", "empty"),
        (lambda: photo()[:100], "cut off"),
        (lambda: photo()[:-300], "cut off"),
        (lambda: photo(progressive=True)[:-300], "cut off"),
    ],
)
def test_what_is_not_a_whole_jpeg_file_is_refused_with_its_cause(device, make, cause):
    with pytest.raises(JpegError, match=f"^decode_jpeg: .*file 1: .*{cause}"):
        decode_jpeg([photo(), make()], device=device)


def test_decompression_bomb_is_refused_before_anything_is_allocated(device):
    file = bytearray(photo())
    struct.pack_into(">HH", file, start_of(file, 0xC0) + 5, 65000, 65000)
    with pytest.raises(JpegError, match=r"65000 x 65000 .*max_pixels"):
        decode_jpeg([file] * 100, device=device)  # A terabyte.


@pytest.mark.parametrize("mode", MODES)
def test_cmyk_ycck_and_progressive_files_stay_on_the_device(device, mode):
    cmyk = photo(mode="CMYK")
    planes = patches(np.random.default_rng(0), 20, 30)[[0, 1, 2, 0]]
    ycck = encode(planes, Layout(((2, 2), (1, 1), (1, 1), (2, 2))))
    files = {
        "CMYK": cmyk,
        "YCCK": with_segment(ycck, 0xEE, b"Adobe\0\x64\0\0\0\0\2"),
        "progressive": photo(progressive=True),
        "progressive grey": photo(mode="L", progressive=True),
    }
    assert_exact(files, device, mode)


def test_cmyk_and_grey_as_rgb_have_the_pictures_colours(device):
    colour = np.array([200, 90, 30], np.uint8)
    picture = np.tile(colour[:, None, None], (1, 16, 16))
    (cmyk, grey), _ = decode([save(picture, mode, quality=100) for mode in ("CMYK", "L")], device)
    assert torch.equal(cmyk, torch.from_numpy(picture))
    assert torch.equal(grey, torch.full((3, 16, 16), round(colour @ [0.299, 0.587, 0.114])).byte())


@pytest.mark.parametrize("mode", MODES)
def test_files_that_bend_the_format_stay_on_the_device(device, mode):
    file, restarting = photo(), photo(restart_marker_blocks=2)
    scan = start_of(file, 0xDA)
    bare = encode(patches(np.random.default_rng(0), 20, 30), Layout())
    lettered = bytearray(bare)
    frame, header = start_of(bare, 0xC0), start_of(bare, 0xDA)
    lettered[frame + 10 : frame + 19 : 3] = lettered[header + 5 : header + 11 : 2] = b"RGB"
    files = {
        "Motion JPEG, with no Huffman tables": with_segment(
            without_segments(file, 0xC4), 0xE0, b"AVI1\0"
        ),
        "no JFIF segment": without_segments(file, 0xE0),
        "RGB by its components' names": bytes(lettered),
        "a thumbnail with markers of its own": with_segment(file, 0xE1, exif(1) + photo(8, 8)),
        "a second picture after the end": file + photo(seed=1),
        "zeros after the end": file + bytes(5000),
        "a video after the end": file + np.random.default_rng(0).bytes(100_000),
        "fill bytes before the scan": file[:scan] + b"\xff" * 7 + file[scan:],
        "fill bytes before the end": file[:-2] + b"\xff" * 7 + file[-2:],
        "fill bytes before restarts": restarting.replace(b"\xff\xd1", b"\xff\xff\xff\xd1"),
        "a restart interval of zero": file[:scan] + segment(0xDD, bytes(2)) + file[scan:],
        "tables that are replaced": with_segment(file, 0xDB, b"\0" + b"\7" * 64),
        "an empty and a full comment": with_segment(
            with_segment(file, 0xFE, b""), 0xFE, b"\xff" * 65533
        ),
    }
    assert_exact(files, device, mode)


def test_files_that_break_the_format_are_decoded_as_libjpeg_turbo_does(device):
    file = photo()
    scan = start_of(file, 0xDA)
    files = {
        "junk between segments": file[:scan] + b"junk" + file[scan:],
        "padding before the end": file[:-2] + bytes(37) + file[-2:],
        "a comment after the scan": file[:-2] + segment(0xFE, b"late") + file[-2:],
        "zeros for the scan's spectral range": file[: scan + 11] + bytes(3) + file[scan + 14 :],
    }
    images, _ = decode(files.values(), device)
    assert_none(
        {name: difference(image, libjpeg(file)) for name, image in zip(files, images, strict=True)}
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("mode", MODES)
def test_every_exif_orientation_is_applied_on_request(device, mode):
    random = np.random.default_rng(0)
    files = [
        encode(patches(random, *size), Layout(SAMPLINGS[name]))
        for size, name in (((37, 150), "4:2:0"), ((70, 9), "4:1:1"), ((1, 5), "grey"))
    ]
    cases = [
        (file, turn) for file in [*files, photo(19, 30, progressive=True)] for turn in ORIENTATIONS
    ]
    tagged = [with_segment(file, 0xE1, exif(turn, "<>"[turn % 2])) for file, turn in cases]
    for is_applied in True, False:
        images, outcomes = decode(tagged, device, mode, apply_exif_orientation=is_applied)
        expected = [ORIENTATIONS[turn if is_applied else 1](libjpeg(f, mode)) for f, turn in cases]
        assert_none(dict(enumerate(map(difference, images, expected))))
        assert [outcome.backend for outcome in outcomes] == [device] * 32


def test_broken_exif_leaves_the_image_as_it_is(device):
    sound = exif(6)
    bodies = [exif(0), exif(9), sound.replace(b"MM", b"XX"), sound[:10] + b"\xff" * 4 + sound[14:]]
    bodies += [sound[:end] for end in range(24)]
    files = [with_segment(photo(), 0xE1, body) for body in bodies]
    images, outcomes = decode(files, device, apply_exif_orientation=True)
    assert_none(
        {b: difference(image, libjpeg(photo())) for b, image in zip(bodies, images, strict=True)}
    )
    assert {outcome.backend for outcome in outcomes} == {device}


@pytest.mark.gpu
def test_encoded_bytes_may_already_be_on_the_gpu(device):
    files = [photo(seed=seed) for seed in range(3)]
    sources = [as_tensor(files[0]).cuda(), files[1], as_tensor(files[2]).pin_memory()]
    images, outcomes = decode(sources, device)
    assert_none(dict(enumerate(map(difference, images, map(libjpeg, files)))))
    assert {outcome.backend for outcome in outcomes} == {device}
