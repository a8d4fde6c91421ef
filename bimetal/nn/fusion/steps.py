"""What a fused module calls in place of its layers, norms and activations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bimetal.nn.eight_bit import result_dtype
from bimetal.nn.linear import Linear
from bimetal.nn.no_gradient import refusing_backward
from bimetal.nn.quantized import Quantized
from bimetal.ops.gemm.gated import gated_gemm, gated_gemm_quantize
from bimetal.ops.quantize.fused import rms_norm_quantize


class QuantizingNorm:
    def __init__(self, norm: torch.nn.Module, weight: str, eps: float, offset: float, layer: Linear) -> None:
        self.norm, self.weight, self.eps, self.offset = norm, getattr(norm, weight), eps, offset
        self.dtype, self.scale = layer.input_format()
        self.granularity = "group" if layer.scheme.inputs == "group" else "token"

    def __call__(self, x: Tensor) -> Tensor | Quantized:
        weight = self.weight
        if x.dtype != weight.dtype:  # norms differ in which of the two they then return
            return self.norm(x)  # type: ignore[no-any-return]
        q, scale = rms_norm_quantize(
            x, weight, self.eps, self.dtype, self.granularity, self.scale, weight_offset=self.offset
        )
        source = None
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            source = x if x.requires_grad else x * weight
        return Quantized(q, scale, None, x.dtype, source)


class _JointStep:
    def __init__(self, joint: Linear, layers: Sequence[Linear]) -> None:
        self.joint, self.layers = joint, layers

    def is_fast(self) -> bool:
        return all([layer.fast_accum for layer in self.layers])  # noqa: C419  (a generator would break a trace)


class Projections(_JointStep):
    def __init__(self, joint: Linear, layers: Sequence[Linear]) -> None:
        super().__init__(joint, layers)
        self.sizes = [layer.out_features for layer in layers]

    def __call__(self, x: Tensor | Quantized) -> list[Tensor]:
        """Each is dense, as the model may rely on. At one token, or under torch.compile, that costs no copy."""
        result = self.joint.multiply(x, self.is_fast())
        parts = [part.contiguous() for part in result.split_with_sizes(self.sizes, -1)]
        return [part.clone() for part in parts] if result.requires_grad else parts  # or none could be changed in place


class Gate(_JointStep):
    def __init__(self, joint: Linear, layers: Sequence[Linear], activation: str, quantizes: bool) -> None:
        super().__init__(joint, layers)
        self.activation, self.quantizes = activation, quantizes

    def __call__(self, x: Tensor | Quantized) -> Tensor | Quantized:
        x, (weight, scale, bias) = self.joint.quantized(x), self.joint.multiplied()
        operands, fast = (x.q, weight, x.scale, scale, bias), self.is_fast()
        if self.quantizes:
            q, scale = gated_gemm_quantize(*operands, activation=self.activation, fast_accum=fast)
            return Quantized(q, scale, None, x.dtype, x.source)
        result = gated_gemm(*operands, activation=self.activation, out_dtype=result_dtype(x), fast_accum=fast)
        return result if x.source is None else refusing_backward(result, x.source)
