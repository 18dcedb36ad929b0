"""`rnnt_loss`: checking its arguments, and its autograd function on OpenCL."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch

from gpunb.workloads._torch import on_host, queue_for, require_floats
from gpunb.workloads.rnnt._diagonals import TorchLoss


def apply(
    logits: Any, given: dict[str, Any], blank: Any, gather: bool, backend: str, on: object
) -> Any:
    require_floats(logits, "logits")
    if logits.ndim != 4 or 0 in logits.shape[1:]:
        raise ValueError(f"`logits` must have the shape [B, T, U+1, V], not {list(logits.shape)}.")
    symbols = logits.shape[3]
    if not isinstance(blank, numbers.Integral) or not -symbols <= int(blank) < symbols:
        raise ValueError(f"`blank` must be one of the {symbols} symbols, not {blank!r}.")
    blank = int(blank) % symbols
    labels, lengths = _checked(logits.shape, given, blank)
    queue = queue_for(backend, on)
    if logits.dtype != torch.float64:
        logits = logits.float()
    if len(logits) == 0:
        return logits.sum((1, 2, 3))
    needs_gradient = torch.is_grad_enabled() and logits.requires_grad
    if queue is None:
        if logits.is_cuda:  # a copy from pageable memory would wait for the device
            labels, lengths = labels.pin_memory(), lengths.pin_memory()
        labels, lengths = (
            t.to(logits.device, non_blocking=logits.is_cuda) for t in (labels, lengths)
        )
        return TorchLoss.apply(logits, labels, lengths, blank, gather)
    from gpunb.workloads._opencl import kernels
    from gpunb.workloads.rnnt._launches import SOURCE, Launches

    launches = Launches(kernels(queue, SOURCE), tuple(logits.shape), blank, bool(gather))
    host = logits.to("cpu", torch.float32).contiguous()
    costs = _OpenCLLoss.apply(host, labels.int(), lengths.int(), launches, needs_gradient)
    return costs.to(logits.device, logits.dtype)


def _checked(shape: Any, given: dict[str, Any], blank: int) -> tuple[Any, Any]:
    """On the host: the label that leaves each u, blank where none does, and each [T, U]."""
    batch, frames, nodes, symbols = shape
    wanted = {"targets": [batch, nodes - 1], "logit_lengths": [batch], "target_lengths": [batch]}
    found = {}
    for name, value in given.items():
        tensor = torch.as_tensor(value, device="cpu")
        if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
            raise TypeError(f"`{name}` must hold integers, not {tensor.dtype}.")
        if list(tensor.shape) != wanted[name] and (batch or tensor.numel()):
            raise ValueError(
                f"For logits of the shape {list(shape)}, `{name}` must have the shape "
                f"{wanted[name]}, not {list(tensor.shape)}."
            )
        found[name] = tensor.long().reshape(wanted[name])
    for name, low, high in (("logit_lengths", 1, frames), ("target_lengths", 0, nodes - 1)):
        for (b,) in ((found[name] < low) | (found[name] > high)).nonzero()[:1].tolist():
            raise ValueError(f"`{name}[{b}]` is {int(found[name][b])}, outside {low} to {high}.")
    targets = found["targets"]
    used = torch.arange(nodes - 1, device="cpu") < found["target_lengths"][:, None]
    wrong = used & ((targets < 0) | (targets >= symbols) | (targets == blank))
    for b, u in wrong.nonzero()[:1].tolist():
        label = int(targets[b, u])
        why = "the blank" if label == blank else f"outside 0 to {symbols - 1}"
        raise ValueError(f"The label `targets[{b}, {u}]` is {label}, which is {why}.")
    labels = torch.nn.functional.pad(targets.masked_fill(~used, blank), (0, 1), value=blank)
    return labels, torch.stack([found["logit_lengths"], found["target_lengths"]], 1)


class _OpenCLLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: Any, labels: Any, lengths: Any, launches: Any, needs_gradient: bool
    ) -> Any:
        reads = {"logits": logits, "labels": labels, "lengths": lengths}
        writes = {name: _empty(shape) for name, shape in launches.written().items()}
        with _shared(launches, reads, writes) as buffers:
            launches.forward(buffers, with_alpha=needs_gradient)
        costs, saved = writes.pop("costs"), reads | writes
        if not launches.gather:
            del saved["logits"]
        context.save_for_backward(*saved.values())
        context.names, context.launches = list(saved), launches
        return costs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, weights: Any) -> tuple[Any, ...]:
        reads = dict(zip(context.names, context.saved_tensors, strict=True), weights=weights)
        result = _empty(context.launches.shape)
        with _shared(context.launches, reads, {"result": result}) as buffers:
            context.launches.backward(buffers)
        return result, None, None, None, None


def _empty(shape: tuple[int, ...]) -> Any:
    """NumPy asks Linux for huge pages, which cost far less at their first touch."""
    return torch.from_numpy(np.empty(shape, np.float32))


def _shared(launches: Any, reads: dict[str, Any], writes: dict[str, Any]) -> Any:
    from gpunb.workloads._opencl import shared

    arrays = ({name: on_host(tensor) for name, tensor in own.items()} for own in (reads, writes))
    return shared(launches.kernels.queue, *arrays)
