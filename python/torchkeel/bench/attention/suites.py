"""The suites of `torchkeel bench attention`. Sizes in comments are those of a GPU's defaults."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchkeel.bench import bandwidth
from torchkeel.bench.attention import contenders, peers, probes
from torchkeel.bench.attention.contenders import ours
from torchkeel.bench.attention.layers import PUBLISHED
from torchkeel.bench.attention.peers import CUDNN, FA2, FA4, FLEX, FLEX_FLASH, SDPA, TORCH_VARLEN
from torchkeel.bench.attention.problems import Dense, Packed, Published, in_float8, latent
from torchkeel.bench.attention.settings import Settings
from torchkeel.bench.case import ERROR, Case, Clock, Comparison, Contender, Entries, Suite, union
from torchkeel.testing.attention import workloads
from torchkeel.testing.footprint import RETURNS_FREED_MEMORY

PLAIN = ("no_mask", "causal")
_OTHERS = ("packed_documents", "learned_relative_bias", "causal_alibi")
WORKLOAD_NAMES = ("no_mask", *(workload.name for workload in workloads.WORKLOADS), *_OTHERS)
SMALL_CALLS = 100  # Too few to fill the GPU's queue, which would make the host wait.
PAGE_SIZES = (16, 256)
PHASES = {"forward": "forward_ms", "backward": "backward_ms", "total": "milliseconds"}

_MASK_MOD = ours("ours", contenders.with_mask_mod)
_BLOCK_MASK = ours("ours", contenders.with_block_mask)
_TIMES = {"ms": "{forward_ms:.3f} / {backward_ms:.3f}"}
_RATES = {"TFLOP/s": "{forward_tflops:.0f} / {backward_tflops:.0f}"}
_MICROSECONDS = {"µs": "{microseconds:.1f}"}
_MEMORY = {"peak bytes": "{peak_bytes:,}"}
_AGAINST_FLEX = [Comparison("time", "ours", ("flex",))]

SUITES: dict[str, Callable[[Settings], Suite]] = {}


def _suite(declare: Callable[[Settings], Suite]) -> None:
    SUITES[declare.__name__.replace("_", "-")] = declare


def _training(title: str, cases: Iterable[Case], rates: bool = False) -> Suite:
    """Each pass is compared with that of the peer which is fastest at it."""
    cases = [case._replace(times_wrong=True) for case in cases]
    names = tuple(dict.fromkeys(peer.name for case in cases for peer in case.peers))
    comparisons = [Comparison(phase, "ours", names, measure) for phase, measure in PHASES.items()]
    columns = _TIMES | (_RATES if rates else {}) | ERROR
    return Suite(f"{title}, forward / backward", cases, columns, comparisons, partial_means=True)


def _dense(s: Settings, names: Iterable[str], own: Contender, *others: Contender) -> list[Case]:
    return [Case(name, partial(Dense, s, name), [own], others) for name in names]


def _shaped(s: Settings, value_dim: int | None = None) -> list[Case]:
    shape = f"{s.head_dim}{f'/{value_dim}' if value_dim else ''} x {s.length}"
    return [
        Case(f"{name} {shape}", partial(Dense, s, name, value_dim), [_MASK_MOD], [CUDNN, FA4])
        for name in PLAIN
    ]


def _part(whole: int, parts: int, multiple: int = 1) -> int:
    return math.ceil(whole / parts / multiple) * multiple


@_suite
def cudnn(s: Settings) -> Suite:
    return _training("No mask and causal", _dense(s, PLAIN, _MASK_MOD, CUDNN, FA4))


@_suite
def flex(s: Settings) -> Suite:
    cases = _dense(s, (w.name for w in workloads.WORKLOADS), _BLOCK_MASK, FLEX, FLEX_FLASH)
    return _training("Modifications, with block masks", cases)


@_suite
def score_form(s: Settings) -> Suite:
    cases = (
        Case(w.name, partial(Dense, s, f"{w.name}_score"), [_MASK_MOD], [FLEX, FLEX_FLASH])
        for w in workloads.MASKS
    )
    return _training("Masks in score form", cases)


@_suite
def captures(s: Settings) -> Suite:
    """Each of flex's tunings is a case of its own, so that they compile at once."""
    slow = FLEX._replace(compile_seconds=60)
    cases = _dense(s, ["packed_documents"], _BLOCK_MASK, slow, FLEX_FLASH)
    for options in peers.FLEX_TUNINGS if s.peers and not s.autotune else [{}]:
        tuned = slow._replace(make=partial(peers.flex, options))
        cases += _dense(s, ["learned_relative_bias"], _BLOCK_MASK, tuned)  # FLASH cannot learn it.
    return _training("Captured tensors, with block masks", cases)._replace(merge=best_tuning)


