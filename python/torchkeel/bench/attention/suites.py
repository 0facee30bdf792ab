"""The suites of `torchkeel bench attention`. Sizes in comments are those of a GPU's defaults."""

import math
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchkeel.bench import bandwidth
from torchkeel.bench.attention import contenders, peers, probes
from torchkeel.bench.attention.contenders import BLOCK_MASK, FLASH_ATTN, MASK_MOD, SDPA, ours
from torchkeel.bench.attention.layers import PUBLISHED, Layer
from torchkeel.bench.attention.peers import CUDNN, EFFICIENT, FA2, FA4, flexes
from torchkeel.bench.attention.problems import Dense, Packed, random_documents
from torchkeel.bench.case import Case, Clock, Comparison, Contender, Entries, Suite, against
from torchkeel.bench.harness import Family
from torchkeel.bench.options import option
from torchkeel.testing.attention.workloads import MASKS, WORKLOADS

GROUP = 4  # Where heads are grouped: query heads for each key head.
SMALL_CALLS = 100  # Too few to fill the GPU's queue, which would make the host wait.
PHASES = {"forward": "forward_ms", "backward": "backward_ms", "total": "milliseconds"}
DTYPES = ("bfloat16", "float16", "float32")
_PLAIN = ("no_mask", "causal")

Layers = dict[str, Layer]  # By the case's name.


@dataclass(frozen=True)
class Sizes(Family):
    """Every suite derives its own from these."""

    dtype: str = option("the operands' type", "bfloat16", "float32", DTYPES)
    batch: int = option("sequences", 4, cpu=1)
    heads: int = option("query heads", 32, cpu=8)
    length: int = option("tokens in a sequence", 8192, cpu=2048)
    head_dim: int = option("features in a head", 128, cpu=64)
    head_dims: tuple[int, ...] = option("for the suites that vary it", (64, 128, 256))
    lengths: tuple[int, ...] = option("for cudnn-shapes (default: 1/4, 1 and 2 lengths)", ())
    autotune: bool = option("compile flex with max-autotune, which is slow", False)

    def layer(self, **changes: Any) -> Layer:
        layer = Layer(self.batch, self.heads, self.length, self.head_dim, layout="heads")
        return layer._replace(dtype=getattr(torch, self.dtype), device=self.device, **changes)


def declare(s: Sizes) -> dict[str, Suite]:
    layer, flex = s.layer(), flexes(s.autotune)
    plain, by_token = _each(layer, _PLAIN), _each(s.layer(layout="tokens"), _PLAIN)
    modifications = _each(layer, (workload.name for workload in WORKLOADS))
    scores = {mask.name: s.layer(workload=f"{mask.name}_score") for mask in MASKS}
    alibi, same_bits = _each(layer, ["causal_alibi"]), _head_dims(s, deterministic=True)
    return {
        "cudnn": _dense("No mask and causal", plain, MASK_MOD, CUDNN, FA4),
        "flex": _dense("Modifications, with block masks", modifications, BLOCK_MASK, *flex),
        "score-form": _dense("Masks in score form", scores, MASK_MOD, *flex),
        "captures": _captures(s),
        "cudnn-shapes": _dense("By dimension and length", _shapes(s), MASK_MOD, CUDNN, FA4),
        "head-dims": _dense("No mask, causal and grouped", _head_dims(s), FLASH_ATTN, FA4),
        "deterministic": _dense("The same bits each time", same_bits, FLASH_ATTN, FA4),
        "real": _dense("Layers of published models", _published(s), SDPA, CUDNN, FA2, EFFICIENT),
        "flash": _on_older_kernels(_dense("On the kernels for older cards", plain, MASK_MOD, FA2)),
        "flash-attn": _dense("Through flash_attn_func, in its layout", by_token, FLASH_ATTN, FA2),
        "sdpa": _dense("ALiBi, as a bias tensor for the peer", alibi, MASK_MOD, peers.BIASED),
        "packed": _packed(s),
        "widths": _widths(s),
        "eight-bit": _eight_bits(s),
        "paged": _paged(s),
        "scaling": _scaling(s),
        **_caches(s),
        **_host_times(s),
    }


def _part(whole: int, parts: int, multiple: int = 1) -> int:
    return math.ceil(whole / parts / multiple) * multiple


def _grouped(layer: Layer) -> Layer:
    return layer._replace(heads=_part(layer.heads, 1, GROUP), key_heads=_part(layer.heads, GROUP))


def _each(layer: Layer, workloads: Iterable[str], label: str = "") -> Layers:
    return {name + label: layer._replace(workload=name) for name in workloads}


def _shaped(layer: Layer, workloads: Iterable[str] = _PLAIN) -> Layers:
    widths = f"{layer.head_dim}/{layer.value_dim}" if layer.value_dim else layer.head_dim
    grouped = ", grouped" if layer.key_heads else ""
    return _each(layer, workloads, f" {widths} x {layer.length}{grouped}")


