"""What `decode_jpeg` and `jpeg_info` take, return and raise."""

import logging

import numpy as np
import pytest
import torch
from copies import through_pickle
from operator_rules import captured, in_many_threads
from samples import as_tensor, exif, libjpeg, photo, with_segment
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch_settings import room_for

from torchkeel import _native
from torchkeel.image import (
    ImageReadMode,
    JpegError,
    Outcome,
    decode_jpeg,
    decode_resized,
    jpeg_info,
    record_outcomes,
)

FILE = photo(20, 30)
PIXELS = libjpeg(FILE)
PROGRESSIVE = photo(20, 30, progressive=True)
# Its first scan claims every bit of the DC coefficients, and a later one refines them all the same.
DISORDERLY = PROGRESSIVE.replace(b"\x10\x00\x00\x01", b"\x10\x00\x00\x00", 1)
CUT_OFF = FILE[:-40]  # Its header is sound, so it gets as far as a decoder.
PNG = photo(format="PNG")
DOUBLED = np.frombuffer(FILE, np.uint8).repeat(2)

needs_cuda_build = pytest.mark.skipif(
    not _native.build_info().with_cuda, reason="torchkeel was built for the CPU only"
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "café.jpg").write_bytes(FILE)
    return tmp_path / "café.jpg"


def test_every_kind_of_source_gives_the_same_image(device, path):
    sources = [
        FILE,
        bytearray(FILE),
        memoryview(b"..." + FILE)[3:],
        memoryview(DOUBLED)[::2],
        np.frombuffer(FILE, np.uint8),
        DOUBLED[::2],
        path,
        str(path),
        as_tensor(FILE),
        as_tensor(b"..." + FILE)[3:],
        torch.from_numpy(DOUBLED)[::2],
        as_tensor(FILE).to(device),
        torch.from_numpy(DOUBLED).to(device)[::2],
    ]
    alone = [decode_jpeg(source, device=device) for source in sources]
    for image in alone + decode_jpeg(sources, device=device):
        assert image.device.type == device
        assert image.is_contiguous()
        assert torch.equal(image.cpu(), PIXELS)


@pytest.mark.parametrize("batch", [[], (), [FILE], (FILE, FILE)], ids=["[]", "()", "[1]", "(2)"])
def test_list_or_tuple_gives_a_list_of_its_length(device, batch):
    images = decode_jpeg(batch, device=device)
    assert type(images) is list
    assert len(images) == len(batch)


def test_each_image_has_storage_of_its_own(device):
    for image in decode_jpeg([FILE, FILE], device=device):
        assert image.untyped_storage().nbytes() == image.numel()


def test_mode_may_be_a_string_or_either_enumeration():
    theirs = pytest.importorskip("torchvision.io").ImageReadMode
    grey = photo(mode="L")
    for name, channels in {"UNCHANGED": [3, 1], "GRAY": [1, 1], "RGB": [3, 3]}.items():
        for mode in (name, name.lower(), ImageReadMode[name], theirs[name]):
            assert [len(image) for image in decode_jpeg([FILE, grey], mode)] == channels
    with pytest.raises(ValueError, match=r"mode must be one of .* got 'RGB_ALPHA'"):
        decode_jpeg(FILE, theirs.RGB_ALPHA)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda", "cuda:0", 0, torch.device("cuda", 0)])
def test_gpu_may_be_named_in_any_of_torchs_ways(gpu):
    assert decode_jpeg(FILE, device=gpu).device == torch.device("cuda", 0)


def test_default_device_is_the_cpu_whatever_torchs_is():
    with torch.device("meta"):
        image = decode_jpeg(FILE)
    assert torch.equal(image, PIXELS)


