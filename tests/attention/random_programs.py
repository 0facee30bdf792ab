"""Draws modifications as Python source, so that a failure shows one that can be pasted."""

import math
import random

import torch
import torch.nn.functional as F

LENGTH, HEADS, BATCH = 150, 3, 2

# In a form, I is an int, B a bool, F a float, N a number, P a positive number and R a real number.
# X is a float that is exact everywhere, so that comparing it gives one answer in any library.
FORMS = {
    "I": [
        *["(I + I)", "(I - I)", "(I * N)", "(I + N)", "(N - I)", "(-I)", "I.abs()", "(I * I)"],
        *["(I // P)", "(I // -P)", "(I % P)", "(I % -P)", "(I // (I.abs() % P + 1))", "I.fmod(P)"],
        *["(I >> 2)", "(I << 1)", "(I & P)", "(I | I)", "(I ^ I)", "(~I)", "I.sign()"],
        *["torch.minimum(I, I)", "torch.maximum(I, I)", "I.clamp(-P, P)", "torch.where(B, I, I)"],
        *["I.div(P, rounding_mode='trunc')", "I.to(torch.int8).long()", "B.long()", "X.long()"],
        *["ids[I % 150]", "jumps[b, I.clamp(-150, 149)].long()", "(I * 2**61)"],
    ],
    "B": [
        *[
            "(I < I)",
            "(I <= I)",
            "(I == I)",
            "(I != I)",
            "(I >= N)",
            "(I.abs() < P)",
            "(I % P == 0)",
        ],
        *["(B & B)", "(B & B)", "(B | B)", "(B ^ B)", "(~B)", "torch.where(B, B, B)"],
        *["(X < X)", "(X >= R)", "flags[I % 150]", "(ids[q] == ids[k])", "(q - k <= N)"],
    ],
    "X": [
        *["I.clamp(-999, 999).float()", "(X * 0.25)", "(X + X)", "(X - R)", "X.floor()", "X.abs()"],
        *["torch.minimum(X, X)", "torch.where(B, X, X)", "X.bfloat16().float()"],
    ],
    "F": [
        *["(F + F)", "(F - F)", "(F * F)", "(F * R)", "(R - F)", "(F / (1 + F.square()))", "(-F)"],
        *["F.tanh()", "F.sigmoid()", "F.sin()", "F.cos()", "F.atan()", "F.erf()", "F.asinh()"],
        *["F.tanh().exp()", "(2 ** F.sin())", "F.square().log1p()", "(F.square() + 1).sqrt()"],
        *["((F.cos() + 2) ** R)", "fn.softplus(F)", "fn.gelu(F)", "fn.silu(F)", "fn.elu(F)"],
        *["torch.where(B, F, F)", "torch.logaddexp(F, F)", "F.detach()", "(F + I % P / 64)"],
        *["(F + s.abs())", "(F * s.relu())", "(F - s.clamp(-0.7, 1.1))", "(F + bias[h, I % 150])"],
    ],
}
LEAVES = {
    "I": ["q", "k", "q", "k", "(q - k)", "b", "h", "ids[q]", "ids[k]"],
    "B": ["(k <= q)", "(q < P)", "(k >= P)", "flags[k]", "(h == 1)"],
    "X": ["q.float()", "k.float()", "(q - k).float()"],
    "F": ["s", "s", "s", "bias[h, q]", "bias[h, k]", "((q - k) / 150)"],
}


def draw(kind, depth, chance):
    def filled(letter):
        if letter in FORMS:
            return draw(letter, depth - 1, chance)
        number = {
            "N": lambda: chance.randint(-80, 80),
            "P": lambda: chance.choice([1, 2, 3, 4, 7, 16, 50, 64, 100]),
            "R": lambda: chance.randint(-12, 12) / 8,
        }
        return f"({number[letter]()})" if letter in number else letter

    is_leaf = depth <= 0 or chance.random() < 0.1
    return "".join(map(filled, chance.choice((LEAVES if is_leaf else FORMS)[kind])))


def random_function(kind, seed, device):
    """A `mask_mod` for kind B or a `score_mod` for kind F, with its `source`."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tables = {
        "ids": (torch.rand(LENGTH, generator=generator) < 0.03).cumsum(0),
        "jumps": torch.randint(-40, 40, (BATCH, LENGTH), generator=generator, dtype=torch.int32),
        "flags": (torch.rand(LENGTH, generator=generator) < 0.02).cumsum(0) % 2 == 0,
        "bias": torch.randn(HEADS, LENGTH, generator=generator),
    }
    names = {"torch": torch, "fn": F, "inf": math.inf}
    names.update({name: table.to(device) for name, table in tables.items()})
    body = draw(kind, chance.randint(2, 4), chance)
    source = f"lambda {'s, ' if kind == 'F' else ''}b, h, q, k: {body}"
    function = eval(source, names)
    function.source = source
    return function
