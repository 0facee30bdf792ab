"""`scaled_linear` against a float64 product of the dequantised operands."""

import copy
import itertools

import pytest
import torch
from operands import (
    E4M3,
    E5M2,
    OUT_DTYPES,
    PAIRINGS,
    SAME_VALUE_LAYOUTS,
    integer_operands,
    packed,
    pruned,
    random_operands,
    same_bytes,
    without_signs,
)
from operator_rules import captured
from poison import NAN_BYTE
from products import assert_accurate, assert_equals_exact, assert_exact, noting, run

from torchkeel import sparse
from torchkeel.sparse import compress, quantize_rows, scaled_linear
from torchkeel.testing.sparse import Operands, Oracle, dense_layer

pytestmark = pytest.mark.usefixtures("return_gpu_memory")

BF16 = torch.bfloat16

# The GPU picks its tile, its split of the sum and its clusters from the three sizes.
TOKENS = [1, 7, 16, 17, 33, 64, 100, 128, 200, 257, 1000, 2100]
WEIGHTS = {
    "cpu": [(64, 128), (37, 75), (17, 1100)],
    "cuda": [
        *[(64, 128), (37, 75), (264, 416)],
        *[(128, 14336), (203, 8209), (520, 8209)],  # Few tiles and a long sum.
        *[(16384, 256), (9001, 100), (8456, 416)],  # Many tiles and a short one.
        *[(4096, 4096), (4104, 2080), (6007, 3001), (3000, 800)],
    ],
}
FEW = (16, 144, 2048)  # A GPU splits this sum.
MANY = {"cpu": (150, 144, 384), "cuda": (700, 8464, 384)}  # It takes wide tiles for this.
RAGGED = (33, 131, 203)  # PyTorch refuses this on a GPU.


@pytest.fixture(params=[False, True], ids=["accurate", "fast"])
def fast_accum(request):
    return request.param


@pytest.mark.parametrize("tokens", TOKENS)
def test_listed_shapes_are_accurate_and_exact_on_integers(device, tokens, fast_accum):
    for weight in WEIGHTS[device]:
        shape = (tokens, *weight)
        assert_exact(integer_operands(shape, device, bias_dtype=BF16), BF16, fast_accum)
        assert_accurate(random_operands(shape, device, bias_dtype=BF16), BF16, fast_accum)


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [BF16, torch.float32], ids=str)
def test_a_product_that_takes_two_launches_is_exact(out_dtype):
    """On 132 multiprocessors, its last features would make a wave of a few tiles."""
    operands = integer_operands((1000, 12808, 4096), "cuda", bias_dtype=BF16)
    assert_exact(operands, out_dtype, fast_accum=False)


@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_every_pairing_of_formats_is_accurate(device, pairing, fast_accum):
    """In float32, where the output's rounding does not hide the accumulator's."""
    for shape in FEW, MANY[device], RAGGED:
        assert_exact(integer_operands(shape, device, pairing), torch.float32, fast_accum)
        assert_accurate(random_operands(shape, device, pairing), torch.float32, fast_accum)


@pytest.mark.parametrize("bias_dtype", [None, *OUT_DTYPES], ids=str)
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
def test_every_dtype_of_output_and_bias_is_accurate(device, out_dtype, bias_dtype):
    for shape, fast_accum in (FEW, False), (MANY[device], True), (RAGGED, False):
        assert_exact(integer_operands(shape, device, bias_dtype=bias_dtype), out_dtype, fast_accum)
        assert_accurate(
            random_operands(shape, device, bias_dtype=bias_dtype), out_dtype, fast_accum
        )


def test_long_sum_of_positive_terms_is_accurate(device, fast_accum):
    """Truncation errors cannot cancel here, so a short accumulator is at its worst."""
    operands = random_operands((200 if device == "cuda" else 8, 128, 8192), device)
    for out_dtype in OUT_DTYPES:
        assert_accurate(without_signs(operands), out_dtype, fast_accum)


@pytest.mark.parametrize("pairing", [(E4M3, E5M2), (E5M2, E4M3)], ids=str)
def test_every_finite_value_times_every_other_is_exact(device, pairing):
    def finite_values(dtype):
        values = torch.arange(256, device=device).to(torch.uint8).view(dtype)
        column = values.float()[values.float().isfinite()].unsqueeze(1)
        return column.to(dtype), torch.ones(len(column), device=device)

    operands = Operands(*finite_values(pairing[0]), *finite_values(pairing[1]))
    assert_exact(operands, torch.float32, fast_accum=False)


def test_sizes_below_one_group_and_one_tile_are_exact(device):
    for shape in itertools.product([1, 3], [1, 9], [1, 2, 3, 5, 31, 33]):
        assert_exact(integer_operands(shape, device, bias_dtype=BF16), BF16, fast_accum=False)


