"""torchkeel.image.decoders takes torchcodec's arguments and has its defaults."""

import pytest
import torch
from samples import as_tensor, exif, libjpeg, photo, with_segment

from torchkeel.image import JpegError
from torchkeel.image.decoders import ImageReadMode, decode_jpeg

FILE = photo(20, 50)


def test_default_is_rgb_turned_as_exif_says(device, tmp_path):
    file = with_segment(photo(20, 50, mode="L"), 0xE1, exif(6))
    (path := tmp_path / "a.jpg").write_bytes(file)
    expected = libjpeg(file).rot90(-1, (1, 2)).to(device)
    assert torch.equal(decode_jpeg(source=path, device=device), expected)
    images = decode_jpeg((file, str(path), as_tensor(file), bytearray(file)), device=device)
    assert type(images) is list
    assert torch.equal(torch.stack(images), expected.expand(4, -1, -1, -1))


@pytest.mark.parametrize(
    ("mode", "colors", "channels"),
    [("unchanged", "RGB", 3), ("GRAY_ALPHA", "GRAY", 2), (ImageReadMode.RGBA, "RGB", 4)],
)
@pytest.mark.parametrize(("output_dtype", "white"), [("auto", 255), (torch.uint16, 65535)])
def test_alpha_is_opaque_and_uint16_has_the_full_range(
    device, mode, colors, channels, output_dtype, white
):
    image = decode_jpeg(FILE, mode=mode, output_dtype=output_dtype, device=device).cpu()
    expected = libjpeg(FILE, colors).int() * (white // 255)
    assert (len(image), torch.iinfo(image.dtype).max) == (channels, white)
    assert torch.equal(image[: len(expected)].int(), expected)
    assert (image[len(expected) :].int() == white).all()


def test_unchanged_cmyk_has_zero_for_no_ink(device):
    file = photo(mode="CMYK")
    image = decode_jpeg(file, mode="UNCHANGED", device=device)
    assert torch.equal(image.cpu(), 255 - libjpeg(file, "UNCHANGED"))


def test_errors_have_torchcodecs_types(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        decode_jpeg([FILE, tmp_path / "gone.jpg"])
    with pytest.raises(RuntimeError, match="it is a PNG file") as error:
        decode_jpeg(photo(format="PNG"))
    assert error.type is JpegError
    with pytest.raises(ValueError, match=r"mode must be one of .*'RGB_ALPHA'\), got 'BGR'"):
        decode_jpeg(FILE, mode="BGR")
    with pytest.raises(TypeError, match="mode must be a string or an ImageReadMode, got 3"):
        decode_jpeg(FILE, mode=3)
    with pytest.raises(ValueError, match=r"output_dtype must be .* got torch\.float32"):
        decode_jpeg(FILE, output_dtype=torch.float32)
    with pytest.raises(TypeError, match="must be bytes, a path or a uint8 tensor, got int"):
        decode_jpeg(5)
