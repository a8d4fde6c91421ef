"""AITER's a8w8 GEMMs. `XQ` is `[M, K]` and `WQ` is `[N, K]`, both int8 or both FP8."""

import torch
from torch import Tensor

from bimetal.ops.aiter.a8w8 import gemm_a8w8_asm
from bimetal.ops.core.refusals import calling
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.shuffle import shuffle_weight
from bimetal.ops.gemm.shuffled import gemm_shuffled

__all__ = ["gemm_a8w8", "gemm_a8w8_asm", "gemm_a8w8_blockscale", "gemm_a8w8_bpreshuffle", "shuffle_weight"]

_NAMES = {"a": "XQ", "b": "WQ", "a_scale": "x_scale", "b_scale": "w_scale", "out_dtype": "dtype"}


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
        raise ValueError("isBpreshuffled is True; it must be False, with a plain [N, K] weight")
    return calling(_NAMES, gemm, XQ, WQ, x_scale, w_scale, out_dtype=dtype)
