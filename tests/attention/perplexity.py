"""A pretrained model's perplexity under each of attention's roundings.

Run as a program, it takes a model's name, a number of tokens and maybe a device. The text is
Python's reference manual, in windows of the model's context or 2,048 tokens. On a GPU,
`precision="8bit"` runs the kernels. The CPU would not round at all, so there eight_bit_reference.py
stands in for them.
"""

import math
import sys
from pydoc_data.topics import topics

import torch
import transformers
from eight_bit_reference import attend_in_8_bits

from torchkeel.attention import PagedCache, flex_attention, varlen_attn
from torchkeel.testing.attention.workloads import causal


def in_16_bits(query, key, value, scale, **options):
    return flex_attention(query, key, value, None, None, scale, True, mask_mod=causal, **options)


def in_8_bits(query, key, value, scale):
    if query.is_cuda:
        return in_16_bits(query, key, value, scale, precision="8bit")
    return attend_in_8_bits(query, key, value, None, causal, scale)[0].to(query.dtype)


def from_a_float8_cache(query, key, value, scale):
    """With the scales that the guide recommends."""
    _, heads, length, dim = key.shape
    cache = PagedCache(
        batch=1,
        max_length=length,
        pages=math.ceil(length / 16),
        key_heads=heads,
        head_dim=dim,
        dtype=torch.float8_e4m3fn,
        device=key.device,
        key_scale=float(key.abs().max()) / 100,
        value_scale=float(value.abs().max()) / 100,
    )
    cache.reserve(0, length)
    cache.append(key, value)
    output = varlen_attn(
        *(query[0].transpose(0, 1), cache.key.transpose(1, 2), cache.value.transpose(1, 2)),
        torch.tensor([0, length], device=key.device),
        scale=scale,
        window_size=(-1, 0),
        enable_gqa=True,
        seqused_k=cache.lengths,
        block_table=cache.page_table,
        key_scale=cache.key_scale,
        value_scale=cache.value_scale,
    )
    return output.transpose(0, 1)[None]


def as_implementation(attend):
    def implementation(module, query, key, value, mask, scaling=None, **_):
        output = attend(query.bfloat16(), key.bfloat16(), value.bfloat16(), scaling)
        return output.transpose(1, 2).to(query.dtype), None

    transformers.AttentionInterface.register(attend.__name__, implementation)
    return attend.__name__


@torch.no_grad()
def perplexities(model_name, tokens, device="cpu"):
    """By the name of each way to attend."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    text = " ".join(" ".join(topics.values()).split()[:tokens])
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    windows = ids.to(device).split(min(model.config.max_position_embeddings, 2048), dim=1)
    results = {}
    for attend in in_16_bits, in_8_bits, from_a_float8_cache:
        model.to(device).set_attn_implementation(as_implementation(attend))
        losses = [model(window, labels=window, use_cache=False).loss for window in windows]
        results[attend.__name__] = math.exp(sum(losses) / len(losses))
    return results


if __name__ == "__main__":
    found = perplexities(sys.argv[1], int(sys.argv[2]), (*sys.argv, "cpu")[3])
    for name, perplexity in found.items():
        print(f"{name:20} {perplexity:8.3f} {perplexity / found['in_16_bits'] - 1:+.2%}")
