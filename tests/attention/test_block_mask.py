"""Block masks agree with torch's, attribute by attribute."""

import copy

import pytest
import torch
from example import Example
from faults import results_despite_fault
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    mods,
    noop_mask,
    or_masks,
)
from torchkeel.testing.attention.workloads import causal
from torchkeel.testing.footprint import peak_bytes

LISTS = ["kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"]
LISTS += [f"full_{name}" for name in LISTS]


def uneven(b, h, q, k):
    return (k <= q + 40 * b) & (q - k < 300 - 100 * h) | (k < 3)


def assert_same(ours, theirs):
    for name in LISTS:
        torch.testing.assert_close({name: getattr(ours, name)}, {name: getattr(theirs, name)})
    torch.testing.assert_close(ours.to_dense(), theirs.to_dense())
    for name in ("shape", "seq_lengths", "BLOCK_SIZE"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.numel() == theirs.numel()


@pytest.mark.parametrize("block_size", [128, 7, (32, 64), (1, 500)], ids=str)
def test_create_block_mask_equals_torchs(device, block_size):
    for sizes in [(2, 3, 384, 512), (None, None, 1, 1), (None, 2, 300, 129)]:
        ours = create_block_mask(uneven, *sizes, device, block_size)
        assert_same(ours, torch_flex.create_block_mask(uneven, *sizes, device, block_size))
        assert ours.mask_mod is uneven


def test_sparsity_is_the_percentage_of_skipped_blocks():
    assert create_block_mask(causal, 2, None, 512, 512, "cpu").sparsity() == 100 * 6 / 16


def test_a_long_context_needs_no_dense_mask(device):
    length = 2**18  # The dense mask would take 64 GiB.
    documents = torch.arange(length, device=device) // 1024

    def mask_mod(b, h, q, k):
        return (documents[q] == documents[k]) & (k <= q)

    mask = create_block_mask(mask_mod, None, None, length, length, device)
    assert (mask.kv_num_blocks == 1).all()
    assert torch.equal(mask.full_kv_num_blocks.flatten().cpu(), torch.arange(2048).int() % 8)


def test_a_block_mask_for_128k_packed_tokens_takes_under_100_mb(device):
    length, generator = 2**17, torch.Generator().manual_seed(0)
    ids = (torch.rand(length, generator=generator) < 5e-4).cumsum(0).to(device)
    mask_mod, masks = mods.documents(ids) & mods.causal(), []

    def create():
        masks.append(create_block_mask(mask_mod, None, None, length, length, device))

    create()  # What is loaded once is not the call's.
    assert peak_bytes(create, device) < 100e6
    first, last = ids[::128], ids[127::128]
    below = torch.ones(1024, 1024, dtype=torch.bool, device=device).tril(-1)
    states = (below & (first[:, None] == last)).byte() + (below & (last[:, None] == first)).byte()
    assert torch.equal(masks[1].states[0, 0], states.fill_diagonal_(1))


def shuffled(counts, indices):
    """The same lists in another order, with nonsense after their ends."""
    unused = torch.arange(indices.size(-1), device=counts.device) >= counts.unsqueeze(-1)
    order = (torch.rand(indices.shape, device=counts.device) + 2 * unused).argsort(-1)
    return counts, indices.gather(-1, order).masked_fill(unused, 10**6)


def test_from_kv_blocks_takes_lists_in_any_order(device):
    mask = create_block_mask(uneven, 2, 3, 300, 400, device, 32)
    partial = shuffled(mask.kv_num_blocks, mask.kv_indices)
    full = shuffled(mask.full_kv_num_blocks, mask.full_kv_indices)
    rebuilt = BlockMask.from_kv_blocks(*partial, *full, 32, uneven, (300, 400))
    assert torch.equal(rebuilt.states, mask.states)
    assert torch.equal(rebuilt.kv_indices, partial[1])


def test_from_kv_blocks_has_torchs_defaults():
    counts = torch.tensor([[[1, 2]]], dtype=torch.int32)
    indices = torch.tensor([[[[2, 0, 0], [1, 0, 0]]]], dtype=torch.int32)
    ours = BlockMask.from_kv_blocks(counts, indices)
    assert_same(ours, torch_flex.BlockMask.from_kv_blocks(counts, indices))
    assert ours.mask_mod is noop_mask


def test_lists_may_be_narrower_than_the_keys_and_have_no_batch():
    counts, indices = torch.tensor([1, 1]), torch.tensor([[3], [0]])
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=1, seq_lengths=(2, 4))
    query, value = torch.randn(2, 2, 2, 8), torch.randn(2, 2, 4, 8)
    assert mask.shape == (2, 4)
    assert torch.equal(flex_attention(query, value, value, block_mask=mask), value[:, :, [3, 0]])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_indices_may_be_too_narrow_to_count_the_blocks(dtype):
    counts, indices = torch.ones(1, dtype=dtype), torch.tensor([[100]], dtype=dtype)
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=1, seq_lengths=(1, 300))
    assert mask.to_dense().nonzero().tolist() == [[0, 100]]