@pytest.mark.parametrize("shape", [(0, 64, 128), (5, 0, 128), (5, 64, 0), (0, 0, 0)], ids=str)
def test_empty_operands_give_an_empty_output_or_the_bias(device, shape):
    assert_exact(integer_operands(shape, device, bias_dtype=BF16), BF16, fast_accum=False)


def test_all_zero_rows_give_the_bias(device, fast_accum):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(33, 256, generator=generator), torch.randn(80, 256, generator=generator)
    weight, bias = pruned(weight, generator), torch.randn(80, generator=generator).to(device, BF16)
    x[[0, 20]], weight[[5, 79]] = 0, 0
    operands = Operands(*quantize_rows(x.to(device)), *quantize_rows(weight.to(device)), bias)
    output = assert_accurate(operands, BF16, fast_accum)
    assert output[[0, 20]].equal(bias.expand(2, -1))
    assert output[:, [5, 79]].equal(bias[[5, 79]].expand(33, -1))


def test_negative_zeros_count_as_pruned(device):
    operands = integer_operands(RAGGED, device, bias_dtype=BF16)
    weight = operands.weight.float()
    weight = torch.where(weight == 0, -0.0, weight).to(E4M3)
    assert (weight.view(torch.uint8) == 0x80).sum() > weight.numel() // 2
    assert_exact(operands._replace(weight=weight), BF16, fast_accum=False)


@pytest.mark.parametrize("few", [True, False], ids=["few", "many"])
def test_zero_nibble_reads_as_the_first_two_positions(device, few, fast_accum):
    """The instruction leaves that code undefined, and it stands beside every other code here."""
    operands = integer_operands(FEW if few else MANY[device], device, bias_dtype=BF16)
    x, x_scale, values, meta, *rest = packed(operands)
    low, high = meta & 0x0F, meta & 0xF0
    assert (low == 0).any()  # Empty groups.
    assert (low == 0x04).any()  # Groups with values at 0 and 1.
    zeroed = low * (low != 0x04) | high * (high != 0x40)
    for nibbles in meta, zeroed:
        assert_equals_exact(run((x, x_scale, values, nibbles, *rest), BF16, fast_accum), operands)


def test_nan_in_one_token_or_one_weight_row_stays_there(device, fast_accum):
    operands = integer_operands(RAGGED, device, bias_dtype=BF16)
    expected = Oracle(operands).exact.to(BF16)
    x, x_scale, values, *rest = packed(operands)
    x.view(torch.uint8)[4], values.view(torch.uint8)[70, 0] = NAN_BYTE, NAN_BYTE
    expected[4], expected[:, 70] = torch.nan, torch.nan
    output = run((x, x_scale, values, *rest), BF16, fast_accum)
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", SAME_VALUE_LAYOUTS)
def test_any_argument_may_have_any_strides(device, layout):
    arrange = SAME_VALUE_LAYOUTS[layout]
    for shape in MANY[device], RAGGED:
        operands = integer_operands(shape, device, bias_dtype=BF16)
        arguments = packed(operands._replace(weight=arrange(operands.weight)))
        for which in range(len(arguments)):
            changed = [arrange(x) if i == which else x for i, x in enumerate(arguments)]
            with noting(operands, f"argument {which}"):
                assert_equals_exact(run(changed, BF16, fast_accum=False), operands)


def test_input_may_have_any_leading_dimensions(device):
    operands = integer_operands((24, 131, 203), device, bias_dtype=BF16)
    x, x_scale, *rest = packed(operands)
    expected = Oracle(operands).exact.to(BF16)
    for view in (
        lambda rows: rows.unflatten(0, (2, 3, 4)),
        lambda rows: rows.unflatten(0, (4, 6)).transpose(0, 1),
        lambda rows: rows.unflatten(0, (4, 6))[:, -1],
        lambda rows: rows[5:6].expand(7, *rows.shape[1:]),
        lambda rows: rows[3],
        lambda rows: rows.unflatten(0, (4, 6))[:, :0],
    ):
        assert run((view(x), view(x_scale), *rest), BF16, False).equal(view(expected))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(66000, 32776, 64), (66001, 32771, 64), (66000, 64, 32768)], ids=str
)
def test_tensors_may_have_more_than_two_to_the_31_elements(shape):
    """The tokens repeat, so that all of the output can be checked against a few rows."""
    tokens, *weight = shape
    assert tokens * max(weight) > 2**31
    period = 1009
    operands = integer_operands((period, *weight), "cuda", bias_dtype=BF16)
    x, x_scale, *rest = packed(operands)
    rows = torch.arange(tokens, device="cuda") % period
    output = scaled_linear(
        x.view(torch.uint8)[rows].view(E4M3), x_scale[rows], *rest, BF16, fast_accum=True
    )
    expected = Oracle(operands).exact.to(BF16)
    assert all(part.equal(expected[: len(part)]) for part in output.split(period))


