"""A small call of each family of operators, compared with an answer found another way."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchkeel import _native, attention, image, rnn, sparse
from torchkeel.cache._sample_jpeg import sample_jpeg
from torchkeel.doctor._backend import attention_backend
from torchkeel.doctor._finding import REPORT_IT, Finding, guarded, one_line


class Trial(NamedTuple):
    backend: str
    result: Tensor
    expected: Tensor
    tolerance: float
    declined: str | None = None  # Why a faster back end passed the call on.


def check_all() -> Iterator[Finding]:
    gpus = _one_gpu_of_each_model()
    trials = {"attention": _attention, "sparse": _sparse, "image": _image, "rnn": _rnn}
    for family, trial in trials.items():
        yield from guarded(family, _check, family, trial, "cpu", None if gpus else _why_no_gpu())
        for gpu in gpus:
            yield from guarded(family, _check, family, trial, gpu, None)


def _one_gpu_of_each_model() -> list[str]:
    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        names = [torch.cuda.get_device_name(index) for index in range(count)]
    except RuntimeError:  # The checks of torch and of the driver report it.
        return []
    return [f"cuda:{names.index(name)}" for name in dict.fromkeys(names)]


def _why_no_gpu() -> str:
    if not (_native.build_info().with_cuda or torch.version.hip):
        return "torchkeel was built without CUDA"
    return "PyTorch sees no GPU"


def _check(
    family: str, run: Callable[[str], Trial], device: str, why_no_gpu: str | None
) -> Iterator[Finding]:
    try:
        with torch.no_grad():
            trial = run(device)
    except ValueError as error:
        # A GPU back end that declines raises this. The CPU's never do, and the file is sound.
        if device == "cpu" or isinstance(error, image.JpegError):
            raise
        remedy = "Use the CPU back end, or a GPU and a build that meet the requirement."
        yield Finding(family, "warning", f"cannot run on {device}: {one_line(error)}", remedy)
        return

    deviation = (trial.result.cpu().double() - trial.expected).abs().max().item()
    summary = f"back end {trial.backend}" + ("" if device == "cpu" else f" on {device}")
    if not deviation <= trial.tolerance:  # So that NaN fails.
        summary += f" is wrong by {deviation:.3g}, and may be by {trial.tolerance:.3g}"
        yield Finding(family, "fault", summary, REPORT_IT)
    elif trial.declined:
        summary += f" is right, but a faster one declined: {trial.declined}"
        yield Finding(
            family, "warning", summary, "Meet that requirement, or accept the slower one."
        )
    else:
        summary += f" is right (error {deviation:.1g})"
        summary += f". No GPU back end ran: {why_no_gpu}" if why_no_gpu else ""
        yield Finding(family, "ok", summary)


def _noise(*shape: int) -> Tensor:
    """In [-1, 1]."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def _attention(device: str) -> Trial:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    inputs = _noise(3, 1, 2, 200, 64).to(dtype)
    query, key, value = inputs.to(device)
    causal = attention.mods.causal()
    backend = attention.explain(query, key, value, mask_mod=causal).backend
    result = attention.flex_attention(query, key, value, mask_mod=causal)
    query, key, value = inputs.double()
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    # An output is a mean of values in [-1, 1]. Its weights and itself are each rounded once.
    return Trial(backend, result, expected, 2 * torch.finfo(dtype).eps + 1e-5)


def _sparse(device: str) -> Trial:
    """Small integers, whose products and sums are exact."""
    numbers = (2 * _noise(80, 128)).round()
    inputs, weight = numbers[:16], numbers[16:]
    weight = weight * ((torch.arange(128) + torch.arange(64)[:, None]) % 4 < 2)
    values, meta = sparse.compress(weight.to(torch.float8_e4m3fn).to(device))
    result = sparse.scaled_linear(
        inputs.to(torch.float8_e4m3fn).to(device),
        torch.full((16,), 0.5, device=device),
        values,
        meta,
        torch.full((64,), 4.0, device=device),
        out_dtype=torch.float32,
    )
    # Both families give a GPU the back end of its generation.
    backend = "cpu" if device == "cpu" else attention_backend(device)
    return Trial(backend, result, 2 * inputs.double() @ weight.double().T, 0)


def _image(device: str) -> Trial:
    with image.record_outcomes() as outcomes:
        result = image.decode_jpeg(sample_jpeg(), device=device)
    means = 129 + torch.arange(64.0).view(8, 8).repeat_interleave(8, 0).repeat_interleave(8, 1)
    wave = 24 / math.sqrt(32) * torch.cos((torch.arange(64) % 8 + 0.5) * math.pi / 8)
    backend, declined, _ = outcomes[0]
    return Trial(backend, result, (means + wave).double()[None], 1, declined)


def _rnn(device: str) -> Trial:
    """A reset halfway makes two sequences, which torch can run apart."""
    with torch.random.fork_rng(devices=[]):
        plain = torch.nn.LSTM(32, 64)
        layer = rnn.LSTM(32, 64, precision="ieee")
    layer.load_state_dict(plain.state_dict())
    inputs = _noise(12, 4, 32)
    resets = (torch.arange(12) == 6)[:, None].repeat(1, 4)
    result, _ = layer.to(device)(inputs.to(device), resets=resets.to(device))
    expected = torch.cat([plain.double()(half)[0] for half in inputs.double().chunk(2)])
    return Trial("cpu" if device == "cpu" else "cuda", result, expected, 1e-5)
