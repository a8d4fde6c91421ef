"""gemm, and its torch ops."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bimetal.ops.core.op import needs_dispatcher, register_op
from bimetal.ops.gemm.plan import run_gemm
from bimetal.ops.gemm.problem import output_shape
from bimetal.tiles.config import TileConfig

_TILE_FIELDS = tuple(TileConfig.__dataclass_fields__)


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
) -> Tensor:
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
    if config is not None and not isinstance(config, (TileConfig, str)):  # torch 2.8 cannot trace a union
        config = _config_text(config)
    if not needs_dispatcher(a):
        operands: Any = (a, b, a_scale, b_scale, bias, a_zero_point, out_scale, out, alpha, beta)
        options: Any = (out_dtype, activation, fast_accum, config, 0)
        return run_gemm(operands, options)

    tensors: dict[str, Tensor | None] = {}
    keywords: dict[str, Any] = {"activation": activation, "alpha": alpha, "beta": beta, "fast_accum": fast_accum}
    given = {"a_scale": a_scale, "b_scale": b_scale, "out_scale": out_scale, "a_zero_point": a_zero_point}
    for name, value in given.items():
        tensors[name], keywords[f"{name}_value"] = (value, None) if isinstance(value, Tensor) else (None, value)
    arguments = (a, b, tensors["a_scale"], tensors["b_scale"], bias, tensors["out_scale"], tensors["a_zero_point"])
    if isinstance(config, TileConfig):  # torch 2.8 cannot trace vars()
        config = _config_text({name: getattr(config, name) for name in _TILE_FIELDS})
    keywords["config"] = config
    if out is None:
        return torch.ops.bimetal.gemm(*arguments, out_dtype=out_dtype, **keywords)  # type: ignore[no-any-return]
    torch.ops.bimetal.gemm_out(out, *arguments, **keywords)
    return out


def _config_text(fields: Any) -> str:
    """Unlike a mapping, text can be hashed, and passed to a torch op."""
    if not isinstance(fields, Mapping):
        raise TypeError(f"config is {type(fields).__name__}; it must be a TileConfig, a mapping of its fields or yaml")
    return "{" + ", ".join([f"{name}: {value}" for name, value in fields.items()]) + "}"


def _gemm_op(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None = None,
    out_scale: Tensor | None = None,
    a_zero_point: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    fast_accum: bool = False,
    config: str | None = None,
    a_scale_value: float | None = None,
    b_scale_value: float | None = None,
    out_scale_value: float | None = None,
    a_zero_point_value: int | None = None,
) -> Tensor:
    operands: Any = (
        a,
        b,
        a_scale_value if a_scale is None else a_scale,
        b_scale_value if b_scale is None else b_scale,
        bias,
        a_zero_point_value if a_zero_point is None else a_zero_point,
        out_scale_value if out_scale is None else out_scale,
        out,
        alpha,
        beta,
    )
    options: Any = (out_dtype, activation, fast_accum, config, 0)
    return run_gemm(operands, options)


def _gemm_out_op(out: Tensor, *arguments: Any, **keywords: Any) -> None:
    _gemm_op(*arguments, out=out, **keywords)


def _fake_gemm(a: Tensor, b: Tensor, *_: object, out_dtype: torch.dtype = torch.bfloat16, **__: object) -> Tensor:
    return a.new_empty(output_shape(a, b), dtype=out_dtype)


# A schema has no "tensor or number", so a number goes in the `_value` twin of a tensor argument that is None.
_TENSORS = (
    "Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, Tensor? bias=None, Tensor? out_scale=None, "
    "Tensor? a_zero_point=None"
)
_KEYWORDS = (
    "str? activation=None, float alpha=1.0, float beta=0.0, bool fast_accum=False, str? config=None, "
    "float? a_scale_value=None, float? b_scale_value=None, float? out_scale_value=None, int? a_zero_point_value=None"
)
register_op(f"gemm({_TENSORS}, *, ScalarType? out_dtype=None, {_KEYWORDS}) -> Tensor", _gemm_op, _fake_gemm)
register_op(f"gemm_out(Tensor(a!) out, {_TENSORS}, *, {_KEYWORDS}) -> ()", _gemm_out_op, lambda *_, **__: None)
