"""Classifies a folder of JPEG files. The DataLoader only reads bytes, and the device does the rest.

pip install transformers
python examples/jpeg/classify.py photos/
"""

import argparse
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForImageClassification

from torchkeel.image import decode_resized

# How ImageNet's classifiers are evaluated.
SIZE = 224
CROP_SHARE = 0.875
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class EncodedFiles(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index].read_bytes(), index


def central_square(image):
    _, height, width = image.shape
    side = max(1, round(min(height, width) * CROP_SHARE))
    return (height - side) // 2, (width - side) // 2, side, side


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="read to any depth")
    add("--model", default="microsoft/resnet-50", help="a name on the Hub, or a folder")
    add("--mean", type=float, nargs=3, default=MEAN, help="the model's (default: ImageNet's)")
    add("--std", type=float, nargs=3, default=STD, help="the model's (default: ImageNet's)")
    add("--batch", type=int, default=64)
    add("--workers", type=int, default=2, help="processes that read files")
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

    loader = DataLoader(EncodedFiles(paths), options.batch, num_workers=options.workers)
    for files, indices in loader:
        batch, is_sound = decode_resized(
            files,
            SIZE,
            crops=central_square,
            mean=options.mean,
            std=options.std,
            dtype=model.dtype,
            device=options.device,
            apply_exif_orientation=True,
            on_error="mask",
        )
        chances, classes = model(batch).logits.softmax(-1).cpu().max(-1)
        for index, sound, chance, best in zip(indices, is_sound, chances, classes, strict=True):
            verdict = f"{model.config.id2label[int(best)]} ({chance:.0%})" if sound else "bad file"
            print(f"{paths[index].relative_to(options.folder)}: {verdict}")


if __name__ == "__main__":
    main()
