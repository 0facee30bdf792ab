"""A sequential Huffman encoder, for the layouts and tables that Pillow cannot write."""

import functools
import heapq
import io
import struct
from typing import NamedTuple

import numpy as np
from PIL import Image

# Where each coefficient of a block, in the order of the file, lies in its rows.
ZIGZAG = np.array(
    sorted(range(64), key=lambda i: (d := i // 8 + i % 8, i // 8 if d % 2 else i % 8))
)
DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) / 2
DCT[0] /= np.sqrt(2)
END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0
TABLE_KINDS = ("standard", "optimised", "long", "even")


class Layout(NamedTuple):
    sampling: tuple = ((1, 1),) * 3  # Each component's horizontal and vertical factors.
    scans: tuple | None = None  # Each scan's components. By default, one scan of all.
    restart_interval: int = 0
    # "long" gives the commonest symbols 16 bits. "even" gives every symbol 8 bits, so that a
    # decoder that starts in the wrong place is slow to fall into step.
    tables: str = "standard"
    is_rgb: bool = False


def encode(planes, layout, quality=90):
    """`planes` is [components, height, width], already in the file's colour space."""
    _, height, width = planes.shape
    tables = _quantization(quality)
    quantization = [tables[min(index, 1)] for index in range(len(layout.sampling))]
    coefficients = []
    for index, (rows, columns) in enumerate(block_grids(width, height, layout)):
        step_x, step_y = np.max(layout.sampling, axis=0) / layout.sampling[index]
        y = np.minimum(np.arange(rows * 8) * step_y, height - 1).astype(int)
        x = np.minimum(np.arange(columns * 8) * step_x, width - 1).astype(int)
        blocks = (planes[index][y][:, x] - 128.0).reshape(rows, 8, columns, 8).swapaxes(1, 2)
        spectrum = (DCT @ blocks @ DCT.T).reshape(rows, columns, 64)[..., ZIGZAG]
        coefficients.append(np.rint(spectrum / quantization[index]).astype(int))
    return write(width, height, coefficients, quantization, layout)


def block_grids(width, height, layout):
    """Each component's rows and columns of blocks, in whole MCUs."""
    across, down = np.max(layout.sampling, axis=0) * 8
    return [(-(-height // down) * v, -(-width // across) * h) for h, v in layout.sampling]


def write(width, height, coefficients, quantization, layout):
    """Coefficients are [rows, columns, 64] and tables [64], in zigzag order, for each component."""
    parts = [b"\xff\xd8"]
    if layout.is_rgb:
        parts.append(segment(0xEE, b"Adobe\0\x64" + bytes(5)))
    is_wide = np.max(quantization) > 255
    for index, table in enumerate(quantization):
        values = np.asarray(table).astype(">u2" if is_wide else "u1").tobytes()
        parts.append(segment(0xDB, bytes([int(is_wide) << 4 | index]) + values))
    frame = struct.pack(">BHHB", 8, height, width, len(layout.sampling))
    frame += b"".join(bytes([i + 1, h << 4 | v, i]) for i, (h, v) in enumerate(layout.sampling))
    parts.append(segment(0xC1 if is_wide else 0xC0, frame))
    if layout.restart_interval:
        parts.append(segment(0xDD, struct.pack(">H", layout.restart_interval)))
    for members in layout.scans or [range(len(layout.sampling))]:
        parts += _scan(width, height, coefficients, layout, list(members))
    return b"".join([*parts, b"\xff\xd9"])


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def segments(file):
    """The marker, start and end of each segment, up to the first scan's header."""
    start, marker = 2, None
    while marker != 0xDA:
        marker, length = struct.unpack_from(">xBH", file, start)
        yield marker, start, start + 2 + length
        start += 2 + length


def _scan(width, height, coefficients, layout, members):
    """A scan with its own Huffman tables: one pair for the first component, one for the rest."""
    blocks, owners = _mcus(width, height, coefficients, layout, members)
    intervals = np.arange(len(blocks)) // (layout.restart_interval or len(blocks))
    for member in members:
        own = blocks[:, owners == member, 0]
        starts = np.diff(np.repeat(intervals, own.shape[1]), prepend=-1) != 0
        differences = np.where(starts, own.ravel(), np.diff(own.ravel(), prepend=0))
        blocks[:, owners == member, 0] = differences.reshape(own.shape)

    block, is_ac, symbols, values = _tokens(blocks.reshape(-1, 64))
    mcu, place = np.divmod(block, len(owners))
    table_ids = is_ac << 4 | np.minimum(owners[place], 1)
    codes, lengths, parts = np.zeros_like(symbols), np.zeros_like(symbols), []
    for table_id in np.unique(table_ids).tolist():
        uses = table_ids == table_id
        counts, ordered = _huffman_table(layout.tables, table_id, np.bincount(symbols[uses]))
        parts.append(segment(0xC4, bytes([table_id, *counts, *ordered])))
        codes[uses], lengths[uses] = _codes(counts, ordered)[:, symbols[uses]]

    header = b"".join(bytes([member + 1, 0x11 * min(member, 1)]) for member in members)
    parts.append(segment(0xDA, bytes([len(members)]) + header + b"\x00\x3f\x00"))
    sizes = symbols & 15
    bits = codes << sizes | (values - (values < 0)) & ((1 << sizes) - 1)
    for index, data in enumerate(_pack(bits, lengths + sizes, intervals[mcu])):
        restart = bytes([0xFF, 0xD0 + (index - 1) % 8]) if index else b""
        parts.append(restart + data.replace(b"\xff", b"\xff\x00"))
    return parts


def _mcus(width, height, coefficients, layout, members):
    """The scan's blocks as [MCUs, blocks, 64], and the component of each block of an MCU."""
    if len(members) == 1:
        across, down = np.max(layout.sampling, axis=0) * 8
        h, v = layout.sampling[members[0]]
        used = coefficients[members[0]][: -(-height * v // down), : -(-width * h // across)]
        return used.reshape(-1, 1, 64).copy(), np.array(members)
    groups, owners = [], []
    for member in members:
        h, v = layout.sampling[member]
        rows, columns, _ = coefficients[member].shape
        grouped = coefficients[member].reshape(rows // v, v, columns // h, h, 64).swapaxes(1, 2)
        groups.append(grouped.reshape(-1, v * h, 64))
        owners += [member] * (v * h)
    return np.concatenate(groups, axis=1), np.array(owners)


def _tokens(blocks):
    """The block, the class, the symbol and the value of each code word, in order."""
    is_coded = blocks != 0
    is_coded[:, 0] = True
    block, place = np.nonzero(is_coded)
    values = blocks[block, place]
    runs = np.where(place == 0, 0, np.diff(place, prepend=0) - 1)
    ends = np.nonzero(~is_coded[:, 63])[0]
    skips = np.repeat(np.arange(len(runs)), runs // 16)
    # Each kind with a key that sorts it within its block.
    keys = np.concatenate([place * 2, place[skips] * 2 - 1, np.full(len(ends), 127)])
    block = np.concatenate([block, block[skips], ends])
    symbols = np.concatenate(
        [
            runs % 16 << 4 | np.frexp(values)[1],
            np.full(len(skips), SIXTEEN_ZEROS),
            np.full(len(ends), END_OF_BLOCK),
        ]
    )
    values = np.pad(values, (0, len(skips) + len(ends)))
    order = np.argsort(block * 128 + keys, kind="stable")
    return block[order], (keys[order] > 0).astype(int), symbols[order], values[order]


def _pack(bits, lengths, intervals):
    """The bytes of each restart interval, filled up with ones."""
    totals = np.bincount(intervals, weights=lengths).astype(int)
    ends = np.cumsum(np.bincount(intervals))
    bits, lengths = np.insert(bits, ends, 0xFF), np.insert(lengths, ends, -totals % 8)
    words = np.unpackbits(bits.astype(">u4").view(np.uint8)).reshape(-1, 32)
    data = np.packbits(words[np.arange(32) >= 32 - lengths[:, None]]).tobytes()
    sizes = -(-totals // 8)
    return [data[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _huffman_table(kind, table_id, frequencies):
    """How many codes have each length from 1 to 16, and the symbols in the order of their codes."""
    if kind == "standard":
        return _standard_tables()[table_id]
    rarest_first = sorted(np.nonzero(frequencies)[0].tolist(), key=lambda s: frequencies[s])
    if kind == "optimised":
        lengths = _optimal_lengths({symbol: int(frequencies[symbol]) for symbol in rarest_first})
    elif kind == "even":
        lengths = dict.fromkeys(rarest_first, 8)
    else:
        last = len(rarest_first) - 1
        lengths = {s: 16 if i == last else min(i + 2, 16) for i, s in enumerate(rarest_first)}
    counts = np.bincount(list(lengths.values()), minlength=17)[1:].tolist()
    return counts, sorted(lengths, key=lengths.get)


def _optimal_lengths(frequencies):
    # A symbol that never occurs takes the code of all ones, which the standard reserves.
    heap = sorted([(0, [-1]), *((count, [symbol]) for symbol, count in frequencies.items())])
    lengths = dict.fromkeys([-1, *frequencies], 0)
    while len(heap) > 1:
        (first, left), (second, right) = heapq.heappop(heap), heapq.heappop(heap)
        for symbol in left + right:
            lengths[symbol] += 1
        heapq.heappush(heap, (first + second, left + right))
    if lengths.pop(-1) > 16:
        return _optimal_lengths({symbol: count // 2 + 1 for symbol, count in frequencies.items()})
    return lengths


def _codes(counts, ordered):
    """Each symbol's code and its length, as [2, 256]."""
    lengths = np.repeat(np.arange(1, 17), counts)
    shares = 1 << 16 - lengths
    table = np.zeros((2, 256), dtype=int)
    table[:, ordered] = (np.cumsum(shares) - shares) >> 16 - lengths, lengths
    return table


def _pillows_segments(wanted, **options):
    stream = io.BytesIO()
    Image.new("RGB", (1, 1)).save(stream, "JPEG", **options)
    file = stream.getvalue()
    return [file[start + 4 : end] for marker, start, end in segments(file) if marker == wanted]


@functools.cache
def _standard_tables():
    return {body[0]: (list(body[1:17]), list(body[17:])) for body in _pillows_segments(0xC4)}


@functools.cache
def _quantization(quality):
    return [np.array(list(body[1:])) for body in _pillows_segments(0xDB, quality=quality)]
