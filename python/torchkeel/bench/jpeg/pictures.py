"""The files that are decoded, a folder's or generated ones, and their pixels. All need Pillow."""

import contextlib
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

LARGE = (4032, 3024)
LARGE_PIXELS = 4_000_000
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif"}
_CANDIDATES = 1024  # Enough to fill a batch from most folders, without opening a whole data set.


def find(folder: str | None, log: Callable[[str], None], kind: str, limit: int) -> list[bytes]:
    """Distinct "photos" or "large" files. A subfolder of that name, if any, supplies them."""
    if folder is None:
        sizes = [LARGE] if kind == "large" else [(640, 400 + 5 * i) for i in range(min(limit, 16))]
        return [save(noise(*size, seed)) for seed, size in enumerate(sizes)]
    is_sorted = Path(folder, kind).is_dir()
    everything = Path(folder, kind if is_sorted else "").rglob("*")
    paths = _spread(sorted(x for x in everything if x.suffix.lower() in _SUFFIXES), _CANDIDATES)
    chosen = _spread([x for x in paths if is_sorted or _is_large(x) == (kind == "large")], limit)
    files = [path.read_bytes() for path in chosen if _is_sound(path)]
    if len(files) < max(1, len(chosen)):
        log(f"{kind}: found {len(chosen)} files, of which {len(files)} are sound 8-bit JPEG")
    return files


def noise(width: int, height: int, seed: int) -> Image.Image:
    """At several scales, so that it compresses about as well as a photograph."""
    random = np.random.default_rng(seed)

    def layer(scale: int, mode: str) -> Image.Image:
        coarse = random.integers(0, 256, (height // scale + 1, width // scale + 1, 3), np.uint8)
        image = Image.fromarray(coarse).convert(mode)
        return image.resize((width, height), Image.Resampling.BILINEAR).convert("RGB")

    return Image.blend(Image.blend(layer(64, "RGB"), layer(8, "L"), 0.25), layer(1, "L"), 0.16)


def flat() -> dict[str, bytes]:
    """Large pictures whose code repeats, so that a parallel decoder cannot find its place."""
    (width, height), blank = LARGE, Image.new("RGB", LARGE, "white")
    screenshot, (rows, columns) = blank.copy(), np.ogrid[:height, :width]
    ImageDraw.Draw(screenshot).text((40, 40), "for image in loader:\n\n" * 100, fill="black")
    pictures = {
        "blank page": blank,
        "letterboxed": ImageOps.pad(noise(width, height // 2, 0), LARGE),
        "screenshot": screenshot,
        "checkerboard": Image.fromarray((rows // 8 + columns // 8) % 2 == 0).convert("RGB"),
    }
    return {name: save(picture) for name, picture in pictures.items()}


def save(image: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options or {"quality": 92})
    return file.getvalue()


def saved_again(file: bytes, **options: Any) -> bytes:
    """With the file's own quantisation tables."""
    with _open(io.BytesIO(file)) as image:
        return save(image.convert("RGB"), qtables=image.quantization, **options)


def pixels(file: bytes) -> torch.Tensor:
    """As libjpeg-turbo decodes them."""
    with _open(io.BytesIO(file)) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def _open(file: Path | io.BytesIO) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of large pictures and of odd EXIF.
        return Image.open(file, formats=["JPEG"])


def _spread(paths: list[Path], limit: int) -> list[Path]:
    count = min(len(paths), limit)
    return [paths[index * len(paths) // count] for index in range(count)]


def _is_large(path: Path) -> bool:
    with contextlib.suppress(OSError, Image.DecompressionBombError), _open(path) as image:
        return bool(image.width * image.height >= LARGE_PIXELS)
    return False


def _is_sound(path: Path) -> bool:
    with contextlib.suppress(OSError, Image.DecompressionBombError), _open(path) as image:
        image.load()
        return bool(image.quantization)  # A lossless file has none, and no peer decodes it.
    return False
