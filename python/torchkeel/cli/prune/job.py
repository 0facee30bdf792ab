"""The stages of `torchkeel prune`. Each keeps its result, so that a second run can go on."""

import argparse
import copy
import dataclasses
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from torchkeel import sparse
from torchkeel.cli import common
from torchkeel.cli.common import CommandError, Json
from torchkeel.cli.prune import texts
from torchkeel.cli.prune.recipe import RECIPES, Recipe
from torchkeel.sparse import _archive
from torchkeel.sparse._hooks.quantizer import register_sparse_format
from torchkeel.sparse._progress import progress_bar, watched_console

_UNFINISHED = "unfinished"  # A folder in OUT.
_HELD_OUT = 0.1  # The end of the text, which is only measured on.
_CALIBRATING = 0.25  # Of the batches. SparseGPT gains little from more.


def prune(arguments: argparse.Namespace) -> Json:
    out: Path = arguments.out
    work = out / _UNFINISHED
    if out.exists() and not (work / "settings.json").exists() and not _is_empty(out):
        raise CommandError(f"OUT must be a new or empty folder, got {out}")
    device, why_cpu = common.choose_device(arguments.device, _try_sparse_layer)
    config, tokenizer = (_load(kind, arguments.model) for kind in (AutoConfig, AutoTokenizer))
    if getattr(config, "quantization_config", None):
        raise CommandError(f"MODEL must be dense, got the quantised {arguments.model}")
    recipe = _recipe(arguments, device, config)
    given, evaluation = _read_texts(arguments, tokenizer, recipe)

    stored = config.dtype or torch.float32
    dtype = stored if device == "cuda" or _is_fast_on_cpu(stored) else torch.float32
    teacher = _load(AutoModelForCausalLM, arguments.model, dtype=dtype).to(device)
    text_checksum = zlib.crc32(given.numpy().tobytes())
    _claim(work, {"model": arguments.model, "text": text_checksum, **dataclasses.asdict(recipe)})

    held_out = 0 if arguments.text else recipe.evaluated
    missing = recipe.tokens // recipe.length - len(given)
    written = _written(teacher, tokenizer, held_out + missing, recipe, work)
    if held_out:
        evaluation.insert(0, ("its own text, held out", written[:held_out]))
    sequences = torch.cat([given, written[held_out:]])
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(recipe.seed))
    batches = torch.split(sequences[order], recipe.batch)

    scores = [{"text": name, "tokens": tokens.numel()} for name, tokens in evaluation]

    def measure(stage: str, model: Any) -> None:
        for score, (name, tokens) in zip(scores, evaluation, strict=True):
            score[stage] = texts.perplexity(model, tokens)
            _say(f"Perplexity on {name}, {stage}: {score[stage]:.2f}")

    measure("dense", teacher)
    try:
        model = _pruned(teacher, batches, work)
        measure("pruned", model)
        _say("Recovering. If this is interrupted, the same command goes on where it stopped.")
        steps = recipe.passes * len(batches) if recipe.steps is None else recipe.steps
        options: Json = {"steps": steps, "distill_steps": recipe.distill_steps, "checkpoint": work}
        sparse.recover_(model, teacher, batches, **options)
    except ValueError as error:
        raise CommandError(error) from error
    dense_bytes = sum(weight.numel() for weight in teacher.parameters()) * stored.itemsize
    model.to(stored).save_pretrained(out)
    tokenizer.save_pretrained(out)
    del model, teacher
    register_sparse_format()
    measure("recovered", AutoModelForCausalLM.from_pretrained(out, dtype=dtype).to(device))
    shutil.rmtree(work)
    sparse_bytes = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    return {
        "model": arguments.model,
        "out": str(out),
        "device": device,
        "why_cpu": why_cpu,
        "recipe": dataclasses.asdict(recipe),
        "perplexity": scores,
        "bytes": {"dense": dense_bytes, "sparse": sparse_bytes},
    }


def _recipe(arguments: argparse.Namespace, device: str, config: Any) -> Recipe:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    recipe = dataclasses.replace(RECIPES[device], length=min(RECIPES[device].length, limit))
    options = {field: getattr(arguments, field, None) for field in dataclasses.asdict(recipe)}
    chosen: Json = {field: value for field, value in options.items() if value is not None}
    recipe = dataclasses.replace(recipe, **chosen)
    if not 2 <= recipe.length <= (most := min(limit, recipe.tokens)):
        raise CommandError(
            f"--length must be from 2 to {most}, within --tokens and the model's context, "
            f"got {recipe.length}"
        )
    return recipe


def _read_texts(
    arguments: argparse.Namespace, tokenizer: Any, recipe: Recipe
) -> tuple[Tensor, list[tuple[str, Tensor]]]:
    """The sequences to learn from, and the named ones to measure on."""

    def read(path: Path, least: int) -> Tensor:
        return texts.read(path, arguments.encoding, tokenizer, recipe.length, least)

    given = torch.empty(0, recipe.length, dtype=torch.int64)
    evaluation = [(str(path), read(path, least=1)) for path in arguments.evaluate]
    if arguments.text:
        sequences = read(arguments.text, least=2)
        cut = int(len(sequences) * (1 - _HELD_OUT))
        room = int(recipe.tokens // recipe.length * (1 - recipe.written))
        given = texts.spread(sequences[:cut], room)
        evaluation.insert(0, (f"{arguments.text}, held out", sequences[cut:]))
    return given, [(name, texts.spread(tokens, recipe.evaluated)) for name, tokens in evaluation]


def _written(teacher: Any, tokenizer: Any, count: int, recipe: Recipe, work: Path) -> Tensor:
    path = work / "written.tokens"
    if not path.exists():
        parts = [torch.empty(0, recipe.length, dtype=torch.int64)]
        if count:
            _say(f"The model is writing {count * recipe.length:,} tokens to learn from.")
            torch.manual_seed(recipe.seed)
            with progress_bar(watched_console(), "Writing", count) as advance:
                for part in texts.write(teacher, tokenizer, count, recipe.length):
                    parts.append(part)
                    for _ in part:
                        advance()
        _archive.write(path, {"tokens": torch.cat(parts)}, {})
    return load_file(path)["tokens"]


def _pruned(teacher: Any, batches: tuple[Tensor, ...], work: Path) -> Any:
    model = copy.deepcopy(teacher)
    if (work / _archive.FILE_NAME).exists():
        return sparse.load_(model, work)
    _say("Pruning.")
    sparse.sparsify_(model, calibration=batches[: max(1, int(_CALIBRATING * len(batches)))])
    sparse.save(model, work)
    return model


def _claim(work: Path, settings: Json) -> None:
    """Starts a run in `work`, or checks that the one there is the same."""
    path = work / "settings.json"
    try:
        if not path.exists():
            work.mkdir(parents=True)
            path.write_text(json.dumps(settings))
        earlier = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot work in {work}: {error}") from error
    if different := [name for name in settings if settings[name] != earlier.get(name)]:
        raise CommandError(
            f"{work.parent} holds an unfinished run with another {' and '.join(different)}. "
            "Repeat its command, or remove the folder"
        )


def _load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load {name}: {error}") from error


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not any(folder.iterdir())


def _is_fast_on_cpu(dtype: torch.dtype) -> bool:
    features: Json = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.10 does not tell.
    return dtype == torch.bfloat16 and bool(features.get("avx512_bf16"))


def _try_sparse_layer() -> None:
    sparse.SparseLinear(64, 64, device="cuda")(torch.zeros(1, 64, device="cuda"))


def _say(line: str) -> None:
    common.make_console(stderr=True).print(line, soft_wrap=True)
