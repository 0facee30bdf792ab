"""TMA makes accesses of its own for rows outside a box, which no sanitizer sees. None may stray."""

import contextlib
import ctypes
import types

import pytest
import torch
from packed_reference import CAUSAL, Packed, Paged

from torchkeel.testing.attention.oracle import Inputs

pytestmark = pytest.mark.gpu

GRANULE = 2 << 20
PINNED = ON_DEVICE = 1
READ_WRITE = 3


@contextlib.contextmanager
def lone_granule():
    """The bytes of one granule of device memory, with nothing mapped on either side."""
    cuda = ctypes.CDLL("libcuda.so.1")
    wide, size = ctypes.c_uint64, ctypes.c_uint64(GRANULE)
    device = torch.cuda.current_device()
    start, handle = wide(), wide()
    properties = (ctypes.c_int * 8)(PINNED, 0, ON_DEVICE, device)
    access = (ctypes.c_int * 3)(ON_DEVICE, device, READ_WRITE)
    assert (
        cuda.cuMemAddressReserve(ctypes.byref(start), wide(3 * GRANULE), size, wide(), wide()) == 0
    )
    address = wide(start.value + GRANULE)
    assert cuda.cuMemCreate(ctypes.byref(handle), size, properties, wide()) == 0
    assert cuda.cuMemMap(address, size, wide(), handle, wide()) == 0
    assert cuda.cuMemSetAccess(address, size, access, wide(1)) == 0
    interface = {
        "shape": (GRANULE,),
        "typestr": "|u1",
        "data": (address.value, False),
        "version": 2,
    }
    yield torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    torch.cuda.synchronize()
    assert cuda.cuMemUnmap(address, size) == 0
    assert cuda.cuMemRelease(handle) == 0
    assert cuda.cuMemAddressFree(start, wide(3 * GRANULE)) == 0


@pytest.fixture(params=["first", "last"])
def at_the_edge(request):
    """Copies a tensor to the first or the last bytes of a lone granule."""
    with contextlib.ExitStack() as granules:

        def place(tensor):
            granule = granules.enter_context(lone_granule())
            first = 0 if request.param == "first" else GRANULE - tensor.nbytes
            memory = granule[first : first + tensor.nbytes]
            return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)

        yield place


@pytest.mark.parametrize("lengths", [[3], [5, 1, 70], [200, 0, 131]], ids=str)
def test_packed_sequences_stay_inside_their_tensors(at_the_edge, lengths):
    packed = Packed("cuda", lengths)
    tensors = Inputs(*map(at_the_edge, packed.tensors()))
    results = packed.differentiate(tensors, window_size=CAUSAL)
    packed.check(packed.unpack(*results), window_size=CAUSAL)


@pytest.mark.parametrize("page_size", [7, 16, 256])
def test_pages_stay_inside_their_pool(at_the_edge, page_size):
    for queries, keys in ([20], [21]), ([70, 1], [131, 200]):
        paged = Paged(Packed("cuda", queries, keys), page_size)
        paged.query, paged.key, paged.value = map(
            at_the_edge, (paged.query, paged.key, paged.value)
        )
        paged.assert_accurate(window_size=CAUSAL)
