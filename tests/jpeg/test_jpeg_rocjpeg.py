"""The rocjpeg back end against rocjpeg_double/, whose IDCT is libjpeg-turbo's: so it is exact."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from encoder import TABLE_KINDS, Layout, block_grids, encode, segments, write
from operator_rules import in_many_threads
from pretend_rocm import STREAM, HostAsGpu, pretend_rocm
from processes import run_python
from samples import MODES, SAMPLINGS, exif, libjpeg, noise, photo, with_segment, without_segments

from torchkeel.image import (
    JpegError,
    Outcome,
    _rocm,
    decode_jpeg,
    decode_resized,
    jpeg_info,
    record_outcomes,
)

TAKEN = ("grey", "4:4:4", "4:2:2", "4:2:0", "4:4:0")
SIZES = ((64, 64), (65, 64), (64, 67), (79, 81), (70, 98))
COUNTERS = ("decoders", "streams", "batches", "images", "refusals", "last device", "last wait")


@pytest.fixture(scope="module")
def double():
    """Once it is loaded, the library's own search finds it by its soname."""
    built = sorted(Path(__file__).parents[2].glob("build/*/rocjpeg_double/librocjpeg.so.1"))
    path = os.environ.get("TORCHKEEL_ROCJPEG_DOUBLE") or max(
        built, key=os.path.getmtime, default=""
    )
    if not path:
        pytest.skip("the CMake target rocjpeg_double is not built")
    return ctypes.CDLL(os.path.abspath(path))


@pytest.fixture
def rocm(double):
    with pretend_rocm() as mode:
        yield mode


def count(double, name):
    return double.rocJpegDoubleCount(COUNTERS.index(name))


def file_of(sampling="4:2:0", size=(64, 80), seed=0, **layout):
    """Noise, so that every weight and rounding term of the upsampling shows."""
    return encode(noise(np.random.default_rng(seed), *size), Layout(SAMPLINGS[sampling], **layout))


def flat_file(height, width, step=1, sampling="grey"):
    layout = Layout(SAMPLINGS[sampling])
    blocks = [np.zeros((*grid, 64), dtype=int) for grid in block_grids(width, height, layout)]
    blocks[0][..., 0] = 1
    return write(width, height, blocks, [[step] * 64] * len(blocks), layout)


def with_own_tables_for_red(file):
    """The last component takes luma's tables. The scan is nonsense then, but well-formed."""
    _, _, end = list(segments(file))[-1]
    return file[: end - 4] + b"\0" + file[end - 3 :]


def decode_exactly(files, mode="RGB", device="cuda", **options):
    """Returns the outcomes, having compared each image with the CPU's."""
    options["on_error"] = "none"
    with record_outcomes() as outcomes:
        images = decode_jpeg(files, mode, device, **options)
    expected = decode_jpeg(files, mode, **options | {"backend": "cpu"})
    for index, (image, wanted) in enumerate(zip(images, expected, strict=True)):
        if wanted is None:
            assert image is None, index
        else:
            assert image.dtype == torch.uint8
            assert torch.equal(image, wanted), (index, outcomes[index])
            assert image.is_contiguous()
            assert image.untyped_storage().nbytes() == image.numel()
    return outcomes


@pytest.mark.parametrize("mode", MODES)
def test_a_mixed_batch_is_one_call_and_exact(rocm, double, mode):
    cases = [(sampling, size) for size in SIZES for sampling in TAKEN]
    files = [
        file_of(*case, seed, restart_interval=seed % 3, tables=TABLE_KINDS[seed % 4])
        for seed, case in enumerate(cases)
    ]
    before = count(double, "batches"), count(double, "images")
    assert decode_exactly(files, mode) == [Outcome("rocjpeg")] * len(files)
    assert count(double, "batches") == before[0] + 1
    assert count(double, "images") == before[1] + len(files)
    assert rocm.moves == []
    assert torch.equal(decode_jpeg(files[-2], mode, "cuda"), libjpeg(files[-2], mode))


def test_a_large_batch_goes_in_calls_of_32_files(rocm, double):
    files = [file_of("grey", seed=seed) for seed in range(7)] * 14
    batches = count(double, "batches")
    assert decode_exactly(files) == [Outcome("rocjpeg")] * 98
    assert count(double, "batches") == batches + 4


