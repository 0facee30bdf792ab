"""How much text and training `torchkeel prune` spends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    tokens: int
    length: int
    passes: int  # Over the tokens, for each block. New text helps more than a second pass does.
    batch: int = 2  # Sequences in a step. Many small steps recover more than a few large ones.
    written: float = 0.75  # Other domains lose more than the given text's, and need broad text.
    evaluated: int = 16  # Sequences of each text that perplexity is measured on.
    steps: int | None = None
    distill_steps: int | None = None
    seed: int = 0


RECIPES = {
    "cuda": Recipe(tokens=2**20, length=1024, passes=2),
    "cpu": Recipe(tokens=2**17, length=256, passes=1),
}
