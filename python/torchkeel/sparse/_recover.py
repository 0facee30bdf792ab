"""Wins back accuracy that pruning lost, by training the kept weights to imitate the dense model.

First each block is fitted alone: from the outputs of the sparse blocks before it, to the output of
the dense block. So it also makes up for their errors. Then the whole model is distilled.
"""

import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchkeel._internals import pytree

from . import _archive
from ._batches import calls_of
from ._calibration import Call, duplicate, find_blocks, record, repeatable
from ._dense import is_dense
from ._journal import Journal
from ._linear import SparseLinear
from ._losses import divergence, relative_error
from ._progress import progress_bar, watched_console
from ._sites import Site, find_sites
from ._state import require_memory, require_unsharded
from ._student import BYTES_PER_WEIGHT, Loss, Student
from ._trainable import SPARSE_LAYERS

_Model = TypeVar("_Model", bound=nn.Module)

_PASSES = 2  # Over the batches, by default.
_FEWEST_STEPS = 64  # By default, however few the batches are.
_DISTILL_RATE = 0.1  # Of the blocks' learning rate, since all the layers move at once.
_SECONDS_BETWEEN_SAVES = 300
_USABLE_MEMORY = 0.6  # The rest is for activations.
_DISTILLED, _DISTILLING = "distilled", "distilling"