def _dense(title: str, layers: Layers, own: Contender, *others: Contender) -> Suite:
    return _training(title, [Case(k, partial(Dense, x), [own], others) for k, x in layers.items()])


def _training(title: str, cases: Iterable[Case]) -> Suite:
    """Each pass is compared with that of the peer which is fastest at it."""
    cases = [case._replace(times_wrong=True) for case in cases]
    names = tuple(dict.fromkeys(peer.name for case in cases for peer in case.peers))
    comparisons = [Comparison(phase, "ours", names, measure) for phase, measure in PHASES.items()]
    return Suite(title, cases, comparisons, partial_means=True)


def _shapes(s: Sizes) -> Layers:
    """Every shape has as many tokens, and as many features of each."""
    layers: Layers = {}
    for head_dim in s.head_dims:
        for length in s.lengths or (_part(s.length, 4), s.length, 2 * s.length):
            batch, heads = s.batch * s.length // length or 1, s.heads * s.head_dim // head_dim or 1
            layers |= _shaped(s.layer(batch=batch, heads=heads, length=length, head_dim=head_dim))
    return layers


def _head_dims(s: Sizes, **changes: Any) -> Layers:
    layers: Layers = {}
    for head_dim in s.head_dims:
        heads = s.heads * s.head_dim // head_dim or 1
        layer = s.layer(heads=heads, head_dim=head_dim, layout="tokens", **changes)
        smaller = layer._replace(batch=_part(s.batch, 2), length=_part(s.length, 2))
        layers |= _shaped(layer) | _shaped(_grouped(smaller), ["causal"])
    return layers


def _published(s: Sizes) -> Layers:
    layers = {}
    for name, x in PUBLISHED.items():
        length, keys = (_part(tokens * s.length, Sizes.length) for tokens in (x.length, x.keys))
        batch = _part(x.batch * s.batch, Sizes.batch)
        layers[name] = x._replace(batch=batch, length=length, keys=keys, device=s.device)
    return {f"{name} {x.batch}x{x.heads}x{x.length}, {x.head_dim}": x for name, x in layers.items()}


def _widths(s: Sizes) -> Suite:
    half = partial(s.layer, length=_part(s.length, 2))  # 4 x 32 x 4096
    layers = {k: x for width in (72, 80, 96) for k, x in _shaped(half(head_dim=width)).items()}
    layers |= _shaped(half(batch=1, heads=s.batch * s.heads, head_dim=192, value_dim=128))
    widest = s.layer(batch=_part(s.batch, 2), heads=_part(s.heads, 2), head_dim=512)
    alone = _dense("", _shaped(widest, ["causal"]), MASK_MOD).cases  # Both peers stop at 256.
    return _training("Other widths", [*_dense("", layers, MASK_MOD, CUDNN, FA4).cases, *alone])


def _on_older_kernels(suite: Suite) -> Suite:
    forced = {"TORCHKEEL_BACKEND": "sm89" if os.getenv("TORCHKEEL_BACKEND") == "sm89" else "sm80"}
    return suite._replace(cases=[case._replace(environment=forced) for case in suite.cases])


def _captures(s: Sizes) -> Suite:
    """Each of flex's tunings is a case of its own, so that they compile at once."""
    rows = [("packed_documents", flexes(s.autotune))]
    for tuning in peers.FLEX_TUNINGS if s.peers and not s.autotune else [{}]:
        rows.append(("learned_relative_bias", flexes(s.autotune, tuning)))
    cases = (Case(k, partial(Dense, s.layer(workload=k)), [BLOCK_MASK], x) for k, x in rows)
    return _training("Captured tensors, with block masks", cases)._replace(merge=best_tuning)


def best_tuning(heats: Sequence[Entries]) -> Entries:
    """The heat in which flex was right and fastest. A failure of ours comes before it."""
    if len(heats) == 1:
        return heats[0]
    pairs = zip(peers.FLEX_TUNINGS, heats, strict=True)
    trials = [{"kernel_options": tuning, **entries["flex"]} for tuning, entries in pairs]
    best = min(trials, key=lambda trial: math.inf if trial["problem"] else trial["milliseconds"])
    own = next((x for x in heats if x["ours"]["problem"]), heats[trials.index(best)])["ours"]
    remark = f"kernel_options={best['kernel_options']} is the fastest of {len(trials)} settings"
    return {"ours": own, "flex": {**best, "trials": trials, "remark": remark}}


def _eight_bits(s: Sizes) -> Suite:
    layers = _shaped(s.layer(batch=_part(s.batch, 4), length=2 * s.length, trains=False))
    sides = [ours(contenders.in_8_bits), ours(contenders.with_mask_mod, s.dtype)]
    cases = [Case(name, partial(Dense, layer), sides) for name, layer in layers.items()]
    return Suite('Forward with precision="8bit", quantisation included', cases, against(s.dtype))


