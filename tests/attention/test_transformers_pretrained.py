"""Pretrained GPT-2 and BERT from the Hugging Face hub, against their own eager attention."""

import functools
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")

import huggingface_hub  # noqa: E402
from perplexity import perplexities  # noqa: E402

from torchkeel.integrations.transformers import register  # noqa: E402

register()

pytestmark = pytest.mark.any_torch

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
MODEL_CLASSES = {GPT2: "AutoModelForCausalLM", BERT: "AutoModelForMaskedLM"}
TEXTS = ["A keel is the lowest beam of a ship, and it runs from the bow to", "The capital of Peru"]


@functools.cache
def download(name):
    """The model's folder, or None if it is not in the cache and the hub cannot be reached."""
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=files)
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, huggingface_hub.errors.HfHubHTTPError):
            raise  # The hub answered.
        warnings.warn(f"{name} is NOT TESTED: the hub cannot be reached", stacklevel=1)
        return None


def load(name, side):
    """The model, and a batch of texts that is padded on that side."""
    folder = download(name) or pytest.skip(f"{name} needs the Hugging Face hub")
    model_class = getattr(transformers, MODEL_CLASSES[name])
    model = model_class.from_pretrained(folder, attn_implementation="torchkeel")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side or "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer(TEXTS if side else TEXTS[:1], padding=True, return_tensors="pt")


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", MODEL_CLASSES)
@torch.no_grad()
def test_pretrained_logits_match_eager_attention(name, side):
    model, batch = load(name, side)
    is_token = batch.attention_mask.bool()
    logits = model(**batch).logits[is_token]
    model.set_attn_implementation("eager")
    wanted = model(**batch).logits[is_token]
    # Both sides round in float32, and the errors of a layer's sums add as a random walk.
    steps = model.config.num_hidden_layers * model.config.hidden_size
    tolerance = torch.finfo(torch.float32).eps * steps**0.5 * wanted.abs().max()
    assert (logits - wanted).abs().max() <= tolerance


@pytest.mark.parametrize(
    ("side", "cache"), [(None, "dynamic"), ("left", "dynamic"), ("left", "static")]
)
def test_gpt2_generates_the_greedy_tokens_of_eager_attention(side, cache):
    model, batch = load(GPT2, side)
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    tokens = model.generate(**batch, cache_implementation=cache, **options)
    model.set_attn_implementation("eager")
    assert tokens.tolist() == model.generate(**batch, **options).tolist()


def test_8_bits_and_a_float8_cache_raise_gpt2s_perplexity_by_under_a_percent():
    found = perplexities(download(GPT2) or pytest.skip(f"{GPT2} needs the Hugging Face hub"), 512)
    for way in "in_8_bits", "from_a_float8_cache":
        assert 0 < abs(found[way] / found["in_16_bits"] - 1) < 0.01, found