@pytest.mark.parametrize("function", [decode_jpeg, jpeg_info])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": None}, TypeError, "file 0 must be bytes, a path or a uint8 .* got NoneType"),
        ({"input": torch.zeros(4)}, ValueError, "uint8 tensor, got torch.float32"),
        ({"input": as_tensor(FILE)[None]}, ValueError, r"1-dimensional .* shape \(1, "),
        ({"input": as_tensor(FILE).to("meta")}, ValueError, "holds its bytes, .* on meta"),
        ({"input": as_tensor(FILE).to_sparse()}, ValueError, "dense .* torch.sparse_coo"),
        ({"input": np.zeros(4)}, ValueError, "buffer of bytes, got items of 8 bytes"),
        ({"mode": "BGR"}, ValueError, "mode must be one of .* got 'BGR'"),
        ({"mode": 3}, TypeError, "mode must be a string or an ImageReadMode, got 3"),
        ({"mode": ["RGB"]}, TypeError, r"mode must be .* got \['RGB'\]"),
        ({"device": "meta"}, ValueError, "device must be the CPU or a CUDA device, got 'meta'"),
        ({"device": "gpu"}, ValueError, "device must be .* got 'gpu'"),
        ({"device": 1.5}, TypeError, "device must be .* got 1.5"),
        ({"device": True}, TypeError, "device must be .* got True"),
        ({"apply_exif_orientation": "no"}, TypeError, "must be a bool, got 'no'"),
        ({"partial": "no"}, TypeError, "partial must be a bool, got 'no'"),
        ({"backend": "turbo"}, ValueError, "backend must be one of .* got 'turbo'"),
        ({"backend": "cuda"}, ValueError, "the cuda back end needs a GPU as the device"),
        ({"max_pixels": 0}, ValueError, "max_pixels must be at least 1, got 0"),
        ({"max_scans": 2.5}, TypeError, "max_scans must be an int or None, got 2.5"),
    ],
)
def test_wrong_argument_is_named(function, arguments, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: .*{message}") as raised:
        function(**{"input": FILE, **arguments})
    assert raised.type is error


def test_on_error_is_checked_and_does_not_hide_wrong_arguments():
    with pytest.raises(ValueError, match="on_error must be 'raise' or 'none', got 'skip'"):
        decode_jpeg(FILE, on_error="skip")
    with pytest.raises(TypeError, match=r"file 1 must be .* got list"):
        decode_jpeg([FILE, [FILE]], on_error="none")


def test_gpu_that_is_not_there_is_a_value_error():
    with pytest.raises(ValueError, match="decode_jpeg: device must be"):
        decode_jpeg(FILE, device="cuda:99")


def test_fake_tensor_is_refused_and_not_read():
    fake = FakeTensorMode().from_tensor(as_tensor(FILE))
    with pytest.raises(ValueError, match="holds its bytes, got a FakeTensor"):
        decode_jpeg(fake)


@pytest.mark.filterwarnings("ignore::UserWarning")  # These layouts are prototypes.
def test_tensors_with_no_strides_or_storage_are_named():
    tensor = as_tensor(FILE)
    with pytest.raises(ValueError, match="file 0 must be one file, got a nested tensor"):
        decode_jpeg(torch.nested.nested_tensor([tensor, tensor]))
    with pytest.raises(ValueError, match="file 1 must be a 1-dimensional uint8 tensor"):
        decode_jpeg([tensor, tensor[None].to_sparse_csr()])
    with pytest.raises(NotImplementedError, match=r"decode_jpeg: torch\.func transforms"):
        torch.vmap(decode_jpeg)(tensor[None])


@pytest.mark.gpu
def test_capture_is_refused_and_the_graph_survives():
    count = torch.zeros((), device="cuda")

    def count_and_decode():
        count.add_(1)
        with pytest.raises(ValueError, match="decode_jpeg: cannot be captured"):
            decode_jpeg(FILE, device="cuda")

    graph, _ = captured(count_and_decode)
    graph.replay()
    assert count == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.autocast])
def test_inference_mode_and_autocast_change_nothing(device, mode):
    wanted = decode_resized([FILE], 8, device=device)
    with mode(device) if mode is torch.autocast else mode():
        assert torch.equal(decode_jpeg(FILE, device=device).cpu(), PIXELS)
        batch = decode_resized([FILE], 8, device=device)
    torch.testing.assert_close(batch, wanted, rtol=0, atol=0)


def test_checkpointing_decodes_the_same_batch_again(device):
    def weighted(weight):
        return (weight * decode_resized([FILE], 8, device=device)).sum()

    weight = torch.ones(1, 3, 8, 8, device=device, requires_grad=True)
    checkpoint(weighted, weight, use_reentrant=False).backward()
    assert torch.equal(weight.grad, decode_resized([FILE], 8, device=device))


def test_tensor_whose_storage_was_freed_is_refused_and_not_read():
    tensor = as_tensor(FILE).clone()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="holds its bytes"):
        decode_jpeg(tensor)


def test_error_has_the_first_bad_files_index_path_and_cause(device, path):
    path.write_bytes(CUT_OFF)
    with pytest.raises(JpegError, match=r"file 1 \(.*café.jpg\) \(and 1 more .*cut off") as raised:
        decode_jpeg([FILE, path, PNG], device=device)
    for error in (raised.value, through_pickle(raised.value)):
        assert isinstance(error, RuntimeError)
        assert isinstance(error, ValueError)
        assert (error.index, error.path) == (1, str(path))
        assert error.cause.startswith("it is cut off")


@pytest.mark.parametrize(
    ("name", "reason"), [("missing.jpg", "No such file"), (".", "Is a directory"), ("\0", "null")]
)
def test_path_that_cannot_be_read_is_a_bad_file(tmp_path, name, reason):
    with pytest.raises(JpegError, match=f"it cannot be read: .*{reason}") as raised:
        decode_jpeg(tmp_path / name)
    assert raised.value.__cause__ is not None
    assert decode_jpeg(tmp_path / name, on_error="none") is None


