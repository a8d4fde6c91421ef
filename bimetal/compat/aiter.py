"""AITER's a8w8 GEMMs. `XQ` is `[M, K]` and `WQ` is `[N, K]`, both int8 or both FP8."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from bimetal.formats import BYTE_TYPES, FLOAT_TYPES, count_groups
from bimetal.ops.aiter import a8w8
from bimetal.ops.aiter.asm import gemm_asm
from bimetal.ops.core.checks import check_dtype, check_flag, check_integer, check_number, check_tensor
from bimetal.ops.core.refusals import calling, one_of, refusal, shape_error
from bimetal.ops.gemm import shuffle
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.shuffled import gemm_shuffled

__all__ = [
    "flatmm_a8w8_blockscale_ASM",
    "flatmm_a8w8_blockscale_asm",
    "gemm_a8w8",
    "gemm_a8w8_ASM",
    "gemm_a8w8_asm",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a8w8_blockscale_bpreshuffle_asm",
    "gemm_a8w8_bpreshuffle",
    "shuffle_weight",
]

_NAMES = {"a": "XQ", "b": "WQ", "a_scale": "x_scale", "b_scale": "w_scale", "out_dtype": "dtype"}
_BLOCK_ASM_NAMES = {"a": "A", "b": "B", "a_scale": "A_scale", "b_scale": "B_scale"}
_EARLIER_NAMES = ("A", "B", "A_scale", "B_scale", "out", "sub_m", "sub_n", "pad_a", "pad_b", "pad_c")
_PRESENT_NAMES = ("XQ", "WQ", "x_scale", "w_scale", "Out", "kernelName", "bpreshuffle")


def shuffle_weight(
    w: Any = None,
    layout: Any = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
    *,
    x: Tensor | None = None,
) -> Tensor:
    """`x` is AITER's name for `w`. `pad_k_to` first pads each row with zeros to a multiple of that."""
    for name, value in (("use_int4", use_int4), ("is_guinterleave", is_guinterleave), ("gate_up", gate_up)):
        if value:
            raise ValueError(f"{name} is {value!r}; it must be False, since only plain 8-bit weights are supported")
    check_integer("pad_k_to", pad_k_to, 0)
    weight = check_tensor("w", w if x is None else x, BYTE_TYPES)
    if not pad_k_to or weight.dim() == 0:
        return shuffle.shuffle_weight(weight, layout)
    k = shuffle.needing_layout("w")(weight).shape[-1]
    padded = torch.nn.functional.pad(weight.view(torch.uint8), (0, -k % pad_k_to)).view(weight.dtype)
    result: Any = shuffle.shuffle_weight(padded, layout)
    result.aiter_original_k, result.aiter_padded_k = k, padded.shape[-1]
    return result  # type: ignore[no-any-return]


def _asm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    kernelName: str | None = None,
    splitK: int | None = None,
    bpreshuffle: bool | None = True,
) -> Tensor:
    check_flag("bpreshuffle", bpreshuffle)
    check_tensor("out", out, FLOAT_TYPES)
    if bpreshuffle is not None and not bpreshuffle:
        return gemm(a, b, a_scale, b_scale, bias, out=out)
    if not isinstance(symbol := kernelName or "", str):
        raise TypeError(f"kernelName is {type(kernelName).__name__}; it must be a str or None")
    check_number("splitK", slices := splitK or 1)  # AITER's tables give it as one of numpy's numbers
    return gemm_asm(a, b, a_scale, b_scale, out, bias, symbol, max(int(slices), 1))


def _check_matrices(a: Tensor, b: Tensor) -> None:
    for name, matrix, shape in (("a", a, "[M, K]"), ("b", b, "[N, K]")):
        if check_tensor(name, matrix, BYTE_TYPES).dim() != 2:
            raise shape_error(name, matrix, shape)


def _new_out(XQ: Tensor, WQ: Tensor, dtype: torch.dtype) -> Tensor:
    calling(_NAMES, _check_matrices, XQ, WQ)
    check_dtype("dtype", dtype, FLOAT_TYPES)
    return XQ.new_empty((XQ.shape[0], WQ.shape[0]), dtype=dtype)


def _read_by_column(name: str, scale: Tensor, rows: int, k: int) -> Tensor:
    """`[rows, K/128]`, from memory that holds its transpose. AITER ignores the shape, so callers give it either."""
    groups = count_groups(k)
    if check_tensor(name, scale, FLOAT_TYPES).shape not in ((rows, groups), (groups, rows)):
        raise shape_error(name, scale, one_of([[rows, groups], [groups, rows]]))
    if scale.is_contiguous():
        return scale.view(groups, rows).T
    if scale.shape[0] != rows or scale.stride(0) != 1:
        needed = f"[{rows}, {groups}] with dense columns, or contiguous and hold the transpose of that"
        raise refusal(ValueError, name, f" has strides {scale.stride()}; it must be {needed}")
    return scale


def _block_asm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Any, is_flat: bool = False) -> Tensor:
    _check_matrices(a, b)
    m, k = a.shape
    if is_flat:
        b_scale = _read_by_column("b_scale", b_scale, count_groups(b.shape[0]), k)
    return _asm(a, b, _read_by_column("a_scale", a_scale, m, k), b_scale, *rest)


