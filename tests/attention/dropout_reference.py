"""The documented dropout mask, in plain torch."""

import torch
from reference import indices

WORD = 2**32 - 1


def philox(counter, key):
    """Philox4x32-7 on Python ints or int64 tensors, whose products may wrap."""
    a, b, c, d = counter
    for step in range(7):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = (second >> 32) ^ b ^ (key[0] + step * 0x9E3779B9)
        c = (first >> 32) ^ d ^ (key[1] + step * 0xBB67AE85)
        a, b, c, d = a & WORD, second & WORD, c & WORD, first & WORD
    return a, b, c, d


def next_mask(shape, p, device):
    """What the next call would keep. It advances the generator as that call would."""
    seed = torch.randint(2**32, (2,), device=device).tolist()
    b, h, q, k = indices(shape)
    words = torch.stack(philox((q & ~8, k & ~8, h, b), seed))
    word = words.gather(0, (2 * (q >> 3 & 1) + (k >> 3 & 1))[None])[0]
    return (word >= round(p * 2**32)).to(device)
