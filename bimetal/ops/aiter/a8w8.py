"""gemm_a8w8_asm."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.formats import FLOAT_TYPES, Format
from bimetal.ops.aiter.launch import plan_object
from bimetal.ops.core.cases import ROUNDING, Case, Inputs, check_cases
from bimetal.ops.core.checks import check_integer, check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import calling, one_of, shape_error
from bimetal.ops.gemm.problem import Operands, Options, check_k
from bimetal.ops.gemm.shuffle import needing_layout, shuffle_weight
from bimetal.ops.gemm.shuffled import plan_shuffled
from bimetal.tiles.aiter import MAX_SPLIT_K, WEIGHT_LAYOUT, AiterCall, select_object


@declare(writes=["out"], converts={"B": needing_layout("B", WEIGHT_LAYOUT)})
def gemm_a8w8_asm(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor,
    bias: Tensor | None,
    sub_m: int = 128,
    sub_n: int = 128,
    pad_a: int = 0,
    pad_b: int = 0,
    pad_c: int = 0,
    splitK: int = 0,
) -> Plan[Tensor]:
    """`out = A @ weight.T * A_scale * B_scale + bias`, with AITER's arguments. Returns `out`.

    On gfx942 it launches AITER's own code object if one is present and can do the call, and otherwise our kernel.

    Args:
        A: int8 `[M, K]`.
        B: `shuffle_weight(weight, (32, 16))` of an int8 `[N, K + pad_b]`.
        A_scale: `[M, 1]`, `[M]` or one element.
        B_scale: `[1, N]`, `[N, 1]`, `[N]` or one element.
        out: `[M, N]`, in bfloat16, float16 or float32.
        bias: `[1, N]`, `[N]` or None.
        sub_m: With `sub_n`, the tile of the object to launch. Our kernel selects its own.
        pad_a: If not 0, `A` must be a view whose rows are `K + pad_a` apart.
        pad_c: If not 0, `out` must be a view whose rows are `N + pad_c` apart.
        splitK: log2 of the slices that an object cuts K into. Our kernel's result does not depend on its slices.
    """
    sizes = {"sub_m": sub_m, "sub_n": sub_n, "pad_a": pad_a, "pad_b": pad_b, "pad_c": pad_c, "splitK": splitK}
    _check(A, B, out, {"A_scale": A_scale, "B_scale": B_scale, "bias": bias}, sizes)
    gpu, call = find_gpu(A.device), _describe(A, B, out, (A_scale, B_scale, bias), (sub_m, sub_n, splitK))
    if gpu and (gemm := select_object(call, gpu.target).gemm):
        return plan_object(gemm, call, gpu)
    options = Options(shuffle_rows=WEIGHT_LAYOUT[0])
    plan = calling({"a": "A", "b": "B"}, plan_shuffled, Operands(A, B, A_scale, B_scale, bias, out), options)
    return lambda a, b, a_scale, b_scale, out, bias: plan(*Operands(a, b, a_scale, b_scale, bias, out))


def _check(a: Tensor, b: Tensor, out: Tensor, vectors: dict[str, Any], sizes: dict[str, int]) -> None:
    for name, value in sizes.items():
        check_integer(name, value, int(name.startswith("sub_")), MAX_SPLIT_K if name == "splitK" else None)
    if check_tensor("A", a, [torch.int8]).dim() != 2:
        raise shape_error("A", a, "[M, K]")
    (m, k), beside = a.shape, ("A", a)
    check_k(k, Format(torch.int8))
    if check_tensor("B", b, [torch.int8], beside).dim() != 2 or b.shape[1] != k + sizes["pad_b"]:
        raise shape_error("B", b, f"[N, K + pad_b], which is [N, {k} + {sizes['pad_b']}]")
    n = len(b)
    if check_tensor("out", out, FLOAT_TYPES, beside).shape != (m, n):
        raise shape_error("out", out, str([m, n]))

    shapes = {"A_scale": [(m, 1), (m,)], "B_scale": [(1, n), (n, 1), (n,)], "bias": [(1, n), (n,)]}
    for name, allowed in shapes.items():
        vector, is_scale = vectors[name], name != "bias"
        if is_scale or vector is not None:
            check_tensor(name, vector, FLOAT_TYPES, beside)
            if vector.shape not in allowed and not (is_scale and vector.numel() == 1):
                raise shape_error(name, vector, one_of([*map(list, allowed), *["one element"] * is_scale]))

    # AITER believes the pads and ignores the strides. Where a pad is given, the two must agree.
    for pad_name, name, matrix in (("pad_a", "A", a), ("pad_c", "out", out)):
        pad, cols = sizes[pad_name], matrix.shape[1]
        if pad and m > 1 and matrix.stride(0) != cols + pad:
            raise ValueError(
                f"{pad_name} is {pad}, but the rows of {name} are {matrix.stride(0)} apart; "
                f"{name} must be the first {cols} columns of a buffer with {cols + pad}"
            )


def _describe(a: Tensor, b: Tensor, out: Tensor, vectors: tuple[Any, ...], tiling: tuple[int, int, int]) -> AiterCall:
    (m, k), n = a.shape, len(b)
    lda, ldc = (matrix.stride(0) if m > 1 else matrix.shape[1] for matrix in (a, out))
    row_bytes = (lda, b.shape[1], ldc * out.itemsize)
    is_dense = a.stride(1) == out.stride(1) == 1 and lda >= k and b.is_contiguous()
    is_aligned = all(offset % 16 == 0 for offset in (*row_bytes, a.data_ptr(), b.data_ptr(), out.data_ptr()))
    has_plain_vectors = all(
        vector is None or (vector.dtype == torch.float32 and vector.numel() == length and vector.is_contiguous())
        for vector, length in zip(vectors, (m, n, n), strict=True)
    )
    return AiterCall(m, n, k, row_bytes, *tiling, out.dtype, is_dense and is_aligned, has_plain_vectors)


@check_cases
def _cases(_: object) -> Iterator[Case]:
    def run(split_k: int, inputs: Inputs) -> list[Tensor]:
        a, b, a_scale, b_scale = inputs.problem(70, 256, 512, torch.int8)
        b, out = shuffle_weight(b, WEIGHT_LAYOUT), inputs.filled(70, 256, dtype=torch.bfloat16)
        return [gemm_a8w8_asm(a, b, a_scale, b_scale, out, inputs.normal(256), splitK=split_k)]

    for split_k in (0, 2):  # AITER's objects, where they run, round in their own way
        yield Case("gemm_a8w8_asm", f"splitK={split_k}", functools.partial(run, split_k), 2 * ROUNDING)
