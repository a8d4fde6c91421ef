"""gemm_a8w8_asm, with the arguments that it had in AITER's earlier releases."""

from typing import Any

import torch
from torch import Tensor

from bimetal.formats import FLOAT_TYPES, Format
from bimetal.ops.aiter.plan import plan_asm
from bimetal.ops.core.checks import check_integer, check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import calling, one_of, shape_error
from bimetal.ops.gemm.problem import Operands, check_k
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.tiles.aiter import MAX_SPLIT_K, WEIGHT_LAYOUT, Request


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
    request = Request(WEIGHT_LAYOUT, 1 << splitK, (sub_m, sub_n))
    return calling({"a": "A", "b": "B"}, plan_asm, Operands(A, B, A_scale, B_scale, bias, out), request)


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
