"""The files that are decoded: a folder's, or generated ones."""

import functools
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

LARGE_PIXELS = 4_000_000
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif"}
# Enough to fill a batch from most folders, without opening all of a large data set.
_CANDIDATES = 1024
_GENERATED_PHOTOS = 16


class Pictures:
    """Distinct files. `photos/` and `large/` supply their kinds, if the folder has them."""

    def __init__(self, folder: Path | None, limit: int, log: Callable[[str], None]) -> None:
        self._folder, self._limit, self._log = folder, limit, log

    @functools.cached_property
    def photos(self) -> list[bytes]:
        if self._folder is None:
            count = min(self._limit, _GENERATED_PHOTOS)
            return [generate(640, 400 + 5 * seed, seed) for seed in range(count)]
        return self._pick(self._folder, "photos", self._limit, lambda n: n < LARGE_PIXELS)

    def large(self, limit: int) -> list[bytes]:
        if self._folder is None:
            return [generate(4032, 3024, seed=0)]
        return self._pick(self._folder, "large", limit, lambda n: n >= LARGE_PIXELS)

    def _pick(self, root: Path, kind: str, limit: int, fits: Callable[[int], bool]) -> list[bytes]:
        is_sorted = (root / kind).is_dir()
        paths = _spread(sorted(_jpegs_under(root / kind if is_sorted else root)), _CANDIDATES)
        fitting = [path for path in paths if is_sorted or fits(_pixels(path))]
        files = [data for path in _spread(fitting, limit) if (data := _read_if_sound(path))]
        if skipped := min(len(fitting), limit) - len(files):
            self._log(f"{kind}: skipped {skipped} files that are not sound 8-bit JPEG")
        return files


def reference(file: bytes) -> torch.Tensor:
    """libjpeg-turbo's pixels, through Pillow."""
    with _open(io.BytesIO(file)) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def without_subsampling(file: bytes) -> bytes:
    """Saved again as 4:4:4, with the file's own quantisation tables."""
    with _open(io.BytesIO(file)) as image:
        return _save(image.convert("RGB"), subsampling="4:4:4", qtables=image.quantization)  # type: ignore[attr-defined]


def _open(source: Path | io.BytesIO) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of large pictures and of odd EXIF.
        return Image.open(source, formats=["JPEG"])


def _jpegs_under(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)


def _spread(paths: list[Path], limit: int) -> list[Path]:
    count = min(len(paths), limit)
    return [paths[index * len(paths) // count] for index in range(count)]


def _pixels(path: Path) -> int:
    try:
        with _open(path) as image:
            return image.width * image.height
    except (OSError, Image.DecompressionBombError):
        return 0


def _read_if_sound(path: Path) -> bytes | None:
    try:
        file = path.read_bytes()
        with _open(io.BytesIO(file)) as image:
            image.load()
            # A lossless file has no tables, and the peers do not decode it.
            return file if image.quantization else None  # type: ignore[attr-defined]
    except (OSError, Image.DecompressionBombError):
        return None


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
