"""A mistake in a call of a sparse function gets an error that names it."""

import pytest
import torch
from layouts import transposed
from operands import E4M3, E5M2, small_case

import torchkeel
from torchkeel import _native
from torchkeel.sparse import compress, decompress, quantize_rows, scaled_linear

# The argument of scaled_linear, what happens to it, and the message.
WRONG_OPERANDS = [
    (
        "input",
        lambda x: x.float(),
        "input must have dtype float8_e4m3fn or float8_e5m2, got float32",
    ),
    ("input", lambda x: x[0, 0], r"input must have at least 1 dimension, got shape \[\]"),
    ("input", lambda x: x[:, :128], r"values must have 64 columns for 128 input .* \[72, 80\]"),
    ("input_scale", lambda x: x[:4], r"input_scale must have shape \[5\], got \[4\]"),
    (
        "input_scale",
        lambda x: x[None],
        r"input_scale must have shape \[5\] or \[5, 1\], got \[1, 5",
    ),
    ("input_scale", lambda x: x[0], r"input_scale must have shape .* got \[\]"),
    ("input_scale", lambda x: x.double(), "input_scale must have dtype float32, got float64"),
    (
        "values",
        lambda x: x.view(torch.uint8),
        "values must have dtype float8_e4m3fn or .* got uint8",
    ),
    ("values", lambda x: x[0], r"values must have 2 dimensions, got shape \[80\]"),
    ("meta", lambda x: x[:72], r"meta must have shape \[128, 32\], got \[72, 32\]"),
    ("meta", lambda x: x.flatten(), r"meta must have shape \[128, 32\], got \[4096\]"),
    ("meta", lambda x: x.short(), "meta must have dtype uint8, got int16"),
    ("weight_scale", lambda x: x[:1], r"weight_scale must have shape \[72\], got \[1\]"),
    ("weight_scale", lambda x: x[None], r"weight_scale must have shape \[72\] or \[72, 1\], got"),
    ("weight_scale", lambda x: x.half(), "weight_scale must have dtype float32, got float16"),
    ("bias", lambda x: x[None], r"bias must have shape \[72\], got \[1, 72\]"),
    (
        "bias",
        lambda x: x.double(),
        "bias must have dtype float32, bfloat16 or float16, got float64",
    ),
]


@pytest.fixture(scope="module")
def operands(device):
    return small_case(device)[0]


@pytest.mark.parametrize(("name", "change", "message"), WRONG_OPERANDS)
def test_a_wrong_operand_is_named(operands, name, change, message):
    with pytest.raises(ValueError, match=f"^scaled_linear: {message}"):
        scaled_linear(*operands._replace(**{name: change(getattr(operands, name))}))


WRONG_CALLS = [
    (lambda o: quantize_rows(o.bias[0]), r"quantize_rows: x must have at least 1 dimension"),
    (lambda o: quantize_rows(o.input), "quantize_rows: .* bfloat16 or float16, got float8_e4m3fn"),
    (lambda o: quantize_rows(o.bias.double()), "quantize_rows: .* or float16, got float64"),
    (lambda o: quantize_rows(o.bias, torch.int8), "quantize_rows: dtype must be .* got torch.int8"),
    (lambda o: compress(o.input.float()), "compress: weight must have dtype float8.* got float32"),
    (lambda o: compress(o.input[None]), r"compress: weight must have 2 dim.* \[1, 5, 160\]"),
    (
        lambda o: decompress(o.values, o.meta, 128),
        "decompress: in_features.* 80 columns .* got 128",
    ),
    (lambda o: decompress(o.values, o.meta, 161), "decompress: in_features.* got 161"),
    (lambda o: decompress(o.values[:, :0], o.meta, -1), "decompress: in_features.* got -1"),
    (lambda o: decompress(o.values[:, :70], o.meta), "decompress: values must have 80 columns"),
    (lambda o: decompress(o.values[:64], o.meta), r"decompress: meta must have shape \[64, 32\]"),
    (lambda o: decompress(o.meta, o.values), "decompress: values must have dtype .* got uint8"),
    (lambda o: scaled_linear(*o, E4M3), "scaled_linear: out_dtype must .* got torch.float8_e4m3fn"),
    (
        lambda o: scaled_linear(o.input[None], *o[1:]),
        r"scaled_linear: input_scale must have shape \[1, 5\] or \[1, 5, 1\], got \[5\]",
    ),
]


@pytest.mark.parametrize(("call", "message"), WRONG_CALLS)
def test_a_wrong_value_is_named(operands, call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call(operands)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: quantize_rows([1.0]), "quantize_rows: x must be a tensor, got list"),
        (lambda o: compress(None), "compress: weight must be a tensor, got NoneType"),
        (lambda o: decompress(o.values, None), "decompress: meta must be a tensor, got NoneType"),
        (lambda o: decompress(*o[2:4], 160.0), "decompress: in_features must be an int, got float"),
        (lambda o: scaled_linear(o.input, 1.0, *o[2:]), "input_scale must be a tensor, got float"),
        (lambda o: scaled_linear(*o[:5], torch.float16), "bias must be a tensor, got dtype"),
        (lambda o: quantize_rows(torch.eye(4).to_sparse()), "x must be a dense tensor"),
        (lambda o: quantize_rows(torch.eye(4).to_sparse_csc()), "x must be a dense tensor"),
        (lambda o: quantize_rows(torch.eye(4).to_sparse_bsr(2)), "x must be a dense tensor"),
    ],
)
def test_a_wrong_type_is_named(operands, call, message):
    with pytest.raises(TypeError, match=message):
        call(operands)


@pytest.mark.parametrize("column", [129, 131, 132, 138, 159])
def test_a_width_that_would_drop_a_value_is_refused(device, column):
    weight = torch.zeros(3, 160, device=device)
    weight[2, column] = 1
    packed, scale = compress(weight.to(E4M3)), torch.ones(3, device=device)

    def product(width):
        return scaled_linear(weight.new_ones(3, width).to(E4M3), scale, *packed, scale)

    assert product(column + 1).tolist() == [[0, 0, 1]] * 3
    assert decompress(*packed, column + 1).float().equal(weight[:, : column + 1])
    for call in product, lambda width: decompress(*packed, width):
        with pytest.raises(ValueError, match=f"got a value in column {column}"):
            torchkeel.check(call(column).device)


def test_the_core_refuses_results_that_it_cannot_fill(operands):
    def refuses(message, name, *arguments):
        with pytest.raises(ValueError, match=message):
            _native.call(getattr(_native.ops, f"_{name}_into"), *arguments)

    values, meta = operands[2:4]
    weight, output = decompress(values, meta), scaled_linear(*operands)
    refuses("the result must have shape", "quantize_rows", output, weight, operands.input_scale)
    refuses("values must have dtype float8_e5m2", "compress", weight.view(E5M2), values, meta, None)
    refuses("meta must be contiguous", "compress", weight, values, transposed(meta), None)
    refuses("fault must have one element", "compress", weight, values, meta, meta[0, :0].long())
    refuses(r"the weight must have shape \[72, 160\]", "decompress", values, meta, weight[:8])
    refuses("must be contiguous", "scaled_linear", *operands, None, False, transposed(output))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["input_scale", "values", "meta", "weight_scale", "bias"])
def test_an_operand_on_another_device_is_named(name):
    operands = small_case("cuda")[0]
    with pytest.raises(ValueError, match=f"{name} must be on device cuda:0, got cpu"):
        scaled_linear(*operands._replace(**{name: getattr(operands, name).cpu()}))
