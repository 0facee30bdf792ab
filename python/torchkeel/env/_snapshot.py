"""`snapshot`."""

import operator
import os
import platform
import sys
from typing import Any

import torch

import torchkeel
from torchkeel import rnn, topology
from torchkeel.env._host import cores, cpu_name
from torchkeel.env._packages import installed_packages

FORMAT_KEY = "torchkeel_snapshot"
FORMAT = 1

# Whole names, never prefixes: any other variable may hold a secret.
VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "DNNL_DEFAULT_FPMATH_MODE",
    "HIPBLASLT_ALLOW_TF32",
    "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "MKL_CBWR",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHASHSEED",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_TUNABLEOP_ENABLED",
    "ROCR_VISIBLE_DEVICES",
    "TORCHDYNAMO_DISABLE",
    "TORCHINDUCTOR_MAX_AUTOTUNE",
    "TORCHKEEL_BACKEND",
    "TORCHKEEL_CACHE_DIR",
    "TORCHKEEL_NO_COMPILE",
    "TORCHKEEL_NVJPEG_LIBRARY",
    "TORCHKEEL_RNN_LOOP",
    "TORCHKEEL_RNN_PRECISION",
    "TORCHKEEL_ROCJPEG_LIBRARY",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_F32_DEFAULT",
)

# Under torch.backends. Not the older allow_tf32 flags: they write to fp32_precision, and reading
# them raises once that has been set.
_BACKEND_SETTINGS = (
    "cuda.cudnn_sdp_enabled",
    "cuda.flash_sdp_enabled",
    "cuda.math_sdp_enabled",
    "cuda.mem_efficient_sdp_enabled",
    "cuda.fp16_bf16_reduction_math_sdp_allowed",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.fp32_precision",
    "cudnn.benchmark",
    "cudnn.conv.fp32_precision",
    "cudnn.deterministic",
    "cudnn.enabled",
    "cudnn.rnn.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)


def snapshot() -> dict[str, Any]:
    """Python, the packages, the GPUs and the settings that change results, ready for `json.dump`.

    Call it once the program has made its settings. It does not start CUDA.
    """
    return {
        FORMAT_KEY: FORMAT,
        "python": {
            "version": platform.python_version(),
            "implementation": platform.python_implementation(),
            "executable": sys.executable,
        },
        "system": {
            "platform": platform.platform(),
            "cpu": cpu_name(),
            "usable_cpus": cores(),
            "vector_level": torch.backends.cpu.get_cpu_capability(),
        },
        "torch": {
            "version": str(torch.__version__),
            "commit": torch.version.git_version,
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
        },
        "torchkeel": {
            "version": torchkeel.__version__,
            "built_with_cuda": torchkeel._native.build_info().with_cuda,
        },
        "gpus": _gpus(),
        "settings": _settings(),
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "packages": installed_packages(),
    }


def _gpus() -> dict[str, Any]:
    machine = topology.discover()
    facts = ("index", "name", "uuid", "architecture", "memory_bytes")
    return {
        "driver": machine.driver_version,
        "driver_cuda": machine.cuda_version,
        "devices": [{fact: getattr(device, fact) for fact in facts} for device in machine.devices],
    }


def _settings() -> dict[str, Any]:
    settings: dict[str, Any] = {
        "default_dtype": str(torch.get_default_dtype()),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "threads": torch.get_num_threads(),
        "torchkeel_rnn_precision": _rnn_precision(),
    }
    for name in _BACKEND_SETTINGS:
        value = operator.attrgetter(name)(torch.backends)
        # Experiment trackers take a dot in a key for nesting.
        settings[name.replace(".", "_")] = value() if callable(value) else value
    return settings


def _rnn_precision() -> str:
    try:
        return rnn.resolve_precision()
    except ValueError:  # Its variable is wrong, and is recorded with the others.
        return "invalid"
