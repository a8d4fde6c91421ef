"""Asymmetric quantization with a scale and zero point that were fixed ahead of time."""

import torch
from torch import Tensor

from bimetal.backends.cpu import quantize as cpu
from bimetal.backends.kernel_args import dtype_code
from bimetal.backends.selector import find_gpu
from bimetal.formats import FLOAT_TYPES, Format
from bimetal.ops.core.checks import MAX_EXTENT, check_tensor
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error
from bimetal.ops.quantize.launch import pieces, quantizer_parts


def _empty_result(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int8)


@declare(_empty_result)
def quantize_with_zero_point(x: Tensor, scale: Tensor, zero_point: Tensor) -> Plan[Tensor]:
    """int8 `q = round(x / scale) + zero_point`, saturated. `scale` and the int32 `zero_point` have one element."""
    if check_tensor("x", x, FLOAT_TYPES).dim() == 0 or x.shape[:-1].numel() > MAX_EXTENT:
        raise shape_error("x", x, f"[..., K], with at most {MAX_EXTENT} rows in all")
    for name, tensor, dtypes in (("scale", scale, FLOAT_TYPES), ("zero_point", zero_point, [torch.int32])):
        if check_tensor(name, tensor, dtypes, ("x", x)).numel() != 1:
            raise shape_error(name, tensor, "one element")
    if x.numel() == 0:
        return _empty_result
    if (gpu := find_gpu(x.device)) is None:
        return lambda x, scale, point: cpu.quantize_with_zero_point(x.contiguous(), scale.flatten(), point.flatten())

    matrix = x.contiguous().view(-1, x.shape[-1])
    function, args, geometry = quantizer_parts(gpu, x, matrix, pieces(*matrix.shape), "given", Format(torch.int8))
    args.given_scale.dtype = dtype_code(scale.dtype)
    operands = {"x": x, "given_scale": scale, "zero_point": zero_point}
    launch = Launcher(function, args, geometry, operands, {"q": gpu.allocator(x.shape, torch.int8)}, ["q"])
    return lambda x, scale, zero_point: launch(x.contiguous(), scale, zero_point)
