"""Makes a backward pass through a layer fail, where it would otherwise leave gradients out in silence."""

from typing import Any

import torch
from torch import Tensor

from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, x: Tensor) -> Tensor:
        context.columns = x.shape[-1]
        return result.clone()  # autograd forbids changing a returned input in place, as ReLU(inplace=True) would

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, refuse_backward(gradient, context.columns)


def needing_gradient(x: Tensor) -> Tensor | None:
    return x if x.requires_grad and torch.is_grad_enabled() else None


def refusing_backward(result: Tensor, x: Tensor) -> Tensor:
    return _NoGradient.apply(result, x)  # type: ignore[no-any-return, no-untyped-call]


@declare(lambda gradient, columns: gradient.new_empty((*gradient.shape[:-1], columns)))
def refuse_backward(gradient: Tensor, columns: int) -> Plan[Tensor]:
    """As an op it raises only when run. torch.compile traces the backward pass even if nobody will call it."""
    raise RuntimeError("an 8-bit layer is for inference and has no backward pass; train with float layers")
