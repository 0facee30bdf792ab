"""`torchkeel bench models`: training steps and generation in transformers, with random weights."""

import contextlib
import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkeel.bench.case import Case, Clock, Comparison, Contender, Json, Run, Suite
from torchkeel.bench.checks import share_beside_baseline
from torchkeel.bench.harness import Family, Harness
from torchkeel.bench.options import UsageError, option
from torchkeel.bench.sparse.contenders import random_weight
from torchkeel.sparse import sparsify_
from torchkeel.testing.tolerance import Mismatch, rms

SUITES = ("train", "sparse-block", "experts", "generate")
# The back end that each peer prefers. The others follow, for calls that it declines.
PEERS = {"sdpa": None, "sdpa flash": "FLASH_ATTENTION", "sdpa cuDNN": "CUDNN_ATTENTION"}
PROMPT = 128
# Experts, those that a token chooses, and the two widths for each of the Llama's heads.
MIXTURES = {"Mixtral": (8, 2, 128, 448), "Qwen3-MoE": (128, 8, 64, 24)}
EXPERTS_ERROR = 0.08  # Rounding two inputs and two weights to FP8 gives about 0.065.


@dataclass(frozen=True)
class Models(Family):
    """Training steps and generation of transformers' models, beside the same models on SDPA"""

    HEADING = "Random bfloat16 models of up to {layers} layers, checked against float32."
    suites: tuple[str, ...] = option("run only these", SUITES, kind=SUITES, flag="--suite")
    # With these the Llama is Llama 3.2 1B. ViT-B is cut down only to fewer layers or less width.
    layers: int = option("the Llama's layers, and the ViT's up to 12", 16, cpu=2)
    heads: int = option("the Llama's heads of 64, and the ViT's up to 12", 32, cpu=4)
    vocabulary: int = option("the Llama's number of different tokens", 128256, cpu=4096)
    tokens: int = option("tokens in the Llama's training step", 8192, cpu=1024)
    images: tuple[int, ...] = option("images in the ViT's training step", (16, 128), cpu=(2,))
    new_tokens: int = option("steps of each generation", 16)
    repeats: int = option("timed rounds", 10, cpu=4)

    def measure(self, harness: Harness) -> Json:
        if not importlib.util.find_spec("transformers"):
            raise UsageError("bench models needs transformers: pip install transformers")
        if self.tokens < 8 or self.vocabulary < 2:
            raise UsageError("--tokens must be at least 8, and --vocabulary at least 2")
        harness.measure({k: x for k, x in suites(self).items() if k in self.suites}, self.repeats)
        results = harness.results.items()
        return {"rows": [{"suite": k, **row} for k, x in results for row in x.report()["rows"]]}


