"""Small models, and plain checks, for the tests of whole sparse models."""

import torch
from torch import nn

from torchkeel.sparse import SparseLinear, sparsify_

VOCABULARY = 50
EXPERTS = {"intermediate_size": 48, "num_key_value_heads": 2, "num_experts_per_tok": 2}
OTHER_SIZES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 16},
    "llama": {"intermediate_size": 48, "tie_word_embeddings": False},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "t5": {"d_ff": 48, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(0.5)

    def forward(self, hidden, *, gain):
        return hidden + gain * self.dropout(self.down(self.up(self.norm(hidden)).relu())), None


class LanguageModel(nn.Module):
    """Blocks with a keyword argument each and tuple outputs, between tied embeddings."""

    def __init__(self, width=24, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            hidden, _ = block(hidden, gain=1 + index)
        return self.head(hidden)


def language_model(device, seed=0, **sizes):
    torch.manual_seed(seed)
    return LanguageModel(**sizes).to(device).eval()


def sparse_model(device, seed=0, **options):
    return sparsify_(language_model(device, seed), "magnitude", **options)


def pretrained_model(kind, seed=0, auto="AutoModelForCausalLM", **sizes):
    """A model of transformers with random weights. Nothing is downloaded."""
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2} | sizes
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens, **OTHER_SIZES[kind] | sizes)
    torch.manual_seed(seed)
    return getattr(transformers, auto).from_config(config).eval()


def token_batches(device, count=3):
    generator = torch.Generator().manual_seed(1)
    return list(torch.randint(VOCABULARY, (count, 2, 16), generator=generator).to(device))


def keep_top_two(weight, scores):
    """`weight` with the two highest scores of every four columns kept."""
    groups = nn.functional.pad(scores.float(), (0, -scores.shape[1] % 4), value=-1)
    order = groups.unflatten(1, (-1, 4)).argsort(dim=-1, descending=True, stable=True)
    return weight * (order.argsort(-1) < 2).flatten(1)[:, : weight.shape[1]]


def assert_rounds_to(layer, weight):
    """e4m3 has three bits of fraction, and its smallest step is 2^-9 of the row's scale."""
    error = (layer.dequantize() - weight).abs()
    assert (error <= 1.001 * (weight.abs() / 16 + layer.weight_scale[:, None] / 1024)).all()


def sparse_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, SparseLinear)]


def snapshot(model):
    """Every tensor's dtype, shape and bytes."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist())
        for name, tensor in model.state_dict().items()
    }
