"""quantize and quantize_asymmetric, and their torch ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu import gemm as cpu
from bimetal.backends.gpu import Gpu
from bimetal.backends.kernel_args import dtype_code
from bimetal.backends.selector import find_gpu
from bimetal.ops.core.checks import (
    BYTE_TYPES,
    FLOAT_TYPES,
    MAX_EXTENT,
    check_dtype,
    check_fp8_kind,
    check_number,
    check_tensor,
    merged_strides,
    one_of,
    shape_error,
)
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op
from bimetal.ops.quantize.launch import QuantizeLaunch, pieces
from bimetal.tiles.loops.loop import GROUP
from bimetal.tiles.rounding import ceil_div

GRANULARITIES = ("tensor", "token", "group", "block")
_ASYMMETRIC = object()  # in place of a granularity: per token, with zero points

Plan = Callable[[Tensor, Any], Any]  # from x and the given scale to the results


def quantize(
    x: Tensor, dtype: torch.dtype = torch.int8, granularity: str = "token", scale: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `q` and `scale`, with `x ~ q * scale`.

    Args:
        x: `[..., K]`, in float32, bfloat16 or float16.
        dtype: int8 or FP8 e4m3.
        granularity: What shares a scale: the `"tensor"` (shape `[1]`), a `"token"` (`[..., 1]`), a `"group"` of 128 in
            a row (`[..., K/128]`), or a 128x128 `"block"` (`[..., N/128, K/128]`).
        scale: Used as it is, and values saturate. One number, or a tensor of the granularity's shape. By default it is
            the largest magnitude over the largest value of `dtype`.
    """
    if not needs_dispatcher(x):
        return _run(x, dtype, granularity, scale)  # type: ignore[no-any-return]
    if isinstance(scale, Tensor):
        return torch.ops.bimetal.quantize(x, dtype, granularity, scale)[0], scale
    return torch.ops.bimetal.quantize(x, dtype, granularity, None, scale)  # type: ignore[no-any-return]


