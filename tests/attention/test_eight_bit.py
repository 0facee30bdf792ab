"""`precision="8bit"`. Where Hopper's kernels run, they also match eight_bit_reference.py."""

import functools
import math

import pytest
import torch
from eight_bit_reference import attend_in_8_bits, modified
from faults import results_despite_fault
from layouts import every_other_element, misaligned
from nests import moved
from operator_rules import OperatorSpy, assert_repeats_exactly, compiled_whole, replays
from packed_reference import CAUSAL, WITH_LSE, Packed, Paged
from poison import poison_free_memory
from reference import Shape, document_ids, random_inputs

from torchkeel.attention import AuxRequest, create_block_mask, explain, flex_attention, varlen_attn
from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.workloads import alibi, causal

PROMISED_ERROR = 0.06
# Between the kernels and their reference lie the output's rounding, the tensor cores' truncation,
# and a few codes that round the other way.
REFERENCE_ERROR = 0.008
OPTIONS = {"precision": "8bit", "enable_gqa": True}

attend = functools.partial(flex_attention, **OPTIONS)


def soft_cap(score, b, h, q, k):
    return 30 * torch.tanh(score / 30)


def operands(shape, dtype=torch.bfloat16, device="cpu"):
    return list(random_inputs(shape, device, dtype)[:3])


def exact(query, key, value, score_mod=None, mask_mod=None, scale=None):
    key, value = (x.double().repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query.double() @ key.mT * (scale or query.size(-1) ** -0.5)
    scores = modified(scores, score_mod, mask_mod)
    return scores.softmax(-1).nan_to_num() @ value, scores.logsumexp(-1)


def error(actual, wanted):
    return float((actual.cpu().double() - wanted).norm() / wanted.norm())


def assert_close(results, wanted):
    """An error in the LSE is a relative error in the sum of the weights."""
    assert error(results[0], wanted[0]) < PROMISED_ERROR
    torch.testing.assert_close(
        results[1].cpu().double(), wanted[1].double(), rtol=1e-6, atol=PROMISED_ERROR
    )


def runs_in_8_bits(device):
    return explain(*operands(Shape(99, 1), device=device), **OPTIONS).backend == "sm90/8bit"


def check(device, tensors, score_mod=None, mask_mod=None, scale=None, has_plain_tiles=True):
    """The references are computed on the CPU, which keeps a run under compute-sanitizer short."""
    options = {"score_mod": score_mod, "mask_mod": mask_mod, "scale": scale}
    on_device = moved(tensors, device)
    poison_free_memory(device)
    results = attend(*on_device, return_lse=True, **options)
    assert_close(results, exact(*tensors, **options))
    if has_plain_tiles and runs_in_8_bits(device):
        output, lse = attend_in_8_bits(*tensors, **options)
        assert error(results[0], output) < REFERENCE_ERROR
        assert (results[1].cpu() - lse).nan_to_num().square().mean().sqrt() < REFERENCE_ERROR


def random_case():
    return operands(Shape(200, 700, heads=4, key_heads=2)), None


def offset_keys_under_a_soft_cap():
    query, key, value = operands(Shape(200, 700, batch=1))
    offsets = 40 * torch.randn(2, 1, 128, generator=torch.Generator().manual_seed(1))
    return [query, key + offsets.bfloat16(), value], soft_cap


def keys_128k():
    return operands(Shape(40, 2**17, batch=1, heads=1)), None


def values_with_a_mean_at_128k_keys():
    """Sums of 14 bits would stop growing after a few thousand such terms."""
    (query, key, value), _ = keys_128k()
    return [query, key, value + 3], None


def one_key_outweighs_each_of_128k_others_a_million_times():
    """One scale for a whole row would round all the others to zero."""
    (query, key, value), _ = keys_128k()
    value[:, :, -1] = 0
    return [query, key, value], lambda score, b, h, q, k: score + 14 * (k == 2**17 - 1) - 14


HARD_CASES = [
    random_case,
    offset_keys_under_a_soft_cap,
    keys_128k,
    values_with_a_mean_at_128k_keys,
    one_key_outweighs_each_of_128k_others_a_million_times,
]


@pytest.mark.parametrize("case", HARD_CASES[:2])
def test_reference_keeps_the_promise(case):
    tensors, score_mod = case()
    wanted = exact(*tensors, score_mod)
    assert error(attend_in_8_bits(*tensors, score_mod)[0], wanted[0]) < PROMISED_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("case", HARD_CASES)
def test_kernels_keep_the_promise(case):
    tensors, score_mod = case()
    on_gpu = moved(tensors, "cuda")
    output = attend(*on_gpu, score_mod)
    assert error(output, exact(*on_gpu, score_mod)[0].cpu()) < PROMISED_ERROR
    if runs_in_8_bits("cuda"):
        assert error(output, attend_in_8_bits(*on_gpu, score_mod)[0].cpu()) < REFERENCE_ERROR


@pytest.mark.gpu
def test_hopper_takes_the_calls_that_the_manual_says(gpu_backend):
    def backend(*tensors, **options):
        return explain(*tensors, **OPTIONS | options).backend

    usual = operands(Shape(99, 70), device="cuda")
    assert backend(*usual) == gpu_backend.replace("sm90", "sm90/8bit")
    assert backend(*usual, precision=None) == backend(*usual, dropout_p=0.1) == gpu_backend
    for shape in Shape(1, 200), Shape(99, 70, head_dim=256):
        assert backend(*operands(shape, device="cuda")) == gpu_backend
    assert backend(*[x.float() for x in usual]) == "sm80"


@pytest.mark.sanitizer
def test_lengths_that_end_inside_a_tile_are_accurate(device):
    for shape in Shape(130, 270, batch=1), Shape(270, 70, heads=3, key_heads=1), Shape(40, 5):
        check(device, operands(shape))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "dtype"),
    [(64, 64, torch.float16), (72, 21, torch.bfloat16), (256, 96, torch.bfloat16)],
)
def test_other_head_dimensions_are_accurate(device, head_dim, value_dim, dtype):
    shape = Shape(140, 700, batch=1, head_dim=head_dim, value_dim=value_dim)
    check(device, operands(shape, dtype), alibi, causal)


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [
        (None, causal),
        (None, workloads.even_heads_causal),
        (workloads.sine, None),
        (workloads.relative, None),
        (workloads.score_form(workloads.window), None),
    ],
)
def test_modifications_are_accurate(device, score_mod, mask_mod):
    check(device, operands(Shape(600, 600, batch=1)), score_mod, mask_mod)