@pytest.mark.parametrize("tokens", [1, 33, 128, 1000])
def test_repeats_give_the_same_bits(device, tokens, fast_accum):
    weights, repeats = ([(203, 8209), (4096, 4096)], 200) if device == "cuda" else ([(70, 300)], 3)
    for weight in weights:
        arguments = packed(random_operands((tokens, *weight), device, bias_dtype=BF16))
        first = run(arguments, BF16, fast_accum)
        for _ in range(repeats // 10 + 1):
            # With nothing in between, each kernel starts before the last has finished.
            outputs = [scaled_linear(*arguments, BF16, fast_accum=fast_accum) for _ in range(10)]
            assert same_bytes(torch.stack(outputs), first.expand(10, -1, -1))


class Chain:
    """Layers in which each call reads what the call before it has just written.

    A GPU kernel may start while the one before it runs. It must not read that one's output early,
    nor write to a buffer which that one still reads and the allocator has already handed on.
    """

    def __init__(self, tokens, device, fast_accum):
        widths = [1024, 4096, 2048, 1024] if device == "cuda" else [96, 200, 72, 96]
        self.fast_accum = fast_accum
        self.generator = torch.Generator(device).manual_seed(0)
        self.input = torch.empty(tokens, widths[0], dtype=BF16, device=device)
        self.weights = [self.input.new_empty(n, k) for k, n in itertools.pairwise(widths)]

    def change_values(self):
        self.input.normal_(generator=self.generator)
        for weight in self.weights:
            weight.normal_(std=weight.shape[1] ** -0.5, generator=self.generator)
            weight.copy_(pruned(weight, self.generator))

    def __call__(self):
        x = self.input
        for i, dense in enumerate(self.weights):
            # Each of the three writers comes directly before one of the products.
            if i % 3 == 0:
                weight, weight_scale = quantize_rows(dense)
                x, weight = quantize_rows(x), compress(weight, check=False)
            elif i % 3 == 1:
                weight, weight_scale = quantize_rows(dense)
                weight, x = compress(weight, check=False), quantize_rows(x)
            else:
                x, weight = quantize_rows(x), compress(quantize_rows(dense)[0], check=False)
                weight_scale = quantize_rows(dense)[1]
            x = scaled_linear(*x, *weight, weight_scale, None, BF16, fast_accum=self.fast_accum)
        return x

    def step_by_step(self):
        x = self.input
        for dense in self.weights:
            operands = Operands(*quantize_rows(x), *quantize_rows(dense))
            x = assert_accurate(operands, BF16, self.fast_accum)
        return x


@pytest.mark.parametrize("tokens", [1, 100, 1000])
def test_chain_of_dependent_calls_matches_its_steps(device, tokens, fast_accum):
    chain = Chain(tokens, device, fast_accum)
    for _ in range(5 if device == "cuda" else 1):
        chain.change_values()
        if device == "cuda":
            torch.cuda._sleep(10**7)  # Lets all the launches queue up.
        assert same_bytes(chain(), chain.step_by_step())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100, 1000])
def test_chain_of_dependent_calls_replays_in_a_graph(tokens, fast_accum):
    chain = Chain(tokens, "cuda", fast_accum)
    chain.change_values()
    chain()
    graph, output = captured(chain)
    for _ in range(10):
        chain.change_values()  # Or a read that comes too early would find the last replay's values.
        graph.replay()
        assert same_bytes(output, chain.step_by_step())


def reloaded(layer):
    blank = dense_layer(torch.zeros(layer.out_features, layer.in_features))
    other = sparse.SparseLinear.from_dense(blank).to(layer.values.device)
    other.load_state_dict(layer.state_dict())
    return other


LAYER_USES = {
    "moved": lambda layer: layer,
    "inference_mode": lambda layer: torch.inference_mode()(layer.forward),
    "compile": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "deepcopy": copy.deepcopy,
    "cast": lambda layer: layer.to(BF16),
    "state_dict": reloaded,
}


@pytest.mark.parametrize("use", LAYER_USES)
def test_layer_stays_accurate_however_it_is_handled(device, use):
    generator = torch.Generator().manual_seed(0)
    weight = pruned(torch.randn(131, 203, generator=generator), generator)
    x = torch.randn(33, 203, generator=generator).to(device, BF16)
    layer = LAYER_USES[use](sparse.SparseLinear.from_dense(dense_layer(weight)).to(device))
    operands = Operands(*quantize_rows(x), *quantize_rows(weight.to(device)))
    Oracle(operands).check(layer(x), fast_accum=False)