def quantize_asymmetric(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int8 `q`, and a `scale` and int32 `zero_point` per token, with `x ~ (q - zero_point) * scale`."""
    run = torch.ops.bimetal.quantize_asymmetric if needs_dispatcher(x) else _run_asymmetric
    return run(x)


def _run_asymmetric(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _run(x, torch.int8, _ASYMMETRIC, None)  # type: ignore[no-any-return]


def _run(x: Tensor, dtype: torch.dtype, granularity: object, scale: Any) -> Any:
    try:
        key = (x.shape, x.get_device(), x.data_ptr() & 15, dtype, granularity)
        plan = find_plan(key, (x, scale))
    except (AttributeError, TypeError):
        _check(x, dtype, granularity, scale)  # says which argument is not what it should be
        raise
    if plan is None:
        plan = keep_plan(key, (x, scale), _make_plan(x, dtype, granularity, scale))
    if scale is not None and not isinstance(scale, Tensor) and not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be positive and finite")
    return plan(x, scale)


def scale_shape(x: Tensor, granularity: object) -> tuple[int, ...]:
    if granularity not in (*GRANULARITIES, _ASYMMETRIC):
        raise ValueError(f"granularity is {granularity!r}; it must be {one_of(map(repr, GRANULARITIES))}")
    if x.dim() < 1 + (granularity == "block"):
        raise shape_error("x", x, "[..., N, K]" if granularity == "block" else "[..., K]")
    groups = (x.shape[-1] + GROUP - 1) // GROUP
    if granularity == "block":
        return (*x.shape[:-2], (x.shape[-2] + GROUP - 1) // GROUP, groups)
    return (1,) if granularity == "tensor" else (*x.shape[:-1], groups if granularity == "group" else 1)


def _check(x: Tensor, dtype: torch.dtype, granularity: object, scale: Any) -> tuple[Gpu | None, tuple[int, ...]]:
    check_tensor("x", x, FLOAT_TYPES)
    check_dtype("dtype", dtype, BYTE_TYPES)
    check_fp8_kind("dtype", dtype, gpu := find_gpu(x.device))
    shape = scale_shape(x, granularity)
    if math.prod(x.shape[:-1]) > MAX_EXTENT:
        raise shape_error("x", x, f"at most {MAX_EXTENT} rows in all")
    if isinstance(scale, Tensor):
        forms = [shape, *[shape[:-1]] * (granularity == "token")]
        if check_tensor("scale", scale, FLOAT_TYPES, ("x", x)).numel() != 1 and tuple(scale.shape) not in forms:
            raise shape_error("scale", scale, f"{one_of(['one element', *map(list, forms)])} for {granularity!r}")
    elif scale is not None:
        check_number("scale", scale, "a tensor, a number or None")
    return gpu, shape


def _make_plan(x: Tensor, dtype: torch.dtype, granularity: object, given: Any) -> Plan:
    gpu, shape = _check(x, dtype, granularity, given)
    if given is not None and (not isinstance(given, Tensor) or given.numel() == 1):
        granularity, shape = "tensor", (1,)
    if x.numel() == 0:
        return lambda x, given: _nothing(x, dtype, shape, given, granularity is _ASYMMETRIC)
    if granularity == "block" and x.dim() > 2 and x.shape[-2] % GROUP:
        return lambda x, given: _matrix_by_matrix(x, dtype, given)

    size = rows, cols = x.numel() // x.shape[-1], x.shape[-1]
    segment = {"tensor": size, "group": (1, GROUP), "block": (GROUP, GROUP)}.get(str(granularity), (1, cols))
    scales = (ceil_div(rows, segment[0]), ceil_div(cols, segment[1]))
    if gpu is None:
        return lambda x, given: _on_cpu(x, dtype, granularity, segment, scales, shape, given)
    strides = merged_strides(x, size)
    given_strides = merged_strides(given, scales) if isinstance(given, Tensor) else (0, 0)
    if strides is None:
        return lambda x, given: _run(x.detach().contiguous(), dtype, granularity, given)
    if given_strides is None:
        return lambda x, given: (_run(x, dtype, granularity, given.detach().contiguous())[0], given)

    if granularity == "tensor" and x.is_contiguous() and x.numel() <= MAX_EXTENT:
        size, strides = (1, x.numel()), (0, 1)

    def prepare(segment: tuple[int, int], source: str) -> QuantizeLaunch:
        return QuantizeLaunch(gpu, x, size, strides, segment, source, dtype)

    source = "asymmetric" if granularity is _ASYMMETRIC else "segment" if given is None else "given"
    measure = None
    if granularity == "tensor":
        segment = pieces(*size)
        if given is None and segment != size:
            measure, source = prepare(pieces(*size, about=3 * gpu.target.processors), "none"), "peaks"
    launch = prepare(segment, source)
    if measure:
        launch.args.peak_count = measure.args.segment_count
    if isinstance(given, Tensor):
        field = launch.args.given_scale
        field.stride, field.group_stride, field.dtype = *given_strides, dtype_code(given.dtype)
    return _on_gpu(gpu, launch, measure, x.shape, dtype, shape, source)


def _on_gpu(
    gpu: Gpu,
    launch: QuantizeLaunch,
    measure: QuantizeLaunch | None,
    q_shape: torch.Size,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    source: str,
) -> Plan:
    new_q, new_scale = gpu.allocator(q_shape, dtype), gpu.allocator(shape, torch.float32)
    new_zero_point = gpu.allocator(shape, torch.int32)
    new_peaks = gpu.allocator((launch.args.peak_count,), torch.float32)

    def run(x: Tensor, given: Any) -> tuple[Tensor, ...]:
        q = new_q()
        if isinstance(given, Tensor):
            launch(x, q, None, given)
            return q, given
        scale = new_scale()
        if source == "asymmetric":
            launch(x, q, scale, zero_point=(zero_point := new_zero_point()))
            return q, scale, zero_point
        peaks = None
        if measure:
            measure(x, q, None, peaks=(peaks := new_peaks()))
        launch(x, q, scale, given, None, peaks)
        return q, scale

    return run


def _as_tensor(x: Tensor, shape: tuple[int, ...], scale: Any) -> Tensor:
    return scale if isinstance(scale, Tensor) else x.new_full(shape, scale or 1, dtype=torch.float32)


def _nothing(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...], given: Any, asymmetric: bool) -> tuple[Tensor, ...]:
    results = x.new_empty(x.shape, dtype=dtype), _as_tensor(x, shape, given)
    return (*results, x.new_full(shape, -128, dtype=torch.int32)) if asymmetric else results


def _matrix_by_matrix(x: Tensor, dtype: torch.dtype, given: Tensor | None) -> tuple[Tensor, Tensor]:
    """For a stack of matrices whose last blocks are partial, and so cannot be seen as one tall matrix."""
    results = [_run(matrix, dtype, "block", None if given is None else given[i]) for i, matrix in enumerate(x)]
    q, scale = (torch.stack(parts) for parts in zip(*results, strict=True))
    return q, scale if given is None else given


def _on_cpu(
    x: Tensor,
    dtype: torch.dtype,
    granularity: object,
    segment: tuple[int, int],
    scales: tuple[int, int],
    shape: tuple[int, ...],
    given: Any,
) -> tuple[Tensor, ...]:
    matrix = x.detach().reshape(-1, x.shape[-1])
    if granularity is _ASYMMETRIC:
        q, scale, zero_point = cpu.quantize_asymmetric(matrix)
        return q.view(x.shape), scale.view(shape), zero_point.view(shape)
    given = None if given is None else _as_tensor(x, shape, given)
    q, scale = cpu.quantize(matrix, dtype, segment, None if given is None else given.reshape(scales))
    return q.view(x.shape), scale.view(shape) if given is None else given


def _quantize_op(
    x: Tensor,
    dtype: torch.dtype | None = None,
    granularity: str = "token",
    scale: Tensor | None = None,
    scale_value: float | None = None,
) -> tuple[Tensor, Tensor]:
    q, used = _run(x, dtype or torch.int8, granularity, scale_value if scale is None else scale)
    # An op may not return its input, and copying it would cost a launch.
    return q, used if scale is None else scale.new_empty(0)


def _fake_quantize(
    x: Tensor,
    dtype: torch.dtype | None = None,
    granularity: str = "token",
    scale: Tensor | None = None,
    scale_value: float | None = None,
) -> tuple[Tensor, Tensor]:
    shape = scale_shape(x, granularity if scale_value is None else "tensor")
    used = x.new_empty(shape, dtype=torch.float32) if scale is None else scale.new_empty(0)
    return x.new_empty(x.shape, dtype=dtype or torch.int8), used


def _fake_asymmetric(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, scale = _fake_quantize(x)
    return q, scale, torch.empty_like(scale, dtype=torch.int32)


register_op(
    'quantize(Tensor x, ScalarType? dtype=None, str granularity="token", Tensor? scale=None, float? scale_value=None)'
    " -> (Tensor, Tensor)",
    _quantize_op,
    _fake_quantize,
)
register_op("quantize_asymmetric(Tensor x) -> (Tensor, Tensor, Tensor)", _run_asymmetric, _fake_asymmetric)
