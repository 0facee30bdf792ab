"""The files that are decoded: a folder's, or generated ones."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from PIL.Image import DecompressionBombError

from torchkeel.testing import jpeg

LARGE_PIXELS = 4_000_000
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif"}
# Enough to fill a batch from most folders, without opening all of a large data set.
_CANDIDATES = 1024
_GENERATED_PHOTOS = 16


def find(kind: str, limit: int, folder: Path | None, log: Callable[[str], None]) -> list[bytes]:
    """Distinct "photos" or "large" files. A subfolder of that name, if any, supplies them."""
    if folder is None and kind == "large":
        return [jpeg.generate(4032, 3024, seed=0)]
    if folder is None:
        return [jpeg.generate(640, 400 + 5 * i, i) for i in range(min(limit, _GENERATED_PHOTOS))]
    is_sorted = (folder / kind).is_dir()
    everything = (folder / kind if is_sorted else folder).rglob("*")
    paths = _spread(sorted(x for x in everything if x.suffix.lower() in _SUFFIXES), _CANDIDATES)
    chosen = _spread([path for path in paths if is_sorted or _kind_of(path) == kind], limit)
    files = [path.read_bytes() for path in chosen if _is_sound(path)]
    if skipped := len(chosen) - len(files):
        log(f"{kind}: skipped {skipped} files that are not sound 8-bit JPEG")
    return files


def _spread(paths: list[Path], limit: int) -> list[Path]:
    count = min(len(paths), limit)
    return [paths[index * len(paths) // count] for index in range(count)]


def _kind_of(path: Path) -> str:
    with contextlib.suppress(OSError, DecompressionBombError), jpeg.open_jpeg(path) as image:
        if image.width * image.height >= LARGE_PIXELS:
            return "large"
    return "photos"


def _is_sound(path: Path) -> bool:
    with contextlib.suppress(OSError, DecompressionBombError), jpeg.open_jpeg(path) as image:
        image.load()
        # A lossless file has no tables, and the peers do not decode it.
        return bool(image.quantization)  # type: ignore[attr-defined]
    return False