@pytest.mark.parametrize("mode", MODES)
def test_what_it_cannot_take_goes_to_the_cpu_and_is_moved(rocm, double, mode):
    good = file_of()
    declined = {
        "it is 1 x 1": file_of(size=(1, 1)),
        "it is 200 x 63": file_of("4:2:2", (63, 200)),
        "it is 16385 x 64": flat_file(64, 16385),
        "subsampled by 4 x 1": file_of("4:1:1"),
        "component 0 has sampling factors of 2 x 2": file_of("grey 2x2"),
        "component 1 has sampling factors of 1 x 2": file_of("4:2:2 in pairs"),
        "progressive": photo(64, 64, progressive=True),
        "neither grey nor YCbCr": photo(64, 64, mode="CMYK"),
        "neither grey": file_of("4:4:4", is_rgb=True),
        "2 scans": file_of(scans=((0,), (1, 2))),
        "needs 16 bits": flat_file(64, 64, step=256),
    }
    bad = [good[:-100], b"\x89PNG\r\n\x1a\n", b""]
    refusals = count(double, "refusals")
    outcomes = decode_exactly([*bad, good, *declined.values(), good], mode, "cuda:1")
    assert all(outcome.error for outcome in outcomes[:3])
    assert outcomes[3] == outcomes[-1] == Outcome("rocjpeg")
    for reason, outcome in zip(declined, outcomes[4:-1], strict=True):
        assert (outcome.backend, outcome.error) == ("cpu", None)
        assert reason in outcome.declined
    assert rocm.moves == [torch.device("cuda", 1)] * len(declined)
    assert count(double, "refusals") == refusals


def test_a_third_pair_of_huffman_tables_is_declined(rocm):
    info = jpeg_info(with_own_tables_for_red(file_of()), device="cuda")
    assert info.declined == "each chroma component has Huffman tables of its own"


def test_headers_that_its_parser_would_refuse_are_rewritten(rocm, double):
    file = file_of()
    files = [
        without_segments(file, 0xC4),  # Motion JPEG.
        file.replace(b"\xff\xc0", b"\xff\xc1", 1),  # An extended frame.
        file[:2] + b"\xff\xff\xff\x01" + file[2:],  # Fill bytes and a marker with no length.
        with_segment(file, 0xDB, b"\x13" + b"\x01\x01" * 64),  # An unused table of 16 bits.
    ]
    stream = ctypes.c_void_p()
    assert double.rocJpegStreamCreate(ctypes.byref(stream)) == 0
    statuses = [double.rocJpegStreamParse(f, ctypes.c_size_t(len(f)), stream) for f in files]
    assert double.rocJpegStreamDestroy(stream) == 0
    assert statuses == [-3] * len(files)
    assert decode_exactly([*files, file + b"more"]) == [Outcome("rocjpeg")] * (len(files) + 1)


def test_a_file_that_the_library_refuses_does_not_fail_the_batch(rocm):
    files = [file_of(seed=seed) for seed in range(7)]
    files[2] = files[6] = flat_file(64, 4097, sampling="4:2:0")
    refused = Outcome("cpu", "rocJPEG failed on it: ROCJPEG_STATUS_JPEG_NOT_SUPPORTED")
    expected = [refused if index in (2, 6) else Outcome("rocjpeg") for index in range(7)]
    assert decode_exactly(files) == expected
    assert len(rocm.moves) == 2


def test_damage_that_the_hardware_passes_over_is_an_error_unless_partial(rocm):
    file = file_of()
    files = [file[:2000] + file[-2:], file[:2000] + b"\xff\0" * 6 + file[2000:], file[:-2]]
    outcomes = decode_exactly(files)
    assert "data ends before" in outcomes[0].error
    assert "invalid code" in outcomes[1].error
    assert outcomes[2].error is None
    with record_outcomes() as outcomes:
        decode_jpeg(files[:2], device="cuda", partial=True)
    assert outcomes == [Outcome("rocjpeg")] * 2


def test_an_error_names_the_file(rocm):
    with pytest.raises(JpegError, match="file 1: it is cut off"):
        decode_jpeg([file_of(), file_of()[:-100]], device="cuda")


@pytest.mark.parametrize("mode", MODES)
def test_every_orientation_is_applied(rocm, mode):
    plain = [file_of(sampling, (67, 81)) for sampling in ("grey", "4:2:2", "4:2:0")]
    files = [with_segment(file, 0xE1, exif(turn)) for file in plain for turn in range(1, 9)]
    outcomes = decode_exactly(files, mode, apply_exif_orientation=True)
    assert outcomes == decode_exactly(files, mode) == [Outcome("rocjpeg")] * len(files)


def test_like_images_keep_their_order(rocm, monkeypatch):
    monkeypatch.setattr(_rocm, "_PIXELS_AT_ONCE", 2 * 64 * 80)
    files = [file_of(TAKEN[2 + seed % 2], seed=seed) for seed in range(9)]
    assert decode_exactly(files) == [Outcome("rocjpeg")] * len(files)
    assert decode_jpeg([], device="cuda") == []


def test_a_resized_batch_is_decoded_by_it_too(rocm, monkeypatch):
    files = [file_of(sampling) for sampling in TAKEN]
    with record_outcomes() as outcomes:
        batch = decode_resized(files, 16, device="cuda")
    assert outcomes == [Outcome("rocjpeg")] * len(files)
    # An AMD GPU resizes with torch's operators, so the CPU does the same here.
    monkeypatch.setattr("torchkeel.image._batch._has_kernel", lambda recipe: False)
    torch.testing.assert_close(batch, decode_resized(files, 16), rtol=0, atol=0)


