"""Small random models of transformers, and their comparison with eager attention."""

import collections
import copy
import re
from unittest import mock

import pytest
import torch
from reference import default_dtype

from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS, rms

transformers = pytest.importorskip("transformers")

from torchkeel.integrations import transformers as integration  # noqa: E402

integration.register()

VOCABULARY, LENGTH, WINDOW = 64, 150, 20  # The length crosses the edge of a tile.
KINDS = {
    "llama": {},
    "gemma2": {
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 8,
    },
    # Every token takes every expert, so that no rounding can change the choice.
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def small_model(kind, device, **options):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        # Each head has one sink, and the baseline's largest error among a few of those is luck.
        num_attention_heads=16 if kind == "gpt_oss" else 4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.1,  # With the usual 0.02 every softmax would be nearly flat.
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        **KINDS.get(kind, {}),
    )
    config.update(options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="torchkeel", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(1, 4)
    return model.to(device, default_dtype(device)).eval()


def base_model(config, attention, device):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention)
    return model.to(device, default_dtype(device)).eval()


def assert_matches_eager(results, model, run):
    """Against float64, the error may be twice eager attention's in the same dtype, plus ulps."""
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    baseline = run(eager)
    # The models ask for a float32 softmax, in which float64's mask value would overflow.
    with mock.patch("torch.nn.functional.softmax", lambda x, dim, dtype=None: x.softmax(dim)):
        exact = run(eager.double())
    assert results.keys() == exact.keys()
    for name, wanted in exact.items():
        ulp = torch.finfo(model.dtype).eps * rms(wanted)
        tolerance = BASELINE_FACTOR * (baseline[name] - wanted).abs().max() + ULPS * ulp
        assert tolerance < wanted.abs().max() / 2, f"zeros would nearly pass for {name}"
        assert (results[name] - wanted).abs().max() <= tolerance, name


def logits_and_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits, parameters, weights.bfloat16().to(logits))
    # A baseline's error in one or two numbers is luck. So the layers' gradients are pooled by
    # kind, and a bias's with its weight's.
    pools = collections.defaultdict(list)
    for name, gradient in zip(names, gradients, strict=True):
        pools[re.sub(r"\.(\d+|weight|bias)\b", "", name)].append(gradient.flatten())
    return {"logits": logits.detach(), **{name: torch.cat(pool) for name, pool in pools.items()}}


def random_tokens(device, batch=3, length=LENGTH):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator).to(device)


def padding_mask(device, side, length=LENGTH):
    lengths = torch.tensor([[length], [length - 7], [5]], device=device)
    is_token = torch.arange(length, device=device) < lengths
    return {"none": torch.ones_like(is_token), "right": is_token, "left": is_token.flip(1)}[side]
