"""Runs calibration batches through a model one block at a time.

One pass through the whole model records how each block is called. An argument that the previous
block has just returned is not kept: it is filled in when that block is replayed. So one block's
activations are held at a time, and each block sees the errors of the pruned blocks before it.
Any other argument, such as a mask, is kept as the dense model computed it.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchkeel._internals import pytree, version_of

from ._batches import Arguments
from ._sites import Site

_CONTAINERS = (nn.ModuleList, nn.Sequential)


@dataclass(eq=False)
class Call:
    """One call of a block."""

    arguments: list[Any]
    structure: Any  # A TreeSpec.
    # Where the outputs go: (index of the output, the next call, index of its argument).
    feeds: list[tuple[int, "Call", int]] = field(default_factory=list)

    def run(self, block: Callable[..., Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(_with_own_activations(self.arguments), self.structure)
        return block(*args, **kwargs)

    def finish(self, block: Callable[..., Any], *, needs_output: bool = False) -> Any:
        """Hands the block's outputs to the next call, and frees its inputs."""
        result = self.run(block) if self.feeds or needs_output else None
        outputs = pytree.tree_leaves(result)
        for output, call, argument in self.feeds:
            call.arguments[argument] = outputs[output]
        self.arguments.clear()
        return result


def find_blocks(model: nn.Module, sites: list[Site]) -> list[str]:
    """Names of the modules to replay: the members of lists, and the layers outside any list."""
    sizes: dict[nn.Module, int] = defaultdict(int)
    for site in sites:
        sizes[site.module] += site.layer.get_parameter("weight").numel()
    if model in sizes:
        return [""]
    return list(dict(_blocks_under(model, "", sizes)).values())


def _blocks_under(
    parent: nn.Module, prefix: str, sizes: dict[nn.Module, int]
) -> Iterator[tuple[nn.Module, str]]:
    half = sum(sizes.values()) / 2
    for name, child in parent.named_children():
        is_member = isinstance(parent, _CONTAINERS) and type(child).forward != nn.Module.forward
        # A member with most of the weights is the model's trunk, and has blocks of its own.
        is_small = sum(sizes.get(module, 0) for module in child.modules()) <= half
        if child in sizes or (is_member and is_small):
            yield child, prefix + name
        else:
            yield from _blocks_under(child, f"{prefix}{name}.", sizes)


def record(
    model: nn.Module, blocks: list[str], inputs: Iterable[Arguments]
) -> dict[str, list[Call]]:
    """The calls of each block that runs, in the order in which blocks have to be replayed."""
    recorder = _Recorder()
    device = next(model.parameters()).device
    with contextlib.ExitStack() as hooks:
        for name in blocks:
            block = model.get_submodule(name)
            enter = functools.partial(recorder.enter, name)
            # First in, last out: replaying a block runs its other hooks too.
            hooks.enter_context(
                block.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(block.register_forward_hook(recorder.leave))
        for call in inputs:
            args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), call)
            model(*args, **kwargs)
            recorder.outputs.clear()
    return recorder.calls


def duplicate(blocks: dict[str, list[Call]]) -> dict[str, list[Call]]:
    """The same calls, for a second model to replay with its own outputs."""
    originals = [call for calls in blocks.values() for call in calls]
    twins = {call: Call(list(call.arguments), call.structure) for call in originals}
    for call, twin in twins.items():
        twin.feeds = [(output, twins[fed], argument) for output, fed, argument in call.feeds]
    return {name: [twins[call] for call in calls] for name, calls in blocks.items()}


@contextlib.contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Turns off dropout, and the key-value caches of transformers, which grow with every call."""
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            undo.callback(_set_training, model, name, module.training)
            module.training = False
            config: Any = getattr(module, "config", None)
            if getattr(config, "use_cache", None) is True:
                undo.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        yield


class _Recorder:
    def __init__(self) -> None:
        self.calls: dict[str, list[Call]] = {}
        self.outputs: list[tuple[int, Tensor, int]] = []  # The last call's: index, tensor, version.
        self._last_block = ""
        self._depth = 0

    def enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        call = Call(*pytree.tree_flatten((args, kwargs)))
        calls = self.calls.setdefault(name, [])
        order = list(self.calls)
        arguments = _with_own_activations(call.arguments)
        if self.outputs and order.index(self._last_block) < order.index(name):
            for argument, value in enumerate(call.arguments):
                for output, tensor, version in self.outputs:
                    if value is tensor and version_of(tensor) == version:
                        self.calls[self._last_block][-1].feeds.append((output, call, argument))
                        arguments[argument] = None
        call.arguments = arguments
        calls.append(call)
        self._last_block = name

    def leave(self, _: nn.Module, __: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            leaves = enumerate(pytree.tree_leaves(output))
            self.outputs = [(i, leaf, version_of(leaf)) for i, leaf in leaves if _is_tensor(leaf)]


def _with_own_activations(arguments: list[Any]) -> list[Any]:
    """Copies the first tensor, which a block may change in place. Masks and the like are shared."""
    first = next((index for index, value in enumerate(arguments) if _is_tensor(value)), None)
    return [value.clone() if index == first else value for index, value in enumerate(arguments)]


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _set_training(model: nn.Module, name: str, training: bool) -> None:
    model.get_submodule(name).training = training
