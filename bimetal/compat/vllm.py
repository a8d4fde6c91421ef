"""The 8-bit ops of `vllm._custom_ops`. `b` is `[K, N]`, and is copied in each call unless it is column-major."""

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.formats import BYTE_TYPES, FLOAT_TYPES, FP8_TYPES, GROUP
from bimetal.ops.core.checks import check_dtype, check_flag, check_tensor
from bimetal.ops.core.refusals import calling, shape_error
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.quantize.scaled import quantize
from bimetal.ops.quantize.vllm import (
    VLLM_LARGEST,
    vllm_gated_quantize,
    vllm_quantize_asymmetric,
    vllm_quantize_fp8,
    vllm_rms_norm_quantize,
)
from bimetal.ops.quantize.zero_point import quantize_with_zero_point
from bimetal.tiles.rounding import round_up

__all__ = [
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul_per_block_quant",
]

_NAMES = {"a_scale": "scale_a", "b_scale": "scale_b.T", "a_zero_point": "azp", "x": "input"}
_FUSED_NAMES = {"x": "input", "eps": "epsilon", "dtype": "quant_dtype"}


def _gemm_operands(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if check_tensor("a", a, BYTE_TYPES).dim() == 0:
        raise shape_error("a", a, "[..., K]")
    if check_tensor("b", b, BYTE_TYPES).dim() != 2 or b.shape[0] != a.shape[-1]:
        raise shape_error("b", b, f"[K, N], with K = {a.shape[-1]} as in a")
    check_tensor("scale_a", scale_a, FLOAT_TYPES, ("a", a))
    check_tensor("scale_b", scale_b, FLOAT_TYPES, ("a", a))
    rows = a.flatten(0, -2) if a.dim() > 1 else a[None]
    scale_a = scale_a.flatten(0, -2) if scale_a.dim() > 2 else scale_a
    return rows, b.T, scale_a, scale_b.T if scale_b.dim() == 2 else scale_b


def _check_count(name: str, tensor: Tensor, *counts: int) -> None:
    if all(tensor.numel() != count for count in counts):
        raise shape_error(name, tensor, f"of size {' or '.join(map(str, counts))}")


def _flat_bias(bias: Tensor | None, b: Tensor) -> Tensor | None:
    if bias is None:
        return None
    _check_count("bias", check_tensor("bias", bias, FLOAT_TYPES, ("b", b)), b.shape[1])
    return bias.flatten()


def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Scales are per tensor, token or channel; or `[M, K/128]` with `[K/128, N/128]`."""
    result = calling(_NAMES, gemm, *_gemm_operands(a, b, scale_a, scale_b), _flat_bias(bias, b), out_dtype=out_dtype)
    return result.view(*a.shape[:-1], b.shape[1])


def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """int8 with zero points.

    With `azp`, one per token, `azp_adj` stands for `b`'s column sums, which the kernel finds itself. Without `azp`, it
    is those sums times the one zero point.
    """
    operands, bias = _gemm_operands(check_tensor("a", a, [torch.int8]), b, scale_a, scale_b), _flat_bias(bias, b)
    m, n = operands[0].shape[0], b.shape[1]
    _check_count("azp_adj", check_tensor("azp_adj", azp_adj, [torch.int32], ("a", a)), n)
    _check_count("scale_a", scale_a, 1, m)
    _check_count("scale_b", scale_b, 1, n)
    check_dtype("out_dtype", out_dtype, FLOAT_TYPES)
    if azp is not None:
        zero_points = check_tensor("azp", azp, [torch.int32]).flatten()
        result = calling(_NAMES, gemm, *operands, bias, out_dtype=out_dtype, a_zero_point=zero_points)
        return result.view(*a.shape[:-1], n)

    offsets = azp_adj.reshape(1, n).float() * -scale_a.reshape(-1, 1).float() * scale_b.reshape(1, -1)
    offsets = offsets if bias is None else offsets + bias
    if scale_a.numel() == 1:
        result = calling(_NAMES, gemm, *operands, offsets, out_dtype=out_dtype)
    else:
        result = calling(_NAMES, gemm, *operands, out=offsets, beta=1.0).to(out_dtype)
    return result.view(*a.shape[:-1], n)


def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Per tensor with a given `scale`, and otherwise per token, with scales and zero points of `[tokens, 1]`."""
    check_tensor("input", input, FLOAT_TYPES)
    check_flag("symmetric", symmetric)
    if scale is None:
        if symmetric:
            q, scale = calling(_NAMES, quantize, input)
            return q, scale.view(-1, 1), None
        q, scale, azp = calling(_NAMES, vllm_quantize_asymmetric, input)
        return q, scale.view(-1, 1), azp.view(-1, 1)
    _check_count("scale", check_tensor("scale", scale, FLOAT_TYPES, ("input", input)), 1)
    if symmetric != (azp is None):
        raise ValueError(f"symmetric is {symmetric}, so with a scale, azp must be {'None' if symmetric else 'given'}")
    if azp is None:
        return calling(_NAMES, quantize, input, torch.int8, "tensor", scale)[0], scale, None
    _check_count("azp", check_tensor("azp", azp, [torch.int32], ("input", input)), 1)
    return quantize_with_zero_point(input, scale, azp), scale, azp


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fp8_dtype(device: torch.device) -> torch.dtype:
    gpu = find_gpu(device)
    return torch.float8_e4m3fnuz if gpu and torch.float8_e4m3fnuz in gpu.target.fp8_types else torch.float8_e4m3fn


def _quantize_static(x: Tensor, dtype: torch.dtype, scale: Tensor, group_shape: tuple[int, int] | None) -> Tensor:
    if check_tensor("scale", scale, FLOAT_TYPES, ("input", x)).numel() == 1:
        return vllm_quantize_fp8(x, dtype, "tensor", scale)[0]
    m, k = x.shape
    if group_shape is not None:
        height, width = (m if group_shape[0] == -1 else group_shape[0]), (k if group_shape[1] == -1 else group_shape[1])
    elif scale.dim() == 2 and scale.numel():
        height, width = m // scale.shape[0], k // scale.shape[1]
    else:
        raise shape_error("scale", scale, "one element or 2-D, unless group_shape is given")
    counts = (m // height, k // width) if height > 0 and width > 0 and m % height == k % width == 0 else None
    if counts is None or tuple(scale.shape) not in (counts, *[(counts[0] * counts[1],)] * (1 in counts)):
        raise shape_error("scale", scale, f"one scale for each whole {height}x{width} group of input's {m}x{k}")
    scale = scale.reshape(counts)
    for granularity, group in (("token", (1, k)), ("group", (1, GROUP)), ("block", (GROUP, GROUP))):
        if (height, width) == group:
            return vllm_quantize_fp8(x, dtype, granularity, scale)[0]
    quotients = x.float().reshape(counts[0], height, counts[1], width) / scale[:, None, :, None]
    return vllm_quantize_fp8(quotients.reshape(m, k), dtype, "tensor", 1.0)[0]


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """As in vLLM, the result is float8_e4m3fnuz on gfx942. `scale_ub` limits each token's measured magnitude."""
    if check_tensor("input", input, FLOAT_TYPES).dim() != 2:
        raise shape_error("input", input, "[M, K]")
    check_flag("use_per_token_if_dynamic", use_per_token_if_dynamic)
    if output is not None:
        if check_tensor("output", output, FP8_TYPES, ("input", input)).shape != input.shape:
            raise shape_error("output", output, str(list(input.shape)))
        if num_token_padding is not None:
            raise ValueError(f"num_token_padding is {num_token_padding}; with output it must be None")
    dtype = _fp8_dtype(input.device) if output is None else output.dtype
    padding = max((num_token_padding or 0) - input.shape[0], 0)

    if scale is not None:
        q = _quantize_static(input, dtype, scale, group_shape)
    elif use_per_token_if_dynamic:
        if scale_ub is not None:
            _check_count("scale_ub", check_tensor("scale_ub", scale_ub, FLOAT_TYPES, ("input", input)), 1)
        q, scale = vllm_quantize_fp8(input, dtype, "token")
        if scale_ub is not None:
            q, scale = vllm_quantize_fp8(
                input, dtype, "token", scale.minimum(scale_ub.float().reshape(()) / VLLM_LARGEST[dtype])
            )
        if padding:
            scale = torch.nn.functional.pad(scale, (0, 0, 0, padding), value=1)
    else:
        q, scale = vllm_quantize_fp8(input, dtype, "tensor")
    if padding:
        q = torch.nn.functional.pad(q.view(torch.uint8), (0, 0, 0, padding)).view(dtype)
    return q if output is None else output.copy_(q), scale


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The scales are `[tokens, 1]`. `residual` becomes `input + residual`."""
    q, scale = calling(
        _FUSED_NAMES, vllm_rms_norm_quantize, input, weight, epsilon, quant_dtype, "token", residual, scale_ub
    )
    return q, scale.view(-1, 1)


def _laid_out(scale: Tensor, is_transposed: bool, alignment: int = 0) -> Tensor:
    """Each column of a transposed one is dense. With an `alignment`, it keeps its leading dimensions."""
    if not (is_transposed and alignment):
        scale = scale.reshape(scale.shape[:-1].numel(), scale.shape[-1])
    if not is_transposed:
        return scale
    *batch, rows, groups = scale.shape
    return scale.new_empty(*batch, groups, round_up(rows, alignment or 1)).mT[..., :rows, :].copy_(scale)


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: list[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[Tensor, Tensor]:
    """The scales are `[tokens, K/128]`. Transposing them costs a copy, and our GEMM is faster without."""
    if group_size not in ([1, GROUP], (1, GROUP)):
        raise ValueError(f"group_size is {group_size!r}; it must be [1, {GROUP}]")
    check_flag("is_scale_transposed", is_scale_transposed)
    if tma_alignment not in (0, 4):
        raise ValueError(f"tma_alignment is {tma_alignment!r}; it must be 0 or 4")
    if check_tensor("input", input, FLOAT_TYPES).dim() < 2:
        raise shape_error("input", input, "[..., M, K]")
    q, scale = calling(
        _FUSED_NAMES, vllm_rms_norm_quantize, input, weight, epsilon, quant_dtype, "group", residual, scale_ub
    )
    return q, _laid_out(scale, is_scale_transposed, tma_alignment)


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """`input` is `[tokens, 2I]`, and the scales are as for `rms_norm_per_block_quant`."""
    if group_size != GROUP:
        raise ValueError(f"group_size is {group_size!r}; it must be {GROUP}")
    check_flag("is_scale_transposed", is_scale_transposed)
    q, scale = calling(_FUSED_NAMES, vllm_gated_quantize, input, quant_dtype, "group", scale_ub)
    return q, _laid_out(scale, is_scale_transposed)
