"""One step of generation, as a share of the memory's bandwidth."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchkeel.attention import decode
from torchkeel.bench.attention.oracle import Inputs, Oracle, Results
from torchkeel.bench.attention.suites import Settings
from torchkeel.bench.bandwidth import Job, beside_a_copy
from torchkeel.bench.report import Json
from torchkeel.bench.tolerance import Mismatch, require_finite

BATCH_FACTOR = 8  # A GPU's reference batch becomes 32, and its cache is far larger than L2.
HEADS_IN_GROUP = 4
PAGE_SIZE = 16


def bandwidth(settings: Settings) -> Json:
    """The bytes of keys and values read in a second, beside those that a copy reads and writes."""
    query, key, value = inputs = _random_step(settings)
    lengths = torch.full((len(query),), key.size(2), dtype=torch.int32, device=settings.device)
    key_pages, value_pages, page_table = _shuffled_pages(key, value)
    steps: dict[str, Callable[[], Tensor]] = {
        "contiguous": functools.partial(decode, query, key, value, lengths),
        "paged": functools.partial(
            decode, query, key_pages, value_pages, lengths, page_table=page_table
        ),
    }
    errors = {name: _check(name, step(), inputs) for name, step in steps.items()}

    copy, moved = torch.empty_like(key), 2 * key.nbytes
    copies = {
        "copy": Job([lambda: copy.copy_(key)], moved),
        "negate": Job([lambda: torch.neg(key, out=copy)], moved),
    }
    jobs = {name: Job([step], moved) for name, step in steps.items()}
    rates = beside_a_copy(jobs, copies, settings.device, settings.repeats)
    rated = _rated_bandwidth(settings.device)
    return {
        "batch": len(query),
        "heads": query.size(1),
        "key_heads": key.size(1),
        "keys": key.size(2),
        "copy_bytes_per_second": rates["copy"]["bytes_per_second"],
        "rated_bytes_per_second": rated,
        "caches": {
            name: {
                **rates[name],
                "share_of_rated": rated and rates[name]["bytes_per_second"] / rated,
                "share_of_tolerance": errors[name],
            }
            for name in steps
        },
    }


def _random_step(settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator(settings.device).manual_seed(0)

    def random(heads: int, length: int) -> Tensor:
        shape = (BATCH_FACTOR * settings.batch, heads, length, settings.head_dim)
        return torch.randn(shape, generator=generator, dtype=settings.dtype, device=settings.device)

    key_heads = -(-settings.heads // HEADS_IN_GROUP)
    keys = -(-settings.length // PAGE_SIZE) * PAGE_SIZE
    return random(key_heads * HEADS_IN_GROUP, 1), random(key_heads, keys), random(key_heads, keys)


def _shuffled_pages(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same cache as two pools of pages in a random order, and their table."""
    count = key.size(0) * key.size(2) // PAGE_SIZE
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(key.device)

    def pool(cache: Tensor) -> Tensor:
        pages = cache.view(*cache.shape[:2], -1, PAGE_SIZE, cache.size(3))
        return pages.transpose(1, 2).flatten(0, 1)[order]

    return pool(key), pool(value), order.argsort().view(key.size(0), -1).int()


def _check(name: str, output: Tensor, inputs: tuple[Tensor, ...]) -> float:
    """The first sequence and the last must be within the tolerance, and all must be finite."""
    require_finite(f"{name}: the output", output)
    query, key, value, output = (tensor[[0, -1]] for tensor in (*inputs, output))
    try:
        return Oracle(Inputs(query, key, value, torch.ones_like(query))).check(Results(output))
    except Mismatch as mismatch:
        raise Mismatch(f"{name}: {mismatch}") from None


def _rated_bandwidth(device: str) -> float | None:
    if device != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    transfers_per_second = 2 * 1e3 * gpu.memory_clock_rate  # Both edges of a clock given in kHz.
    return float(transfers_per_second * gpu.memory_bus_width / 8)
