"""A mistake gets an error that names it."""

import functools
import math

import pytest
import torch
from reference import default_dtype
from torch.autograd import forward_ad

from torchkeel.attention import (
    AuxRequest,
    BlockMask,
    TraceError,
    and_masks,
    create_block_mask,
    create_mask,
    decode,
    flex_attention,
    varlen_attn,
)
from torchkeel.testing.attention.workloads import causal

X = torch.zeros(2, 4, 6, 8)
TABLE = torch.zeros(6, 6)
BRANCH = r"a branch on a traced value.*torch\.where"
NUMBER = r"a conversion to a Python number.*\.long\(\)"
INDEX = "a traced value as a Python index.*in a tensor"


@torch.library.custom_op("torchkeel_tests::tanh", mutates_args=())
def not_tanh(x: torch.Tensor) -> torch.Tensor:
    return -x


UNTRACEABLE = {
    "if": (lambda s, b, h, q, k: s if q > k else -s, BRANCH),
    "and": (lambda s, b, h, q, k: s * (q > k and k > 0), BRANCH),
    "or": (lambda s, b, h, q, k: s * (q > k or k > 0), BRANCH),
    "not": (lambda s, b, h, q, k: s * (not q), BRANCH),
    "chained comparison": (lambda s, b, h, q, k: s * (0 < q < k), BRANCH),
    "min": (lambda s, b, h, q, k: s + min(q, k), BRANCH),
    "max": (lambda s, b, h, q, k: max(s, 0), BRANCH),
    "in": (lambda s, b, h, q, k: s * (h in (1, 2)), BRANCH),
    "int": (lambda s, b, h, q, k: s + int(q), NUMBER),
    "item": (lambda s, b, h, q, k: s + q.item(), NUMBER),
    "round": (lambda s, b, h, q, k: round(s), NUMBER),
    "math.exp": (lambda s, b, h, q, k: math.exp(s), NUMBER),
    "math.floor": (lambda s, b, h, q, k: math.floor(s), NUMBER),
    "list": (lambda s, b, h, q, k: s + [1, 2, 3, 4][h], INDEX),
    "range": (lambda s, b, h, q, k: s + sum(range(h)), INDEX),
    "slice": (lambda s, b, h, q, k: s + TABLE[q, :k].sum(), INDEX),
    "dict": (lambda s, b, h, q, k: s + {0: 1}[h], "a key of a dict"),
    "function": (lambda s, b, h, q, k: torch.lgamma(s), "lgamma: it is not among the operations"),
    "method": (lambda s, b, h, q, k: s.digamma(), r"\.digamma: it is not among the operations"),
    "custom operator": (lambda s, b, h, q, k: not_tanh(s), "torchkeel_tests.*it is not among"),
    "random": (lambda s, b, h, q, k: s + torch.rand_like(s), "rand_like: it is not among"),
    "rand": (lambda s, b, h, q, k: s + torch.rand(()), "rand: .*share one random number"),
    "randn": (lambda s, b, h, q, k: s + torch.randn(6)[k], "randn: .*before the call"),
    "uniform_": (lambda s, b, h, q, k: s + torch.empty(()).uniform_(), "uniform_: .*random"),
    "dropout": (lambda s, b, h, q, k: s + torch.dropout(TABLE, 0.5, True)[q, k], "random"),
    "stack": (lambda s, b, h, q, k: torch.stack([s, s]).sum(), "stack: it is not among"),
    "out": (lambda s, b, h, q, k: torch.add(s, 1, out=torch.empty(())), "add: .*'out'"),
    "float bits": (lambda s, b, h, q, k: s & 1, "bitwise_and: .*integers, got torch.float32"),
    "bool minus": (lambda s, b, h, q, k: s * -(q > k), "neg: it is not defined on bools"),
    "negative power": (lambda s, b, h, q, k: s * q**-1, "pow: .*negative integer power"),
    "condition": (lambda s, b, h, q, k: torch.where(q, s, 0), "must be a bool tensor, got"),
    "operand": (lambda s, b, h, q, k: s + "1", "add: .*a tensor or a number, got str"),
    "huge int": (lambda s, b, h, q, k: s + q % 2**70, "must fit in 64 bits"),
    "narrowing": (lambda s, b, h, q, k: q.div_(2), "cannot be stored in place in torch.int64"),
    "write": (lambda s, b, h, q, k: TABLE.add_(s), "cannot change a captured tensor"),
    "assignment": (lambda s, b, h, q, k: TABLE.__setitem__(q, s), "cannot trace"),
    "float index": (lambda s, b, h, q, k: TABLE[q, k / 2], "signed integer, got torch.float32"),
    "bool index": (lambda s, b, h, q, k: TABLE[q, k > 2], "signed integer, got torch.bool"),
    "complex": (lambda s, b, h, q, k: TABLE.cfloat()[q, k], "got torch.complex64"),
    "FP8": (lambda s, b, h, q, k: TABLE.to(torch.float8_e5m2)[q, k], "FP8, got torch.float8_e5m2"),
    "cast": (lambda s, b, h, q, k: s.to(torch.float8_e4m3fn), "got torch.float8_e4m3fn"),
    "dtype as a string": (lambda s, b, h, q, k: s.to("half"), "must name a device, got 'half'"),
    "len": (lambda s, b, h, q, k: s + len(TABLE[q]), r"len\(\).*\.size\(0\)"),
    "tensor": (lambda s, b, h, q, k: s + torch.tensor(q - k), r"torch\.tensor\(\).*\.to\(dtype\)"),
    "partial sum": (lambda s, b, h, q, k: X[b, h].sum(0)[k], "must reduce every dimension"),
    "long product": (lambda s, b, h, q, k: (torch.ones(5000) * s).prod(), "at most 1024 elements"),
    "dot": (lambda s, b, h, q, k: torch.dot(TABLE[q], X[b, h, k]), "two rows of one length"),
    "broadcast": (lambda s, b, h, q, k: TABLE[q] * X[b, h, k], "must broadcast together"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_is_named_with_the_users_line(name):
    score_mod, message = UNTRACEABLE[name]
    with pytest.raises(TraceError, match=message) as caught:
        flex_attention(X, X, X, score_mod)
    assert str(caught.value).startswith("flex_attention: cannot trace ")
    assert f'File "{__file__}", line {score_mod.__code__.co_firstlineno},' in str(caught.value)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_derivative_is_refused_instead_of_ignored(compiled):
    attend = torch.compile(flex_attention, backend="eager", fullgraph=True, disable=not compiled)
    with pytest.raises(TraceError, match=r"cannot pass through an autograd\.Function"):
        attend(X, X, X, lambda s, b, h, q, k: StraightThrough.apply(s))


def test_a_numpy_table_is_named_with_the_users_line():
    table = pytest.importorskip("numpy").zeros(6)
    with pytest.raises(TraceError, match=r"(?s)cannot trace NumPy.*from_numpy.*table\[k\]"):
        flex_attention(X, X, X, lambda s, b, h, q, k: s + table[k])


@pytest.mark.parametrize("name", ["rand", "uniform_", "dropout"])
@pytest.mark.parametrize("way", ["inference mode", "compiled"])
def test_random_numbers_are_refused_in_inference_mode_and_when_compiled(name, way):
    torch.compiler.reset()
    attend = torch.compile(flex_attention, backend="aot_eager", disable=way != "compiled")
    with torch.inference_mode(way == "inference mode"), pytest.raises(TraceError, match="random"):
        attend(X, X, X, UNTRACEABLE[name][0])


@pytest.mark.parametrize("way", ["inference mode", "compiled"])
def test_dropout_in_evaluation_is_no_random_number(way):
    dropout = torch.nn.Dropout().eval()
    attend = torch.compile(
        flex_attention, backend="aot_eager", fullgraph=True, disable=way != "compiled"
    )
    with torch.inference_mode(way == "inference mode"):
        assert torch.equal(attend(X, X, X, lambda s, b, h, q, k: s + dropout(TABLE)[q, k]), X)


@pytest.mark.parametrize(
    "quotient",
    [
        lambda q: q // 0,
        lambda q: q % 0,
        lambda q: q // (q - q),
        lambda q: q.int().fmod(0),
        lambda q: torch.div(q, 0, rounding_mode="trunc"),
        lambda q: q.floor_divide_(False),
        lambda q: q // torch.tensor(0, dtype=torch.int32),
        lambda q: TABLE.long()[q].remainder(0).sum(),
    ],
)
def test_a_zero_divisor_is_refused(quotient):
    with pytest.raises(ValueError, match="an integer divisor must not be zero"):
        flex_attention(X, X, X, lambda s, b, h, q, k: s + quotient(q))


@pytest.mark.parametrize("form", [lambda k, n: n, lambda k, n: k.new_full((), n)])
def test_a_divisor_that_changes_is_refused_once_it_is_zero(form):
    def attend(stride):
        return flex_attention(X, X, X, mask_mod=lambda b, h, q, k: k % form(k, stride) == 0)

    for stride in range(8, 0, -1):
        attend(stride)
    with pytest.raises(ValueError, match="an integer divisor must not be zero"):
        attend(0)


@pytest.mark.parametrize("inferring", [False, True])
def test_a_change_that_no_version_counts_is_refused_too(inferring):
    def doubling(score, b, h, q, k):
        weights = torch.ones(6, 2)
        row = weights[k]
        (weights if inferring else weights.data).mul_(2)
        return score + row.sum()

    with torch.inference_mode(inferring), pytest.raises(TraceError, match="in place after reading"):
        flex_attention(X, X, X, doubling)


def test_another_name_of_a_real_tensor_that_accumulates_is_refused():
    def accumulating(score, b, h, q, k):
        total = torch.zeros(())
        alias = total.detach()
        total += q
        return score + alias

    with pytest.raises(TraceError, match="has changed under another name"):
        flex_attention(X, X, X, accumulating)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_changing_a_tensor_after_reading_it_is_refused(backend):
    def halving(score, b, h, q, k):
        weights = torch.ones(6)
        for _ in range(2):
            score = score + weights[k] * k
            weights *= 0.5
        return score

    attend = torch.compile(flex_attention, backend=backend) if backend else flex_attention
    with pytest.raises(Exception, match=r"changed a tensor of shape \(6,\) in place"):
        attend(X, X, X, halving)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's forward mode uses it.
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_tangents_and_transforms_are_refused_instead_of_ignored(grad_enabled):
    def attend(x):
        return flex_attention(x, X, X)

    with torch.set_grad_enabled(grad_enabled):
        with pytest.raises(NotImplementedError, match=r"torch\.func transforms"):
            torch.func.jvp(attend, (X,), (X,))
        with pytest.raises(NotImplementedError, match=r"torch\.func transforms"):
            torch.vmap(attend)(X[None])
        with forward_ad.dual_level():
            assert torch.equal(attend(X), X)
            with pytest.raises(NotImplementedError, match="forward-mode"):
                attend(forward_ad.make_dual(X, X))
            with pytest.raises(NotImplementedError, match="forward-mode"):
                flex_attention(X, X, X, bias(forward_ad.make_dual(TABLE, TABLE)))


def test_a_value_kept_from_an_earlier_call_is_refused():
    kept = []

    def score_mod(score, b, h, q, k):
        kept.append(q)
        return score + kept[0]

    flex_attention(X, X, X, score_mod)
    with pytest.raises(TraceError, match="kept from an earlier call"):
        flex_attention(X, X, X, score_mod)


def mask(*sizes, device="cpu"):
    return create_block_mask(causal, *sizes, device)


def bias(tensor):
    return lambda score, b, h, q, k: score + tensor[q, k]


# Changes to a valid call, made when the test runs.
WRONG_CALLS = [
    (lambda: {"query": [1.0]}, TypeError, "query must be a tensor, got list"),
    (lambda: {"query": X.to_sparse()}, TypeError, "query must be a dense tensor"),
    (lambda: {"key": X[0]}, ValueError, r"key must be \[batch.*got shape \(4, 6, 8\)"),
    (lambda: {"key": X[..., :4]}, ValueError, "same head dimension, got 8 and 4"),
    (lambda: {"value": X[:, :, :5]}, ValueError, "same length, got 6 and 5"),
    (lambda: {"query": X[:1]}, ValueError, "same batch size, got 1 and 2"),
    (lambda: {"key": X[:, :2], "value": X[:, :2]}, ValueError, "unless enable_gqa=True"),
    (lambda: {"query": X[:, :3], "enable_gqa": True}, ValueError, r"\(3\) must be a multiple"),
    (lambda: {"value": X.half()}, ValueError, "value must have dtype float32, got float16"),
    (
        lambda: {"key": X.to(torch.float8_e4m3fn)},
        ValueError,
        "key must be .*got torch.float8_e4m3fn",
    ),
    (lambda: {"query": X.long()}, ValueError, "must be float32, .*got torch.int64"),
    (lambda: {"query": X.double()}, ValueError, "must be float32, .*got torch.float64"),
    (lambda: {"value": X.to("meta")}, ValueError, "value must be on .*cpu, got meta"),
    (lambda: {"scale": math.nan}, ValueError, "scale must be finite, got nan"),
    (lambda: {"scale": "1"}, TypeError, "scale must be a number, got str"),
    (lambda: {"score_mod": X}, TypeError, "score_mod must be a function, got Tensor"),
    (lambda: {"score_mod": functools.partial(causal)}, TraceError, r"must take \(score, b, h"),
    (lambda: {"mask_mod": torch.nn.Tanh()}, TraceError, r"must take \(b, h, q, k\), got .*input"),
    (lambda: {"score_mod": lambda *_: None}, TraceError, "must return a tensor, got None"),
    (lambda: {"score_mod": bias(X)}, TraceError, r"must return one value, got shape \(6, 8\)"),
    (lambda: {"score_mod": bias(X[0, 0, 0])}, IndexError, "too many indices"),
    (lambda: {"score_mod": lambda s, *_: (s * TABLE)[0, 6]}, IndexError, "6 is out of bounds"),
    (lambda: {"score_mod": bias(TABLE[:0])}, ValueError, "must not be empty"),
    (lambda: {"score_mod": bias(TABLE.to("meta"))}, ValueError, "must be on cpu.*on meta"),
    (lambda: {"mask_mod": lambda b, h, q, k: q - k}, TraceError, "a bool, got torch.int64"),
    (lambda: {"block_mask": TABLE}, TypeError, "must be a BlockMask, got Tensor"),
    (lambda: {"block_mask": mask(1, 1, 5, 6)}, ValueError, "for 5 queries and 6 keys, got 6 and"),
    (lambda: {"block_mask": mask(1, 1, 6, 7)}, ValueError, "for 6 queries and 7 keys, got 6 and"),
    (lambda: {"block_mask": mask(3, 1, 6, 6)}, ValueError, "batch size of 1 or 2, got 3"),
    (lambda: {"block_mask": mask(1, 2, 6, 6)}, ValueError, "1 or 4 heads, got 2"),
    (lambda: {"block_mask": mask(1, 1, 6, 6, device="meta")}, ValueError, "cpu, got meta"),
    (lambda: {"dropout_p": 1.5}, ValueError, r"dropout_p must be in \[0, 1\], got 1.5"),
    (lambda: {"dropout_p": math.nan}, ValueError, r"dropout_p must be in \[0, 1\], got nan"),
    (lambda: {"dropout_p": None}, TypeError, "dropout_p must be a number, got NoneType"),
    (lambda: {"return_aux": True}, TypeError, "must be an AuxRequest, got True"),
    (lambda: {"return_aux": AuxRequest(), "return_lse": True}, ValueError, "got both"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG_CALLS)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=f"^flex_attention: .*{message}"):
        flex_attention(**{"query": X, "key": X, "value": X, **changes()})


COUNTS, INDICES = torch.ones(1, 1, 2, dtype=torch.int32), torch.zeros(1, 1, 2, 2, dtype=torch.int32)
WRONG_MASKS = [
    (lambda: mask(1, 1, -1, 6), ValueError, "Q_LEN must not be negative, got -1"),
    (lambda: mask(1, 1, 6, 6.0), TypeError, "KV_LEN must be an int, got 6.0"),
    (lambda: create_block_mask(causal, 1, 1, 6, 6, "cpu", 0), ValueError, "BLOCK_SIZE .*got 0"),
    (lambda: create_block_mask(None, 1, 1, 6, 6), TypeError, "must be a function, got NoneType"),
    (lambda: create_block_mask(bias(X), 1, 1, 6, 6), TypeError, r"mask_mod .*\(b, h, q, k\)"),
    (lambda: and_masks(causal, 3), TypeError, "must be a function, got int"),
    (lambda: BlockMask.from_kv_blocks(COUNTS, INDICES, COUNTS), ValueError, "go together"),
    (lambda: BlockMask.from_kv_blocks([1], [[0]]), TypeError, "must be tensors, got list"),
    (lambda: BlockMask.from_kv_blocks(COUNTS, INDICES, mask_mod=X), TypeError, "be a function"),
    (lambda: BlockMask(256, COUNTS, INDICES), TypeError, "must be two ints, got 256"),
    (lambda: BlockMask((256, -300), COUNTS, INDICES), ValueError, "not be negative, got -300"),
    (lambda: BlockMask.from_kv_blocks(COUNTS[0], INDICES), ValueError, "must have shapes"),
    (lambda: BlockMask.from_kv_blocks(COUNTS, INDICES.float()), TypeError, "must be integers"),
    (
        lambda: BlockMask.from_kv_blocks(COUNTS, INDICES, seq_lengths=(100, 256)),
        ValueError,
        "need 1 rows of blocks, got 2",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), WRONG_MASKS)
def test_a_wrong_argument_of_a_mask_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_tensors_left_on_the_cpu_are_named():
    x = X.to("cuda", default_dtype("cuda"))
    with pytest.raises(ValueError, match="key must be on the query's device, cuda:0, got cpu"):
        flex_attention(x, x.cpu(), x)
    with pytest.raises(ValueError, match="a captured tensor must be on cuda:0"):
        flex_attention(x, x, x, bias(TABLE))
    with pytest.raises(ValueError, match="block_mask must be on the query's device"):
        flex_attention(x, x, x, block_mask=mask(1, 1, 6, 6))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float32, 513), (torch.bfloat16, 520)])
