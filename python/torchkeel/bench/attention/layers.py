"""The shape and the layout of an attention call, and those that published models have."""

from typing import Literal, NamedTuple

import torch

from torchkeel.testing.attention.oracle import Inputs


class Layer(NamedTuple):
    batch: int
    heads: int
    length: int
    head_dim: int
    key_heads: int = 0  # With 0 these three are the query's.
    keys: int = 0
    value_dim: int = 0
    workload: str = "no_mask"
    dropout: float = 0
    trains: bool = True
    deterministic: bool = False
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    # In memory, heads come before tokens, or after them as a projection leaves them. One "fused"
    # projection leaves the query, key and value side by side. "packed" tensors have no batch.
    layout: Literal["heads", "tokens", "fused", "packed"] = "tokens"

    def random_inputs(self) -> Inputs:
        """As `[batch, heads, tokens, dim]`, or packed as `[tokens, heads, dim]`."""
        generator = torch.Generator(self.device).manual_seed(0)

        def normal(tokens: int, heads: int, width: int) -> torch.Tensor:
            shape = self.batch, tokens, heads, width
            x = torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
            x = x.flatten(0, 1) if self.layout == "packed" else x.transpose(1, 2)
            return x.contiguous() if self.layout == "heads" else x

        queries = self.length, self.heads
        keys = self.keys or self.length, self.key_heads or self.heads
        widths = self.head_dim, self.value_dim or self.head_dim
        if self.layout == "fused":
            operands = normal(self.length, 3 * self.heads, self.head_dim).chunk(3, dim=1)
        else:
            operands = normal(*queries, self.head_dim), *(normal(*keys, x) for x in widths)
        query, key, value = (x.detach().requires_grad_(self.trains) for x in operands)
        return Inputs(query, key, value, normal(*queries, widths[1]))


# The batches are usual ones for training on one GPU.
PUBLISHED = {
    "Swin-T": Layer(4096, 3, 49, 32, layout="fused"),
    "CLIP B/32": Layer(512, 12, 50, 64, dtype=torch.float16),
    "ViT-B/16": Layer(256, 12, 197, 64, layout="fused"),
    "ViT-H/14": Layer(64, 16, 257, 80, layout="fused"),
    "SigLIP So400m": Layer(32, 16, 729, 72),
    "DINOv2-L": Layer(16, 16, 1370, 64, layout="fused"),
    "DiT-XL/2": Layer(64, 16, 256, 72, layout="fused"),
    "SD 1.5": Layer(8, 8, 4096, 40, dtype=torch.float16),
    "SDXL": Layer(4, 10, 4096, 64, dtype=torch.float16),
    "SDXL cross": Layer(16, 20, 1024, 64, keys=77, dtype=torch.float16),
    "PixArt cross": Layer(8, 16, 4096, 72, keys=300),
    "Wan 1.3B cross": Layer(1, 12, 32760, 128, keys=512),
    "FLUX.1": Layer(1, 24, 4608, 128),
    "BERT-base": Layer(64, 12, 512, 64, dropout=0.1),
    "RoBERTa-large": Layer(256, 16, 128, 64, dropout=0.1),
    "wav2vec 2.0": Layer(16, 12, 749, 64, dropout=0.1, dtype=torch.float16),
    "Whisper large": Layer(8, 20, 1500, 64, dtype=torch.float16),
    "GPT-2": Layer(16, 12, 1024, 64, workload="causal", layout="fused"),
    "SmolLM2-135M": Layer(8, 9, 2048, 64, key_heads=3, workload="causal"),
    "Gemma 3 1B": Layer(4, 4, 2048, 256, key_heads=1, workload="causal"),
    "Phi-3-mini": Layer(1, 32, 4096, 96, workload="causal"),
    "Qwen2.5-7B": Layer(1, 28, 3000, 128, key_heads=4, workload="causal"),
    "Llama 3 8B": Layer(1, 32, 4096, 128, key_heads=8, workload="causal"),
    "ViT-S/16 fp32": Layer(128, 6, 197, 64, dtype=torch.float32, layout="fused"),
    "DETR fp32": Layer(8, 8, 850, 32, dropout=0.1, dtype=torch.float32),
    "GPT-2 fp32": Layer(8, 12, 1024, 64, workload="causal", dtype=torch.float32, layout="fused"),
}
