"""`PagedCache` with the rest of PyTorch. test_decode.py checks its contents against the oracle."""

import copy

import pytest
import torch
from copies import through_pickle
from operator_rules import compiled_once, torch_must_not_synchronise
from reference import default_dtype

from torchkeel.attention import PagedCache, decode

SIZES = {"batch": 2, "max_length": 20, "pages": 6, "key_heads": 2, "head_dim": 64, "page_size": 4}


def reserved_cache(device):
    cache = PagedCache(**SIZES, dtype=default_dtype(device), device=device)
    for sequence in range(2):
        cache.reserve(sequence, 8)
    return cache


def random_steps(device, count):
    """For each step: a query, a key and a value."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 3, 2, 2, 1, 64, generator=generator).to(device, default_dtype(device))


def step(cache, query, key, value):
    cache.append(key, value)
    return decode(query, cache.key, cache.value, cache.lengths, page_table=cache.page_table)


def test_one_compiled_graph_appends_and_decodes(device):
    compiled = compiled_once(step, "aot_eager", dynamic=None)
    caches = reserved_cache(device), reserved_cache(device)
    for tensors in random_steps(device, 6):
        assert torch.equal(compiled(caches[0], *tensors), step(caches[1], *tensors))
    assert caches[0].lengths.tolist() == [6, 6]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle], ids=["copy", "pickle"])
def test_a_copy_goes_on_as_the_original_does(device, duplicate):
    cache, (first, second) = reserved_cache(device), random_steps(device, 2)
    step(cache, *first)
    other = duplicate(cache)
    assert torch.equal(step(other, *second), step(cache, *second))


def test_reserving_more_leaves_an_evicted_page_evicted(device):
    cache = reserved_cache(device)
    cache.page_table[0, 0] = -1
    with torch.device("meta"):  # Nor does the default device matter.
        cache.reserve(0, 12)
    assert cache.page_table[0].tolist() == [-1, 1, 4, -1, -1]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_in_a_step_synchronises():
    cache, (tensors,) = reserved_cache("cuda"), random_steps("cuda", 1)
    with torch_must_not_synchronise():
        cache.release(0)
        cache.reserve(0, 12)
        output = step(cache, *tensors)
    assert torch.equal(output, tensors[2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"batch": 2.0}, TypeError, r"batch must be an int, got 2\.0"),
        ({"max_length": None}, TypeError, "max_length must be an int, got None"),
        ({"key_heads": 0}, ValueError, "key_heads must be positive, got 0"),
        ({"head_dim": -1}, ValueError, "head_dim must be positive, got -1"),
        ({"value_dim": 0}, ValueError, "value_dim must be positive, got 0"),
        ({"dtype": torch.int32}, ValueError, "dtype must be float32, .* or float8_e5m2, got"),
    ],
)
def test_a_wrong_size_or_dtype_is_named(change, error, message):
    with pytest.raises(error, match=f"PagedCache: {message}"):
        PagedCache(**SIZES | change)


TOKEN = torch.ones(2, 2, 1, 64)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("reserve", (0, 9.5), TypeError, r"length must be an int, got 9\.5"),
        ("release", (0.5,), TypeError, r"sequence must be an int, got 0\.5"),
        ("append", ([1.0], TOKEN), TypeError, "key must be a tensor, got list"),
        ("append", (TOKEN, TOKEN.to("meta")), ValueError, "value must be on cpu, got meta"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(method, arguments, error, message):
    cache = reserved_cache("cpu")
    with pytest.raises(error, match=f"PagedCache: {message}"):
        getattr(cache, method)(*arguments)
    assert (cache.free_pages, cache.lengths.tolist(), cache.key.any()) == (2, [0, 0], False)


def test_a_size_may_be_an_element_of_a_tensor():
    longest = torch.tensor([5, 40]).max()
    cache = PagedCache(batch=2, max_length=longest, pages=6, key_heads=1, head_dim=8)
    assert cache.page_table.shape == (2, 3)
