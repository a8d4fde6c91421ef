"""The 8-bit counterpart of torch.nn.Linear."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from bimetal.formats import FLOAT_TYPES
from bimetal.nn.eight_bit import EightBitLayer, result_dtype
from bimetal.nn.float_weight import FloatWeight, dequantized, is_asked_by_a_model
from bimetal.nn.layouts import Layout, layout_of
from bimetal.nn.no_gradient import needing_gradient, refusing_backward
from bimetal.nn.quantized import Quantized
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_integer, check_tensor
from bimetal.ops.core.refusals import shape_error
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.linear import linear
from bimetal.ops.quantize.scaled import quantize, quantize_asymmetric
from bimetal.ops.quantize.zero_point import quantize_with_zero_point


class Linear(EightBitLayer, torch.nn.Linear):
    """Quantizes its input, multiplies it by an 8-bit weight, and returns the input's dtype. For inference only.

    A new layer holds zeros: fill it with `load_state_dict`, or make it with `from_float`. `dtype` is the bias's.
    """

    _weight_names = ("weight",)
    was_transposed = False  # whether the layer whose place it took held [K, N]

    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    bias: torch.nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: Scheme | str = "int8",
        fast_accum: bool = False,
    ) -> None:
        super().__init__(scheme, fast_accum)
        check_integer("in_features", in_features, 1)
        check_integer("out_features", out_features, 1)
        self.in_features, self.out_features = in_features, out_features
        self._add_bias("bias", (out_features,) if bias else None, device, dtype)
        self._add_weight("weight", (out_features, in_features), device)
        self._add_input_scale("input_scale", device)
        has_zero_point = self.input_scale is not None and self.scheme.asymmetric
        zero_point = torch.zeros(1, dtype=torch.int32, device=device) if has_zero_point else None
        self.register_buffer("input_zero_point", zero_point)

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, scheme: Scheme | str = "int8", *, fast_accum: bool = False) -> "Linear":
        """Rounds `layer`'s weight to nearest, on its device. `layer` is left as it is."""
        layout = layout_of(layer) or (Layout() if isinstance(layer, torch.nn.Linear) else None)
        if layout is None or layout.activation or isinstance(layer, Linear):
            raise TypeError(f"layer is {type(layer).__name__}; it must be a torch.nn.Linear in float")
        return cls._converted(layer, layout, Scheme.of(scheme), fast_accum)

    @classmethod
    def _like(cls, layer: torch.nn.Linear, layout: Layout, scheme: Scheme) -> "Linear":
        n, k = layer.weight.shape[:: -1 if layout.is_transposed else 1]
        new = cls(k, n, layer.bias is not None, "meta", layer.weight.dtype, scheme=scheme)
        new.float_dtype, new.was_transposed = layer.weight.dtype, layout.is_transposed
        return new

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """8-bit, but to the code of the model that holds it: see float_weight.py."""
        if self.float_dtype is not None and is_asked_by_a_model(is_dynamo_compiling()):
            return dequantized(self) if is_compiling() else FloatWeight.of(self)
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        return self._parameters["weight"]  # type: ignore[return-value]

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.fast_accum)

    def multiply(self, x: Tensor | Quantized, fast_accum: bool) -> Tensor:
        (weight, scale, bias), scheme = self.multiplied(), self.scheme
        if not isinstance(x, Quantized):
            self._check_input(x, weight)
        dtype = result_dtype(x)
        if isinstance(x, Quantized) or scheme.asymmetric or scheme.inputs == "tensor" or dtype != x.dtype:
            x = self.quantized(x)
            source, zero_point = x.source, x.zero_point
            result = gemm(
                x.q, weight, x.scale, scale, bias, out_dtype=dtype, a_zero_point=zero_point, fast_accum=fast_accum
            )
        else:
            source = needing_gradient(x)
            input_scale = self.input_format()[1] if scheme.inputs == "static" else None
            result = linear(x, weight, scale, bias, input_scale=input_scale, fast_accum=fast_accum)
        return result if source is None else refusing_backward(result, source)

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, its scale and the bias. A module's own lookup of them takes a tenth of a call's host time."""
        try:
            return self._parameters["weight"], self._buffers["weight_scale"], self._parameters["bias"]  # type: ignore[return-value]
        except KeyError:  # a wrapper has moved one
            return self.weight, self.weight_scale, self.bias

    def multiplied(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The same, as the ops are given them."""
        if recoding := self.recoded():
            return recoding.weight, recoding.weight_scale, self.bias
        return self.operands()

    def input_format(self) -> tuple[torch.dtype, Tensor | None]:
        """The dtype that its input is quantized to, and the scale for that if it is static."""
        if recoding := self.recoded():
            return recoding.weight.dtype, recoding.input_scale
        return self.operands()[0].dtype, self.input_scale

    def quantized(self, x: Tensor | Quantized) -> Quantized:
        if isinstance(x, Quantized):
            return x
        self._check_input(x, self.operands()[0])
        scheme, (dtype, scale), zero_point = self.scheme, self.input_format(), self.input_zero_point
        if scale is not None and zero_point is not None:
            q = quantize_with_zero_point(x, scale, zero_point)
        elif scheme.asymmetric:
            q, scale, zero_point = quantize_asymmetric(x)
        else:
            q, scale = quantize(x, dtype, scheme.inputs if scale is None else "tensor", scale)
        return Quantized(q, scale, zero_point, x.dtype, needing_gradient(x))

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        is_float = isinstance(x, Tensor) and x.dtype in FLOAT_TYPES
        if not is_float or x.device != weight.device or x.shape[-1:] != weight.shape[-1:]:
            check_tensor("x", x, FLOAT_TYPES, ("the layer", weight))
            raise shape_error("x", x, f"[..., {weight.shape[-1]}]")  # a rank may hold fewer than in_features

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, {super().extra_repr()}"