def best_tuning(heats: Sequence[Entries]) -> Entries:
    """The heat in which flex was right and fastest. A failure of ours comes before it."""
    if len(heats) == 1:
        return union(heats)

    def rank(entries: Entries) -> float:
        if entries["ours"]["problem"]:
            return -math.inf
        return math.inf if entries["flex"]["problem"] else float(entries["flex"]["milliseconds"])

    best = min(heats, key=rank)
    trials = [
        {"kernel_options": options, **entries["flex"]}
        for options, entries in zip(peers.FLEX_TUNINGS, heats, strict=True)
    ]
    chosen, working = trials[heats.index(best)], sum(not trial["problem"] for trial in trials)
    remark = f"kernel_options={chosen['kernel_options']}, the fastest of {working} working settings"
    remark += ". Its defaults fail." if trials[0]["problem"] else "."
    return {**best, "flex": {**chosen, "trials": trials, "remark": working and remark}}


@_suite
def cudnn_shapes(s: Settings) -> Suite:
    """Every shape has as many tokens, and as many features of each."""
    cases = []
    for head_dim in s.head_dims:
        for length in s.lengths or dict.fromkeys([_part(s.length, 4), s.length, 2 * s.length]):
            batch, heads = s.batch * s.length // length or 1, s.heads * s.head_dim // head_dim or 1
            cases += _shaped(replace(s, batch=batch, heads=heads, length=length, head_dim=head_dim))
    return _training("No mask and causal, by head dimension and length", cases)


@_suite
def real(s: Settings) -> Suite:
    own, backends = ours("ours", contenders.as_sdpa), [CUDNN, FA2, peers.EFFICIENT]
    layers = {name: x.scaled(s.batch / 4, s.length / 8192) for name, x in PUBLISHED.items()}
    cases = (
        Case(f"{name} {x}", partial(Published, x, s.device), [own], backends, repeats_factor=2)
        for name, x in layers.items()
    )
    return _training("Published models, as batch x heads x tokens, dimension", cases, rates=True)


@_suite
def flash(s: Settings) -> Suite:
    backend = "sm89" if os.environ.get("TORCHKEEL_BACKEND") == "sm89" else "sm80"
    cases = _dense(s, PLAIN, _MASK_MOD, FA2)
    forced = (case._replace(environment={"TORCHKEEL_BACKEND": backend}) for case in cases)
    return _training(f"No mask and causal, on the {backend} back end", forced)


@_suite
def flash_attn(s: Settings) -> Suite:
    own = ours("ours", contenders.as_flash_attn)
    cases = (Case(name, partial(Dense, s, name, by_token=True), [own], [FA2]) for name in PLAIN)
    return _training("No mask and causal through flash_attn_func, in its layout", cases)


@_suite
def sdpa(s: Settings) -> Suite:
    cases = _dense(s, ["causal_alibi"], _MASK_MOD, SDPA)
    return _training("Causal ALiBi, which the peer gets as a bias tensor", cases)


@_suite
def packed(s: Settings) -> Suite:
    tokens, own = s.batch * s.length, ours("ours", contenders.packed)  # 32k
    cases = (
        Case(f"mean {mean}", partial(Packed, s, lengths), [own], [FA4, TORCH_VARLEN])
        for mean in (200, 2000)
        for lengths in [workloads.exponential_lengths(tokens, mean)]
    )
    return _training(f"{tokens:,} packed causal tokens, by their mean length", cases, rates=True)


@_suite
def widths(s: Settings) -> Suite:
    half = replace(s, length=_part(s.length, 2))  # 4 x 32 x 4096
    cases = [case for width in (72, 80, 96) for case in _shaped(replace(half, head_dim=width))]
    cases += _shaped(replace(half, batch=1, heads=s.batch * s.heads, head_dim=192), value_dim=128)
    widest = replace(s, batch=_part(s.batch, 2), heads=_part(s.heads, 2), head_dim=512)
    cases.append(_shaped(widest)[1]._replace(peers=()))  # Both stop at 256.
    return _training("Other head dimensions", cases, rates=True)


@_suite
def paged(s: Settings) -> Suite:
    keys, chunk = _part(s.length, 2, max(PAGE_SIZES)), _part(s.length, 16)  # 4096 and 512
    prompts = partial(Packed, s, [keys] * 2 * s.batch, keys)
    mixed = partial(Packed, s, [chunk] + [1] * (8 * s.batch - 1), keys)
    cases, unpaged = [], ours("unpaged", contenders.repeated, bandwidth.LAPS, contenders.packed)
    for size in PAGE_SIZES:
        own = ours("ours", contenders.paged, size)
        two_calls = ours("two calls", contenders.prefill_then_decode, size)
        cases.append(Case(f"prefill, pages of {size}", prompts, [own, unpaged], clock=Clock.GRAPH))
        cases.append(Case(f"mixed, pages of {size}", mixed, [own, two_calls], clock=Clock.GRAPH))
    comparisons = [Comparison(name, "ours", (name,)) for name in ("unpaged", "two calls")]
    title = f"Whole prompts of {keys} tokens, and a chunk of {chunk} mixed with single tokens"
    cases.sort(key=lambda case: case.name.startswith("mixed"))
    columns = {"ms": "{milliseconds:.3f}"} | ERROR
    return Suite(title, cases, columns, comparisons, partial_means=True)


