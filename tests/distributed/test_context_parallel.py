"""`context_parallel_attention` against `flex_attention` on the whole sequence."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import (
    assert_close,
    from_every_rank,
    on_every_rank,
    summed,
    with_four,
    with_two,
    with_two_and_four,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from torchkeel.attention import (
    _operators,
    context_parallel_attention,
    create_block_mask,
    explain,
    flex_attention,
    mods,
)
from torchkeel.attention._explanation import Call
from torchkeel.attention._parallel import context_call, exchange, routes
from torchkeel.distributed import SequenceLayout, get_rank_checks, set_rank_checks
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results

LENGTH, BLOCK = 203, 16
CAUSAL = mods.causal()


def random_inputs(queries=LENGTH, keys=LENGTH, *, key_batch=2, key_heads=2, value_dim=24):
    shapes = (2, 4, queries, 16), (key_batch, key_heads, keys, 16)
    shapes += ((key_batch, key_heads, keys, value_dim),)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def balanced(mask, length=LENGTH, group=None):
    return SequenceLayout.balanced(mask, length, dist.get_world_size(group), BLOCK, device="cpu")


def shards(inputs, layout, key_layout=None, group=None):
    layouts = layout, key_layout or layout, key_layout or layout
    parts = [layout.shard(x, 2, group) for layout, x in zip(layouts, inputs, strict=False)]
    return [part.detach().requires_grad_() for part in parts]


def assert_same(inputs, layout, *, learned=(), key_layout=None, group=None, steps=None, **options):
    """The output, the LSE, and the gradients through both of them."""
    options |= {"enable_gqa": True, "return_lse": True}
    expected = flex_attention(*inputs, **options)
    upstream = [torch.randn(result.shape) for result in expected]
    wanted = torch.autograd.grad(expected, [*inputs, *learned], upstream)

    local = shards(inputs, layout, key_layout, group)
    sharding = {"layout": layout, "key_layout": key_layout, "group": group, "steps": steps}
    results = context_parallel_attention(*local, **options, **sharding)
    upstream = [layout.shard(gradient, 2, group) for gradient in upstream]
    gradients = torch.autograd.grad(results, [*local, *learned], upstream)

    layouts = [layout] * 3 + [key_layout or layout] * 2
    wholes = [x.unshard(y, 2, group) for x, y in zip(layouts, (*results, *gradients), strict=False)]
    wholes += [summed(gradient, group) for gradient in gradients[3:]]
    for actual, reference in zip(wholes, (*expected, *wanted), strict=True):
        assert_close(actual, reference)


def mask_named(name):
    if name == "documents":
        offsets = torch.tensor([[0, 50, 57, 180], [0, 100, 101, 203]])
        return mods.packed_documents(offsets, LENGTH, within=CAUSAL)
    return {
        "none": None,
        "causal": CAUSAL,
        "window": mods.sliding_window(20) | mods.sinks(2),
        "empty rows": lambda b, h, q, k: (q % 3 != h) & (k > q + 40),
    }[name]


@with_two_and_four
@pytest.mark.parametrize("name", ["none", "causal", "window", "documents", "empty rows"])
@on_every_rank
def test_masks_and_modifications_see_global_positions(ranks, name):
    mask = mask_named(name)
    score_mod = None if mask is None else mods.chain(mods.soft_cap(5), mods.alibi(4))
    assert_same(random_inputs(), balanced(mask), score_mod=score_mod, mask_mod=mask, scale=0.3)


@with_two_and_four
@on_every_rank
def test_gradients_of_captures_add_up_over_the_ranks(ranks):
    table, by_key = torch.randn(4, 41, requires_grad=True), torch.randn(2, LENGTH)
    temperature = torch.tensor(1.5, requires_grad=True)
    by_key.requires_grad_()

    def score_mod(score, b, h, q, k):
        return mods.relative_bias(table)(score * temperature, b, h, q, k) + by_key[b, k]

    learned = table, by_key, temperature
    options = {"score_mod": score_mod, "mask_mod": CAUSAL, "learned": learned}
    assert_same(random_inputs(), balanced(CAUSAL), **options)


@with_two_and_four
@pytest.mark.parametrize("block_size", [BLOCK, (8, 4)])
@on_every_rank
def test_block_mask_is_sliced_to_each_rank_and_step(ranks, block_size):
    block_mask = create_block_mask(mask_named("documents"), 2, 4, LENGTH, LENGTH, "cpu", block_size)
    # States that the function does not imply show that the right ones are read.
    block_mask.states = torch.randint_like(block_mask.states, 3)
    options = {"block_mask": block_mask, "mask_mod": lambda b, h, q, k: (q + k) % 5 != 0}
    assert_same(random_inputs(), balanced(block_mask), **options)


@with_two_and_four
@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (3, 17), (1, 1), (0, 9), (9, 0)])
@on_every_rank
def test_uneven_and_empty_shards_of_two_sequences_give_the_same(ranks, queries, keys):
    layout, key_layout = SequenceLayout.contiguous(queries, ranks), balanced(None, keys)
    inputs = random_inputs(queries, keys, key_batch=1, key_heads=1)
    assert_same(inputs, layout, key_layout=key_layout, mask_mod=lambda b, h, q, k: k <= 2 * q)


@with_four
@pytest.mark.parametrize("steps", [1, 3, 1000])
@on_every_rank
def test_any_owners_and_any_number_of_steps_give_the_same(ranks, steps):
    layout = SequenceLayout(torch.randint(3, (17,)).tolist(), LENGTH, ranks, block_size=12)
    assert_same(random_inputs(), layout, steps=steps, mask_mod=CAUSAL)


@with_four
@on_every_rank
def test_each_subgroup_attends_to_its_own_sequence(ranks):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    length = 40 + 30 * (dist.get_rank() % 2)
    inputs = random_inputs(length, length)
    assert_same(inputs, balanced(CAUSAL, length, group), group=group, mask_mod=CAUSAL)


@with_two
@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min])
@on_every_rank
def test_rows_with_huge_scores_throughout_keep_their_gradients(ranks, bias):
    inputs, layout = random_inputs(), balanced(None)

    def score_mod(score, b, h, q, k):
        return score + torch.where(q % 2 == 0, bias, 0.0)

    assert_same(inputs, layout, score_mod=score_mod, steps=3)


@with_two_and_four
@on_every_rank
def test_default_layout_is_equal_runs_in_the_order_of_ranks(ranks):
    inputs = [torch.randn(1, 48, 2, 8).transpose(1, 2) for _ in range(3)]
    local = [x.chunk(ranks, 2)[dist.get_rank()] for x in inputs]
    output = context_parallel_attention(*local, mask_mod=CAUSAL)
    assert_close(output, flex_attention(*inputs, mask_mod=CAUSAL).chunk(ranks, 2)[dist.get_rank()])
    assert output.transpose(1, 2).is_contiguous()


def assert_accurate(device, dtype, length, block_size, dim):
    """Holds the whole results to the oracle's bound for a single process."""
    shapes = [(2, heads, length, dim) for heads in (4, 2, 2, 4)]
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    inputs = Inputs(*inputs, torch.randn(2, 4, length).to(device))
    ranks, score_mod = dist.get_world_size(), mods.alibi(4)
    layout = SequenceLayout.balanced(CAUSAL, length, ranks, block_size, device="cpu")
    local = shards(inputs, layout)
    options = {"enable_gqa": True, "return_lse": True, "mask_mod": CAUSAL}
    results = context_parallel_attention(*local, score_mod, **options, layout=layout, steps=3)
    gradients = torch.autograd.grad(results, local, [layout.shard(x, 2) for x in inputs[3:]])
    assert [x.dtype for x in (*results, *gradients)] == [dtype, torch.float32, *[dtype] * 3]
    wholes = [layout.unshard(x.detach(), 2) for x in (*results, *gradients)]
    Oracle(inputs, score_mod, CAUSAL, None).check(Results(*wholes))


