"""vLLM's kernels for linear layers. Weights stay as vLLM's own kernels hold them, since its models read them so.

These are traced once for all numbers of tokens, so they must not branch on one.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

import bimetal
from bimetal.formats import GROUP
from bimetal.integrations.vllm.support import FAST_ACCUM, answer, engine_fault, taken
from bimetal.ops.quantize.zero_point import quantize_with_zero_point
from bimetal.ops.warm_up import warm_up_linear

try:
    from vllm.model_executor.kernels.linear import CutlassInt8LinearKernel, Fp8BlockLinearKernel, Fp8LinearKernel
except ImportError:  # their names before 0.36
    from vllm.model_executor.kernels.linear import CutlassInt8ScaledMMLinearKernel as CutlassInt8LinearKernel
    from vllm.model_executor.kernels.linear import Fp8BlockScaledMMLinearKernel as Fp8BlockLinearKernel
    from vllm.model_executor.kernels.linear import FP8ScaledMMLinearKernel as Fp8LinearKernel


class _Kernel:
    kind: ClassVar[str]
    config: Any

    @staticmethod
    def fault(config: Any) -> str | None:
        raise NotImplementedError

    def weight_and_scale(self, layer: Any) -> tuple[Tensor, Tensor]:
        return layer.weight.T, layer.weight_scale

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return answer(f"{cls.kind} layers", cls.fault, config)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)  # type: ignore[misc]
        has_zero_point = not getattr(self.config, "input_symmetric", True)
        warm_up_linear(*self.weight_and_scale(layer), torch.get_default_dtype(), has_zero_point, FAST_ACCUM)
        taken[self] = self.kind

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return bimetal.linear(x, *self.weight_and_scale(layer), bias, fast_accum=FAST_ACCUM)


class BimetalInt8LinearKernel(_Kernel, CutlassInt8LinearKernel):  # type: ignore[misc]
    """Its base brings the scales and zero points of joined layers to one of each."""

    kind = "int8 linear"

    @staticmethod
    def fault(config: Any) -> str | None:
        return engine_fault(torch.int8)

    def input_quant_key(self) -> None:
        """It takes no input that is already quantized."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, weight_scale = self.weight_and_scale(layer)
        scale = layer.input_scale if self.config.is_static_input_scheme else None
        if self.config.input_symmetric:
            return bimetal.linear(x, weight, weight_scale, bias, input_scale=scale)
        if scale is None:
            q, scale, zero_point = bimetal.quantize_asymmetric(x)
        else:
            q = quantize_with_zero_point(x, scale, zero_point := layer.input_zero_point)
        return bimetal.gemm(q, weight, scale, weight_scale, bias, out_dtype=x.dtype, a_zero_point=zero_point)


class BimetalFp8LinearKernel(_Kernel, Fp8LinearKernel):  # type: ignore[misc]
    """A static or bounded scale keeps vLLM's quantizer, which it fuses into attention and all-reduce as well."""

    kind = "FP8 linear"

    @staticmethod
    def fault(config: Any) -> str | None:
        if getattr(get_current_vllm_config().compilation_config.pass_config, "fuse_gemm_comms", False):
            return "fuse_gemm_comms needs vLLM's own GEMM"
        return engine_fault(config.weight_quant_key.dtype)

    def input_quant_key(self) -> Any:
        return self.config.activation_quant_key

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        *_, scale, bound = self._get_layer_params(layer)
        if isinstance(x, Tensor) and scale is None and bound is None:
            return super().apply_weights(layer, x, bias)
        result: Tensor = Fp8LinearKernel.apply_weights(self, layer, x, bias)
        return result

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, bias: Any, out_dtype: torch.dtype, output_shape: Any
    ) -> Tensor:
        return bimetal.gemm(A, B.T, As, Bs, bias, out_dtype=out_dtype, fast_accum=FAST_ACCUM).view(output_shape)


class BimetalBlockLinearKernel(_Kernel, Fp8BlockLinearKernel):  # type: ignore[misc]
    kind = "block FP8 linear"

    @staticmethod
    def fault(config: Any) -> str | None:
        weights, inputs = config.weight_quant_key, config.activation_quant_key
        if (weights.scale.group_shape, inputs.scale.group_shape) != ((GROUP, GROUP), (1, GROUP)) or inputs.scale.static:
            return f"it needs {GROUP}x{GROUP} blocks and dynamic groups, and these are {weights} and {inputs}"
        return engine_fault(weights.dtype)

    def weight_and_scale(self, layer: Any) -> tuple[Tensor, Tensor]:
        scale = getattr(layer, "weight_scale_inv", None)  # despite its name, it multiplies too
        return layer.weight, layer.weight_scale if scale is None else scale

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return bimetal.gemm(A, B, As, Bs, out_dtype=self.config.out_dtype)