@pytest.mark.sanitizer
def test_periodic_mask_is_accurate(device):
    tensors = operands(Shape(520, 600, batch=1, heads=1))
    check(device, tensors, mask_mod=workloads.strided, has_plain_tiles=False)


@pytest.mark.parametrize("block_size", [128, 48])
def test_block_mask_is_accurate(device, block_size):
    tensors, ids = operands(Shape(300, 300)), document_ids(2, 300, "cpu")
    mask_mod = workloads.causal_documents(ids.to(device))
    block_mask = create_block_mask(mask_mod, 2, None, 300, 300, device, BLOCK_SIZE=block_size)
    results = attend(*moved(tensors, device), block_mask=block_mask, return_lse=True)
    assert_close(results, exact(*tensors, None, workloads.causal_documents(ids)))


def test_negative_scale_and_greatest_scores_are_accurate(device):
    query, key, _value = tensors = operands(Shape(140, 300))
    request = AuxRequest(lse=True, max_scores=True)
    output, aux = attend(*moved(tensors, device), scale=-0.05, return_aux=request)
    assert_close((output, aux.lse), exact(*tensors, scale=-0.05))
    assert error(aux.max_scores, (query.double() @ key.double().mT * -0.05).amax(-1)) < 0.01


def test_tiny_and_huge_magnitudes_are_accurate(device):
    query, key, value = operands(Shape(140, 300))
    for factor in 2.0**-40, 2.0**40:
        check(device, [query * factor, key / factor, value * factor])
    check(device, [query * 0, key, value], mask_mod=causal)
    check(device, [query, key * 0, value], mask_mod=causal)


