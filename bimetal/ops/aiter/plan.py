"""From one of AITER's asm calls to its plan: one of its objects if any can do the call, and otherwise our kernel."""

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.formats import BYTE_TYPES, count_groups
from bimetal.ops.aiter.launch import plan_object
from bimetal.ops.core.checks import check_tensor
from bimetal.ops.core.plans import Plan
from bimetal.ops.gemm.problem import Operands, Options, describe
from bimetal.ops.gemm.shuffle import check_shape
from bimetal.ops.gemm.shuffled import plan_shuffled
from bimetal.tiles.aiter import AiterCall, Request, select_object


def plan_asm(operands: Operands, request: Request) -> Plan[Tensor]:
    """The plan takes `a, b, a_scale, b_scale, out, bias`."""
    a, b = check_tensor("a", operands.a, BYTE_TYPES), check_tensor("b", operands.b, BYTE_TYPES)
    gpu, options = find_gpu(a.device), Options(shuffle_rows=request.weight_layout[0])
    check_shape("b", b, options.shuffle_rows)
    if gpu and a.dim() == b.dim() == 2 and a.shape[1] <= b.shape[1]:
        problem = describe(operands._replace(b=b[:, : a.shape[1]]), options)
        call = _as_call(operands, request, problem.variant.summation == "block")
        if gemm := select_object(call, gpu.target).gemm:
            return plan_object(gemm, call, gpu)
    plan = plan_shuffled(operands, options)
    return lambda a, b, a_scale, b_scale, out, bias: plan(a, b, a_scale, b_scale, bias, out)


def _is_dense_float32(x: object, count: int) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.float32 and x.numel() == count and x.is_contiguous()


def _as_call(operands: Operands, request: Request, has_blocks: bool) -> AiterCall:
    """Of operands that have been checked."""
    a, b, a_scale, b_scale, bias, out = operands[:6]
    assert out is not None
    (m, k), n = a.shape, len(b)
    lda, ldc = (matrix.stride(0) if m > 1 else matrix.shape[1] for matrix in (a, out))
    row_bytes = (lda, b.shape[1], ldc * out.itemsize)
    is_dense = a.stride(1) == out.stride(1) == 1 and lda >= k and b.is_contiguous()
    is_aligned = all(offset % 16 == 0 for offset in (*row_bytes, a.data_ptr(), b.data_ptr(), out.data_ptr()))
    if has_blocks:
        blocks = count_groups(n) * count_groups(k)
        orders = {"km": (a_scale.mT, m * count_groups(k)), "nk": (b_scale, blocks), "kn": (b_scale.mT, blocks)}
    else:
        orders = {"m": (a_scale, m), "n": (b_scale, n)}
    return AiterCall(
        *(m, n, k, row_bytes, request, a.dtype, out.dtype),
        has_aligned_rows=is_dense and is_aligned,
        scale_orders=[order for order, (scale, count) in orders.items() if _is_dense_float32(scale, count)],
        has_bias=bias is not None,
        has_plain_bias=bias is None or _is_dense_float32(bias, n),
    )
