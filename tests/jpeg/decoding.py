"""Decodes a batch in one call, and checks its pixels and its back end."""

import torch
from poison import poisoned_outputs
from samples import libjpeg

from torchkeel.image import decode_jpeg, record_outcomes


def decode(files, device, mode="RGB", **options):
    """The images on the host, with None for each bad file, and the outcomes."""
    with poisoned_outputs(device), record_outcomes() as outcomes:
        images = decode_jpeg(list(files), mode, device, on_error="none", **options)
    assert len(images) == len(outcomes) == len(files)
    for image, outcome in zip(images, outcomes, strict=True):
        assert (image is None) == bool(outcome.error)
        if image is not None:
            assert (image.dtype, image.device.type) == (torch.uint8, device)
            assert image.is_contiguous()
    return [None if image is None else image.cpu() for image in images], outcomes


def difference(image, expected):
    """In words, or None if they are the same."""
    if image is None or expected is None:
        return None if image is expected else f"{'no' if image is None else 'an unexpected'} image"
    if image.shape != expected.shape:
        return f"shape {list(image.shape)} for {list(expected.shape)}"
    if torch.equal(image, expected):
        return None
    places = (image != expected).nonzero()
    worst = (image.int() - expected).abs().max()
    return f"{len(places)} values are off by up to {worst}, from {places[0].tolist()} on"


def assert_none(problems):
    """`problems` maps names to words or None. Many are shown, since they hint at a cause."""
    found = [f"{name}: {problem}" for name, problem in problems.items() if problem]
    assert problems
    assert not found, "\n".join([f"{len(found)} of {len(problems)} files are wrong", *found[:20]])


def assert_exact(files, device, mode="RGB", backend=None):
    """`files` maps names to bytes. By default the device's own back end must take them all."""
    images, outcomes = decode(files.values(), device, mode)
    assert_none(
        {
            name: str(outcome)
            if outcome.error or outcome.backend != (backend or device)
            else difference(image, libjpeg(file, mode))
            for (name, file), image, outcome in zip(files.items(), images, outcomes, strict=True)
        }
    )
