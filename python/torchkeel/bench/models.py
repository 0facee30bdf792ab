"""Whole training steps and generation in transformers, on our attention and on SDPA.

The models have random weights. A result's error is taken against the model in float32, and the
baseline for it is the model in bfloat16, both on SDPA.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkeel.bench.case import ERROR, Case, Clock, Comparison, Contender, Json, Run, Suite
from torchkeel.sparse import sparsify_
from torchkeel.testing.tolerance import rms, share_beside_baseline

SUITES = ("train", "generate")
# The back end that each peer prefers. The others follow, for calls that it declines.
PEERS = {
    "sdpa": None,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa cuDNN": SDPBackend.CUDNN_ATTENTION,
}
PROMPT = 128


@dataclass(frozen=True)
class Settings:
    device: str
    suites: tuple[str, ...] = SUITES
    # With these the Llama is Llama 3.2 1B. ViT-B is cut down only to fewer layers or less width.
    layers: int = 16
    heads: int = 32
    vocabulary: int = 128256
    tokens: int = 8192  # Of a training step.
    images: tuple[int, ...] = (16, 128)
    new_tokens: int = 16
    repeats: int = 10
    peers: bool = True


REFERENCE_SETTINGS = {
    "cuda": Settings("cuda"),
    "cpu": Settings("cpu", SUITES, 2, 4, 4096, 1024, (2,), repeats=4),
}


def _model(kind: str, s: Settings) -> Any:
    import transformers

    from torchkeel.integrations.transformers import register

    register()
    layers, heads = (
        (s.layers, s.heads) if kind == "llama" else (min(s.layers, 12), min(s.heads, 12))
    )
    sizes: Json = {"num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"hidden_size": 64 * heads, "intermediate_size": 256 * heads}
    if kind == "llama":
        sizes |= {"vocab_size": s.vocabulary, "num_key_value_heads": max(heads // 4, 1)}
        sizes |= {"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": None}
    task = "CausalLM" if kind == "llama" else "ImageClassification"
    config = transformers.AutoConfig.for_model(kind, **sizes)
    torch.manual_seed(0)
    with torch.device(s.device):
        return getattr(transformers, f"AutoModelFor{task}").from_config(config).bfloat16()


def _text(s: Settings, batch: int, length: int, padding: str | None = None) -> Json:
    """With padding, the rows' lengths fall evenly from the whole to a half."""
    inputs = {"input_ids": torch.randint(1, s.vocabulary, (batch, length), device=s.device)}
    if padding:
        lengths = torch.linspace(length, length // 2, batch, device=s.device)
        is_token = (torch.arange(length, device=s.device) < lengths[:, None]).long()
        inputs["attention_mask"] = is_token.flip(1) if padding == "left" else is_token
    return inputs


def _vit_batch(s: Settings, images: int) -> tuple[Any, Json]:
    model = _model("vit", s)
    pixels = torch.randn(images, 3, 224, 224, device=s.device, dtype=torch.bfloat16)
    return model, {"pixel_values": pixels, "labels": torch.randint(2, (images,), device=s.device)}


def _llama_batch(s: Settings, kind: str) -> tuple[Any, Json]:
    model, rows = _model("llama", s), 1 if kind == "packed" else 4
    batch = _text(s, rows, s.tokens // rows, "right" if kind == "padded" else None)
    if kind == "packed":  # Eight documents of random lengths.
        tokens = torch.arange(s.tokens, device=s.device)
        starts = tokens * torch.isin(tokens, torch.randint_like(tokens[:7], s.tokens))
        batch["position_ids"] = (tokens - starts.cummax(0).values)[None]
    return model, batch | {"labels": batch["input_ids"], "use_cache": False}


def _prompts(s: Settings, count: int) -> tuple[Any, Json]:
    model = _model("llama", s).eval()
    return model, _text(s, count, PROMPT, "left") | {"max_new_tokens": s.new_tokens}


@contextlib.contextmanager
def _attention(model: Any, name: str) -> Iterator[None]:
    model.set_attn_implementation("sdpa" if name in PEERS else "torchkeel")
    order = [PEERS.get(name), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(order, set_priority=True) if order[0] else contextlib.nullcontext():  # type: ignore[arg-type]
        yield


def _check(model: Any, name: str, actual: Tensor, compute: Callable[[Any], Tensor]) -> Json:
    with _attention(model, "sdpa"):
        baseline, exact = compute(model), compute(copy.deepcopy(model).float()).double()
    ulp = torch.finfo(torch.bfloat16).eps * rms(exact)
    return {"share_of_tolerance": share_beside_baseline(name, actual, exact, baseline, ulp)}


def _train(name: str, inputs: tuple[Any, Json]) -> Run:
    model, batch = inputs
    # With no rate the weights stay the same for every contender, and the work is no less.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def gradient(model: Any) -> Tensor:
        """Of the first matrix in the layers, which all else goes into."""
        model.zero_grad()
        model(**batch).loss.backward()
        matrices = (x for key, x in model.named_parameters() if "layer" in key and x.dim() == 2)
        found: Tensor = next(matrices).grad
        return found

    def step() -> Tensor:
        found = gradient(model)
        optimizer.step()
        return found

    check = partial(_check, model, "the gradient", compute=gradient)
    return Run([step], check, context=partial(_attention, model, name))


def _generate(name: str, inputs: tuple[Any, Json]) -> Run:
    model, prompts = inputs
    steps = prompts["max_new_tokens"]
    if name == "sparse":
        model = sparsify_(copy.deepcopy(model), "magnitude", progress=False)

    def check(result: Any) -> Json:
        is_token = torch.nn.functional.pad(prompts["attention_mask"], (0, steps), value=1)
        text = result.sequences, is_token, (is_token.cumsum(1) - 1).clamp(min=0)

        def logits(model: Any) -> Any:
            with torch.no_grad():
                return model(*text, logits_to_keep=steps + 1).logits[:, :-1]

        return _check(model, "the logits", torch.stack(result.logits, 1), logits)

    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return Run(
        [lambda: model.generate(**prompts, **options)],
        check,
        figures=lambda entry: {"step_ms": entry["milliseconds"] / steps},
        context=partial(_attention, model, name),
    )


def suites(s: Settings) -> dict[str, Suite]:
    peers = tuple(PEERS) if s.device == "cuda" else ("sdpa",)

    def cases(run: Any, ours: list[str], inputs: dict[str, Any], factor: int) -> list[Case]:
        """Steps that wait for the host scatter, so they are repeated `factor` times as often."""
        sides = [[Contender(name, partial(run, name)) for name in side] for side in (ours, peers)]
        return [Case(name, x, sides[0], sides[1], Clock.IDLE, factor) for name, x in inputs.items()]

    images = {f"ViT, {n} images": partial(_vit_batch, s, n) for n in s.images}
    steps = {f"Llama, {x}": partial(_llama_batch, s, x) for x in ("plain", "padded", "packed")}
    texts = {"1 prompt": partial(_prompts, s, 1), "16 padded prompts": partial(_prompts, s, 16)}
    against_sdpa = Comparison("sdpa", "ours", peers, target=1, least=1)
    found = {
        "train": Suite(
            "A training step with AdamW",
            cases(_train, ["ours"], images, 5) + cases(_train, ["ours"], steps, 1),
            {"ms": "{milliseconds:.2f}"} | ERROR,
            [against_sdpa],
        ),
        "generate": Suite(
            f"Eager generation after up to {PROMPT} tokens, with the prompt's step counted in",
            cases(_generate, ["ours", "sparse"], texts, 2),
            {"ms a step": "{step_ms:.2f}"} | ERROR,
            [against_sdpa, Comparison("sparse", "sparse", ("ours",), target=1, least=1)],
        ),
    }
    return {name: found[name] for name in s.suites}
