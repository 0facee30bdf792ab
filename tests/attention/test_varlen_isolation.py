"""Nothing in one sequence, or outside all of them, changes a bit of another's results."""

import math
import random

import pytest
import torch
from packed_reference import Packed, Paged
from torch_settings import deterministic

SEEDS = range(12)
DTYPES = [torch.bfloat16, torch.float32]
POISONS = [math.nan, math.inf, -math.inf]
# Most put a boundary inside a tile.
LENGTHS = [0, 1, 2, 7, 31, 50, 63, 64, 65, 100, 127, 128, 129, 200]


class Trial:
    """Random sequences, one of which is the victim."""

    def __init__(self, device, dtype, seed, dims=(64, 64)):
        self.dice = dice = random.Random(seed)
        queries = dice.choices(LENGTHS, k=5)
        keys = list(queries) if seed % 2 else dice.choices(LENGTHS, k=5)
        self.victim = dice.randrange(5)
        queries[self.victim] += 3
        keys[self.victim] += 3
        slots = [length + dice.choice([0, 1, 70]) for length in keys] if seed % 3 else None
        spare, heads = dice.choice([0, 5, 140]), dice.choice([(2, 2), (6, 2)])
        self.packed = Packed(
            device, queries, keys, slots=slots, spare=spare, dtype=dtype, dims=dims, heads=heads
        )
        self.window = dice.choice([(-1, -1), (-1, 0), (40, 5)])
        self.poison = dice.choice(POISONS)
        self.others = [number for number in range(5) if number != self.victim]

    def spoil_victim(self, number):
        """Poisons one of its inputs: throughout, or only beside a boundary."""
        rows = self.packed.keys if number in (1, 2) else self.packed.queries
        tokens = self.dice.choice([slice(None), 0, int(rows.lengths[self.victim]) - 1])
        inputs = list(self.packed.inputs)
        inputs[number] = inputs[number].clone()
        inputs[number][self.victim, :, tokens] = self.poison
        self.packed.inputs = self.packed.inputs._make(inputs)

    def assert_others_unchanged(self, run, inputs):
        """`run(filler)` gives tensors that have a row for each sequence."""
        clean, wanted = self.packed.inputs, run(1.0)
        for number in range(inputs):
            self.packed.inputs = clean
            self.spoil_victim(number)
            for index, (found, right) in enumerate(zip(run(self.poison), wanted, strict=True)):
                if right is not None:
                    note = f"{self.poison} in {clean._fields[number]} reached result {index}"
                    assert torch.equal(bits(found[self.others]), bits(right[self.others])), note


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def check_both_passes(trial, parameters=(), **options):
    packed = trial.packed

    def run(filler):
        tensors = packed.tensors(filler)
        results = packed.differentiate(tensors, parameters, window_size=trial.window, **options)
        return *packed.unpack(*results[:5]), *results[5:]

    with deterministic():
        trial.assert_others_unchanged(run, inputs=5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", SEEDS)
def test_nan_and_infinity_stay_in_their_sequence(device, dtype, seed):
    check_both_passes(Trial(device, dtype, seed))


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_nan_and_infinity_stay_out_of_the_learned_biases_of_other_sequences(device, seed):
    bias = torch.linspace(-1, 1, 5 * 256, device=device).view(5, 256).requires_grad_()
    trial = Trial(device, None, seed)
    check_both_passes(trial, [bias], score_mod=lambda score, b, h, q, k: score + bias[b, k])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["each pair", "product of rows"])
def test_nan_and_infinity_stay_out_of_other_sequences_rows_of_a_packed_capture(device, dtype, form):
    """Each sequence has 70 rows of the capture, so its last tile reaches into the next one's."""
    lengths = [70, 50, 3, 66, 70]
    bias = torch.linspace(-1, 1, 5 * 70 * 70, device=device).view(5, 70, 70).requires_grad_()

    def score_mod(score, b, h, q, k):
        rows = bias.view(-1, 70)
        if form == "each pair":
            return score + rows[70 * b + q, k]
        return score + (rows[70 * b + q] * rows[70 * b + k]).sum() / 70

    for seed in SEEDS[:3]:
        trial = Trial(device, dtype, seed)
        trial.packed = Packed(device, lengths, dtype=dtype)
        check_both_passes(trial, [bias], score_mod=score_mod)


@pytest.mark.parametrize(
    "dims", [(17, 40), (72, 72), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)], ids=str
)
def test_nan_and_infinity_stay_in_their_sequence_at_other_widths(device, dims):
    check_both_passes(Trial(device, torch.bfloat16, 1, dims))


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_sums_in_any_order_stay_finite_in_the_other_sequences(device, seed):
    trial = Trial(device, None, seed)
    for number in range(5):
        trial.spoil_victim(number)
    for result in trial.packed.run(window_size=trial.window)[2:]:
        assert result[trial.others].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", SEEDS)
def test_nan_and_infinity_stay_in_their_pages(device, dtype, seed):
    trial = Trial(device, dtype, seed)
    page_size = trial.dice.choice([7, 16, 256])

    def run(filler):
        return Paged(trial.packed, page_size, filler).run(window_size=trial.window)

    trial.assert_others_unchanged(run, inputs=3)