def _packed(s: Sizes) -> Suite:
    tokens, own, cases = s.batch * s.length, ours(contenders.packed), []  # 32k
    for mean in 200, 2000:
        generator, lengths = random.Random(0), list[int]()
        while left := tokens - sum(lengths):
            lengths.append(min(left, math.ceil(generator.expovariate(1 / mean))))
        inputs = partial(Packed, _grouped(s.layer()), lengths)
        cases.append(Case(f"mean {mean}", inputs, [own], [FA4, peers.TORCH_VARLEN]))
    return _training(f"{tokens:,} packed causal tokens, by their mean length", cases)


def _paged(s: Sizes) -> Suite:
    keys, chunk, cases = _part(s.length, 2, 256), _part(s.length, 16), []  # 4096 and 512
    batches = {"prefill": [keys] * 2 * s.batch, "mixed": [chunk] + [1] * (8 * s.batch - 1)}
    for name, lengths in batches.items():
        inputs = partial(Packed, _grouped(s.layer(keys=keys)), lengths)
        for size in 16, 256:
            two_calls = ours(contenders.paged, "two calls", page_size=size, in_two_calls=True)
            other = two_calls if name == "mixed" else ours(contenders.packed, "unpaged")
            sides = [ours(contenders.paged, page_size=size), other]
            cases.append(Case(f"{name}, pages of {size}", inputs, sides, [], Clock.GRAPH, laps=4))
    title = f"Whole prompts of {keys} tokens, and a chunk of {chunk} mixed with single tokens"
    return Suite(title, cases, against("unpaged", "two calls"), partial_means=True)


def _scaling(s: Sizes) -> Suite:
    tokens = 5 * s.batch * s.length  # 164k, in 8 heads of 64
    layer = partial(s.layer, batch=1, heads=_part(s.heads, 4), head_dim=_part(s.head_dim, 2))
    # The larger would not fit beside the other cases, and needs no other kernels.
    larger = ours(probes.at_scale, "tenfold", factor=10)._replace(prepare=id)
    case = partial(Case, ours=[ours(probes.at_scale, factor=1), larger], with_peak=True)
    environment = probes.RETURNS_FREED_MEMORY if s.device == "cpu" else None
    inputs = {x: partial(layer, length=tokens, workload=x) for x in ("packed", "sliding_window")}
    cases = [case(name, x, environment=environment) for name, x in inputs.items()]
    measures = {"time": "milliseconds", "memory": "peak_bytes"}
    ratios = [Comparison(name, "ours", ("tenfold",), x) for name, x in measures.items()]
    return Suite(f"{tokens:,} tokens, and ten times as many", cases, ratios)


def _caches(s: Sizes) -> dict[str, Suite]:
    batch, keys, decode = 8 * s.batch, _part(s.length, 1, 64), partial(ours, contenders.decoding)
    step = partial(Packed, _grouped(s.layer(keys=keys)), [1] * batch)  # It is far larger than L2.
    caches = decode("contiguous"), decode("paged", page_size=16)
    usual = bandwidth.case(f"{batch} x {keys}", step, *caches)
    wide, narrow = decode(page_size=64), decode("float8", page_size=64, dtype=torch.float8_e4m3fn)
    small = [bandwidth.case("float8", partial(step, in_float8=True), narrow, wide)]
    latent = s.layer(key_heads=1, keys=_part(keys, 2, 64), head_dim=576, value_dim=512)
    for heads, queries in (_part(s.heads, 2), 1), (4 * s.heads, 2):
        inputs = partial(Packed, latent._replace(heads=heads), [queries] * 4 * batch)
        small.append(bandwidth.case(f"latent, {heads} heads x {queries}", inputs, wide))
    ratio = Comparison("float8", "float8", ("ours",))
    return {
        "decoding": Suite("One step of generation", [usual], merge=bandwidth.beside_a_copy),
        "small-caches": Suite("Float8 and latent", small, [ratio], True, bandwidth.beside_a_copy),
    }


def _host_times(s: Sizes) -> dict[str, Suite]:
    def small(name: str, own: Contender, peer: Contender, **changes: Any) -> Case:
        layer = s.layer(batch=1, heads=4, length=128, head_dim=64, trains=False, **changes)
        return Case(name, partial(Dense, layer), [own], [peer], Clock.HOST, laps=SMALL_CALLS)

    documents = partial(random_documents, 1, 16 * s.length, s.length // 2, s.device)  # 128k
    own, peer = ours(probes.block_mask), ours(probes.block_mask, "flex", by_torch=True)
    mask = Case(f"{16 * s.length:,}", documents, [own], [peer], Clock.HOST, with_peak=True)
    modified = small("small", BLOCK_MASK, flexes(s.autotune)[0], workload="captured_alibi")
    causal = partial(small, peer=peers.SDPA, workload="causal")
    calls = [causal("flex_attention", MASK_MOD), causal("scaled_dot_product_attention", SDPA)]
    calls.append(causal("flash_attn_func", FLASH_ATTN, layout="tokens"))
    return {
        "block-mask": Suite("A document mask", [mask], against("flex")),
        "host-time": Suite("The host's time in a call", [modified], against("flex")),
        "small-calls": Suite("The host's time in a causal call", calls, against("SDPA")),
    }
