"""Classifies a folder of JPEG files with a trained model.

pip install transformers
python examples/jpeg/classify.py photos/
"""

import argparse
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForImageClassification

from torchkeel.image import ImageLoader

# How ImageNet's classifiers are evaluated.
SIZE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="read to any depth")
    add("--model", default="microsoft/resnet-50", help="a name on the Hub, or a folder")
    add("--mean", type=float, nargs=3, default=MEAN, help="the model's (default: ImageNet's)")
    add("--std", type=float, nargs=3, default=STD, help="the model's (default: ImageNet's)")
    add("--batch", type=int, default=64)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


@torch.inference_mode()
def main(command_line=None):
    options = make_parser().parse_args(command_line)
    found = (path for path in options.folder.rglob("*") if path.is_file())
    paths = sorted(path for path in found if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"There is no JPEG file in {options.folder}")
    model = AutoModelForImageClassification.from_pretrained(options.model).to(options.device)

    loader = ImageLoader(
        DataLoader([(str(path), index) for index, path in enumerate(paths)], options.batch),
        SIZE,
        crops="center",
        mean=options.mean,
        std=options.std,
        dtype=model.dtype,
        device=options.device,
        apply_exif_orientation=True,
        on_error="mask",
    )
    for batch, indices, is_sound in loader:
        chances, classes = model(batch).logits.softmax(-1).cpu().max(-1)
        for index, sound, chance, best in zip(indices, is_sound, chances, classes, strict=True):
            verdict = f"{model.config.id2label[int(best)]} ({chance:.0%})" if sound else "bad file"
            print(f"{paths[index].relative_to(options.folder)}: {verdict}")


if __name__ == "__main__":
    main()