@with_two_and_four
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_every_rank
def test_error_against_float64_is_within_a_single_process_bound(ranks, dtype):
    assert_accurate("cpu", dtype, 150, 8, 16)


def sent_bytes(run):
    """What `run` returns, and the bytes that all ranks together hand to collectives meanwhile."""
    with (
        mock.patch.object(exchange, "all_to_all_single", wraps=dist.all_to_all_single) as keys,
        mock.patch.object(routes, "all_gather", wraps=routes.all_gather) as needs,
    ):
        result = run()
    calls = keys.call_args_list + needs.call_args_list
    return result, sum(from_every_rank(sum(call.args[1].nbytes for call in calls)))


def assert_a_window_sends_little(device, dtype, dim):
    length, window = 32768, mods.sliding_window(1024)
    inputs = [torch.randn(1, 1, length, dim).to(device, dtype).requires_grad_() for _ in range(3)]
    expected = flex_attention(*inputs, mask_mod=window)
    expected = expected, *torch.autograd.grad(expected, inputs, inputs[0])
    # If all keys and values travelled: in each pass, and then their gradients.
    everything = 3 * (inputs[1].nbytes + inputs[2].nbytes)
    layout = SequenceLayout.balanced(window, length, 2, device=device)
    local = shards(inputs, layout)

    def run():
        output = context_parallel_attention(*local, mask_mod=window, layout=layout)
        return output, *torch.autograd.grad(output, local, local[0])

    results, sent = sent_bytes(run)
    assert 0 < sent < everything / 10
    for result, wanted in zip(results, expected, strict=True):
        # Both round each step's share, so they differ by some ulps of the largest.
        tolerance = max(4 * torch.finfo(dtype).eps, 2e-5) * wanted.abs().max().item()
        torch.testing.assert_close(result, layout.shard(wanted, 2), rtol=0, atol=tolerance)


