"""Trains a classifier on a folder that has a subfolder of pictures for each class.

pip install torchvision pillow
python examples/jpeg/train.py flowers/
torchrun --nproc-per-node 8 examples/jpeg/train.py imagenet/train --validation imagenet/val
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, random_split
from torchvision.datasets import ImageFolder
from torchvision.models import get_model

from torchkeel.image import ImageLoader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IGNORED = -100  # The label that cross_entropy leaves out.
HELD_OUT_SHARE = 0.1

RANK = int(os.environ.get("RANK", "0"))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", "1"))
console = Console(quiet=RANK != 0)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path)
    add("--validation", type=Path, help="a folder of the same classes (default: a tenth of folder)")
    add("--model", default="resnet18", help="one of torchvision's")
    add("--size", type=int, default=224)
    add("--batch", type=int, default=128, help="for each process")
    add("--epochs", type=int, default=30)
    add("--learning-rate", type=float, default=1e-3)
    add("--seed", type=int, default=0)
    add("--save", type=Path, help="a file for the weights, written after each epoch")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def list_pictures(options):
    """The classes, and (path, label) pairs for training and for validation. No file is opened."""
    try:
        folder = ImageFolder(options.folder)
        validation = options.validation and ImageFolder(options.validation)
    except OSError as error:
        sys.exit(f"Expected a subfolder of pictures for each class. {error}")
    if validation:
        if validation.classes != folder.classes:
            sys.exit(f"{options.validation} must have the same subfolders as {options.folder}")
        return folder.classes, folder.samples, validation.samples
    same_on_every_rank = torch.Generator().manual_seed(options.seed)
    parts = random_split(folder.samples, [1 - HELD_OUT_SHARE, HELD_OUT_SHARE], same_on_every_rank)
    return folder.classes, *map(list, parts)


def mixed_precision(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def summed_over_ranks(totals):
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals.tolist()


def train(model, loader, optimizer, schedule, device, title):
    """Returns the mean loss, and how many files were bad."""
    model.train()
    loss_sum, good, bad = totals = torch.zeros(3, device=device)
    for images, labels, valid in track(loader, title, console=console, transient=True):
        count = int(valid.sum())
        labels = labels.masked_fill(~valid, IGNORED).to(device, non_blocking=True)
        with mixed_precision(device):
            loss = cross_entropy(model(images), labels, reduction="sum")
        optimizer.zero_grad()
        (loss / max(count, 1)).backward()
        optimizer.step()
        schedule.step()
        loss_sum += loss.detach()
        good += count
        bad += len(valid) - count
    loss_sum, good, bad = summed_over_ranks(totals)
    return loss_sum / max(good, 1), int(bad)


@torch.no_grad()
def evaluate(model, loader, device):
    """Returns how many pictures were classified right, and how many there were."""
    model.eval()
    right, good = totals = torch.zeros(2, dtype=torch.int64, device=device)
    for images, labels, valid in track(loader, "Validation", console=console, transient=True):
        labels = labels.masked_fill(~valid, IGNORED).to(device, non_blocking=True)
        with mixed_precision(device):
            right += (model(images).argmax(1) == labels).sum()
        good += int(valid.sum())
    return summed_over_ranks(totals)


def run(options, device):
    classes, training, validation = list_pictures(options)
    torch.manual_seed(options.seed + RANK)  # Each rank crops in its own way.
    sampler = DistributedSampler(training, WORLD_SIZE, RANK, seed=options.seed)
    if len(sampler) < 2:
        sys.exit(f"{options.folder} has too few pictures")
    common = {
        "mean": MEAN,
        "std": STD,
        "device": device,
        "memory_format": torch.channels_last,
        "on_error": "mask",
    }
    batches = DataLoader(
        training, min(options.batch, len(sampler)), sampler=sampler, drop_last=True
    )
    loader = ImageLoader(batches, options.size, crops="random", flip=0.5, **common)
    batches = DataLoader(validation[RANK::WORLD_SIZE], options.batch)
    validation_loader = ImageLoader(batches, options.size, crops="center", **common)

    model = get_model(options.model, num_classes=len(classes))
    model = model.to(device, memory_format=torch.channels_last)
    replica = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader))
    for epoch in range(1, options.epochs + 1):
        sampler.set_epoch(epoch)
        title = f"Epoch {epoch} of {options.epochs}"
        loss, bad = train(replica, loader, optimizer, schedule, device, title)
        right, count = evaluate(model, validation_loader, device)
        console.print(f"{title}: loss {loss:.3f}, {right} of {count} right, {bad} bad files")
        if options.save and RANK == 0:
            unfinished = options.save.with_name(f"{options.save.name}.part")
            torch.save({"classes": classes, "model": model.state_dict()}, unfinished)
            unfinished.replace(options.save)


def main(command_line=None):
    options = make_parser().parse_args(command_line)
    device = torch.device(options.device)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        run(options, device)
    finally:
        if WORLD_SIZE > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
