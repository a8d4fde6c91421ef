"""quantize and quantize_asymmetric."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu import quantize as cpu
from bimetal.backends.gpu import Gpu
from bimetal.backends.kernel_args import dtype_code
from bimetal.backends.selector import find_gpu
from bimetal.formats import BYTE_TYPES, FLOAT_TYPES, GRANULARITIES, GROUP, Format
from bimetal.ops.core.checks import (
    MAX_EXTENT,
    check_choice,
    check_dtype,
    check_float32,
    check_fp8_kind,
    check_number,
    check_tensor,
    merged_strides,
)
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import one_of, shape_error
from bimetal.ops.quantize.launch import pieces, quantize_kernels, quantizer_parts
from bimetal.tiles.rounding import ceil_div


def _scale_shape(x: Tensor, wanted: Format) -> tuple[int, ...]:
    check_choice("granularity", wanted.granularity, GRANULARITIES)
    if x.dim() < 1 + (wanted.granularity == "block"):
        raise shape_error("x", x, "[..., N, K]" if wanted.granularity == "block" else "[..., K]")
    return wanted.scale_shape(x.shape)


def fake_quantize(x: Tensor, dtype: torch.dtype, granularity: str, scale: object) -> tuple[Tensor, Tensor]:
    shape = _scale_shape(x, Format(dtype, granularity if scale is None else "tensor"))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(shape, dtype=torch.float32)


@declare(fake_quantize, kernels=quantize_kernels, echoes="scale")
def quantize(
    x: Tensor, dtype: torch.dtype = torch.int8, granularity: str = "token", scale: Tensor | float | None = None
) -> Plan[tuple[Tensor, Tensor]]:
    """Returns `q` and `scale`, with `x ~ q * scale`.

    Args:
        x: `[..., K]`, in float32, bfloat16 or float16.
        dtype: int8 or FP8 e4m3.
        granularity: What shares a scale: the `"tensor"` (shape `[1]`), a `"token"` (`[..., 1]`), a `"group"` of 128 in
            a row (`[..., K/128]`), or a 128x128 `"block"` (`[..., N/128, K/128]`).
        scale: Used as it is, and values saturate. One number, or a tensor of the granularity's shape. By default it is
            the largest magnitude over the largest value of `dtype`.
    """
    return plan_quantize(x, Format(dtype, granularity), scale)


def fake_asymmetric(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, scale = fake_quantize(x, torch.int8, "token", None)
    return q, scale, torch.empty_like(scale, dtype=torch.int32)


@declare(fake_asymmetric)
def quantize_asymmetric(x: Tensor) -> Plan[tuple[Tensor, Tensor, Tensor]]:
    """Returns int8 `q`, and a `scale` and int32 `zero_point` per token, with `x ~ (q - zero_point) * scale`."""
    plan = plan_quantize(x, Format(torch.int8, has_zero_point=True), None)
    return lambda x: plan(x, None)


def checked_format(x: Tensor, wanted: Format, given: Any) -> Format:
    """`wanted`, with the granularity that a `given` scale has."""
    check_tensor("x", x, FLOAT_TYPES)
    check_dtype("dtype", wanted.dtype, BYTE_TYPES)
    check_fp8_kind("dtype", wanted.dtype, find_gpu(x.device))
    shape = _scale_shape(x, wanted)
    if math.prod(x.shape[:-1]) > MAX_EXTENT:
        raise shape_error("x", x, f"at most {MAX_EXTENT} rows in all")
    if given is None:
        return wanted
    if not isinstance(given, Tensor):
        check_number("scale", given, "a tensor, a number or None")
    elif check_tensor("scale", given, FLOAT_TYPES, ("x", x)).numel() != 1:
        if given.shape in (forms := [shape, *[shape[:-1]] * (wanted.granularity == "token")]):
            return wanted
        raise shape_error("scale", given, f"{one_of(['one element', *map(list, forms)])} for {wanted.granularity!r}")
    return wanted._replace(granularity="tensor")


def check_scale_value(scale: float, name: str = "scale") -> None:
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} is {scale}; it must be positive and finite")
    check_float32(name, scale)


def plan_quantize(x: Tensor, wanted: Format, given: Any) -> Plan[Any]:
    """The plan takes `x` and the `given` scale."""
    wanted = checked_format(x, wanted, given)
    plan = _plan_for(find_gpu(x.device), x, wanted, given)
    if given is None or isinstance(given, Tensor):
        return plan

    def checking_scale(x: Tensor, scale: float) -> Any:
        check_scale_value(scale)
        return plan(x, scale)

    return checking_scale


def _as_matrix(x: Tensor, wanted: Format) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    """The sizes of `x`, of a segment of it, and of its scales."""
    size = rows, cols = x.numel() // x.shape[-1], x.shape[-1]
    segment = wanted.segment(rows, cols)
    return size, segment, (ceil_div(rows, segment[0]), ceil_div(cols, segment[1]))


def _plan_for(gpu: Gpu | None, x: Tensor, wanted: Format, given: Any) -> Plan[Any]:
    if x.numel() == 0:
        return functools.partial(quantize_nothing, wanted)
    if wanted.granularity == "block" and x.dim() > 2 and x.shape[-2] % GROUP:
        return _plan_matrix_by_matrix(x, wanted, given)
    if gpu is None:
        return functools.partial(quantize_on_cpu, wanted)
    size, segment, scales = _as_matrix(x, wanted)
    if (strides := merged_strides(x, size)) is None:
        plan = _plan_for(gpu, x.new_empty(x.shape), wanted, given)
        return lambda x, given: plan(x.detach().contiguous(), given)
    if (given_strides := merged_strides(given, scales) if isinstance(given, Tensor) else (0, 0)) is None:
        plan = _plan_for(gpu, x, wanted, given.new_empty(given.shape))
        return lambda x, given: (plan(x, given.detach().contiguous())[0], given)

    source = "segment" if given is None else "given"
    if wanted.has_zero_point:
        source = "asymmetric" if wanted.spans_zero else "range"
    if wanted.granularity == "tensor":
        if x.is_contiguous() and x.numel() <= MAX_EXTENT:
            size, strides = (1, x.numel()), (0, 1)
        if (segment := pieces(*size)) != size and given is None:
            source = "peaks"
    matrix = x.as_strided(size, strides)
    function, args, geometry = quantizer_parts(gpu, x, matrix, segment, source, wanted)
    results = {"q": gpu.allocator(x.shape, wanted.dtype)}
    if isinstance(given, Tensor):
        field = args.given_scale
        field.stride, field.group_stride, field.dtype = *given_strides, dtype_code(given.dtype)
        return Launcher(function, args, geometry, {"x": x, "given_scale": given}, results, ["q", "given_scale"]).run
    results["scale"] = gpu.allocator(wanted.scale_shape(x.shape), torch.float32)
    if wanted.has_zero_point:
        results["zero_point"] = gpu.allocator(wanted.scale_shape(x.shape), torch.int32)
    if source != "peaks":
        return Launcher(function, args, geometry, {"x": x, "given_scale": given}, results, list(results)).run

    # One scale for more than a team can hold: a first launch finds the largest magnitude of each piece.
    first = quantizer_parts(gpu, x, matrix, pieces(*size, about=3 * gpu.target.processors), "none", wanted)
    args.peak_count = first[1].segment_count
    new_peaks = gpu.allocator((args.peak_count,), torch.float32)
    measure = Launcher(*first, {"x": x}, {"peaks": new_peaks}, ["peaks"])
    launch = Launcher(function, args, geometry, {"x": x, "peaks": new_peaks()}, results, list(results))
    return lambda x, _: launch(x, measure(x))


def _as_tensor(x: Tensor, wanted: Format, scale: Any) -> Tensor:
    if isinstance(scale, Tensor):
        return scale
    return x.new_full(wanted.scale_shape(x.shape), scale or 1, dtype=torch.float32)


def quantize_nothing(wanted: Format, x: Tensor, given: Any) -> tuple[Tensor, ...]:
    q, scale = x.new_empty(x.shape, dtype=wanted.dtype), _as_tensor(x, wanted, given)
    return (q, scale, torch.full_like(scale, -128, dtype=torch.int32)) if wanted.has_zero_point else (q, scale)


def _matrices(x: Tensor, given: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    return zip(x, [None] * len(x) if given is None else given, strict=True)


def _plan_matrix_by_matrix(x: Tensor, wanted: Format, given: Tensor | None) -> Plan[tuple[Tensor, Tensor]]:
    """For a stack of matrices whose last blocks are partial, and so cannot be seen as one tall matrix."""
    plans = [plan_quantize(matrix, wanted, scale) for matrix, scale in _matrices(x, given)]  # they differ in alignment

    def run(x: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
        results = [plan(*operands) for plan, operands in zip(plans, _matrices(x, given), strict=True)]
        q, scale = (torch.stack(parts) for parts in zip(*results, strict=True))
        return q, scale if given is None else given

    return run


def quantize_on_cpu(wanted: Format, x: Tensor, given: Any, peak_limit: Tensor | None = None) -> tuple[Tensor, ...]:
    size, segment, scales = _as_matrix(x, wanted)
    matrix, shape = x.detach().reshape(size), wanted.scale_shape(x.shape)
    if wanted.has_zero_point:
        q, scale, zero_point = cpu.quantize_asymmetric(matrix, wanted.spans_zero)
        return q.view(x.shape), scale.view(shape), zero_point.view(shape)
    given = None if given is None else _as_tensor(x, wanted, given)
    fixed = None if given is None else given.reshape(scales)
    q, scale = cpu.quantize(matrix, wanted.dtype, segment, fixed, wanted.largest_code, peak_limit)
    return q.view(x.shape), scale.view(shape) if given is None else given