def _present_asm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    kernelName: str | None = "",
    bias: Tensor | None = None,
    bpreshuffle: bool | None = True,
    splitK: int | None = None,
) -> Tensor:
    names = _NAMES | {"out": "Out"}
    return calling(names, _asm, XQ, WQ, x_scale, w_scale, Out, bias, kernelName, splitK, bpreshuffle)


def _is_present_call(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """The sixth argument was `bias`, and is now `kernelName`. The seventh was `sub_m`, and is now `bias`."""
    rest = arguments[5:]
    if any(name in keywords for name in _EARLIER_NAMES) or (rest and isinstance(rest[0], Tensor)):
        return False
    if len(rest) > 1:
        return not isinstance(rest[1], int)
    has_one_bias = len(rest) + ("bias" in keywords) == 1 and not (rest and isinstance(rest[0], str))
    if not has_one_bias or keywords.get("splitK", 0) is None or any(name in keywords for name in _PRESENT_NAMES):
        return True
    layout = shuffle.known_layout(arguments[1])
    if layout is None and not torch.compiler.is_compiling():
        warnings.warn(
            "this call of gemm_a8w8_asm fits both of AITER's signatures, and the weight's layout is not known, so it "
            "is taken to be (32, 16). Pass sub_m=128 to say so, or bpreshuffle=True for (16, 16)",
            stacklevel=3,
        )
    return layout == (16, 16)


@functools.wraps(a8w8.gemm_a8w8_asm, assigned=())
def gemm_a8w8_asm(*arguments: Any, **keywords: Any) -> Tensor:
    """Either of AITER's two calls. The present one takes layout (16, 16), and its `splitK` is a count:

        gemm_a8w8_asm(XQ, WQ, x_scale, w_scale, Out, kernelName="", bias=None, bpreshuffle=True, splitK=None)

    The earlier one is `bimetal.gemm_a8w8_asm`, with layout (32, 16). Where a call fits both, the layout decides.
    """
    call: Any = _present_asm if _is_present_call(arguments, keywords) else a8w8.gemm_a8w8_asm
    return call(*arguments, **keywords)  # type: ignore[no-any-return]


def gemm_a8w8_ASM(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype = torch.bfloat16,
    check: bool = False,
) -> Tensor:
    """The present `gemm_a8w8_asm`, into a new tensor. Arguments are checked whatever `check` is."""
    return _present_asm(XQ, WQ, x_scale, w_scale, _new_out(XQ, WQ, dtype), bias=bias)


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    """`splitK` is a hint for AITER's kernels. Ours selects its own split."""
    return calling(_NAMES, gemm, XQ, WQ, x_scale, w_scale, bias, out_dtype=dtype)


def gemm_a8w8_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    check: bool = False,
) -> Tensor:
    """`WQ` is `shuffle_weight(w, (16, 16))`, and may be padded past K. Arguments are checked whatever `check` is."""
    return calling(_NAMES, gemm_shuffled, XQ, WQ, x_scale, w_scale, bias, dtype)


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:
    """FP8, with `x_scale` of `[M, K/128]` and `w_scale` of `[N/128, K/128]`."""
    if isBpreshuffled:
        raise ValueError(
            "isBpreshuffled is True; it must be False. gemm_a8w8_blockscale_bpreshuffle takes such a weight"
        )
    return calling(_NAMES, gemm, XQ, WQ, x_scale, w_scale, out_dtype=dtype)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """`WQ` is in layout (16, 16), and `x_scale`'s memory holds `[K/128, M]`. `out`, if given, sets the dtype."""
    return calling(_NAMES, _block_asm, XQ, WQ, x_scale, w_scale, _new_out(XQ, WQ, dtype) if out is None else out)


def gemm_a8w8_blockscale_bpreshuffle_asm(
    A: Tensor,
    B: Tensor,
    out: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    splitK: int | None = None,
    kernelName: str | None = None,
    bpreshuffle: bool | None = True,
    zero_bias_buf: Tensor | None = None,
) -> Tensor:
    """The same, with a choice of object. `zero_bias_buf` stands in for a missing bias, which saves making one."""
    names = _BLOCK_ASM_NAMES
    if bias is None:
        bias, names = zero_bias_buf, names | {"bias": "zero_bias_buf"}
    return calling(names, _block_asm, A, B, A_scale, B_scale, out, bias, kernelName, splitK, bpreshuffle)


def flatmm_a8w8_blockscale_asm(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor) -> Tensor:
    """`WQ` is in layout (16, 16), `x_scale` is `[K/128, M]` and `w_scale` is `[K/128, N/128]`."""
    return calling(_NAMES, _block_asm, XQ, WQ, x_scale, w_scale, out, is_flat=True)


def flatmm_a8w8_blockscale_ASM(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.float16
) -> Tensor:
    """The same, into a new tensor."""
    return flatmm_a8w8_blockscale_asm(XQ, WQ, x_scale, w_scale, _new_out(XQ, WQ, dtype))
