"""The threads and streams of one pass over an `ImageLoader`, and the two steps that they run."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchkeel import _native

from . import _batch, _pillow
from ._batch import Crops, Sides
from ._inputs import Files
from ._options import CPU
from ._outcomes import Outcome, Report
from ._reading import Reader
from ._recipe import Recipe

_Result = TypeVar("_Result")

_THREAD_NAME = "torchkeel.ImageLoader"


class Opened(NamedTuple):
    files: Files
    sides: Sides
    other_formats: dict[int, Outcome]  # The files for Pillow, as far as their headers tell.


class Loaded(NamedTuple):
    images: Tensor
    report: Report
    ready: torch.cuda.Event | None

    def images_for_current_stream(self) -> Tensor:
        if self.ready is not None:
            stream = torch.cuda.current_stream(self.images.device)
            stream.wait_event(self.ready)
            self.images.record_stream(stream)  # Or a later batch could overwrite it too early.
        return self.images


class Workshop:
    """Works on `lanes` batches at once. They share the recipe's native threads."""

    def __init__(self, recipe: Recipe, lanes: int) -> None:
        self._recipe = recipe
        self._reader = Reader(recipe.op, recipe.threads)
        start = (recipe.options.gpu, itertools.count().__next__)
        self._lanes = ThreadPoolExecutor(lanes, _THREAD_NAME, _start_lane, start)
        self._pillow_threads = ThreadPoolExecutor(recipe.threads, _THREAD_NAME)

    def close(self) -> None:
        # The garbage collector may end a forgotten loop on one of its own threads.
        can_wait = not threading.current_thread().name.startswith(_THREAD_NAME)
        self._lanes.shutdown(can_wait, cancel_futures=True)
        self._pillow_threads.shutdown(can_wait, cancel_futures=True)

    def submit(self, step: Callable[..., _Result], *arguments: object) -> Future[_Result]:
        return self._lanes.submit(step, *arguments)

    def open(self, sources: Sequence[object]) -> Opened:
        """Reads the files and their headers."""
        recipe = self._recipe
        files = self._reader.read(sources)
        sides = _batch.measure(recipe, files)
        other_formats = {}
        for index in np.flatnonzero(sides[:, 0] == 0).tolist():
            if kind := _pillow.format_of(files, index):
                try:
                    sides[index] = _pillow.measure(recipe.op, files, index, recipe.options)
                    other_formats[index] = Outcome("pillow", declined=f"it is a {kind} file")
                except _pillow.UnreadableError as error:
                    other_formats[index] = Outcome("pillow", error=str(error))
        return Opened(files, sides, other_formats)

    def load(self, opened: Opened, crops: Crops) -> Loaded:
        recipe, files = self._recipe, opened.files
        others = {
            index: self._pillow_threads.submit(
                _pillow.decode, recipe.op, files, index, recipe.options, crops[index, :4].tolist()
            )
            for index, outcome in opened.other_formats.items()
            if not outcome.error
        }
        images = _batch.new_batch(recipe, files.count)
        report = _batch.decode_into(images, recipe, files, opened.sides, crops)
        report.notes.update(opened.other_formats)
        for index in list(others):
            try:
                image = others.pop(index).result().to(recipe.device)
            except _pillow.UnreadableError as error:
                report.notes[index] = Outcome("pillow", error=str(error))
                continue
            all_of_it = np.array([[0, 0, *crops[index, 2:]]], np.int64)
            _batch.resize_into(images[index : index + 1], recipe, [image], all_of_it)
        self._reader.recycle(files)

        if recipe.options.gpu == CPU:
            return Loaded(images, report, None)
        return Loaded(images, report, torch.cuda.current_stream(recipe.device).record_event())


def _start_lane(gpu: int, next_lane: Callable[[], int]) -> None:
    if _native.build_info().with_cuda:
        # A loop that ends early discards the batches ahead of it, and would lose a fault with them.
        _native.ops._leave_faults_to_other_threads()
    if gpu != CPU:
        torch.cuda.set_device(gpu)
        torch.cuda.set_stream(_stream_of(gpu, next_lane()))


@functools.cache  # torch keeps memory for each stream, so every epoch uses the same ones.
def _stream_of(gpu: int, lane: int) -> torch.cuda.Stream:
    """Of high priority, since the host waits for the decoder's first kernel."""
    return torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
