"""Asymmetric quantization with a scale and zero point that were fixed ahead of time, and its torch op."""

from collections.abc import Callable

import torch
from torch import Tensor

from bimetal.backends.cpu import gemm as cpu
from bimetal.backends.kernel_args import dtype_code
from bimetal.backends.selector import find_gpu
from bimetal.ops.core.checks import FLOAT_TYPES, MAX_EXTENT, check_tensor, shape_error
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op
from bimetal.ops.quantize.launch import QuantizeLaunch, pieces

_Plan = Callable[[Tensor, Tensor, Tensor], Tensor]


def quantize_with_zero_point(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """int8 `q = round(x / scale) + zero_point`, saturated. `scale` and the int32 `zero_point` have one element."""
    run = torch.ops.bimetal.quantize_with_zero_point if needs_dispatcher(x) else _run
    return run(x, scale, zero_point)


def _run(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    tensors = (x := x.contiguous()), scale, zero_point
    key = ("quantize_with_zero_point", x.shape, x.get_device(), x.data_ptr() & 15)
    plan: _Plan = find_plan(key, tensors) or keep_plan(key, tensors, _make_plan(*tensors))
    return plan(*tensors)


def _make_plan(x: Tensor, scale: Tensor, zero_point: Tensor) -> _Plan:
    if check_tensor("x", x, FLOAT_TYPES).dim() == 0 or x.shape[:-1].numel() > MAX_EXTENT:
        raise shape_error("x", x, f"[..., K], with at most {MAX_EXTENT} rows in all")
    for name, tensor, dtypes in (("scale", scale, FLOAT_TYPES), ("zero_point", zero_point, [torch.int32])):
        if check_tensor(name, tensor, dtypes, ("x", x)).numel() != 1:
            raise shape_error(name, tensor, "one element")
    if x.numel() == 0:
        return _empty_result
    if (gpu := find_gpu(x.device)) is None:
        return lambda x, scale, zero_point: cpu.quantize_with_zero_point(x, scale.flatten(), zero_point.flatten())

    size = x.shape[:-1].numel(), x.shape[-1]
    launch = QuantizeLaunch(gpu, x, size, (size[1], 1), pieces(*size), "given", torch.int8)
    launch.args.given_scale.dtype = dtype_code(scale.dtype)
    new_q = gpu.allocator(x.shape, torch.int8)

    def run(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        launch(x, q := new_q(), None, scale, zero_point)
        return q

    return run


def _empty_result(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int8)


register_op("quantize_with_zero_point(Tensor x, Tensor scale, Tensor zero_point) -> Tensor", _run, _empty_result)
