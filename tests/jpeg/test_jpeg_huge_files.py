"""Files that are larger than the memory that a process may have."""

import contextlib
import os
import resource
import struct
import threading
from pathlib import Path

import pytest
import torch
from samples import libjpeg, photo
from torch_settings import threads

from torchkeel.image import JpegError, decode_jpeg, decode_resized, jpeg_info

MIB = 2**20


@contextlib.contextmanager
def memory_cap(room):
    """As `ulimit -v` sets it."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + room, limits[1]))
    try:
        with threads(1):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def four_gigabytes(path, head):
    path.write_bytes(head)
    os.truncate(path, 2**32)  # It takes no room on the disk.
    return path


@pytest.mark.parametrize("read", [decode_jpeg, jpeg_info, lambda file: decode_resized([file], 8)])
def test_video_is_refused_by_its_first_bytes(tmp_path, read):
    video = four_gigabytes(tmp_path / "video.jpg", b"\0\0\0\x20ftypisom")
    with memory_cap(256 * MIB), pytest.raises(JpegError, match="it is an MP4"):
        read(video)


def test_jpeg_file_that_does_not_fit_is_an_out_of_memory_error(tmp_path):
    path = four_gigabytes(tmp_path / "long.jpg", photo())
    with memory_cap(256 * MIB), pytest.raises(torch.OutOfMemoryError, match=r"read .*long\.jpg"):
        decode_jpeg(path)


@pytest.mark.parametrize(("room", "what"), [(256, "bytes of pixels"), (640, "12000 x 12000")])
def test_progressive_image_that_does_not_fit_is_an_out_of_memory_error(room, what):
    file = photo(20, 30, progressive=True, subsampling=0)
    huge = file.replace(struct.pack(">BHH", 8, 20, 30), struct.pack(">BHH", 8, 12000, 12000))
    with memory_cap(room * MIB):
        with pytest.raises(torch.OutOfMemoryError, match=what):
            decode_jpeg([file, huge], on_error="none")
        assert decode_jpeg(file).shape == (3, 20, 30)


def test_pipe_is_read_to_its_end(tmp_path):
    file = photo(200, 200)
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=(file,))
    writer.start()
    assert torch.equal(decode_jpeg(pipe), libjpeg(file))
    writer.join()
