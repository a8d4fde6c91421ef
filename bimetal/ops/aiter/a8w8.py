"""gemm_a8w8_asm, and its torch op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.ops.aiter.launch import AiterLaunch
from bimetal.ops.core.checks import FLOAT_TYPES, check_integer, check_tensor, one_of, shape_error
from bimetal.ops.core.in_place import guarding_writes
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op
from bimetal.ops.gemm.problem import MAX_INT8_K, Operands, Options
from bimetal.ops.gemm.shuffle import check_layout, make_shuffled_plan
from bimetal.tiles.aiter import MAX_SPLIT_K, WEIGHT_LAYOUT, AiterCall, select_object


class _Tensors(NamedTuple):
    A: Tensor
    B: Tensor
    A_scale: Tensor
    B_scale: Tensor
    out: Tensor
    bias: Tensor | None


class _Settings(NamedTuple):
    sub_m: int = 128
    sub_n: int = 128
    pad_a: int = 0
    pad_b: int = 0
    pad_c: int = 0
    splitK: int = 0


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
) -> Tensor:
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
    run = _run
    if needs_dispatcher(A):
        check_layout("B", B, WEIGHT_LAYOUT)  # the op may be given a copy, which has lost the note
        run = torch.ops.bimetal.gemm_a8w8_asm
    run(A, B, A_scale, B_scale, out, bias, sub_m, sub_n, pad_a, pad_b, pad_c, splitK)
    return out


def _run(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, bias: Any, *settings: int) -> None:
    check_layout("B", b, WEIGHT_LAYOUT)
    tensors = a, b, a_scale, b_scale, out, bias
    try:
        alignments = a.data_ptr() & 15, b.data_ptr() & 15, out.data_ptr() & 15
        key = ("gemm_a8w8_asm", a.shape, b.shape, a.get_device(), alignments, settings)
        plan = find_plan(key, tensors)
    except (AttributeError, TypeError):
        _check(_Tensors(*tensors), _Settings(*settings))  # says which argument is not what it should be
        raise
    if plan is None:
        plan = keep_plan(key, tensors, _make_plan(_Tensors(*tensors), _Settings(*settings)))
    plan(tensors)


def _check(tensors: _Tensors, settings: _Settings) -> None:
    for name, value in settings._asdict().items():
        check_integer(name, value, int(name.startswith("sub_")), MAX_SPLIT_K if name == "splitK" else None)
    if (a := check_tensor("A", tensors.A, [torch.int8])).dim() != 2:
        raise shape_error("A", a, "[M, K]")
    (m, k), beside = a.shape, ("A", a)
    if k > MAX_INT8_K:
        raise ValueError(f"K is {k}; it must be at most {MAX_INT8_K}, or an int32 sum could overflow")
    b = check_tensor("B", tensors.B, [torch.int8], beside)
    if b.dim() != 2 or b.shape[1] != k + settings.pad_b:
        raise shape_error("B", b, f"[N, K + pad_b], which is [N, {k} + {settings.pad_b}]")
    n = len(b)
    if (out := check_tensor("out", tensors.out, FLOAT_TYPES, beside)).shape != (m, n):
        raise shape_error("out", out, str([m, n]))

    shapes = {"A_scale": [(m, 1), (m,)], "B_scale": [(1, n), (n, 1), (n,)], "bias": [(1, n), (n,)]}
    for name, allowed in shapes.items():
        vector, is_scale = getattr(tensors, name), name != "bias"
        if is_scale or vector is not None:
            check_tensor(name, vector, FLOAT_TYPES, beside)
            if vector.shape not in allowed and not (is_scale and vector.numel() == 1):
                raise shape_error(name, vector, one_of([*map(list, allowed), *["one element"] * is_scale]))

    # AITER believes the pads and ignores the strides. Where a pad is given, the two must agree.
    for pad_name, name, matrix in (("pad_a", "A", a), ("pad_c", "out", out)):
        pad, cols = getattr(settings, pad_name), matrix.shape[1]
        if pad and m > 1 and matrix.stride(0) != cols + pad:
            raise ValueError(
                f"{pad_name} is {pad}, but the rows of {name} are {matrix.stride(0)} apart; "
                f"{name} must be the first {cols} columns of a buffer with {cols + pad}"
            )


def _describe(tensors: _Tensors, settings: _Settings) -> AiterCall:
    a, b, a_scale, b_scale, out, bias = tensors
    (m, k), n = a.shape, len(b)
    lda, ldc = (matrix.stride(0) if m > 1 else matrix.shape[1] for matrix in (a, out))
    row_bytes = (lda, b.shape[1], ldc * out.itemsize)
    is_dense = a.stride(1) == out.stride(1) == 1 and lda >= k and b.is_contiguous()
    is_aligned = all(offset % 16 == 0 for offset in (*row_bytes, a.data_ptr(), b.data_ptr(), out.data_ptr()))
    has_plain_vectors = all(
        vector is None or (vector.dtype == torch.float32 and vector.numel() == length and vector.is_contiguous())
        for vector, length in ((a_scale, m), (b_scale, n), (bias, n))
    )
    tiling = settings.sub_m, settings.sub_n, settings.splitK
    return AiterCall(m, n, k, row_bytes, *tiling, out.dtype, is_dense and is_aligned, has_plain_vectors)


def _on_own_kernel(tensors: _Tensors) -> Callable[..., object]:
    def operands(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, bias: Tensor | None) -> Any:
        return a, b, a_scale, b_scale, bias, None, None, out, 1.0, 0.0

    plan = make_shuffled_plan(Operands(*operands(*tensors)), Options(shuffle_rows=WEIGHT_LAYOUT[0]), "B")
    return lambda given: plan(operands(*given))


def _make_plan(tensors: _Tensors, settings: _Settings) -> Callable[..., object]:
    _check(tensors, settings)
    gpu, call = find_gpu(tensors.A.device), _describe(tensors, settings)
    gemm = select_object(call, gpu.target).gemm if gpu else None
    plan = AiterLaunch(gemm, call, gpu) if gpu and gemm else _on_own_kernel(tensors)
    return guarding_writes(plan, tensors._asdict(), ["out"])


register_op(
    "gemm_a8w8_asm(Tensor A, Tensor B, Tensor A_scale, Tensor B_scale, Tensor(a!) out, Tensor? bias, int sub_m=128, "
    "int sub_n=128, SymInt pad_a=0, SymInt pad_b=0, SymInt pad_c=0, int splitK=0) -> ()",
    _run,
    lambda *_: None,
)
