"""Makes flash-attn's import names give this package."""

import sys

from . import _hub, hopper

_PACKAGE = __name__.rpartition(".")[0]
_SUBMODULES = (
    "bert_padding",
    "flash_attn_interface",
    "layers",
    "layers.rotary",
    "ops",
    "ops.triton",
    "ops.triton.rotary",
)


def install(*, flash_attn_3: bool = True) -> None:
    """Makes `import flash_attn` give this package, in this process.

    Call it before the program imports flash-attn. It writes no file, and hides a flash-attn that is
    installed. Calling it again does nothing. Where the package `kernels` is installed, its
    `get_kernel` then gives this package too for flash-attn's repositories, and downloads nothing.

    Args:
        flash_attn_3: Also makes `import flash_attn_interface` give FlashAttention-3's functions,
            which are in `torchkeel.flash_attn.hopper`.

    Raises:
        RuntimeError: Another flash-attn has been imported already.
    """
    modules = {f"flash_attn.{name}": sys.modules[f"{_PACKAGE}.{name}"] for name in _SUBMODULES}
    modules["flash_attn"] = sys.modules[_PACKAGE]
    if flash_attn_3:
        modules["flash_attn_interface"] = hopper
    for name, module in modules.items():
        imported = sys.modules.get(name)
        if imported is not None and imported is not module:
            raise RuntimeError(
                f"flash_attn.install: it must be called before {name} is imported, got {imported!r}"
            )
    sys.modules.update(modules)
    _hub.serve(_hub.FLASH_ATTN_2, modules["flash_attn"])
    if flash_attn_3:
        _hub.serve(_hub.FLASH_ATTN_3, _hub.flash_attn_3_repository())
