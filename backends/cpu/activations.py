"""Activations, gates and the norm on the CPU, in fp32."""

import torch
from torch import Tensor
from torch.nn import functional


def activate(y: Tensor, activation: str | None) -> Tensor:
    if activation == "gelu":  # the tanh form, written so that it does not cancel for negative y
        return y * torch.sigmoid((8 / torch.pi) ** 0.5 * (y + 0.044715 * y**3))
    if activation == "silu":
        return functional.silu(y)
    return y.masked_fill(y < 0, 0) if activation == "relu" else y


def gated(x: Tensor, activation: str | None) -> Tensor:
    """In float64, since torch's vector code and its tail loop differ in the last bit, and so would equal rows."""
    gate, up = x.double().tensor_split(2, -1)
    if activation == "swiglu_oai":
        gate = gate.clamp(max=7)
        return (gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)).float()
    return (activate(gate, activation) * up).float()


def add_saturating_(residual: Tensor, x: Tensor) -> Tensor:
    total = x.float() + residual.float()
    if residual.dtype == torch.float16:
        total = total.clamp(-65504, 65504).where(total.isfinite(), total)
    return residual.copy_(total)


def rms_norm(h: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    """The mean is in float64, so that the order of its sum, which depends on the shape, does not show."""
    mean = (h.double().square().mean(-1, keepdim=True) + float(eps)).float()
    root = mean.clamp(min=torch.finfo(torch.float32).tiny).sqrt()
    return h.float() * (weight.float() + float(weight_offset)) / root
