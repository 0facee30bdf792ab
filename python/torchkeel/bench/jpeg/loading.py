"""Passes of an `ImageLoader` over files in the page cache, alone and feeding a model."""

import collections
import importlib
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from torchkeel.bench.case import Json, Run
from torchkeel.bench.checks import require_finite
from torchkeel.bench.jpeg.contenders import Load, compare
from torchkeel.bench.timing import synchronize
from torchkeel.image import ImageLoader

SIZE = 224
MODELS = {"ResNet-50": ("resnet50",), "ViT-S": ("VisionTransformer", SIZE, 16, 12, 6, 384, 1536)}


class Folder(Load):
    """A batch of files on disk. The process keeps only as many cores as it has threads."""

    def __init__(self, distinct: list[bytes], images: int, batch: int, threads: int) -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
        super().__init__(distinct, images, batch, threads)
        self._folder = tempfile.TemporaryDirectory(prefix="torchkeel-")
        self._paths = [Path(self._folder.name, f"{index}.jpg") for index in range(batch)]
        for path, file in zip(self._paths, self.files, strict=True):
            path.write_bytes(file)

    def batches(self, count: int, device: str, **options: Any) -> Any:
        options |= {"crops": "random", "flip": 0.5, "generator": torch.Generator().manual_seed(0)}
        return iter(ImageLoader([self._paths] * count, SIZE, device=device, **options))


def alone(device: str, count: int, folder: Folder) -> Run:
    """A turn is a pass of `count` batches, of which the first is compared with the CPU's."""

    def one_pass() -> torch.Tensor:
        first: torch.Tensor = next(batches := folder.batches(count, device))
        collections.deque(batches, maxlen=0)
        synchronize(device)
        return first

    def check(images: torch.Tensor) -> Json:
        return compare([*255 * images.cpu()], [*255 * next(folder.batches(1, "cpu"))], False)

    return Run([one_pass], check, figures=partial(folder.figures, batches=count))


def training(device: str, name: str, is_fed: bool, folder: Folder) -> Run:
    """Steps on the batches of one long pass, or on its first batch again and again."""
    (constructor, *sizes), layout = MODELS[name], {"memory_format": torch.channels_last}
    model = getattr(importlib.import_module("torchvision.models"), str(constructor))(*sizes)
    optimizer = torch.optim.AdamW(model.to(device, **layout).parameters(), fused=True)
    feed = folder.batches(10**4, device, mean=[0.45] * 3, std=[0.225] * 3, **layout)
    first, labels = next(feed), torch.arange(folder.batch, device=device) % 1000

    def step() -> Any:
        with torch.autocast(device, torch.bfloat16):
            loss: Any = cross_entropy(model(next(feed) if is_fed else first), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return Run([step], partial(require_finite, "the loss"), figures=folder.figures)
