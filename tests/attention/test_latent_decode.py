"""Decoding from one wide key head whose first features are the value."""

import pytest
import torch
from decode_reference import LENGTHS, Case
from faults import assert_spoils_only, results_despite_fault

from torchkeel.attention import decode


class LatentCase(Case):
    def __init__(self, device, lengths, queries, heads, dims=(576, 512), dtype=torch.bfloat16):
        super().__init__(device, lengths, queries, heads, dims, dtype)
        self.value = self.key[..., : dims[1]]

    def run_on_pages(self, pool, table, *arguments, **options):
        tensors = self.query, pool, pool[..., : self.value.size(-1)], self.lengths
        return decode(*tensors, *arguments, page_table=table, return_lse=True, **options)


@pytest.mark.parametrize(
    ("queries", "heads", "dims", "dtype"),
    [
        (1, (16, 1), (576, 512), torch.bfloat16),
        (3, (40, 1), (576, 512), torch.bfloat16),
        (2, (10, 2), (288, 256), torch.float16),
        (1, (4, 1), (328, 264), torch.bfloat16),
        (1, (4, 1), (576, 512), torch.float32),
    ],
)
def test_few_and_many_heads_are_accurate_with_and_without_splits(
    device, queries, heads, dims, dtype
):
    case = LatentCase(device, LENGTHS, queries, heads, dims, dtype)
    for splits in 0, 1, 3:
        case.check(case.run(splits=splits))
    case.check(case.run(causal=False), is_causal=False)


def test_values_of_their_own_give_the_same(device):
    case = LatentCase(device, LENGTHS, 1, (16, 1))
    case.value = case.value.clone()
    case.check(case.run())


@pytest.mark.sanitizer
def test_pages_and_modifications_are_accurate(device):
    def window(b, h, q, k):
        return (q - k < 150 + 64 * (h == 70)) | (k < 4)

    def rising(score, b, h, q, k):
        return score + (k - q) * torch.exp2(-(h % 8 + 1.0))

    case = LatentCase(device, [700, 130, 2], 2, (72, 1))
    for page_size in 64, 7, 96, 128:
        pool, _, table = case.paged(page_size)
        results = case.run_on_pages(pool, table, rising, mask_mod=window, splits=2)
        case.check(results, rising, window)


@pytest.mark.sanitizer
def test_an_evicted_page_is_masked_and_a_wrong_one_spoils_its_sequence(device):
    case = LatentCase(device, [300, 100], 1, (16, 1))
    pool, _, table = case.paged(16)
    table[:, 2] = -1
    wanted = case.run_on_pages(pool, table)
    case.check(wanted, mask_mod=lambda b, h, q, k: k // 16 != 2)
    table[0, 9] = 999
    results = results_despite_fault(device, "got 999", lambda: case.run_on_pages(pool, table))
    if results:
        assert_spoils_only(0, results, wanted)
