"""Checks of the installation and the machine. See docs/reference/cli.md."""

from torchkeel import topology
from torchkeel.doctor import _families, _gpus, _installation
from torchkeel.doctor._finding import Finding, guarded

__all__ = ["Finding", "examine"]


def examine() -> list[Finding]:
    """Runs every check. It starts CUDA or HIP, and runs small calls on the GPUs."""
    machine = topology.discover(start_driver=True)
    return [
        *guarded("torch", _installation.check_torch, machine),
        *guarded("torchkeel", _installation.check_build, machine),
        *guarded("built with", _installation.check_built_in_versions),
        *guarded("driver", _gpus.check_driver, machine),
        *guarded("NVRTC", _installation.check_nvrtc, machine),
        *guarded("optional", _installation.check_optional_libraries),
        *guarded("CPU", _installation.check_cpu),
        *guarded("kernel cache", _installation.check_kernel_cache),
        *guarded("back end", _installation.check_forced_backend),
        *_families.check_all(),
        *guarded("topology", _gpus.check_links, machine),
        *guarded("topology", _gpus.check_peers, machine),
    ]
