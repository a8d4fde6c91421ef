"""Checks a gemm call, and says what it asks for."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimetal.backends.gpu import Gpu
from bimetal.backends.selector import find_gpu
from bimetal.formats import (
    BYTE_TYPES,
    FLOAT_TYPES,
    FP8_TYPES,
    GATES,
    GROUP,
    Format,
    count_groups,
    experts_format,
    per_expert_shapes,
    weight_format,
)
from bimetal.ops.core.checks import (
    MAX_EXTENT,
    check_choice,
    check_dtype,
    check_flag,
    check_fp8_kind,
    check_number,
    check_tensor,
)
from bimetal.ops.core.refusals import one_of, refusal, shape_error
from bimetal.tiles.config import Gating, Grouping, Shape, TileConfig, Variant
from bimetal.tiles.rounding import round_up

ACTIVATIONS = (None, "relu", "gelu", "silu")
OUT_TYPES = (*FLOAT_TYPES, *BYTE_TYPES)
# The longest sums that cannot overflow an int32: of 128 x 128, and with zero points of 255 x 128.
MAX_INT8_K = (2**31 - 1) // (128 * 128)
MAX_ZERO_POINT_K = (2**31 - 1) // (255 * 128)
MAX_ROW_BYTES = 2**24 - 16  # offsets within a tile of 256 rows have 32 bits
MAX_GATED_BYTES = 2**32 - 16  # and so do those from a tile's gates to its ups

Sizes = tuple[int, int, int]  # batch, rows, and K or its groups; 1 where one element serves all
SCALAR: Sizes = (1, 1, 1)


class Operands(NamedTuple):
    """What differs between the calls that share a plan. They are as the caller gave them, until checked."""

    a: Tensor
    b: Tensor
    a_scale: Any
    b_scale: Any
    bias: Any = None
    out: Tensor | None = None
    out_scale: Any = None
    a_zero_point: Any = None
    alpha: float = 1.0
    beta: float = 0.0
    # The rest are ours, and so need no checks. With them `a` is a matrix, and `b` has a matrix for each group.
    bands: Tensor | None = None  # see bimetal/ops/moe/bands.py
    sources: Any = None  # the row of `a` for each row of the output, which `a_scale` already follows; or 0 for all
    choices: Tensor | None = None  # on a GPU, in place of `bands`: `[1, rows]`, the matrix of each; `b` has as many

    @property
    def is_grouped(self) -> bool:
        return self.bands is not None or self.choices is not None

    @property
    def grouping(self) -> Grouping:
        return "dense" if not self.is_grouped else "grouped" if self.sources is None else "gathered"


COEFFICIENTS = ("a_scale", "b_scale", "bias", "a_zero_point", "out_scale")


class Options(NamedTuple):
    out_dtype: torch.dtype = torch.bfloat16
    activation: str | None = None
    fast_accum: bool = False
    config: TileConfig | str | None = None
    shuffle_rows: int = 0  # R of a weight in shuffle_weight's (R, 16) layout
    gating: Gating | None = None


@dataclass(frozen=True)
class Problem:
    shape: Shape
    variant: Variant
    sizes: dict[str, Sizes]  # of each operand that is a tensor, and of `out`
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    activation: str | None
    config: TileConfig | None
    gpu: Gpu | None


def output_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    if a.dim() == 0:
        raise shape_error("a", a, "[..., M, K]")
    if b.dim() not in (2, 3) or b.shape[-1] != a.shape[-1]:
        raise shape_error("b", b, f"[N, K] or [batch, N, K], with K = {a.shape[-1]} as in ", "a")
    if b.dim() == 2:
        return (*a.shape[:-1], b.shape[0])
    batch = a.shape[0] if a.dim() == 3 and b.shape[0] == 1 else b.shape[0]
    if a.dim() not in (2, 3) or (a.dim() == 3 and a.shape[0] not in (1, batch)):
        raise shape_error("a", a, f"[M, K] or [{batch}, M, K], since ", "b", f" is a batch of {b.shape[0]}")
    return (batch, a.shape[-2], b.shape[1])


def gated_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    *tokens, n = output_shape(a, b)
    if n % 2:
        raise shape_error("b", b, "[2I, K]: the rows of the gates, and then as many of the ups")
    return (*tokens, n // 2)


def reaches_ups(n: int, row_bytes: int) -> bool:
    return (n // 2 + 256) * row_bytes <= MAX_GATED_BYTES


def _check_gated_weight(b: Tensor, weight: Format) -> None:
    n, k = b.shape[-2:]
    if weight.granularity == "block" and n % (2 * GROUP):
        raise shape_error(
            "b", b, f"[2I, K] with I a multiple of {GROUP}, since ", "b_scale", f" has blocks; I is {n // 2}"
        )
    if not reaches_ups(n, round_up(k, 16)):
        raise shape_error("b", b, "under 4 GiB in each half, with 256 rows to spare")


def _match(name: str, tensor: Tensor, forms: dict[tuple[int, ...], Sizes], scalar: bool = True) -> Sizes:
    if scalar and tensor.numel() == 1:
        return SCALAR
    if tuple(tensor.shape) not in forms:
        raise shape_error(name, tensor, one_of([*["one element"] * scalar, *map(list, forms)]))
    return forms[tuple(tensor.shape)]


def operand_formats(operands: Operands, shuffle_rows: int = 0) -> tuple[Format, Format]:
    a, b, a_scale, b_scale = operands[:4]
    per_group = Format(a.dtype, "group").scale_shape(a.shape)
    fits_groups = isinstance(a_scale, Tensor) and a_scale.shape == per_group
    has_groups = fits_groups and per_group[-1] != 1  # one group has the shape of a scale per token, and b_scale decides
    if operands.is_grouped:
        weight = experts_format(b, b_scale, has_groups)
    else:
        weight = weight_format(b, b_scale, has_groups, shuffle_rows)
    if has_groups and weight.granularity != "block":
        given = f" has shape {list(b_scale.shape)}" if isinstance(b_scale, Tensor) else " is a number"
        blocks = list(Format(b.dtype, "block").scale_shape(b.shape if operands.is_grouped else b.shape[-2:]))
        raise refusal(ValueError, "b_scale", f"{given}; with ", "a_scale", f"'s 1x128 groups it must be {blocks}")
    if weight.granularity == "block" and not fits_groups:
        needed = f" must be a tensor of shape {list(per_group)}"
        raise refusal(ValueError, "b_scale", " has 128x128 blocks, so ", "a_scale", needed)
    if weight.granularity == "block" and a.dtype == torch.int8:
        raise refusal(ValueError, "b_scale", " has block scales, but ", "b", " is int8; block scales need FP8")
    return weight.for_inputs()._replace(has_zero_point=operands.a_zero_point is not None), weight


def _coefficient_sizes(operands: Operands, shape: Shape, has_blocks: bool) -> dict[str, Sizes]:
    a, b = operands[:2]
    (m, n, k, batch), tokens = shape, tuple(a.shape[:-1])
    a_batch = a.shape[0] if a.dim() == b.dim() == 3 else 1
    per_token = dict.fromkeys([tokens, (*tokens, 1)], (a_batch, m, 1))
    per_channel = dict.fromkeys([(n,), (n, 1), (1, n)], (1, n, 1))
    per_column = dict.fromkeys([(n,), (1, n)], (1, n, 1))
    groups, blocks = count_groups(k), count_groups(n)
    per_block: dict[tuple[int, ...], Sizes] = {(blocks, groups): (1, blocks, groups)}
    if b.dim() == 3:
        for count in (1, batch):
            per_channel |= dict.fromkeys([(count, n), (count, n, 1), (count, 1, n)], (count, n, 1))
            per_column |= dict.fromkeys([(count, n), (count, 1, n)], (count, n, 1))
            per_block[count, blocks, groups] = (count, blocks, groups)
    if operands.is_grouped:
        per_channel |= dict.fromkeys(per_expert_shapes(b), (batch, 1, 1))
    forms = {
        "a_scale": {(*tokens, groups): (a_batch, m, groups)} if has_blocks else per_token,
        "b_scale": per_block if has_blocks else per_channel,
        "bias": per_column,
        "a_zero_point": per_token,
        "out_scale": {},
    }
    tensors = {name: value for name in COEFFICIENTS if isinstance(value := getattr(operands, name), Tensor)}
    return {name: _match(name, tensor, forms[name], name != "bias") for name, tensor in tensors.items()}


def _check_coefficient_types(operands: Operands) -> None:
    beside = ("a", operands.a)
    for name in ("a_scale", "b_scale", "out_scale"):
        if isinstance(scale := getattr(operands, name), Tensor):
            check_tensor(name, scale, FLOAT_TYPES, beside)
        elif scale is not None or name != "out_scale":
            check_number(name, scale, "a tensor or a number")
    if operands.bias is not None:
        check_tensor("bias", operands.bias, FLOAT_TYPES, beside)
    if operands.a_zero_point is not None:
        if operands.a.dtype != torch.int8:
            raise refusal(TypeError, "a_zero_point", " is given, but ", "a", " is FP8; zero points need int8")
        if type(operands.a_zero_point) is not int:
            check_tensor("a_zero_point", operands.a_zero_point, [torch.int32], beside)
    check_number("alpha", operands.alpha)
    check_number("beta", operands.beta)


def check_k(k: int, a: Format) -> None:
    if a.dtype == torch.int8 and k > (limit := MAX_ZERO_POINT_K if a.has_zero_point else MAX_INT8_K):
        raise ValueError(f"K is {k}; it must be at most {limit}, or an int32 sum could overflow")
    if k > MAX_ROW_BYTES:
        raise ValueError(f"K is {k}; it must be at most {MAX_ROW_BYTES}")


def describe(operands: Operands, options: Options) -> Problem:
    a = check_tensor("a", operands.a, BYTE_TYPES)
    b = check_tensor("b", operands.b, BYTE_TYPES, ("a", a))
    if b.dtype != a.dtype:
        given, needed = one_of([b.dtype]), one_of([a.dtype])
        raise refusal(TypeError, "b", f"'s dtype is {given}; it must be {needed}, as ", "a", "'s is")
    gpu = find_gpu(a.device)
    check_fp8_kind("a", a.dtype, gpu)
    if gpu and a.dtype in FP8_TYPES and not gpu.target.fp8_types:
        chip = f"{gpu.name} ({gpu.target.name})"
        raise refusal(TypeError, "a", f" is FP8, but {chip} has no FP8 matrix units; quantize to int8")
    check_flag("fast_accum", options.fast_accum)
    check_choice("activation", options.activation, GATES if options.gating else ACTIVATIONS)

    if operands.sources is not None:
        rows = (operands.sources if operands.choices is None else operands.choices).numel()
        operands = operands._replace(a=a[:1].expand(rows, -1))  # as if it were gathered
    out_shape, out = (gated_shape if options.gating else output_shape)(operands.a, b), operands.out
    batch = out_shape[0] if b.dim() == 3 else 1
    shape = Shape(math.prod(out_shape[b.dim() - 2 : -1]), b.shape[-2], a.shape[-1], batch)
    if shape.m > MAX_EXTENT:
        raise shape_error("a", a, f"at most {MAX_EXTENT} rows in all")
    _check_coefficient_types(operands)
    a_format, b_format = operand_formats(operands, options.shuffle_rows)
    check_k(shape.k, a_format)
    if options.gating:
        _check_gated_weight(b, b_format)
    sizes = _coefficient_sizes(operands, shape, b_format.granularity == "block")
    sizes["a"] = (a.shape[0] if a.dim() == b.dim() == 3 else 1, shape.m, shape.k)
    sizes["b"] = (b.shape[0] if b.dim() == 3 else 1, shape.n, shape.k)
    sizes["out"] = (batch, shape.m, out_shape[-1])
    if operands.is_grouped:  # it is a batch whose matrices share one output
        out_shape = out_shape[1:]
        sizes |= {"a": (1, len(a), shape.k), "out": (1, shape.m, out_shape[-1])}

    if out is None:
        check_dtype("out_dtype", options.out_dtype, OUT_TYPES)
        if operands.beta != 0:
            raise ValueError(f"beta is {operands.beta}, which adds to out; pass out, or leave beta at 0")
    elif check_tensor("out", out, OUT_TYPES, ("a", a)).shape != out_shape:
        raise shape_error("out", out, str(list(out_shape)))
    out_dtype = options.out_dtype if out is None else out.dtype
    check_fp8_kind("the output", out_dtype, gpu)

    try:
        config = None if options.config is None else TileConfig.parse(options.config)
    except ValueError as error:
        raise ValueError(f"config: {error}") from None
    variant = Variant.of_operands(a_format, b_format, options.fast_accum)
    variant = replace(variant, gating=options.gating, grouping=operands.grouping)
    return Problem(shape, variant, sizes, out_shape, out_dtype, options.activation, config, gpu)