def _model(kind: str, s: Models, **changes: int) -> Any:
    import transformers

    from torchkeel.integrations.transformers import register

    register()
    layers, heads = (x if kind == "llama" else min(x, 12) for x in (s.layers, s.heads))
    sizes: Json = {"num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"hidden_size": 64 * heads, "intermediate_size": 256 * heads}
    if kind == "llama":
        sizes |= {"vocab_size": s.vocabulary, "num_key_value_heads": max(heads // 4, 1)}
        sizes |= {"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": None}
    task = "CausalLM" if kind == "llama" else "ImageClassification"
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    torch.manual_seed(0)
    with torch.device(s.device):
        return getattr(transformers, f"AutoModelFor{task}").from_config(config).bfloat16()


def _text(s: Models, batch: int, length: int, padding: str | None = None) -> Json:
    """With padding, the rows' lengths fall evenly from the whole to a half."""
    inputs = {"input_ids": torch.randint(1, s.vocabulary, (batch, length), device=s.device)}
    if padding:
        lengths = torch.linspace(length, length // 2, batch, device=s.device)
        is_token = (torch.arange(length, device=s.device) < lengths[:, None]).long()
        inputs["attention_mask"] = is_token.flip(1) if padding == "left" else is_token
    return inputs


def _vit_batch(s: Models, images: int) -> tuple[Any, Json]:
    model = _model("vit", s)
    pixels = torch.randn(images, 3, 224, 224, device=s.device, dtype=torch.bfloat16)
    return model, {"pixel_values": pixels, "labels": torch.randint(2, (images,), device=s.device)}


def _llama_batch(s: Models, kind: str, **changes: int) -> tuple[Any, Json]:
    model, rows = _model("llama", s, **changes), 1 if kind == "packed" else 4
    batch = _text(s, rows, s.tokens // rows, "right" if kind == "padded" else None)
    if kind == "packed":  # Eight documents of random lengths.
        tokens = torch.arange(s.tokens, device=s.device)
        starts = tokens * torch.isin(tokens, torch.randint_like(tokens[:7], s.tokens))
        batch["position_ids"] = (tokens - starts.cummax(0).values)[None]
    return model, batch | {"labels": batch["input_ids"], "use_cache": False}


def _prompts(s: Models, count: int) -> tuple[Any, Json]:
    model = _model("llama", s).eval()
    return model, _text(s, count, PROMPT, "left") | {"max_new_tokens": s.new_tokens}


@contextlib.contextmanager
def _attention(model: Any, name: str) -> Iterator[None]:
    model.set_attn_implementation("sdpa" if name in PEERS else "torchkeel")
    order = [getattr(SDPBackend, x) for x in (PEERS.get(name), "EFFICIENT_ATTENTION", "MATH") if x]
    with sdpa_kernel(order, set_priority=True) if PEERS.get(name) else contextlib.nullcontext():
        yield


def _check(model: Any, name: str, actual: Tensor, compute: Callable[[Any], Tensor]) -> Json:
    """Against the model in float32, with the model in bfloat16 as the baseline, both on SDPA."""
    with _attention(model, "sdpa"):
        baseline, exact = compute(model), compute(copy.deepcopy(model).float()).double()
    ulp = torch.finfo(torch.bfloat16).eps * rms(exact)
    return {"share_of_tolerance": share_beside_baseline(name, actual, exact, baseline, ulp)}


def _train(name: str, inputs: tuple[Any, Json]) -> Run:
    model, batch = inputs
    if name == "sparse":
        model = sparsify_(copy.deepcopy(model), "magnitude", trainable=True, progress=False)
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
    generate = partial(model.generate, **prompts, **options)
    run = Run([generate], check, context=partial(_attention, model, name))
    return run.adding(lambda entry: {"step_ms": entry["milliseconds"] / steps})


def _routed_tokens(s: Models, mixture: str, tokens: int) -> tuple[Any, tuple[Tensor, ...]]:
    count, chosen, hidden, inner = MIXTURES[mixture]
    mixtral = importlib.import_module("transformers.models.mixtral.modeling_mixtral")
    sizes = {"hidden_size": hidden * s.heads, "intermediate_size": inner * s.heads}
    config = mixtral.MixtralConfig(**sizes, num_experts=count, experts_implementation="grouped_mm")
    experts = mixtral.MixtralExperts(config).requires_grad_(False)
    for weight in experts.parameters():
        weight.data = random_weight(weight.shape, torch.bfloat16, s.device)
    x = torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16, device=s.device)
    weights, choices = torch.randn(tokens, count, device=s.device).softmax(1).topk(chosen)
    return experts, (x, choices, weights.bfloat16())


def _experts(name: str, inputs: tuple[Any, tuple[Tensor, ...]]) -> Run:
    def check(output: Tensor) -> Json:
        wanted = dense(*arguments).float()
        if not (error := float(rms(output - wanted) / rms(wanted))) < EXPERTS_ERROR:
            raise Mismatch(f"the output differs from the dense layer's by {error:.1%}")
        return {"relative_error": error}

    dense, arguments = inputs
    layer = sparsify_(copy.deepcopy(dense), progress=False) if name == "sparse" else dense
    return Run([partial(layer, *arguments)], check)


def suites(s: Models) -> dict[str, Suite]:
    def cases(run: Any, inputs: Json, factor: int, *names: str) -> list[Case]:
        """Steps that wait for the host scatter, so they are repeated `factor` times as often."""
        sides = [Contender(name, partial(run, name)) for name in names]
        ours, peers = ([x for x in sides if (x.name in PEERS) == is_peer] for is_peer in (0, 1))
        return [Case(k, x, ours, peers, Clock.IDLE, 1, factor) for k, x in inputs.items()]

    peers = tuple(PEERS) if s.device == "cuda" else ("sdpa",)
    images = {f"ViT, {n} images": partial(_vit_batch, s, n) for n in s.images}
    steps = {f"Llama, {x}": partial(_llama_batch, s, x) for x in ("plain", "padded", "packed")}
    train = cases(_train, images, 5, "ours", *peers) + cases(_train, steps, 1, "ours", *peers)
    # One block of Llama 3 8B, with next to nothing around it.
    widths = {"hidden_size": 128 * s.heads, "intermediate_size": 448 * s.heads}
    block = partial(_llama_batch, replace(s, layers=1, vocabulary=64), "plain", **widths)
    blocks = cases(_train, {"Llama 8B block": block}, 1, "ours", "sparse")
    sizes = itertools.product(MIXTURES, (1, 32, s.tokens // 16 or 1, s.tokens // 2))
    routed = {f"{x}, {n} tokens": partial(_routed_tokens, s, x, n) for x, n in sizes}
    experts = cases(_experts, routed, 1, "ours", "sparse")
    texts = {"1 prompt": partial(_prompts, s, 1), "16 padded prompts": partial(_prompts, s, 16)}
    generate = cases(_generate, texts, 2, "ours", "sparse", *peers)
    sdpa, sparse = Comparison("sdpa", "ours", peers), Comparison("sparse", "sparse", ("ours",))
    return {
        "train": Suite("A training step with AdamW", train, [sdpa]),
        "sparse-block": Suite("A training step with trainable sparse layers", blocks, [sparse]),
        "experts": Suite("Experts", [x._replace(clock=Clock.GRAPH) for x in experts], [sparse]),
        "generate": Suite("Eager generation, with the prompt's step", generate, [sdpa, sparse]),
    }
