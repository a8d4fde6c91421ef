"""gemm."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.gemm.kernels import gemm_kernels
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options, output_shape
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.tiles.config import TileConfig

_TILE_FIELDS = tuple(TileConfig.__dataclass_fields__)


def config_text(config: Any) -> str | None:
    """Unlike a mapping, text can be hashed, and passed to a torch op."""
    if isinstance(config, str):
        return config
    if isinstance(config, TileConfig):
        config = {name: getattr(config, name) for name in _TILE_FIELDS}  # torch 2.8 cannot trace vars()
    if not isinstance(config, Mapping):
        raise TypeError(f"config is {type(config).__name__}; it must be a TileConfig, a mapping of its fields or yaml")
    return "{" + ", ".join([f"{name}: {value}" for name, value in config.items()]) + "}"


def _fake(a: Tensor, b: Tensor, out_dtype: torch.dtype, **_: object) -> Tensor:
    return a.new_empty(output_shape(a, b), dtype=out_dtype)


@declare(_fake, kernels=gemm_kernels, writes=["out"], converts={"b": needing_layout("b"), "config": config_text})
def gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float,
    b_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    activation: str | None = None,
    out_scale: Tensor | float | None = None,
    a_zero_point: Tensor | int | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    fast_accum: bool = False,
    config: TileConfig | Mapping[str, Any] | str | None = None,
) -> Plan[Tensor]:
    """`activation((a - a_zero_point) @ b.T * a_scale * b_scale * alpha + bias + beta * out) * out_scale`

    Args:
        a: `[..., M, K]`, int8 or FP8 e4m3.
        b: `[N, K]` as `nn.Linear` stores it, or `[batch, N, K]`, of `a`'s dtype.
        a_scale: One number, one per token (`[..., M]` or `[..., M, 1]`), or one per 128 of K (`[..., M, K/128]`).
        b_scale: One number, one per channel (`[N]`, `[N, 1]` or `[1, N]`), or one per block (`[N/128, K/128]`).
        bias: `[N]`.
        out: Where the result goes. It sets the output's dtype.
        out_dtype: bfloat16, float16, float32, FP8 e4m3 or int8. The 8-bit types saturate.
        activation: `"relu"`, `"gelu"` (tanh form) or `"silu"`.
        a_zero_point: For int8: one integer, or an int32 per token.
        fast_accum: Allows FP8 sums to stay in the matrix units' own precision for all of K.
        config: A tile config to use instead of the selected one.
    """
    operands = Operands(a, b, a_scale, b_scale, bias, out, out_scale, a_zero_point, alpha, beta)
    return plan_gemm(operands, Options(out_dtype, activation, fast_accum, cast("str | None", config)))