@_suite
def scaling(s: Settings) -> Suite:
    tokens = 5 * s.batch * s.length  # 164k, in 8 heads of 64
    s = replace(s, batch=1, heads=_part(s.heads, 4), length=tokens, head_dim=_part(s.head_dim, 2))
    cases, environment = [], RETURNS_FREED_MEMORY if s.device == "cpu" else None
    for name in "packed", "sliding_window":
        # The larger would not fit beside the other cases, and needs no other kernels.
        larger = ours("tenfold", probes.at_scale, name, 10)._replace(prepare=id)
        smaller = ours("ours", probes.at_scale, name, 1)
        cases.append(Case(name, partial(replace, s), [smaller, larger], environment=environment))
    measures = {"time": "milliseconds", "memory": "peak_bytes"}
    comparisons = [Comparison(name, "ours", ("tenfold",), x) for name, x in measures.items()]
    title = f"{tokens:,} tokens and ten times as many, forward / backward"
    return Suite(title, cases, _TIMES | _MEMORY | ERROR, comparisons)


@_suite
def decoding(s: Settings) -> Suite:
    batch, keys = 8 * s.batch, _part(s.length, 1, 16)  # The cache is far larger than L2.
    own = [ours("contiguous", contenders.decoding, None), ours("paged", contenders.decoding, 16)]
    inputs = partial(Packed, s, [1] * batch, keys)
    case = Case(f"{batch} x {keys}", inputs, [*own, *bandwidth.COPIES], clock=Clock.GRAPH)
    columns = bandwidth.COLUMNS | {"of rated": "{share_of_rated:.0%}"} | ERROR
    return Suite("One step of generation", [case], columns, merge=bandwidth.beside_a_copy)


@_suite
def small_caches(s: Settings) -> Suite:
    batch, keys = 8 * s.batch, _part(s.length, 1, 64)
    wide, narrow = (ours(x, contenders.small_cache, x == "float8") for x in ("ours", "float8"))
    rows = {"float8": (partial(Packed, s, [1] * batch, keys, adapt=in_float8), [narrow, wide])}
    for heads, queries in (_part(s.heads, 2), 1), (4 * s.heads, 2):
        model = replace(s, heads=heads, head_dim=576)
        inputs = partial(Packed, model, [queries] * 4 * batch, _part(keys, 2, 64), heads, latent)
        rows[f"latent, {heads} heads x {queries}"] = inputs, [wide]
    cases = [Case(k, x, [*y, *bandwidth.COPIES], clock=Clock.GRAPH) for k, (x, y) in rows.items()]
    columns = bandwidth.COLUMNS | {"TFLOP/s": "{tflops:.0f}"} | ERROR
    title = "Decoding from pages of 64, in float8 and from a latent cache"
    return Suite(title, cases, columns, merge=bandwidth.beside_a_copy)


@_suite
def block_mask(s: Settings) -> Suite:
    length = 16 * s.length  # 128k
    documents = partial(workloads.random_documents, 1, length, s.length // 2, s.device)
    own = ours("ours", probes.block_mask, False)
    peer = FLEX._replace(make=partial(probes.block_mask, True))
    case = Case(f"{length:,}", documents, [own], [peer], Clock.HOST)
    return Suite("A document mask", [case], {"ms": "{milliseconds:.2f}"} | _MEMORY, _AGAINST_FLEX)


def _small(s: Settings, name: str, own: Contender, peer: Contender, **options: Any) -> Case:
    small = replace(s, batch=1, heads=4, length=probes.BLOCK, head_dim=64)
    many = partial(contenders.repeated, SMALL_CALLS)
    own, peer = (x._replace(make=partial(many, x.make)) for x in (own, peer))
    return Case(name, partial(Dense, small, trains=False, **options), [own], [peer], Clock.HOST)


@_suite
def host_time(s: Settings) -> Suite:
    case = _small(s, "small", _BLOCK_MASK, FLEX, workload="captured_alibi")
    return Suite("The host's time in a call", [case], _MICROSECONDS, _AGAINST_FLEX)


@_suite
def small_calls(s: Settings) -> Suite:
    case = partial(_small, s, peer=peers.PLAIN_SDPA, workload="causal")
    cases = [
        case("flex_attention", _MASK_MOD),
        case("flash_attn_func", ours("ours", contenders.as_flash_attn), by_token=True),
        case("scaled_dot_product_attention", ours("ours", contenders.as_sdpa)),
    ]
    against_sdpa = [Comparison("time", "ours", ("SDPA",))]
    return Suite("The host's time in a causal call", cases, _MICROSECONDS, against_sdpa)
