"""Devices, and the reduced precision that each computes quickly."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch

from capsie_hub.errors import CapsIEError

Precision = Literal["full", "fast"]


def resolve_device(device: str | torch.device) -> torch.device:
    """A device that works here. "auto" is a CUDA GPU if there is one, or else the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise CapsIEError(f"The device {str(device)!r} cannot be used here ({reason}). Try 'cpu'.") from None


def compute_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    """With "fast", bf16 or fp16 where the hardware has it. Emulating either is slower than fp32."""
    if precision not in ("full", "fast"):
        raise CapsIEError(f"precision is {precision!r}; choose 'full' or 'fast'.")
    if precision == "full":
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.float16
    return torch.bfloat16 if device.type == "cpu" and _cpu_has_bf16() else torch.float32


def _cpu_has_bf16() -> bool:
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def exact_dtype(device: torch.device) -> torch.dtype:
    """float32, or float64 while torch may round float32 products to TF32 or bf16. MPS never does."""
    try:
        may_round = torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # the precision was set for one backend, by torch.backends' fp32_precision
        may_round = True
    return torch.float64 if may_round and device.type != "mps" else torch.float32
