"""Teaches transformers, peft and FSDP2 about `SparseLinear`, in a process that has made one.

This cannot wait to be asked for: an untaught `save_pretrained` writes a folder that loads with
random weights. No library is imported for it, and their dense models behave as before.
"""

import copy
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# For a library's module, the module of ours whose `install()` extends it.
_INTEGRATIONS = {
    "transformers.modeling_utils": "torchkeel.sparse._hooks.save_pretrained",
    "peft": "torchkeel.sparse._hooks.peft",
    "torch.distributed.fsdp": "torchkeel.sparse._hooks.fsdp",
}
_logger = logging.getLogger("torchkeel.sparse")


@functools.cache
def extend_libraries() -> None:
    """Extends the libraries that are imported, and each of the others once it is."""
    for library in _INTEGRATIONS:
        if library in sys.modules:
            _extend(library)
        else:
            sys.meta_path.insert(0, _ExtendOnImport(library))


def _extend(library: str) -> None:
    try:
        importlib.import_module(_INTEGRATIONS[library]).install()
    except (AttributeError, ImportError) as error:
        # A program that never hands its sparse layers to this library must go on working.
        _logger.warning("this version of %s cannot take sparse layers: %s", library, error)


class _ExtendOnImport(importlib.abc.MetaPathFinder):
    """Lets the other finders locate the library, and extends it when its module has run."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._is_searching = False  # Python calls finders under one lock.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._library or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = copy.copy(spec.loader)  # One loader may serve many modules.
            run = spec.loader.exec_module

            def run_and_extend(module: ModuleType) -> None:
                run(module)
                _extend(name)

            loader.exec_module, spec.loader = run_and_extend, loader
        return spec
