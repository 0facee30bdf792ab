"""Training steps and generation of transformers' models, beside the same models on SDPA"""

import importlib.util

from torchkeel.bench.harness import Harness
from torchkeel.bench.models import REFERENCE_SETTINGS, SUITES, Settings, suites
from torchkeel.cli.bench.shared import Family, Option
from torchkeel.cli.common import CommandError, Json


def measure(harness: Harness, s: Settings) -> Json:
    if not importlib.util.find_spec("transformers"):
        raise CommandError("bench models needs transformers: pip install transformers")
    if s.tokens < 8 or s.vocabulary < 2:
        raise CommandError("--tokens must be at least 8, and --vocabulary at least 2")
    harness.measure(suites(s), s.repeats)
    rows = [
        {"suite": suite, "case": name, "contenders": entries, "speedup": result.speedup(name)}
        for suite, result in harness.results.items()
        for name, entries in result.rows.items()
    ]
    return {"rows": rows}


_OPTIONS = (
    Option("--suite", "run only these", SUITES, many=True, field="suites"),
    Option("--layers", "the Llama's layers, and the ViT's up to 12"),
    Option("--heads", "the Llama's heads of 64, and the ViT's up to 12"),
    Option("--vocabulary", "the Llama's number of different tokens"),
    Option("--tokens", "tokens in the Llama's training step"),
    Option("--images", "images in the ViT's training step", many=True),
    Option("--new-tokens", "steps of each generation"),
    Option("--repeats", "timed rounds"),
)
_HEADING = "Random bfloat16 models of up to {layers} layers, checked against float32."
FAMILY = Family(_OPTIONS, REFERENCE_SETTINGS, measure, _HEADING)