def test_a_listed_block_that_does_not_exist_holds_no_pairs():
    mask = BlockMask.from_kv_blocks(torch.tensor([3]), torch.tensor([[-1, 1, 3]]))
    assert mask.to_dense().tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("count", "column", "message"),
    [(3, 1, "count of blocks"), (-1, 1, "count of blocks"), (2, 9, "got 9"), (2, -2, "got -2")],
)
def test_a_wrong_count_or_block_is_an_error(device, count, column, message):
    counts, columns = (torch.tensor(x, device=device) for x in ([count], [[0, column]]))
    results_despite_fault(
        device, f"BlockMask: .*{message}", lambda: BlockMask.from_kv_blocks(counts, columns).states
    )


def test_torchs_block_mask_is_accepted(device):
    example = Example(device)
    example.block_mask = torch_flex.create_block_mask(example.mask_mod, 1, 1, 150, 150, device)
    example.check(example.run())


def test_a_replaced_mask_mod_decides_in_partial_blocks():
    mask = create_block_mask(causal, None, None, 4, 4, "cpu")
    mask.mask_mod = lambda b, h, q, k: q == k
    x = torch.randn(1, 1, 4, 8)
    assert torch.equal(flex_attention(x, x, x, block_mask=mask), x)


def test_mask_mod_also_applies_in_the_full_blocks_of_a_block_mask(device):
    example = Example(device, length=300)
    mask = create_block_mask(causal, None, None, 300, 300, device)
    assert mask.full_kv_num_blocks.any()
    options = {"score_mod": example.score_mod, "block_mask": mask}
    documents = example.documents

    def attend(*tensors):
        return flex_attention(
            *tensors, mask_mod=lambda b, h, q, k: documents[q] == documents[k], **options
        )

    example.check(example.run(attend))


def test_to_and_deepcopy_keep_everything(device):
    mask = create_block_mask(uneven, 2, 3, 300, 400, "cpu")
    assert mask.kv_indices.is_cpu
    assert mask.to(device).kv_indices.device.type == device
    assert_same(mask.to(device).to("cpu"), copy.deepcopy(mask))


def test_repr_is_one_line():
    assert repr(create_block_mask(causal, None, None, 256, 256, "cpu")) == (
        "BlockMask(shape=(1, 1, 256, 256), BLOCK_SIZE=(128, 128), sparsity=25.00%, mask_mod=causal)"
    )


def test_create_mask_equals_torchs(device):
    wanted = torch_flex.create_mask(uneven, 2, 3, 70, 130, device)
    assert torch.equal(create_mask(uneven, 2, 3, 70, 130, device), wanted)


def test_create_mask_of_a_score_mod_is_false_where_it_gives_minus_infinity():
    def score_mod(score, b, h, q, k, fill=-torch.inf):
        return torch.where(k <= q, score - 1e9, fill)

    assert torch.equal(create_mask(score_mod, 1, 1, 4, 4, "cpu")[0, 0], torch.ones(4, 4).tril() > 0)


@pytest.mark.parametrize("count", range(3))
def test_and_masks_and_or_masks_equal_torchs(count):
    masks = [causal, lambda b, h, q, k: k % 3 == 0][:count]
    for ours, theirs in [(and_masks, torch_flex.and_masks), (or_masks, torch_flex.or_masks)]:
        wanted = torch_flex.create_mask(theirs(*masks), 1, 1, 9, 9, "cpu")
        assert torch.equal(create_mask(ours(*masks), 1, 1, 9, 9, "cpu"), wanted)
        assert torch.equal(create_mask(theirs(*masks), 1, 1, 9, 9, "cpu"), wanted)
