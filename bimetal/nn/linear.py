"""The 8-bit counterpart of torch.nn.Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bimetal.formats import FLOAT_TYPES
from bimetal.nn.no_gradient import refusing_backward
from bimetal.nn.quantized import Quantized
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_dtype, check_flag, check_integer, check_tensor
from bimetal.ops.core.refusals import one_of, shape_error
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.linear import linear
from bimetal.ops.quantize.scaled import quantize, quantize_asymmetric
from bimetal.ops.quantize.zero_point import quantize_with_zero_point


class Linear(torch.nn.Module):
    """Quantizes its input, multiplies it by an 8-bit weight, and returns the input's dtype. For inference only.

    A new layer holds zeros: fill it with `load_state_dict`, or make it with `from_float`. `dtype` is the bias's.
    """

    _version = 1  # of the state_dict, which torch records in its metadata
    fast_accum = False  # as for `gemm`; a layer in an older pickle has none of its own

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    bias: torch.nn.Parameter | None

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
        super().__init__()
        check_integer("in_features", in_features, 1)
        check_integer("out_features", out_features, 1)
        check_dtype("dtype", dtype or torch.get_default_dtype(), FLOAT_TYPES)
        check_flag("fast_accum", fast_accum)
        self.in_features, self.out_features, self.fast_accum = in_features, out_features, fast_accum
        self.scheme = scheme = Scheme.of(scheme)

        def filled(shape: tuple[int, ...], value: int, dtype: torch.dtype | None) -> Tensor:
            return torch.full(shape, value, dtype=dtype or torch.get_default_dtype(), device=device)

        # Buffers, since libraries take a model's dtype from its first floating-point parameter.
        self.register_buffer("weight", filled((out_features, in_features), 0, scheme.dtype))
        scale_shape, is_static = scheme.weight_scale_shape(out_features, in_features), scheme.inputs == "static"
        self.register_buffer("weight_scale", filled(scale_shape, 1, torch.float32))
        self.register_buffer("input_scale", filled((1,), 1, torch.float32) if is_static else None)
        has_zero_point = is_static and scheme.asymmetric
        self.register_buffer("input_zero_point", filled((1,), 0, torch.int32) if has_zero_point else None)
        self.register_parameter("bias", torch.nn.Parameter(filled((out_features,), 0, dtype), False) if bias else None)

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, scheme: Scheme | str = "int8", *, fast_accum: bool = False) -> "Linear":
        """Rounds `layer`'s weight to nearest, on its device. `layer` is left as it is."""
        scheme = Scheme.of(scheme)
        check_convertible("layer", layer, scheme)
        new = cls(
            layer.in_features,
            layer.out_features,
            False,
            "meta",
            layer.weight.dtype,
            scheme=scheme,
            fast_accum=fast_accum,
        )
        new.weight, new.weight_scale = quantize(layer.weight.detach(), scheme.dtype, scheme.weight_format.granularity)
        if layer.bias is not None:
            new.bias = torch.nn.Parameter(layer.bias.detach().clone(), requires_grad=False)
        return new.train(layer.training)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.fast_accum)

    def multiply(self, x: Tensor | Quantized, fast_accum: bool) -> Tensor:
        (weight, scale, bias), scheme = self.operands(), self.scheme
        if isinstance(x, Quantized) or scheme.asymmetric or scheme.inputs == "tensor":
            x = self.quantized(x)
            source, zero_point = x.source, x.zero_point
            result = gemm(
                x.q, weight, x.scale, scale, bias, out_dtype=x.dtype, a_zero_point=zero_point, fast_accum=fast_accum
            )
        else:
            self._check_input(x, weight)
            source, input_scale = _needing_gradient(x), self.input_scale if scheme.inputs == "static" else None
            result = linear(x, weight, scale, bias, input_scale=input_scale, fast_accum=fast_accum)
        return result if source is None else refusing_backward(result, source)

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, its scale and the bias. A module's own lookup of them takes a tenth of a call's host time."""
        try:
            return self._buffers["weight"], self._buffers["weight_scale"], self._parameters["bias"]  # type: ignore[return-value]
        except KeyError:  # a wrapper has moved one
            return self.weight, self.weight_scale, self.bias

    def quantized(self, x: Tensor | Quantized) -> Quantized:
        if isinstance(x, Quantized):
            return x
        self._check_input(x, self.weight)
        scheme, scale, zero_point = self.scheme, self.input_scale, self.input_zero_point
        if scale is not None and zero_point is not None:
            q = quantize_with_zero_point(x, scale, zero_point)
        elif scheme.asymmetric:
            q, scale, zero_point = quantize_asymmetric(x)
        else:
            q, scale = quantize(x, scheme.dtype, scheme.inputs if scale is None else "tensor", scale)
        return Quantized(q, scale, zero_point, x.dtype, _needing_gradient(x))

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        is_float = isinstance(x, Tensor) and x.dtype in FLOAT_TYPES
        if not is_float or x.device != weight.device or x.shape[-1:] != (self.in_features,):
            check_tensor("x", x, FLOAT_TYPES, ("the layer", weight))
            raise shape_error("x", x, f"[..., {self.in_features}]")

    def extra_repr(self) -> str:
        scheme = self.scheme
        return (
            (
                f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
                f"{one_of([scheme.dtype])}, weights={scheme.weights}, inputs={scheme.inputs}"
            )
            + ", asymmetric" * scheme.asymmetric
            + ", fast_accum" * bool(self.fast_accum)
        )

    def __getstate__(self) -> dict[str, Any]:
        """torch cannot unpickle an FP8 tensor, so the weight travels as bytes."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": self._buffers | {"weight": self.weight.view(torch.int8)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight = self.weight.view(self.scheme.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """`half()`, `to(dtype)` and the like all come through here. The buffers follow only their device."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(keeping_dtype, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """torch would cast a weight of another dtype, and so turn a float checkpoint into zeros."""
        given = {part: state_dict.get(prefix + part) for part in ("weight", "weight_scale", "input_scale")}
        faults = [scale_fault(part, value) for part, value in given.items() if isinstance(value, Tensor)]
        if isinstance(weight := given["weight"], Tensor) and weight.dtype != self.scheme.dtype:
            faults.append(f"weight is {one_of([weight.dtype])}; it must be {one_of([self.scheme.dtype])}")
        rest[-1].extend(prefix + fault for fault in faults if fault)
        if not any(faults):
            super()._load_from_state_dict(state_dict, prefix, *rest)


def _needing_gradient(x: Tensor) -> Tensor | None:
    return x if x.requires_grad and torch.is_grad_enabled() else None


def scale_fault(part: str, tensor: Tensor) -> str | None:
    """Why this cannot be a layer's `part`, if it is a scale. A weight's may be negative, or 0 for a row of zeros."""
    if not part.endswith("scale") or tensor.is_meta:
        return None
    if not tensor.float().isfinite().all():
        return f"{part} holds NaN or infinity; it must be finite"
    if part == "input_scale" and not (tensor.float() > 0).all():
        return f"{part} is {float(tensor.min())}; it must be positive"
    return None


def check_convertible(name: str, layer: object, scheme: Scheme) -> None:
    if not isinstance(layer, torch.nn.Linear):
        raise TypeError(f"{name} is {type(layer).__name__}; it must be a torch.nn.Linear")
    if scheme.inputs == "static":
        raise ValueError(
            "the scheme's inputs are 'static', which needs calibration; load such layers from a checkpoint"
        )
    if 0 in check_tensor(f"{name}.weight", layer.weight, FLOAT_TYPES).shape:
        raise shape_error(f"{name}.weight", layer.weight, "at least [1, 1]")
    scheme.check_runs_on(layer.weight.device)
