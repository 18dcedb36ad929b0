"""What the reusable torch functions share."""

from __future__ import annotations

from typing import Any

import torch

from gpunb.workloads._devices import opencl_queue

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def require_floats(tensor: Any, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`{name}` must be a torch tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"`{name}` must hold floating-point numbers, not {tensor.dtype}.")


def queue_for(backend: str, on: object) -> Any:
    """The OpenCL queue to work on, or `None` for torch's own operators."""
    if backend not in ("torch", "opencl"):
        raise ValueError(f'`backend` is "torch" or "opencl", not {backend!r}.')
    if backend == "torch" and on is not None:
        raise ValueError('`on` picks an OpenCL device, so it goes with `backend="opencl"`.')
    return opencl_queue(on) if backend == "opencl" else None


def on_host(tensor: Any) -> Any:
    """A contiguous NumPy array of the tensor's bits, which shares its memory where it can."""
    tensor = tensor.detach().to("cpu").resolve_neg().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