def test_it_waits_for_the_stream_of_the_device_that_it_decodes_on(rocm, double):
    for gpu in (1, 0):
        assert decode_exactly([file_of()], device=gpu, backend="rocjpeg") == [Outcome("rocjpeg")]
        assert (count(double, "last device"), count(double, "last wait")) == (gpu, STREAM + gpu)


def test_a_gpu_without_a_decoder_is_an_error_only_on_request(rocm, double):
    decoders = count(double, "decoders")
    fault = "rocJPEG could not start on GPU 2: ROCJPEG_STATUS_INVALID_PARAMETER"
    assert decode_exactly([file_of()], device="cuda:2") == [Outcome("cpu", fault)]
    with pytest.raises(RuntimeError, match=fault):
        decode_jpeg(file_of(), device="cuda:2", backend="rocjpeg")
    assert count(double, "decoders") == decoders


def test_the_choice_of_back_end_follows_the_build_of_torch(double):
    with pytest.raises(ValueError, match="the rocjpeg back end needs an AMD GPU"):
        jpeg_info(file_of(), device="cuda", backend="rocjpeg")
    with pretend_rocm() as rocm:
        assert jpeg_info(file_of(), device="cuda").backend == "rocjpeg"
        assert jpeg_info(file_of()).backend == "cpu"
        assert decode_exactly([file_of()], backend="cpu") == [Outcome("cpu")]
        assert len(rocm.moves) == 1
        for backend in ("cuda", "nvjpeg"):
            with pytest.raises(ValueError, match=f"the {backend} back end needs an NVIDIA GPU"):
                decode_jpeg(file_of(), device="cuda", backend=backend)


def test_it_refuses_to_be_captured(rocm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(ValueError, match="decode_jpeg: cannot be captured"):
            decode_jpeg(file_of(), device="cuda")


def test_threads_share_one_decoder_and_nothing_is_left_behind(rocm, double):
    files = [file_of(), file_of("grey"), file_of()[:-100], flat_file(64, 4097)]
    expected = decode_exactly(files)
    decoders = count(double, "decoders")

    def run(_):
        with HostAsGpu():
            return decode_exactly(files)

    assert [outcomes for _, outcomes in in_many_threads(run, range(40))] == [expected] * 40
    assert (count(double, "decoders"), count(double, "streams")) == (decoders, 0)


FROM_A_PACKAGE = """
import sys
from pretend_rocm import pretend_rocm
from torchkeel.image import decode_jpeg, jpeg_info, record_outcomes

file = bytes.fromhex(sys.argv[1])
with pretend_rocm(), record_outcomes() as outcomes:
    print(jpeg_info(file, device="cuda").backend)
    decode_jpeg(file, device="cuda")
print(outcomes[0].backend)
"""

WITHOUT_THE_LIBRARY = """
import os, sys
from pretend_rocm import pretend_rocm
from torchkeel.image import decode_jpeg, record_outcomes

file = bytes.fromhex(sys.argv[2])
with pretend_rocm(), record_outcomes() as outcomes:
    decode_jpeg(file, device="cuda")
    try:
        decode_jpeg(file, device="cuda", backend="rocjpeg")
    except RuntimeError as error:
        print(error)
    os.environ["TORCHKEEL_ROCJPEG_LIBRARY"] = sys.argv[1]
    decode_jpeg(file, device="cuda")
print([outcome[:2] for outcome in outcomes])
"""


def test_a_missing_library_is_an_error_only_on_request(double):
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCHKEEL_ROCJPEG_LIBRARY": "/nowhere/librocjpeg.so",
    }
    arguments = double._name, file_of().hex()
    output = run_python("-c", WITHOUT_THE_LIBRARY, *arguments, **environment).stdout
    assert "TORCHKEEL_ROCJPEG_LIBRARY names a library that could not be opened" in output
    assert "/nowhere/librocjpeg.so" in output
    assert "[('cpu', 'rocJPEG from ROCm 7 or later was not found'), ('rocjpeg', None)]" in output


def test_the_copy_in_rocms_python_package_is_found(double, tmp_path):
    library = tmp_path / "_rocm_sdk_core/lib/librocjpeg.so.1"
    library.parent.mkdir(parents=True)
    shutil.copy(double._name, library)
    path = os.pathsep.join([*sys.path, str(tmp_path)])
    arguments = "-c", FROM_A_PACKAGE, file_of().hex()
    output = run_python(*arguments, PYTHONPATH=path, TORCHKEEL_ROCJPEG_LIBRARY=None).stdout
    assert output.split() == ["rocjpeg", "rocjpeg"]
