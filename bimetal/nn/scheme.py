"""How a layer's weight and input are quantized."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.formats import GROUP, Format
from bimetal.ops.core.checks import check_choice, check_dtype, check_flag
from bimetal.ops.core.refusals import one_of
from bimetal.ops.quantize.scaled import quantize
from bimetal.tiles.rounding import ceil_div, round_up

_CHUNK = 1 << 17  # elements quantized at once on the CPU, which takes some 20 bytes for each
_INPUTS_FOR_WEIGHTS = {
    "channel": ("token", "tensor", "static"),
    "tensor": ("token", "tensor", "static"),
    "block": ("group",),
}


@dataclass(frozen=True)
class Scheme:
    """
    Args:
        dtype: int8 or float8_e4m3fn, for both weight and input.
        weights: What shares a scale: a `"channel"`, the `"tensor"`, or a 128x128 `"block"` (FP8 only).
        inputs: Measured in each call per `"token"`, per `"tensor"` or per `"group"` of 128 (with blocks), or
            `"static"`: one stored scale.
        asymmetric: Gives int8 inputs a zero point, per token or static.
    """

    dtype: torch.dtype
    weights: str = "channel"
    inputs: str = "token"
    asymmetric: bool = False

    def __post_init__(self) -> None:
        check_dtype("dtype", self.dtype, (torch.int8, torch.float8_e4m3fn))
        check_flag("asymmetric", self.asymmetric)
        check_choice("weights", self.weights, _INPUTS_FOR_WEIGHTS)
        if self.inputs not in (allowed := _INPUTS_FOR_WEIGHTS[self.weights]):
            needed = one_of(map(repr, allowed))
            raise ValueError(f"inputs is {self.inputs!r}; with {self.weights!r} weights it must be {needed}")
        if self.weights == "block" and self.dtype == torch.int8:
            raise ValueError("weights is 'block', but dtype is int8; block scales need FP8")
        if self.asymmetric and (self.dtype != torch.int8 or self.inputs not in ("token", "static")):
            given = f"{one_of([self.dtype])} with {self.inputs!r} inputs"
            raise ValueError(f"asymmetric is set for {given}; it needs int8 with 'token' or 'static' inputs")

    @staticmethod
    def of(scheme: "Scheme | str") -> "Scheme":
        if isinstance(scheme, Scheme):
            return scheme
        if not isinstance(scheme, str) or scheme not in SCHEMES:
            raise ValueError(f"scheme is {scheme!r}; it must be {one_of([*map(repr, SCHEMES), 'a bimetal.nn.Scheme'])}")
        return SCHEMES[scheme]

    @property
    def weight_format(self) -> Format:
        return Format(self.dtype, "token" if self.weights == "channel" else self.weights)

    def weight_scale_shape(self, n: int, k: int) -> tuple[int, ...]:
        return self.weight_format.scale_shape((n, k))

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`weight` is `[N, K]`, or with scales per channel or block a stack of those."""
        granularity = self.weight_format.granularity
        if not weight.is_cpu or granularity == "tensor":
            return quantize(weight, self.dtype, granularity)
        q = weight.new_empty(weight.shape, dtype=self.dtype)
        scale = weight.new_empty(self.weight_format.scale_shape(weight.shape), dtype=torch.float32)
        rows, height = round_up(ceil_div(_CHUNK, weight.shape[-1]), GROUP), GROUP if granularity == "block" else 1
        for index in itertools.product(*map(range, weight.shape[:-2])):
            for start in range(0, weight.shape[-2], rows):
                q[index][start : start + rows], scale[index][start // height : (start + rows) // height] = quantize(
                    weight[index][start : start + rows], self.dtype, granularity
                )
        return q, scale

    def dequantize(self, q: Tensor, scale: Tensor) -> Tensor:
        if self.weights == "block":
            scale = scale.repeat_interleave(GROUP, -2).repeat_interleave(GROUP, -1)[..., : q.shape[-2], : q.shape[-1]]
        return q.float() * scale.to(q.device)  # an offloaded weight is on the meta device, and its scale is not

    def check_runs_on(self, device: torch.device) -> None:
        gpu = None if device.type == "meta" else find_gpu(device)
        if gpu and self.dtype not in (torch.int8, *gpu.target.fp8_types):
            raise ValueError(f"the scheme is FP8, but {gpu.name} ({gpu.target.name}) has no FP8 matrix units; use int8")


SCHEMES = {
    "int8": Scheme(torch.int8),
    "fp8": Scheme(torch.float8_e4m3fn),
    "fp8_block": Scheme(torch.float8_e4m3fn, "block", "group"),
}