def recover_(
    model: _Model,
    teacher: nn.Module,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    distill_steps: int | None = None,
    learning_rate: float = 0.02,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> _Model:
    """Trains a pruned model's kept weights to imitate the dense model, in place, and returns it.

    It fits one block at a time, and then distils the whole model. It needs no labels.

    Args:
        model: What `sparsify_` returned, frozen or trainable. It stays of that kind.
        teacher: The dense model, which is not changed. It may be on another device.
        batches: Typical inputs, as for `sparsify_`. They are read once. A step uses one batch.
        steps: For each block. By default, two passes over the batches, and at least 64 steps.
        distill_steps: For the whole model, or 0 to leave that out. By default one pass, or half
            of one on the CPU, at least 32 steps and at most `steps`. It is left out, with a
            warning, if the device has too little memory.
        learning_rate: Adam's greatest step, as a share of each tensor's root mean square.
        checkpoint: A folder for finished work. After an interruption, the same call goes on there.
        progress: Shows progress bars, if stderr is a terminal.

    Raises:
        CheckpointError: `checkpoint` is damaged, or of another model, teacher, batches or settings.
    """
    _require_settings(batches, steps, distill_steps, learning_rate)
    dense_sites = _taught_sites(model, teacher)
    with (
        _archive.errors_of("recover_"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(_device_of(model).type, enabled=False),  # It would cache changing weights.
        repeatable(model),
        repeatable(teacher),
    ):
        inputs = [call for batch in batches for call in calls_of(teacher, batch, "recover_")]
        if not inputs:
            raise ValueError("recover_: batches must hold at least one batch, got none")
        # Autograd cannot save the tensors of inference mode.
        inputs = pytree.tree_map_only(
            Tensor, lambda x: x.clone() if x.is_inference() else x, inputs
        )
        if steps is None:
            steps = max(_PASSES * len(inputs), _FEWEST_STEPS)
        settings = steps, distill_steps, learning_rate
        conditions = {"teacher": teacher.state_dict(), "batches": inputs, "settings": settings}
        journal = None if checkpoint is None else Journal(Path(checkpoint), model, conditions)
        recovery = _Recovery(model, teacher, journal, progress=progress)
        if steps > 0:
            recovery.fit_blocks(find_blocks(teacher, dense_sites), inputs, steps, learning_rate)
        if distill_steps is None:
            is_possible = steps > 0 and _has_room_to_distill(model, dense_sites)
            distill_steps = min(steps, _usual_distill_steps(model, inputs)) if is_possible else 0
        if distill_steps > 0:
            recovery.distill(inputs, distill_steps, _DISTILL_RATE * learning_rate)
    if (steps or distill_steps) and not recovery.has_helped:
        warnings.warn(
            "recover_: training did not bring the model closer to the teacher, so it is as it was. "
            "Try more steps, or a smaller learning_rate",
            stacklevel=2,
        )
    return model


class _Recovery:
    def __init__(
        self, model: nn.Module, teacher: nn.Module, journal: Journal | None, *, progress: bool
    ) -> None:
        self._model, self._teacher, self._journal = model, teacher, journal
        self._console = watched_console() if progress else None
        self._device = _device_of(model)
        self._dtypes = {_dtype_of(teacher): _dtype_of(model)}
        self.has_helped = False

    def fit_blocks(self, names: list[str], inputs: list[Any], steps: int, rate: float) -> None:
        unfitted = self._restore_blocks(names)
        if not unfitted:
            return
        dense_calls = record(self._teacher, names, inputs)
        sparse_calls = duplicate(dense_calls)
        with progress_bar(self._console, "Fitting blocks", len(dense_calls)) as advance:
            for name, calls in sparse_calls.items():
                block, dense = self._model.get_submodule(name), self._teacher.get_submodule(name)
                targets = [call.finish(dense, needs_output=True) for call in dense_calls[name]]
                if entry := unfitted.get(name):
                    student = Student(block, self._block_loss(calls, targets), len(calls))
                    for _ in student.train(steps, rate):
                        pass
                    self._adopt(block, entry, student.finish(name))
                targets.clear()
                for call in calls:
                    call.finish(self._adapted(block))
                advance()

    def distill(self, inputs: list[Any], steps: int, rate: float) -> None:
        if self._restore(self._model, _DISTILLED):
            return
        student = Student(self._model, self._model_loss(inputs), len(inputs))
        if self._journal and (state := self._journal.read(_DISTILLING)):
            student.load_state_dict(state)
        saved_at = time.monotonic()
        with progress_bar(self._console, "Distilling", steps, student.steps_taken) as advance:
            for _ in student.train(steps, rate):
                if self._journal and time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                    self._journal.write(_DISTILLING, student.state_dict())
                    saved_at = time.monotonic()
                advance()
        self._adopt(self._model, _DISTILLED, student.finish("the model"))
        if self._journal:
            self._journal.remove(_DISTILLING)

    def _block_loss(self, calls: list[Call], targets: list[Any]) -> Loss:
        return lambda block, i: relative_error(calls[i].run(self._adapted(block)), targets[i])

    def _model_loss(self, inputs: list[Any]) -> Loss:
        teacher, device = self._teacher, _device_of(self._teacher)
        is_language_model = getattr(teacher, "get_output_embeddings", lambda: None)() is not None

        def loss(student: nn.Module, index: int) -> Tensor | None:
            on_device = pytree.tree_map_only(Tensor, lambda x: x.to(device), inputs[index])
            call = Call(*pytree.tree_flatten(on_device))
            with torch.no_grad():  # Logits are too large to keep from one pass to the next.
                target = call.run(teacher)
            output = call.run(self._adapted(student))
            if is_language_model and isinstance(output, Mapping) and "logits" in output:
                return divergence(output["logits"], target["logits"])
            return relative_error(output, target)

        return loss

    def _adapted(self, module: nn.Module) -> Callable[..., Any]:
        """Lets a part of the model take arguments of the teacher's device and dtype."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, self._dtypes.get(tensor.dtype))

        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = pytree.tree_map_only(Tensor, convert, (args, kwargs))
            return module(*args, **kwargs)

        return run

    def _restore_blocks(self, names: list[str]) -> dict[str, str]:
        """Returns the journal's entry for each sparse block that is still to be fitted."""
        unfitted = {}
        for index, name in enumerate(names):
            block, entry = self._model.get_submodule(name), f"block-{index}"
            if _is_sparse(block) and not self._restore(block, entry):
                unfitted[name] = entry
        return unfitted

    def _restore(self, module: nn.Module, entry: str) -> bool:
        """Whether an earlier call has done this work."""
        state = self._journal.read(entry) if self._journal else None
        if state is not None:
            self._load(module, state)
        return state is not None

    def _adopt(self, module: nn.Module, entry: str, state: dict[str, Tensor]) -> None:
        if self._journal:
            self._journal.write(entry, state)
        self._load(module, state)

    def _load(self, module: nn.Module, state: dict[str, Tensor]) -> None:
        self.has_helped |= bool(state)
        with torch.inference_mode():  # The one mode in which every kind of tensor may be written.
            module.load_state_dict(state, strict=False)


def _require_settings(batches: Any, steps: Any, distill_steps: Any, learning_rate: Any) -> None:
    if isinstance(batches, Mapping | Tensor | str) or not isinstance(batches, Iterable):
        raise TypeError(
            "recover_: batches must be an iterable of batches, such as a list, "
            f"got {type(batches).__name__}"
        )
    for name, count in ("steps", steps), ("distill_steps", distill_steps):
        if count is not None and (not isinstance(count, int) or count < 0):
            raise ValueError(f"recover_: {name} must be None or an int of 0 or more, got {count!r}")
    if not isinstance(learning_rate, int | float) or not 0 < learning_rate < math.inf:
        raise ValueError(f"recover_: learning_rate must be positive, got {learning_rate!r}")


def _taught_sites(model: nn.Module, teacher: nn.Module) -> list[Site]:
    """The teacher's layers that are sparse in the model."""
    for name, module in ("model", model), ("teacher", teacher):
        if not isinstance(module, nn.Module):
            raise TypeError(f"recover_: {name} must be an nn.Module, got {type(module).__name__}")
        require_unsharded(module, "recover_")
        require_memory(dict(module.named_parameters()), "recover_")
    if not _is_sparse(model):
        raise ValueError("recover_: model must have sparse layers, got none. Call sparsify_ first")
    dense = {site.name: site for site in find_sites(teacher) if is_dense(site.layer)}
    sparse = [site for site in find_sites(model) if not is_dense(site.layer)]
    for site in sparse:
        if site.name not in dense or dense[site.name].shape != site.shape:
            got = list(dense[site.name].shape) if site.name in dense else "no such dense layer"
            raise ValueError(
                f"recover_: teacher must be the dense model, with a weight of {list(site.shape)} "
                f"in {site.name!r}, got {got}. sparsify_ works in place, so copy the model first"
            )
    return [dense[site.name] for site in sparse]


def _usual_distill_steps(model: nn.Module, inputs: list[Any]) -> int:
    """Half a pass on the CPU keeps `torchkeel prune` of a small model within an hour."""
    steps = len(inputs) // 2 if _device_of(model).type == "cpu" else len(inputs)
    return max(steps, _FEWEST_STEPS // 2)


def _has_room_to_distill(model: nn.Module, sites: list[Site]) -> bool:
    needed = BYTES_PER_WEIGHT * sum(math.prod(site.shape) for site in sites)
    usable = _USABLE_MEMORY * _free_memory(_device_of(model))
    if needed > usable:
        warnings.warn(
            f"recover_: the blocks are fitted, but the whole model is not distilled, which needs "
            f"{needed / 1e9:.1f} GB where {usable / 1e9:.1f} GB can be spared. Pass distill_steps "
            "to try anyway, or 0 for no warning",
            stacklevel=3,
        )
    return needed <= usable


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _is_sparse(module: nn.Module) -> bool:
    return any(isinstance(layer, SPARSE_LAYERS) for layer in module.modules())


def _device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers())).device


def _dtype_of(model: nn.Module) -> torch.dtype:
    """That of its first linear layer."""
    layer: Any = next(x for x in model.modules() if is_dense(x) or isinstance(x, SPARSE_LAYERS))
    dtype: torch.dtype = (
        layer._dense_dtype if isinstance(layer, SparseLinear) else layer.weight.dtype
    )
    return dtype