@pytest.mark.any_torch
@with_two
@on_every_rank
def test_under_a_window_less_than_a_tenth_of_the_keys_travel(ranks):
    assert_a_window_sends_little("cpu", torch.float32, 8)


@with_two_and_four
@pytest.mark.parametrize("by", ["mask_mod", "block_mask", "cu_seq"])
@on_every_rank
def test_only_the_blocks_of_a_ranks_own_documents_travel(ranks, by):
    length = 256 * ranks
    x = torch.randn(1, 2, 256, 8)
    ends = torch.tensor([0, 130, 256, *range(512, length + 1, 256)])

    def blocks_sent():
        mask = mods.packed_documents(ends, length)
        blocks = create_block_mask(mask, None, None, length, length, "cpu")
        option = {"mask_mod": mask, "block_mask": blocks, "cu_seq": ends}[by]
        _, sent = sent_bytes(lambda: context_parallel_attention(x, x, x, **{by: option}))
        return sent // x.nbytes

    assert blocks_sent() == 0
    ends[2] += 1  # The second rank now needs one block of the first, and the first one of its.
    assert blocks_sent() == 2


@with_two
@on_every_rank
def test_a_key_travels_if_any_row_or_head_keeps_it(ranks):
    def mask(b, h, q, k):
        return (q // 256 == k // 256) | ((b == 1) & (h == 3) & (q == 300) & (k == 7))

    layout = SequenceLayout.contiguous(512, ranks)
    with mock.patch.object(context_call, "_SURVEY_BYTES", 1):
        assert_same(random_inputs(512, 512), layout, mask_mod=mask)


def assert_documents_match_one_process(device, dtype, dim, attend=context_parallel_attention):
    """A NaN in one of them must also stay there."""
    ends = torch.tensor([0, 50, 50, 51, 180, 200], device=device)  # The last tokens are in none.
    shapes = [(1, heads, LENGTH, dim) for heads in (4, 2, 2, 4)]
    *inputs, upstream = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    bias = torch.randn(LENGTH).to(device).requires_grad_()
    options = {"score_mod": lambda score, b, h, q, k: score + bias[k], "enable_gqa": True}
    documents = mods.packed_documents(ends, LENGTH) & CAUSAL & (lambda b, h, q, k: q < 200)
    wide = [x.float() for x in inputs]
    expected = flex_attention(*wide, **options, mask_mod=documents)
    expected = expected, *torch.autograd.grad(expected, [*wide, bias], upstream.float())

    layout, is_clean = balanced(CAUSAL), torch.arange(LENGTH, device=device) >= 50
    local = shards([x.where(is_clean[:, None], torch.nan) for x in inputs], layout)
    output = attend(*local, **options, mask_mod=CAUSAL, cu_seq=ends, layout=layout)
    *gradients, of_bias = torch.autograd.grad(output, [*local, bias], layout.shard(upstream, 2))
    results = [layout.unshard(x.detach(), 2) for x in (output, *gradients)]
    results = [*results, summed(of_bias)[:, None]]
    for result, wanted in zip(results, (*expected[:4], expected[4][:, None]), strict=True):
        assert result[..., ~is_clean, :].isnan().all()
        tolerance = max(4 * torch.finfo(dtype).eps, 2e-5) * wanted.abs().max().item()
        assert (result - wanted)[..., is_clean, :].abs().max() <= tolerance


@with_two_and_four
@on_every_rank
def test_packed_documents_match_one_process_and_keep_their_nan(ranks):
    assert_documents_match_one_process("cpu", torch.float32, 16)


NCCL, GLOO = (1, "nccl", "spawn"), (2, "gloo", "spawn")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [GLOO], indirect=True)
@on_every_rank
def test_two_processes_on_one_gpu_send_little_and_take_documents(ranks):
    assert_a_window_sends_little("cuda", torch.bfloat16, 128)
    compiled = torch.compile(context_parallel_attention, fullgraph=True, backend="aot_eager")
    assert_documents_match_one_process("cuda", torch.bfloat16, 64, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [NCCL], indirect=True)