def test_none_stands_for_each_bad_file_and_the_others_keep_their_places(device):
    empty = torch.empty(0, dtype=torch.uint8)
    files = [PNG, photo(8, 1), CUT_OFF, empty, photo(8, 2, progressive=True), photo(8, 3), b""]
    images = decode_jpeg(files, device=device, on_error="none")
    widths = [None if image is None else image.shape[2] for image in images]
    assert widths == [None, 1, None, None, 2, 3, None]


def test_limits_can_be_lowered_and_lifted():
    with pytest.raises(JpegError, match=r"30 x 20 pixels, over the limit of 599 \(max_pixels\)"):
        decode_jpeg(FILE, max_pixels=599)
    with pytest.raises(JpegError, match=r"limit of 9 \(max_scans\)"):
        decode_jpeg(PROGRESSIVE, max_scans=9)
    assert decode_jpeg(PROGRESSIVE, max_pixels=600, max_scans=10).shape == (3, 20, 30)

    huge = FILE.replace(b"\x08\x00\x14\x00\x1e", b"\x08\xf0\x00\xf0\x00")
    with pytest.raises(JpegError, match="max_pixels"):
        jpeg_info(huge)
    for limit in (None, 2**100):
        assert jpeg_info(huge, max_pixels=limit, max_scans=limit).shape == (3, 0xF000, 0xF000)


def test_outcomes_name_the_back_end_that_ran(device):
    with record_outcomes() as outcomes:
        decode_jpeg([FILE, DISORDERLY, PNG], device=device, on_error="none")
        with record_outcomes() as inner:
            decode_jpeg(FILE, device=device, backend="cpu")
    decode_jpeg(FILE)
    assert inner == [Outcome("cpu")]
    assert outcomes == [
        Outcome(device),
        Outcome("cpu", declined=jpeg_info(DISORDERLY, device=device).declined),
        Outcome("cpu", error="it is a PNG file, not a JPEG file"),
        Outcome("cpu"),
    ]


def test_outcomes_of_other_threads_are_not_recorded():
    with record_outcomes() as outcomes:
        in_many_threads(decode_jpeg, [FILE])
    assert outcomes == []


def test_fall_backs_and_bad_files_are_logged(device, caplog):
    with caplog.at_level(logging.INFO, "torchkeel.image"):
        decode_jpeg([FILE, PNG, DISORDERLY], device=device, on_error="none")
    bad, *fall_backs = caplog.messages
    assert bad == "decode_jpeg: file 1 is bad: it is a PNG file, not a JPEG file"
    expected = ["decode_jpeg: file 2 went to the CPU: it is progressive in an irregular way"]
    assert fall_backs == ([] if device == "cpu" else expected)


def test_info_describes_the_header_and_the_image():
    file = with_segment(photo(20, 30, subsampling="4:2:2", progressive=True), 0xE1, exif(6))
    assert jpeg_info(file)._asdict() == {
        "channels": 3,
        "height": 20,
        "width": 30,
        "process": "progressive",
        "arithmetic": False,
        "precision": 8,
        "color_space": "YCbCr",
        "sampling": ((2, 1), (1, 1), (1, 1)),
        "scans": 10,
        "orientation": 6,
        "backend": "cpu",
        "declined": None,
    }
    turned = (file, "GRAY", "cpu", True)
    assert jpeg_info(*turned).shape == decode_jpeg(*turned).shape == (1, 30, 20)


@needs_cuda_build
def test_info_names_a_gpus_back_end_without_a_gpu():
    assert jpeg_info(FILE, device="cuda").backend == "cuda"
    assert jpeg_info(FILE, device="cuda", backend="cpu").backend == "cpu"
    assert jpeg_info(PROGRESSIVE, device="cuda").backend == "cuda"
    declined = jpeg_info(DISORDERLY, device="cuda")
    assert (declined.backend, declined.declined) == ("cpu", "it is progressive in an irregular way")


def test_runs_eagerly_inside_a_compiled_function():
    compiled = torch.compile(lambda file: decode_jpeg(file) // 2, backend="eager")
    for file in (FILE, photo(9, 7)):
        assert torch.equal(compiled(as_tensor(file)), libjpeg(file) // 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "what"), [("cuda", "scratch space"), ("cpu", "pixels")])
def test_image_that_does_not_fit_is_an_out_of_memory_error(backend, what):
    huge = PROGRESSIVE.replace(b"\x08\x00\x14\x00\x1e", b"\x08\xff\x00\xff\x00")  # 12 GB.
    message = f"bytes of {what} on cuda:0"
    with room_for(2**30), pytest.raises(torch.OutOfMemoryError, match=message):
        decode_jpeg([FILE, huge], device="cuda", backend=backend, max_pixels=None)
    assert torch.equal(decode_jpeg(FILE, device="cuda").cpu(), PIXELS)
