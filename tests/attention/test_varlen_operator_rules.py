"""`varlen_attn` with the rest of PyTorch, and with wrong values in its boundaries."""

import functools

import pytest
import torch
from faults import assert_spoils_only, results_despite_fault
from layouts import every_other_element, misaligned, transposed
from nests import assert_same, fill
from operator_rules import (
    OperatorSpy,
    assert_refuses_transforms,
    captured,
    compiled_once,
    in_many_threads,
    side_stream,
    torch_must_not_synchronise,
)
from packed_reference import CAUSAL, WITH_LSE, Packed, cumulative
from torch.utils.checkpoint import checkpoint
from torch_settings import deterministic

from torchkeel.attention import varlen_attn
from torchkeel.testing.attention.workloads import causal

operators = torch.ops.torchkeel


@pytest.fixture
def packed(device):
    return Packed(device, [100, 0, 60], [70, 9, 130], slots=[75, 9, 130], dtype=torch.bfloat16)


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_one_compiled_graph_serves_every_packing_and_window(device, mask_mod):
    compiled = compiled_once(varlen_attn, "aot_eager")
    for lengths, left in ([70, 1, 0, 200, 33], 50), ([9, 140, 30], 7):
        packed = Packed(device, lengths)
        options = {"mask_mod": mask_mod, "window_size": (left, 0)}
        packed.check(packed.run(attend=compiled, **options), **options)


def test_inference_mode_autocast_checkpoints_and_threads_change_nothing(packed):
    tensors = packed.tensors()
    options = {"seqused_k": packed.seqused_k, "enable_gqa": True}

    def attend(*operands):
        return varlen_attn(*operands, *packed.boundaries, **options)

    with deterministic():
        wanted = packed.differentiate(tensors)
        recomputing = functools.partial(checkpoint, varlen_attn, use_reentrant=False)
        assert_same(packed.differentiate(tensors, attend=recomputing), wanted)
    with torch.inference_mode():
        assert torch.equal(attend(*tensors[:3]), wanted[0])
    with torch.autocast(tensors.query.device.type, torch.bfloat16):
        assert torch.equal(attend(*[x.float() for x in tensors[:3]]), wanted[0])
    for _, output in in_many_threads(lambda _: attend(*tensors[:3]), range(8)):
        assert torch.equal(output, wanted[0])


def test_boundaries_made_in_inference_mode_can_be_trained_with(packed):
    with torch.inference_mode():
        packed.queries.starts = packed.queries.starts.clone()
    packed.assert_accurate()


def heads_outermost(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("layout", [heads_outermost, misaligned, transposed])
def test_takes_any_strides_and_index_dtype(packed, layout):
    *operands, grad_output, grad_lse = map(layout, packed.tensors())
    leaves = [tensor.requires_grad_() for tensor in operands]
    starts = [every_other_element(tensor.long()) for tensor in packed.boundaries]
    lengths = every_other_element(packed.seqused_k, offset=1)
    results = varlen_attn(*leaves, *starts, seqused_k=lengths, **WITH_LSE)
    gradients = torch.autograd.grad(results, leaves, (grad_output, grad_lse))
    packed.check(packed.unpack(*[x.detach() for x in results], *gradients))
    if layout is heads_outermost:
        assert all(x.transpose(0, 1).is_contiguous() for x in (results[0], *gradients))


def test_a_plain_call_is_one_operator_with_no_program_and_the_callers_own_tensors(packed):
    tensors = packed.tensors()
    with OperatorSpy(lambda operator, arguments, results: arguments) as spy:
        varlen_attn(*tensors[:3], *packed.boundaries, window_size=(5, 0), enable_gqa=True)
    ((program, captures, query, *_, starts, key_starts, _, _, left, right),) = spy.seen
    assert (program, captures, left, right) == ("", [], 5, 0)
    assert (id(query), id(starts), id(key_starts)) == (
        id(tensors.query),
        *map(id, packed.boundaries),
    )


def test_passes_opcheck(device):
    # One tile of keys each, so that the order of the GPU's additions cannot vary between its runs.
    packed = Packed(device, [40, 9], [30, 20], slots=[33, 20])
    *operands, grad_output, grad_lse = packed.tensors(filler=0.0)
    packing = *packed.boundaries, packed.seqused_k, None, 20, 0

    def inputs(tensors):
        return "", [], *tensors, 0.125, None, 0, 0

    leaves = [tensor.clone().requires_grad_() for tensor in operands]
    forward = operators.flex_attention.default
    torch.library.opcheck(forward, (*inputs(leaves), None, 0.0, False, *packing))
    results = forward(*inputs(operands), None, 0.0, False, *packing)
    arguments = *inputs(operands), *results, grad_output, grad_lse, None, 0.0, None, *packing
    torch.library.opcheck(operators.flex_attention_backward.default, arguments)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's forward mode uses it.
def test_tangents_and_transforms_are_refused():
    x, starts = torch.zeros(9, 2, 8), cumulative([4, 5], "cpu")
    assert_refuses_transforms("varlen_attn", lambda query: varlen_attn(query, x, x, starts), x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_cuda_graph_replays_with_new_lengths_and_nothing_synchronises():
    first = Packed("cuda", [100, 60, 140])
    tensors = first.tensors()
    with side_stream() as stream, torch_must_not_synchronise():
        first.differentiate(tensors, window_size=CAUSAL)
    graph, results = captured(lambda: first.differentiate(tensors, window_size=CAUSAL), stream)
    for lengths in [7, 290, 3], [0, 1, 129]:
        later = Packed("cuda", lengths, spare=300 - sum(lengths))
        fill((tensors, first.boundaries), (later.tensors(), later.boundaries))
        graph.replay()
        later.check(later.unpack(*results), window_size=CAUSAL)


WRONG_BOUNDARIES = [
    ([0, 64, 32, 96], 32),
    ([32, 64, 80, 96], 32),
    ([0, -5, 64, 96], -5),
    ([0, 32, 64, 97], 97),
    ([0, 32, 64, 2**32 + 96], 2**32 + 96),
]


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["cu_seq_q", "cu_seq_k"])
@pytest.mark.parametrize(("boundaries", "culprit"), WRONG_BOUNDARIES, ids=str)
def test_a_wrong_boundary_is_a_fault(device, name, boundaries, culprit):
    packed = Packed(device, [32, 32, 32])
    starts = dict(zip(["cu_seq_q", "cu_seq_k"], packed.boundaries, strict=True))
    starts[name] = torch.tensor(boundaries, device=device)
    call = functools.partial(varlen_attn, *packed.tensors()[:3], **starts, enable_gqa=True)
    output = results_despite_fault(device, f"^varlen_attn: {name} must .* got {culprit}\\b", call)
    assert output is None or output.isnan().any()
    packed.assert_accurate()


@pytest.mark.sanitizer
@pytest.mark.parametrize("length", [-1, 41, 2**32 + 5])
def test_a_length_outside_its_sequences_slots_is_a_fault(device, length):
    packed = Packed(device, [30, 70, 9], [50, 40, 9], slots=[50, 40, 9])
    wanted, lengths = packed.run(), torch.tensor([50, length, 9], device=device)
    arguments = *packed.tensors()[:3], *packed.boundaries
    call = functools.partial(varlen_attn, *arguments, seqused_k=lengths, **WITH_LSE)
    if results := results_despite_fault(device, f"^varlen_attn: a length .* got {length}\\b", call):
        assert_spoils_only(1, packed.unpack(*results), wanted)
