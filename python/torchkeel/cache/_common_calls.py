"""The calls that `torchkeel cache fill` makes when it has no command. Run in a new process."""

import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from torchkeel import attention, image, rnn, sparse
from torchkeel.cache._sample_jpeg import sample_jpeg
from torchkeel.env._host import cores

Call = Callable[[str], None]  # Takes the device.

_HALVES = torch.bfloat16, torch.float16
# Sizes choose among the tilings of the sparse and the recurrent kernels.
_TOKENS = 1, 64, 128, 256, 384, 512, 1024, 2048, 8192
_FEATURES = 1024, 4096
_BATCH_AND_HIDDEN = (32, 128), (256, 256), (1024, 512)
_MOST_THREADS = 8  # NVRTC takes some hundreds of megabytes on each.


def calls_of(family: str) -> Iterator[Call]:
    if family == "attention":
        for dtype, head_dim in itertools.product(_HALVES, (64, 128)):
            for mask in "none", "function", "blocks":
                yield partial(_attend, dtype, head_dim, mask)
            yield partial(_generate, dtype, head_dim)
    elif family == "image":
        for dtype in torch.uint8, torch.float32, *_HALVES:
            yield partial(_decode, dtype)
    elif family == "rnn":
        cells, dtypes = (rnn.LSTM, rnn.GRU), (torch.float32, torch.bfloat16)
        for sizes, cell, dtype in itertools.product(_BATCH_AND_HIDDEN, cells, dtypes):
            yield partial(_recur, cell, dtype, *sizes)
        yield _estimate_advantages
    else:
        for features, dtype, bias in itertools.product(_FEATURES, _HALVES, (False, True)):
            yield partial(_multiply, features, dtype, bias)


def _attend(dtype: torch.dtype, head_dim: int, mask: str, device: str) -> None:
    length, causal = 256, attention.mods.causal()
    x = torch.zeros(1, 2, length, head_dim, dtype=dtype, device=device, requires_grad=True)
    if mask == "blocks":
        blocks = attention.create_block_mask(causal, None, None, length, length, device)
        blocks = attention.BlockMask.from_torch(blocks)  # Reading lists takes one more kernel.
        output = attention.flex_attention(x, x, x, block_mask=blocks)
    else:
        output = attention.flex_attention(x, x, x, mask_mod=causal if mask == "function" else None)
    output.backward(torch.zeros_like(output))


def _generate(dtype: torch.dtype, head_dim: int, device: str) -> None:
    keys = torch.zeros(1, 2, 2048, head_dim, dtype=dtype, device=device)
    lengths = torch.tensor([2048], device=device)
    for heads in 2, 8, 16:
        attention.decode(keys.new_zeros(1, heads, 1, head_dim), keys, keys, lengths)


def _decode(dtype: torch.dtype, device: str) -> None:
    image.decode_resized([sample_jpeg()], 32, dtype=dtype, device=device)


def _recur(
    cell: type[rnn.LSTM | rnn.GRU], dtype: torch.dtype, batch: int, hidden: int, device: str
) -> None:
    layer = cell(hidden, hidden, device=device, dtype=dtype)
    x = torch.zeros(4, batch, hidden, dtype=dtype, device=device, requires_grad=True)
    layer(x)[0].sum().backward()
    with torch.no_grad():
        layer(x[:1])


def _estimate_advantages(device: str) -> None:
    x = torch.zeros(4, 16, 1, device=device)
    rnn.gae(0.99, 0.95, x, x, x, x.bool())
    rnn.vtrace(0.99, x, x, x, x, x, x.bool())


@torch.no_grad()
def _multiply(features: int, dtype: torch.dtype, bias: bool, device: str) -> None:
    dense = torch.nn.Linear(features, features, bias=bias, device=device, dtype=dtype)
    layer = sparse.SparseLinear.from_dense(dense)
    for tokens in _TOKENS:
        layer(torch.zeros(tokens, features, dtype=dtype, device=device))


def _main(families: list[str]) -> None:
    with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
        running = [pool.submit(call, "cuda") for family in families for call in calls_of(family)]
    for call in running:
        call.result()
    torch.cuda.synchronize()


if __name__ == "__main__":
    _main(sys.argv[1:])
