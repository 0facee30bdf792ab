"""Pictures and files to decode, and what libjpeg-turbo makes of them."""

import io
import struct

import numpy as np
import torch
from encoder import TABLE_KINDS, Layout, encode, segment, segments
from PIL import Image

MODES = ("UNCHANGED", "GRAY", "RGB")
ONE = (1, 1)
SAMPLINGS = {
    "grey": (ONE,),
    "grey 2x2": ((2, 2),),
    "4:4:4": (ONE, ONE, ONE),
    "4:2:2": ((2, 1), ONE, ONE),
    "4:2:0": ((2, 2), ONE, ONE),
    "4:4:0": ((1, 2), ONE, ONE),
    "4:1:1": ((4, 1), ONE, ONE),
    "4:1:0": ((4, 2), ONE, ONE),
    "1x4": ((1, 4), ONE, ONE),
    "2x4": ((2, 4), ONE, ONE),
    "3x1": ((3, 1), ONE, ONE),
    "2x3": ((2, 3), ONE, ONE),
    "4:4:4 in pairs": ((1, 2),) * 3,
    "4:2:2 in pairs": ((2, 2), (1, 2), (1, 2)),
    "finer chroma": (ONE, (2, 2), (2, 2)),
    "finer blue": ((2, 1), (2, 2), ONE),
    "mixed": ((2, 2), (2, 1), (1, 2)),
    "mixed 4x1": ((4, 1), (2, 1), ONE),
    "4x4": ((4, 4), (2, 2), ONE),  # Too many blocks for an MCU, so it has a scan for each.
}
SCANS = (((0,), (1,), (2,)), ((2,), (0,), (1,)), ((0,), (1, 2)), ((0, 1), (2,)))
MAX_MCU_BLOCKS = 10


def noise(random, height, width):
    return random.integers(0, 256, (3, height, width), dtype=np.uint8)


def patches(random, height, width):
    """Flat areas, edges and a little noise, as in a photograph."""
    side = random.integers(3, 24)
    coarse = noise(random, height // side + 1, width // side + 1)
    flat = coarse.repeat(side, 1).repeat(side, 2)[:, :height, :width]
    return np.clip(flat + random.integers(-6, 7, (height, width)), 0, 255).astype(np.uint8)


def extremes(random, height, width):
    """Black and white: the largest coefficients that pixels can have, and ringing to clamp."""
    side = random.choice([1, 4, 8])
    coarse = noise(random, height // side + 1, width // side + 1) // 128 * 255
    return coarse.repeat(side, 1).repeat(side, 2)[:, :height, :width]


def random_layout(random, sampling):
    scans = None
    if len(sampling) == 3 and sum(h * v for h, v in sampling) > MAX_MCU_BLOCKS:
        scans = SCANS[random.integers(3)]
    elif len(sampling) == 3 and random.random() < 0.3:
        scans = SCANS[random.integers(len(SCANS))]
    return Layout(
        sampling,
        scans,
        restart_interval=int(random.choice([0, 0, 0, 1, 2, 3, 7, 16, 1000])),
        tables=str(random.choice(TABLE_KINDS)),
        is_rgb=len(sampling) == 3 and random.random() < 0.15,
    )


def random_file(random, height, width, sampling):
    """A description of the file, and the file."""
    picture = (noise, patches, patches, extremes)[random.integers(4)]
    layout, quality = random_layout(random, sampling), int(random.integers(1, 101))
    file = encode(picture(random, height, width), layout, quality)
    return f"{picture.__name__} of {width}x{height} at quality {quality}, {layout}", file


def save(pixels, mode="RGB", format="JPEG", **options):
    """Through Pillow's encoder."""
    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).convert(mode).save(file, format, **options)
    return file.getvalue()


def photo(height=48, width=64, seed=0, **options):
    return save(patches(np.random.default_rng(seed), height, width), **options)


def with_segment(file, marker, body):
    return file[:2] + segment(marker, body) + file[2:]


def without_segments(file, unwanted):
    for marker, start, end in reversed(list(segments(file))):
        if marker == unwanted:
            file = file[:start] + file[end:]
    return file


def exif(orientation, order=">"):
    """The body of an APP1 segment."""
    directory = struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + (b"MM" if order == ">" else b"II") + directory


def as_tensor(file):
    return torch.frombuffer(bytearray(file), dtype=torch.uint8)


def libjpeg(file, mode="RGB", draft=True):
    """Pillow's libjpeg-turbo, with torchvision's conventions."""
    image = Image.open(io.BytesIO(file), formats=["JPEG"])
    if mode == "GRAY" and draft:
        image.draft("L", None)  # The library's own luma, and not that of the RGB pixels.
    if mode != "UNCHANGED":
        image = image.convert("L" if mode == "GRAY" else "RGB")
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return 255 - pixels if image.mode == "CMYK" else pixels
