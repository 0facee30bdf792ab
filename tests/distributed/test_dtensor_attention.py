"""`flex_attention` on DTensors against the same call on whole tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from operator_rules import OperatorSpy
from ranks import assert_close, on_every_rank, whole, with_four, with_two, with_two_and_four
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from torchkeel.attention import (
    AuxRequest,
    context_parallel_attention,
    create_block_mask,
    flex_attention,
)

BATCH, HEADS, WHOLE = Shard(0), Shard(1), Replicate()
LENGTH = 40


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def spread(tensor, mesh, placements):
    shards = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return shards.requires_grad_()


def assert_same(mesh, placements, key_placements=None, sizes=(4, 8, 4), attend=flex_attention):
    """With a mask and a learned bias that differ in every sequence and head."""
    batch, heads, key_heads = sizes
    shapes = (heads, 8), (key_heads, 8), (key_heads, 4)
    inputs = [torch.randn(batch, n, LENGTH, dim, requires_grad=True) for n, dim in shapes]
    slopes = torch.randn(batch, heads, requires_grad=True)

    def score_mod(score, b, h, q, k):
        return score + slopes[b, h] * (q - k) / 16

    def mask(b, h, q, k):
        return (q - k).abs() <= 5 * b + 2 * h

    block_mask = create_block_mask(mask, batch, heads, LENGTH, LENGTH, "cpu", 4)
    options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True, max_scores=True)}
    output, aux = flex_attention(*inputs, score_mod, block_mask, **options)
    upstream = torch.randn(output.shape), torch.randn(aux.lse.shape)
    expected = output, *aux, *torch.autograd.grad((output, aux.lse), [*inputs, slopes], upstream)

    layouts = placements, *[key_placements or placements] * 2
    inputs = [spread(x, mesh, layout) for x, layout in zip(inputs, layouts, strict=True)]
    output, aux = attend(*inputs, score_mod, block_mask, **options)
    assert [list(result.placements) for result in (output, *aux)] == [placements] * 3
    upstream = [spread(gradient, mesh, placements).detach() for gradient in upstream]
    results = output, *aux, *torch.autograd.grad((output, aux.lse), [*inputs, slopes], upstream)
    for actual, reference in zip(results, expected, strict=True):
        assert_close(whole(actual), reference)


@with_two_and_four
@pytest.mark.parametrize("placement", [BATCH, HEADS, WHOLE], ids=str)
@on_every_rank
def test_modifications_and_block_masks_see_global_batch_and_head(ranks, placement):
    assert_same(mesh_of(ranks), [placement])


@with_two_and_four
@pytest.mark.parametrize("sizes", [(3, 5, 5), (1, 4, 1), (2, 6, 3), (2, 8, 2), (1, 14, 7)], ids=str)
@on_every_rank
def test_uneven_shards_and_groups_of_heads_that_span_ranks_give_the_same(ranks, sizes):
    for placement in (BATCH, HEADS):
        assert_same(mesh_of(ranks), [placement], sizes=sizes)


@with_four
@pytest.mark.parametrize(
    "placements", [[BATCH, HEADS], [HEADS, HEADS], [WHOLE, HEADS], [BATCH, BATCH]], ids=str
)
@on_every_rank
def test_mesh_of_two_dimensions_gives_the_same(ranks, placements):
    assert_same(mesh_of(2, 2), placements, sizes=(3, 6, 3))
    if placements[0] == placements[1]:  # One dimension is cut twice, and now evenly.
        assert_same(mesh_of(2, 2), placements)


@with_two
@pytest.mark.parametrize("key_placement", [WHOLE, BATCH, Shard(2)], ids=str)
@on_every_rank
def test_keys_and_values_are_moved_to_match_the_query(ranks, key_placement):
    assert_same(mesh_of(2), [HEADS], [key_placement])


@with_two
@on_every_rank
def test_captured_dtensor_shared_keys_and_a_partial_query_give_the_same(ranks):
    mesh = mesh_of(2)
    x, shared = torch.randn(2, LENGTH, 4, 8).transpose(1, 2), torch.randn(1, 4, LENGTH, 8)

    def run(query, key, slopes):
        output = flex_attention(query, key, key, lambda s, b, h, q, k: s + slopes[h] * k / 16)
        return output, *torch.autograd.grad(whole(output).square().sum(), (key, slopes))

    slopes = torch.randn(4)
    expected = run(x, shared.requires_grad_(), slopes.requires_grad_())
    queries = [spread(x, mesh, [BATCH]), spread(x, mesh, [HEADS])]
    for query in (*queries, DTensor.from_local(x / 2, mesh, [Partial()])):
        results = run(query, spread(shared, mesh, [WHOLE]), spread(slopes, mesh, [Shard(0)]))
        for actual, reference in zip(results, expected, strict=True):
            assert_close(actual.full_tensor(), reference)


@with_four
@on_every_rank
def test_dropout_differs_between_shards_and_agrees_between_replicas(ranks):
    mesh = mesh_of(2, 2)
    x = spread(torch.eye(16).expand(1, 2, 16, 16), mesh, [WHOLE, HEADS])
    local = flex_attention(x, x, x, dropout_p=0.5).to_local().detach()
    parts = [torch.empty_like(local) for _ in range(4)]
    dist.all_gather(parts, local)
    assert [torch.equal(parts[0], part) for part in parts] == [True, False, True, False]


@with_two
@on_every_rank
def test_precision_reaches_the_shards(ranks):
    x = spread(torch.eye(16).expand(1, 2, 16, 16), mesh_of(2), [HEADS])
    with pytest.raises(NotImplementedError, match='no gradients with precision="8bit"'):
        flex_attention(x, x, x, precision="8bit")
    with torch.no_grad(), OperatorSpy(lambda _, arguments, __: arguments[-1]) as spy:
        flex_attention(x, x, x, precision="8bit")
    assert spy.seen == [True]


@pytest.mark.any_torch
@with_two
@on_every_rank
def test_compiles_as_one_graph(ranks):
    attend = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    assert_same(mesh_of(2), [HEADS], sizes=(2, 4, 1), attend=attend)


@with_four
@on_every_rank
def test_one_ranks_mistake_raises_on_every_rank_of_the_mesh(ranks):
    mesh, local = mesh_of(2, 2), torch.ones(1, 2, 8, 8)

    def placed(tensor, placements=(BATCH, HEADS), **options):
        return DTensor.from_local(tensor, mesh, placements, **options)

    def each(tensor):
        return {"query": tensor, "key": tensor, "value": tensor}

    x = placed(local)
    mask = create_block_mask(lambda b, h, q, k: k <= q, 1, 2, 8, 8, "cpu")
    for change, error, message in [
        (each(placed(local[:, :, :7])), ValueError, "query's shape must be the same on every rank"),
        (each(placed(local.half())), ValueError, "dtype must be the same"),
        (
            {"key": placed(local[:, :1], shape=x.shape, stride=x.stride())},
            ValueError,
            "part of key",
        ),
        ({"key": placed(local[:, :, :7])}, ValueError, "the same length"),
        ({"query": local}, TypeError, "query must be a DTensor on .* got Tensor"),
        (each(placed(local, [BATCH, Shard(2)])), ValueError, "call context_parallel_attention"),
        ({"block_mask": mask}, ValueError, "1 or 4 heads, got 1 and 2"),
        ({"score_mod": lambda score: score}, TypeError, "score_mod|argument"),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(**each(x) | (change if dist.get_rank() == 3 else {}))
    with pytest.raises(TypeError, match="must be plain tensors, got a DTensor"):
        context_parallel_attention(x, x, x)
    assert_close(flex_attention(x, x, x).to_local(), local)