def test_clear_winner_among_huge_scores_gets_all_the_weight(device):
    _, key, value = operands(Shape(140, 140), device=device)
    assert error(attend(key * 1e7, key, value), value.cpu().double()) < PROMISED_ERROR


def test_mask_of_minus_a_billion_is_accurate(device):
    def score_mod(score, b, h, q, k):
        return torch.where(k < q, score, -1e9)

    tensors = operands(Shape(140, 300))
    output = attend(*moved(tensors, device), score_mod)
    wanted = exact(*tensors, score_mod)[0]
    assert error(output, wanted) < PROMISED_ERROR
    assert error(output[:, :, 0], wanted[:, :, 0]) < PROMISED_ERROR


@pytest.mark.parametrize("garbage", [1e4, -1e30, math.inf, math.nan])
def test_masked_keys_may_hold_anything(device, garbage):
    query, key, value = operands(Shape(140, 700))
    wanted = exact(query, key[:, :, :200], value[:, :, :200])
    key[:, :, 200:] = garbage
    tensors = moved([query, key, value], device)
    results = attend(*tensors, mask_mod=lambda b, h, q, k: k < 200, return_lse=True)
    assert_close(results, wanted)


@pytest.mark.parametrize("operand", range(3))
def test_nan_reaches_the_rows_that_see_it_and_no_other_head(device, operand):
    tensors = operands(Shape(300, 300), device=device)
    clean = attend(*tensors, mask_mod=causal)
    tensors[operand][1, 0, 150, 7] = math.nan  # One of the keys that the centre comes from.
    output = attend(*tensors, mask_mod=causal)
    assert torch.equal(output[0], clean[0])
    assert torch.equal(output[1, 1], clean[1, 1])
    is_nan = output[1, 0].isnan().any(-1).tolist()
    assert is_nan[150]
    assert not any(is_nan[: 128 if operand == 2 else 150])
    assert not any(is_nan[151:]) if operand == 0 else all(is_nan[151:])


def test_no_keys_give_zeros(device):
    output, lse = attend(*operands(Shape(140, 0), device=device), return_lse=True)
    assert not output.any()
    assert lse.isneginf().all()


def test_layouts_and_shared_keys_change_no_bit(device):
    query, key, value = tensors = operands(Shape(140, 300), device=device)
    wanted = attend(*tensors)
    for layout in (
        every_other_element,
        misaligned,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    ):
        assert torch.equal(attend(*map(layout, tensors)), wanted)
    shared = attend(query[:1].expand_as(query), key[:1], value[:1])
    assert torch.equal(shared[1], wanted[0])


def attend_packed(packed, tensors=None, **options):
    tensors = tensors or packed.tensors()[:3]
    options |= {"seqused_k": packed.seqused_k, "precision": "8bit"} | WITH_LSE
    return packed.unpack(*varlen_attn(*tensors, *packed.boundaries, **options))[:2]


@pytest.mark.sanitizer
@pytest.mark.parametrize("score_mod", [None, alibi])
def test_packed_sequences_are_accurate(device, score_mod):
    queries, keys, slots = (
        [200, 0, 60, 1, 130, 9],
        [270, 9, 60, 300, 128, 0],
        [275, 9, 60, 300, 400, 3],
    )
    packed = Packed(device, queries, keys, slots=slots, spare=5, dtype=torch.bfloat16)
    results = attend_packed(packed, score_mod=score_mod, window_size=CAUSAL)
    wanted = exact(*packed.inputs[:3], score_mod, packed.mask(window_size=CAUSAL))
    assert_close(results, moved(wanted, "cpu"))


