"""Prunes a pretrained language model with each method, then saves, reloads and generates.

    pip install transformers
    python examples/sparse/prune_language_model.py --text wiki.txt

The first half of the text calibrates, and the second half measures perplexity.
"""

import argparse
import copy
import math
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from torchkeel.sparse import load_, save, sparsify_

METHODS = ["magnitude", "wanda", "sparsegpt"]


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, help="the last one is saved")
    add("--length", type=int, default=256, help="tokens in a sequence")
    add("--calibration", type=int, default=16, help="sequences to calibrate on")
    add("--evaluation", type=int, default=8, help="sequences to measure perplexity on")
    add("--prompt", default="A function definition")
    add("--output", type=Path, help="a folder to keep the sparse model in")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def read_text(path):
    if path:
        return path.read_text(encoding="utf-8")
    # The topics repeat each other, which would leak calibration text into the evaluation.
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def spread(tokens, count, length):
    """`count` sequences that do not overlap, evenly spaced through `tokens`."""
    step = len(tokens) // count
    return [tokens[None, index * step :][:, :length] for index in range(count)]


@torch.inference_mode()
def perplexity(model, sequences):
    losses = [model(tokens, labels=tokens, use_cache=False).loss.item() for tokens in sequences]
    return math.exp(sum(losses) / len(losses))


def report(name, model, sequences, note=""):
    megabytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
    print(f"{name:<10} perplexity {perplexity(model, sequences):9.2f} {megabytes:8.1f} MB{note}")


def main(argv=None):
    parser = make_parser()
    options = parser.parse_args(argv)
    if min(options.calibration, options.evaluation, options.length - 1) < 1:
        parser.error("--calibration and --evaluation must be at least 1, and --length at least 2")
    try:
        text = read_text(options.text)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(options.device)
    if len(tokens) < (needed := 2 * max(options.calibration, options.evaluation) * options.length):
        parser.error(f"the text must have at least {needed} tokens, got {len(tokens)}")
    first_half, second_half = tokens.chunk(2)
    calibration = spread(first_half, options.calibration, options.length)
    evaluation = spread(second_half, options.evaluation, options.length)

    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    report("dense", dense, evaluation)
    for method in options.methods:
        start = time.perf_counter()
        batches = None if method == "magnitude" else calibration
        model = sparsify_(copy.deepcopy(dense), method, batches)
        report(method, model, evaluation, f"   pruned in {time.perf_counter() - start:.0f} s")

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or scratch
        save(model, folder)
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
        load_(model, folder).to(options.device).eval()
    report("reloaded", model, evaluation)

    prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)
    generated = model.generate(**prompt, max_new_tokens=32, repetition_penalty=1.3)
    print(f"\n{tokenizer.decode(generated[0], skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
