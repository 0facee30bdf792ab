"""compress and decompress, against a plain encoder and decoder of the documented layout."""

import itertools

import pytest
import torch
from operands import E4M3, FLOAT8, LAYOUTS, pruned, same_bytes
from poison import poisoned

from torchkeel.sparse import compress, decompress, scaled_linear

NEGATIVE_ZERO = 0x80


def round_up(count, step):
    return -(-count // step) * step


def nibble_place(rows, row, column):
    """The byte of the flattened meta, and the shift within it."""
    offset = column // 128 * round_up(rows, 64) * 16 + row * 16 + column % 128 // 8
    return offset, column % 8 // 4 * 4


def encode(weight):
    rows, columns = weight.shape
    values = [[0] * (round_up(columns, 32) // 2) for _ in range(rows)]
    meta_shape = round_up(rows, 64), round_up(columns, 128) // 8
    meta = [0] * (meta_shape[0] * meta_shape[1])
    for row, codes in enumerate(weight.view(torch.uint8).tolist()):
        for column in range(0, columns, 4):
            group = {p: code for p, code in enumerate(codes[column : column + 4]) if code & 0x7F}
            positions = list(group)[:2]
            if len(positions) == 1:
                positions = [0, 3] if positions == [3] else [positions[0], 3]
            if positions:
                values[row][column // 2 : column // 2 + 2] = [group.get(p, 0) for p in positions]
                offset, shift = nibble_place(rows, row, column)
                meta[offset] |= (positions[0] | positions[1] << 2) << shift
    values = torch.tensor(values, dtype=torch.uint8).view(rows, round_up(columns, 32) // 2)
    return values.view(weight.dtype), torch.tensor(meta, dtype=torch.uint8).view(meta_shape)


def decode(values, meta, columns):
    rows, flat = len(values), meta.flatten().tolist()
    weight = [[0] * round_up(columns, 32) for _ in range(rows)]
    for row, kept in enumerate(values.view(torch.uint8).tolist()):
        for column in range(0, columns, 4):
            offset, shift = nibble_place(rows, row, column)
            nibble = flat[offset] >> shift & 15
            first, second = (nibble & 3, nibble >> 2) if nibble else (0, 1)
            weight[row][column + first] = kept[column // 2]
            weight[row][column + second] = kept[column // 2 + 1]
    weight = torch.tensor(weight, dtype=torch.uint8).view(rows, round_up(columns, 32))
    return weight[:, :columns].view(values.dtype)


def random_weight(rows, columns, device, dtype=E4M3):
    """Any codes, NaN included. Groups hold up to two, among zeros of both signs."""
    generator = torch.Generator().manual_seed(rows + columns)
    codes, coins = torch.randint(256, (2, rows, columns), generator=generator, dtype=torch.uint8)
    kept = pruned(coins > 90, generator)
    return torch.where(kept, codes, codes & NEGATIVE_ZERO).view(dtype).to(device)


def check_both_ways(weight, **options):
    values, meta = compress(weight, **options)
    expected_values, expected_meta = encode(weight)
    assert same_bytes(values, expected_values)
    assert same_bytes(meta, expected_meta)
    columns = weight.size(1)
    assert same_bytes(decompress(values, meta, columns), decode(values, meta, columns))
    return values, meta


def test_the_documented_example_gives_its_bytes(device):
    weight = torch.tensor([[0, 1, 0, 2, 3, 0, 0, 0, 0, 0, 0, 4, 0, -0.0, 0, 0]]).to(E4M3)
    values, meta = compress(weight.to(device))
    assert values.float().tolist() == [[1, 2, 3, 0, 0, 4] + [0] * 10]
    assert meta.flatten().tolist() == [0xCD, 0x0C] + [0] * (64 * 16 - 2)


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("zero", [0, NEGATIVE_ZERO])
def test_every_pattern_in_both_nibbles_round_trips(device, dtype, zero):
    groups = itertools.product(*[(zero, code) for code in (0x01, 0xB8, 0x7F, 0x81)])
    groups = [group for group in groups if group.count(zero) >= 2]
    assert len(groups) == 11
    codes = torch.tensor([a + b for a in groups for b in groups], dtype=torch.uint8)
    values, meta = check_both_ways(codes.view(dtype).to(device))
    assert same_bytes(decompress(values, meta, 8), (codes * (codes != zero)).view(dtype))


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(1, 1), (3, 2), (2, 7), (5, 31), (7, 33), (63, 48), (64, 128), (65, 129), (131, 400)],
)
def test_any_shape_is_padded_with_zeros(device, rows, columns):
    weight = random_weight(rows, columns, device)
    values, meta = check_both_ways(weight)
    outputs = [poisoned(tensor, *tensor.shape) for tensor in (values, meta)]
    torch.ops.torchkeel._compress_into(weight, *outputs, None)
    assert same_bytes(outputs[0], values)
    assert same_bytes(outputs[1], meta)
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 32))
    torch.testing.assert_close(
        decompress(values, meta).float(), padded, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (0, 40), (3, 0)])
def test_empty_weight_round_trips(device, rows, columns):
    check_both_ways(random_weight(rows, columns, device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("columns", [144, 139])
def test_takes_any_strides_and_storage_offset(device, layout, columns):
    values, meta = check_both_ways(LAYOUTS[layout](random_weight(9, columns, device)))
    values, meta = LAYOUTS[layout](values), LAYOUTS[layout](meta)
    assert same_bytes(decompress(values, meta, columns), decode(values, meta, columns))


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_zero_nibble_reads_as_positions_zero_and_one(device, tokens):
    values = torch.arange(1.0, 17, device=device)[None].to(E4M3)
    meta = torch.zeros(64, 16, dtype=torch.uint8, device=device)
    meta[0, 1:3] = torch.tensor([0xE0, 0x09])
    weight = decode(values, meta, 32).to(device)
    assert weight[0, :12].float().tolist() == [1, 2, 0, 0, 3, 4, 0, 0, 5, 6, 0, 0]
    assert same_bytes(decompress(values, meta), weight)

    input, ones = torch.eye(tokens, 32, device=device), torch.ones(tokens, device=device)
    output = scaled_linear(input.to(E4M3), ones, values, meta, ones[:1], None, torch.float32)
    assert torch.equal(output, weight.float().T[:tokens])


def test_without_the_check_a_crowded_group_keeps_its_first_two_values(device):
    weight = torch.tensor(list(itertools.product([0, 1], [0, 2], [0, 3], [0, 4.0])), device=device)
    values, meta = check_both_ways(weight.to(E4M3), check=False)
    assert decompress(values, meta, 4)[-1].float().tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("group", [[1, 2, 3, 0], [1, 2, 0, 3], [1, 0, 2, 3], [0, 1, 2, 3], [1] * 4])
def test_every_crowded_pattern_is_refused(device, group):
    with pytest.raises(ValueError, match="compress: weight must be 2:4 sparse") as error:
        compress(torch.tensor([[0.0] * 4 + group], device=device).to(E4M3))
    assert str(error.value).endswith(f"got {[float(x) for x in group]} at row 0, column 4")


@pytest.mark.parametrize(
    "faults",
    [
        [(0, 0)],
        [(199, 300)],  # The last group, which has only three columns.
        [(70, 132), (70, 136), (70, 260)],
        [(63, 296), (64, 0), (190, 4)],
    ],
)
def test_the_error_names_the_first_group_at_fault(device, faults):
    codes = random_weight(200, 303, device).view(torch.uint8)
    for row, column in faults:
        codes[row, column : column + 3] = 1
    with pytest.raises(ValueError, match="at row {}, column {}$".format(*faults[0])):
        compress(codes.view(E4M3))
