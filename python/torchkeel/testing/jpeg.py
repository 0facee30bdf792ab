"""Made-up JPEG files, and libjpeg-turbo's pixels for any file, both through Pillow."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchkeel.testing.tolerance import Mismatch

# Other decoders upsample chroma otherwise, which moves a photograph's mean by a level or two.
# Swapped channels or unfinished pixels move it by tens.
MEAN_DIFFERENCE_LIMIT = 8


def open_jpeg(source: Path | bytes) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of large pictures and of odd EXIF.
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        return Image.open(file, formats=["JPEG"])


def reference(file: bytes) -> Tensor:
    with open_jpeg(file) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def worst_difference(name: str, image: Tensor, expected: Tensor, is_exact: bool) -> int:
    """Raises Mismatch if an exact decoder differs at all, or another by too much on average."""
    if (image.shape, image.device) != (expected.shape, expected.device):
        raise Mismatch(f"{name} is not {list(expected.shape)} on {expected.device}")
    if torch.equal(image, expected):
        return 0
    difference = torch.maximum(image, expected) - torch.minimum(image, expected)
    worst, mean = int(difference.max()), float(difference.mean(dtype=torch.float32))
    if is_exact or mean > MEAN_DIFFERENCE_LIMIT:
        raise Mismatch(
            f"{name} differs from libjpeg-turbo's by up to {worst}, {mean:.2g} on average"
        )
    return worst


def without_subsampling(file: bytes) -> bytes:
    """Saved again as 4:4:4, with the file's own quantisation tables."""
    with open_jpeg(file) as image:
        return _save(image.convert("RGB"), subsampling="4:4:4", qtables=image.quantization)  # type: ignore[attr-defined]


def generate(width: int, height: int, seed: int) -> bytes:
    """Noise at several scales, which compresses about as well as a photograph."""
    random = np.random.default_rng(seed)

    def noise(scale: int, mode: str) -> Image.Image:
        shape = (height // scale + 1, width // scale + 1, 3)
        coarse = Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8)).convert(mode)
        return coarse.resize((width, height), Image.Resampling.BILINEAR).convert("RGB")

    picture = noise(64, "RGB")
    for scale, share in (8, 0.25), (1, 0.16):
        picture = Image.blend(picture, noise(scale, "L"), share)
    return _save(picture, subsampling="4:2:0", quality=92)


def _save(image: Image.Image, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()
