"""The roundings of Hopper's 8-bit forward pass, in plain torch.

It gives the queries, the keys, the weights and the values the codes that the kernels give them. The
tensor cores' own truncation of a tile's sums is left out.
"""

import math

import torch

TILE = 128
TOP_INTEGER, TOP_FLOAT8 = 127.31, 447.31  # What the largest magnitude becomes.
TOP_CODE, TOP_WEIGHT = 126, 448


def centre_of(key):
    """The median of medians of medians of 27 evenly spaced keys."""
    sample = key[..., [((2 * i + 1 << 31) // 27 * key.size(-2)) >> 32 for i in range(27)], :]
    for _ in range(3):
        sample = sample.unflatten(-2, (-1, 3)).median(-2).values
    return sample.where(sample.abs() <= 2.0**100, 0)


def largest(rows):
    return rows.abs().amax(-1, keepdim=True)


def steps_of(rows):
    return largest(rows).clamp(min=1e-30) * (1 / TOP_INTEGER)


def shared_steps(steps, is_centred):
    """A whole tile of centred keys takes its largest step, unless that costs a key two bits."""
    tiles = in_tiles(steps.where(is_centred, 0), -2, 0)
    greatest = tiles.amax(-2, keepdim=True)
    shares = ((4 * tiles >= greatest) & (tiles > 0)).all(-2, keepdim=True)
    return greatest.where(shares, in_tiles(steps, -2, 0)).flatten(-3, -2)[..., : steps.size(-2), :]


def in_tiles(matrix, dim, fill):
    """Pads a dimension of keys, and cuts it into tiles."""
    padding = (0, 0) * (-1 - dim) + (0, -matrix.size(dim) % TILE)
    return torch.nn.functional.pad(matrix, padding, value=fill).unflatten(dim, (-1, TILE))


def rounded_scores(query, key):
    centre = centre_of(key)
    is_centred = largest(key - centre) <= 2 * largest(key)
    key = key - centre * is_centred
    query_steps, key_steps = steps_of(query), shared_steps(steps_of(key), is_centred)
    query_codes, key_codes = (query * (1 / query_steps)).round(), (key * (1 / key_steps)).round()
    products = (query_codes @ key_codes.mT) * query_steps * key_steps.mT
    return products + (query @ centre.mT) * is_centred.mT


def rounded_values(value):
    """[..., tiles, 128, value_dim]"""
    tiles = in_tiles(value, -2, 0)
    step = tiles.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) * (1 / TOP_FLOAT8)
    return (tiles * (1 / step)).to(torch.float8_e4m3fn).float() * step


def rounded_weights(scores):
    """[..., queries, tiles, 128], and the greatest score, which they are relative to."""
    tiles = in_tiles(scores, -1, -math.inf)
    peaks = tiles.amax(-1, keepdim=True)
    codes = (tiles - peaks.nan_to_num(neginf=0)) * (8 / math.log(2)) + TOP_CODE
    weights = codes.round().clamp(min=0).to(torch.uint8).view(torch.float8_e4m3fn).float()
    greatest = peaks.amax(-2, keepdim=True).nan_to_num(neginf=0)
    return weights * (peaks - greatest).exp() / TOP_WEIGHT, greatest[..., 0, 0]


def modified(scores, score_mod=None, mask_mod=None):
    ranges = [torch.arange(size, device=scores.device) for size in scores.shape]
    indices = [r.view(-1, *[1] * (3 - dim)) for dim, r in enumerate(ranges)]
    if score_mod:
        scores = score_mod(scores, *indices)
    return scores.where(mask_mod(*indices), -math.inf) if mask_mod else scores


def attend_in_8_bits(query, key, value, score_mod=None, mask_mod=None, scale=None):
    """The output and the LSE, in float32. The modifications must broadcast."""
    group = query.size(1) // key.size(1)
    key, value = (x.float().repeat_interleave(group, 1) for x in (key, value))
    scores = rounded_scores(query.float(), key) * (scale or query.size(-1) ** -0.5)
    weights, greatest = rounded_weights(modified(scores, score_mod, mask_mod))
    sums = weights.sum((-2, -1))
    output = weights.flatten(-2) @ rounded_values(value).flatten(-3, -2)
    return output / sums.where(sums != 0, 1).unsqueeze(-1), greatest + sums.log()