@pytest.mark.parametrize("garbage", [1e30, math.nan])
def test_packed_sequence_changes_no_bit_of_its_neighbours(device, garbage):
    packed = Packed(device, [200, 70, 130], dtype=torch.bfloat16)
    tensors = list(packed.tensors()[:3])
    wanted = attend_packed(packed, tensors)
    for tensor in tensors:
        tensor[200:270] = garbage
    for result, clean in zip(attend_packed(packed, tensors), wanted, strict=True):
        assert torch.equal(result[::2], clean[::2])


@pytest.mark.sanitizer
def test_wrong_boundary_is_a_fault(device):
    packed = Packed(device, [200, 70], dtype=torch.bfloat16)
    tensors = packed.tensors()[:3]
    starts = torch.tensor([0, 200, 9000], device=device)
    call = functools.partial(varlen_attn, *tensors, packed.queries.starts, starts, **OPTIONS)
    output = results_despite_fault(device, "9000", call)
    assert output is None or output.isnan().all()


def test_pages_and_float32_keep_their_precision(device):
    paged = Paged(Packed(device, [200, 70], dtype=torch.bfloat16), 16)
    assert torch.equal(paged.attend(precision="8bit")[0], paged.attend()[0])
    tensors = operands(Shape(140, 70), torch.float32, device)
    assert torch.equal(attend(*tensors), flex_attention(*tensors))


@pytest.mark.any_torch
def test_it_compiles_whole_and_passes_opcheck():
    tensors = operands(Shape(40, 70))
    call = functools.partial(attend, mask_mod=causal)
    assert torch.equal(compiled_whole(call)(*tensors), call(*tensors))
    with OperatorSpy(lambda *seen: seen[:2]) as spy:
        call(*tensors)
    torch.library.opcheck(*spy.seen[0])


@pytest.mark.gpu
def test_graph_replays_with_new_inputs():
    first, later = (list(random_inputs(Shape(140, 300), "cuda", seed=s)[:3]) for s in (0, 1))
    wanted = attend(*later)
    _, output = next(replays(lambda tensors: attend(*tensors), first, [later]))
    assert torch.equal(output, wanted)


@pytest.mark.gpu
def test_many_items_give_the_same_bits_each_time():
    tensors = operands(Shape(2000, 2000, heads=20), device="cuda")
    call = functools.partial(attend, *tensors, mask_mod=causal)
    assert error(call(), flex_attention(*tensors, mask_mod=causal).cpu().double()) < PROMISED_ERROR
    assert_repeats_exactly({"output": call()}, lambda: {"output": call()}, 300)


def test_gradients_are_refused(device):
    query, key, value = operands(Shape(40, 40, batch=1), device=device)
    starts = torch.tensor([0, 2], device=device)
    bias = torch.zeros(40, device=device, requires_grad=True)

    def learned(score, b, h, q, k):
        return score + bias[k]

    calls = {
        "flex_attention": functools.partial(attend, key=key, value=value),
        "varlen_attn": lambda q, **o: varlen_attn(q[0], key[0], value[0], starts, **OPTIONS, **o),
    }
    for op, call in calls.items():
        refusal = f'{op}: there are no gradients with precision="8bit", but'
        with pytest.raises(NotImplementedError, match=f"{refusal} query requires grad"):
            call(query.detach().requires_grad_())
        with pytest.raises(NotImplementedError, match=f"{refusal} a captured tensor"):
            call(query, score_mod=learned)
        with torch.no_grad():
            assert not call(query.detach().requires_grad_()).requires_grad


@pytest.mark.parametrize("precision", ["fp8", 8, torch.int8])
def test_unknown_precision_is_refused(precision):
    tensors = operands(Shape(4, 4))
    message = f'precision must be None or "8bit", got {precision!r}'
    with pytest.raises(ValueError, match=f"flex_attention: {message}"):
        flex_attention(*tensors, precision=precision)
    with pytest.raises(ValueError, match=f"varlen_attn: {message}"):
        varlen_attn(*[x[0] for x in tensors], torch.tensor([0, 2]), precision=precision)
