"""Choosing a device and a precision, and living within the device's memory."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from epsball.runtime.messages import EpsballError, OutOfMemory, note, option, unknown

Device = str | torch.device | None

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")
_AMD_GPUS_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx906", "gfx10")

_OUT_OF_MEMORY = re.compile(
    r"""
    out.?of.?(device.|host.)?memory     # CUDA, HIP, MPS and XPU
    | can(no|')t\ allocate\ memory      # the CPU, on Linux and macOS
    | not\ enough\ memory               # the CPU, on Windows
    | bad.alloc                         # C++
    | alloc(ation)?_?failed             # cuBLAS, cuDNN, cuFFT and AMD's counterparts
    | invalid\ buffer\ size             # MPS, for one tensor that is too large
    """,
    re.IGNORECASE | re.VERBOSE,
)


def pick_device(device: Device) -> torch.device:
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise unknown("device", device, ["auto", "cpu", "cuda", "cuda:1", "mps"]) from None
    try:
        return torch.empty(0, device=chosen).device  # fills in the index
    except (RuntimeError, AssertionError, ImportError) as error:
        raise EpsballError(f"Device {str(device)!r} is not available here. Use {option('device', 'cpu')}.") from error


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if _has_native_bf16(device) else torch.float32
    if precision not in PRECISIONS:
        raise unknown("precision", precision, ["auto", *PRECISIONS])
    return PRECISIONS[precision]


def _has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda" and torch.version.hip:
        return not torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_GPUS_WITHOUT_BF16)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    # The processor may have instructions that torch or oneDNN has been told not to use.
    highest_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512" and highest_isa.upper() not in _ISAS_WITHOUT_BF16
    return allowed and torch.cpu._is_avx512_bf16_supported()


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own GPU allocators have an error class for it. All others raise a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Abandons the block if memory runs out. What it held is free again afterwards."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise


def halved(batch_size: int, name: str) -> int:
    if batch_size <= 1:
        raise OutOfMemory(f"Not even one image fits in memory with {name}. Free the device, or use another.")
    note(f"Memory ran out, so {name} now takes {batch_size // 2} images at a time.")
    return batch_size // 2