@on_every_rank
def test_a_cuda_graph_replays_the_call(ranks):
    x, graph = torch.randn(1, 2, 300, 64, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    context_parallel_attention(x, x, x, mask_mod=CAUSAL)
    with torch.cuda.graph(graph):
        output = context_parallel_attention(x, x, x, mask_mod=CAUSAL)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(output, context_parallel_attention(x, x, x, mask_mod=CAUSAL))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [NCCL, GLOO], indirect=True, ids=["nccl", "gloo"])
@on_every_rank
def test_gpu_gives_single_process_results_and_shares_errors(ranks):
    torch.cuda.set_device(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_accurate("cuda", torch.bfloat16, 900, 128, 64)
    x = torch.ones(1, 1, 8, 64, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="steps must be positive"):
        context_parallel_attention(x, x, x, steps=dist.get_rank())


@with_four
@on_every_rank
def test_all_ranks_and_steps_run_one_program_that_skips_what_one_process_does(ranks):
    length, mask = 2048, mods.sliding_window(700) | mods.sinks(4)
    x, layout = torch.randn(1, 1, length, 8), SequenceLayout.balanced(mask, length, 4, device="cpu")
    with mock.patch.object(_operators, "flex_attention", wraps=_operators.flex_attention) as spy:
        context_parallel_attention(*shards([x] * 3, layout), mask_mod=mask, layout=layout)
    programs, tiles = set(), torch.zeros(3, dtype=torch.int64)
    for program, captures, query, key, *_ in [call.args for call in spy.call_args_list]:
        assert key.size(2) <= length // 4
        programs.add((program, *[(capture.dtype, capture.dim()) for capture in captures]))
        call = Call(program, captures, (1, 1, query.size(2), key.size(2)), None, (0, 0))
        tiles += call.survey(1, 1, (64, 64), exact=False).flatten().bincount(minlength=3)
    assert len(set.union(*from_every_rank(programs))) == 1
    expected = explain(x, x, x, mask_mod=mask).tiles.flatten().bincount()
    assert summed(tiles).tolist()[1:] == expected.tolist()[1:]


@with_two
@on_every_rank
def test_transfers_start_before_the_kernel_that_hides_them(ranks):
    events = []

    def noting(letter, function):
        def noted(*arguments, **options):
            events.append(letter)
            result = function(*arguments, **options)
            if not options.get("async_op"):
                return result
            return mock.Mock(wait=noting(letter.lower(), result.wait))

        return noted

    spies = [(exchange, "all_to_all_single", "T"), (_operators, "flex_attention", "F")]
    spies += [(_operators, "flex_attention_backward", "B")]
    x = torch.randn(1, 1, 12, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        for module, name, letter in spies:
            patch.setattr(module, name, noting(letter, getattr(module, name)))
        context_parallel_attention(x, x, x, steps=3).sum().backward()
        # A capital starts a transfer or a kernel, and a small letter waits for a transfer.
        assert "".join(events) == "TF tTF tTF tF   TB tTBT tTBtT tBtT t".replace(" ", "")
        events.clear()
        context_parallel_attention(x, x.detach(), x.detach(), steps=1).sum().backward()
        assert "".join(events) == "TF tF   TB tB".replace(" ", "")


@with_two
@on_every_rank
def test_dropout_drops_other_pairs_on_each_rank_and_step_and_the_same_backward(ranks):
    query = key = torch.zeros(1, 1, 32, 8)
    value = torch.eye(64).chunk(2)[dist.get_rank()][None, None].requires_grad_()
    weights = context_parallel_attention(query, key, value, dropout_p=0.25, steps=2)[0, 0]
    kept = weights != 0
    assert_close(weights, kept / (64 * 0.75))
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.05)
    assert not torch.equal(*from_every_rank(kept))
    assert not torch.equal(kept[:, :16], kept[:, 16:32])
    weights.sum().backward()
    assert_close(value.grad[0, 0, :, 0], summed(weights.detach().sum(0)).chunk(2)[dist.get_rank()])


@with_two
@on_every_rank
def test_works_with_inference_mode_checkpointing_and_autocast(ranks):
    layout = balanced(CAUSAL)
    local = shards(random_inputs(), layout)

    def attend(*inputs):
        return context_parallel_attention(*inputs, enable_gqa=True, mask_mod=CAUSAL, layout=layout)

    with torch.inference_mode():
        inferred = attend(*local)
    expected = torch.autograd.grad(output := attend(*local), local, output)
    assert torch.equal(inferred, output)
    checkpointed = checkpoint(attend, *local, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(checkpointed, local, output), expected)
    with torch.autocast("cpu", torch.bfloat16):
        cast = attend(*local)
    assert torch.equal(cast, attend(*[x.bfloat16() for x in local]))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(attend(*local).sum(), local, create_graph=True)


@with_two
@on_every_rank
def test_one_graph_serves_a_new_layout_and_compares_the_ranks(ranks):
    def layer(x, layout):
        output = context_parallel_attention(x.sin(), x, x, mask_mod=CAUSAL, layout=layout)
        return output.cos()

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    x = (torch.randn(1, 2, 20, 8) + dist.get_rank()).requires_grad_()
    layouts = [SequenceLayout(owners, 40, 2, 10) for owners in ([0, 1, 1, 0], [1, 0, 1, 0])]
    for layout in layouts:
        results = [function(x, layout) for function in (layer, compiled)]
        assert_close(*results)
        assert_close(*[torch.autograd.grad(result.sum(), x)[0] for result in results])
    with pytest.raises(ValueError, match="layout must be the same on every rank"):
        compiled(x, layouts[dist.get_rank()])
    assert counter.frame_count == 1


@pytest.mark.any_torch
@with_two
@on_every_rank
def test_documents_and_learned_captures_compile_as_one_graph(ranks):
    compiled = torch.compile(context_parallel_attention, fullgraph=True, backend="aot_eager")
    assert_documents_match_one_process("cpu", torch.float32, 16, compiled)


@with_two_and_four
@on_every_rank
def test_unshard_undoes_shard_and_sums_the_gradients(ranks):
    layout = balanced(CAUSAL)
    for dtype in (torch.bool, torch.int16, torch.float64):
        whole = torch.randint(9, (2, LENGTH, 3)).to(dtype)
        local = layout.shard(whole, -2)
        assert torch.equal(local, whole[:, layout.positions(dist.get_rank())])
        assert torch.equal(layout.unshard(local, -2), whole)
    layout.unshard(local.requires_grad_(), 1).backward(whole * (dist.get_rank() + 1))
    assert torch.equal(local.grad, local * sum(range(1, ranks + 1)))


def faults(ranks):
    """What one rank changes in a right call, and the error that all must then raise."""
    x, layout = torch.ones(2, 2, 32, 8), SequenceLayout.contiguous(32 * ranks, ranks)
    short = create_block_mask(CAUSAL, None, None, 32, 32, "cpu")
    coarse = create_block_mask(CAUSAL, None, None, 32 * ranks, 32 * ranks, "cpu", 64)
    ends = torch.tensor([0, 9, 32])

    def each(tensor):
        return {"query": tensor, "key": tensor, "value": tensor}

    return [
        (each(x[:, :, :31]), ValueError, "query's shape must be the same on every rank"),
        (each(x[:, :, :31]) | {"layout": layout}, ValueError, "must have the 32 tokens"),
        (each(x[:1]), ValueError, r"got \[2, 2, \d+, 8\] on rank 0 and \[1, 2, \d+, 8\] on rank 1"),
        (each(x.half()), ValueError, "dtype must be the same on every rank"),
        (each(x.double()), ValueError, "got torch.float64"),
        ({"query": x[0]}, ValueError, r"got shape \(2, 32, 8\)"),
        ({"key": x[..., :4]}, ValueError, "key"),
        ({"value": x[:, :, :31]}, ValueError, "value"),
        ({"value": x.half()}, ValueError, "value"),
        ({"value": x[..., :4]}, ValueError, "value's shape must be the same"),
        ({"value": None}, TypeError, "value must be a tensor, got NoneType"),
        ({"key": x.clone().requires_grad_()}, ValueError, "needs a gradient must be the same"),
        ({"scale": 2}, ValueError, "scale must be the same"),
        ({"dropout_p": 2}, ValueError, r"dropout_p must be in \[0, 1\]"),
        ({"steps": 1}, ValueError, "steps must be the same"),
        ({"steps": 0}, ValueError, "steps must be positive"),
        ({"mask_mod": CAUSAL}, ValueError, "number of masks must be the same"),
        ({"mask_mod": lambda b, h, q, k: q > 0 and k > 0}, TypeError, "bool|and"),
        ({"score_mod": lambda *_: {}["oops"]}, (KeyError, RuntimeError), "oops"),
        ({"block_mask": short}, ValueError, "block_mask was made for 32 queries"),
        ({"block_mask": coarse}, ValueError, "multiple of block_mask's, 64, got 32"),
        ({"layout": balanced(CAUSAL, 32 * ranks)}, ValueError, "layout must be the same"),
        ({"layout": SequenceLayout.contiguous(32, 1)}, ValueError, "ranks, got one for 1"),
        ({"cu_seq": ends}, ValueError, "cu_seq needs a batch of one"),
        ({"cu_seq": ends.float()}, (TypeError, ValueError), "cu_seq must be .*got torch.float32"),
        (each(x[:1]) | {"cu_seq": ends.flip(0)}, ValueError, "cu_seq must rise from 0"),
        ({"key_layout": "zigzag"}, TypeError, "key_layout must be a SequenceLayout, got str"),
    ]


@with_two_and_four
@on_every_rank
def test_one_ranks_mistake_raises_on_every_rank_and_leaves_the_group_usable(ranks):
    x, is_wrong = torch.ones(2, 2, 32, 8), dist.get_rank() == 1
    right = {"query": x, "key": x, "value": x, "steps": 2}
    for change, error, message in faults(ranks):
        with pytest.raises(error, match=message) as caught:
            context_parallel_attention(**right | (change if is_wrong else {}))
        assert is_wrong or "rank 1" in str(caught.value)
    for wrong in (x[:, :, :31], x[:1], x.half(), None):
        with pytest.raises((ValueError, TypeError), match=r"SequenceLayout\.unshard"):
            SequenceLayout.contiguous(32 * ranks, ranks).unshard(wrong if is_wrong else x, 2)
    assert_close(context_parallel_attention(**right), x)


@with_two
@on_every_rank
def test_without_rank_checks_only_the_data_travels(ranks):
    x = torch.ones(1, 1, 8, 8)
    assert get_rank_checks()
    set_rank_checks(False)
    try:
        with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
            assert_close(context_parallel_attention(x, x, x), x)
    finally:
        set_rank_checks(True)