def test_the_gpu_says_why_it_declines(gpu_backend, dtype, head_dim):
    x = torch.zeros(1, 1, 4, head_dim, dtype=dtype, device="cuda")
    with pytest.raises(ValueError, match=f"the {gpu_backend} back end cannot run this call: "):
        flex_attention(x, x, x)


def branches(b, h, q, k):
    return q > 0 and k > 0


LENGTHS = torch.tensor([6, 6])
STARTS = torch.tensor([0, 4])


@pytest.mark.parametrize(
    ("name", "error", "call"),
    [
        ("decode", TraceError, lambda: decode(X, X, X, LENGTHS, mask_mod=branches)),
        ("decode", TraceError, lambda: decode(X, X, X, LENGTHS, branches)),
        ("decode", ValueError, lambda: decode(X, X[..., :4], X, LENGTHS)),
        ("varlen_attn", TraceError, lambda: varlen_attn(*[X[0]] * 3, STARTS, mask_mod=branches)),
        ("varlen_attn", ValueError, lambda: varlen_attn(X[0], X[0, :, :3], X[0, :, :3], STARTS)),
        ("varlen_attn", ValueError, lambda: varlen_attn(X[0], X[0], X[0, :3], STARTS)),
        ("create_block_mask", TraceError, lambda: create_block_mask(branches, 1, 1, 6, 6, "cpu")),
        ("create_mask", TraceError, lambda: create_mask(branches, 1, 1, 6, 6, "cpu")),
    ],
)
def test_an_error_names_the_function_that_was_called(name, error, call):
    with pytest.raises(error, match=f"^{name}: "):
        call()
