"""shuffle_weight, its torch op, and our GEMM on a weight that it made."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bimetal.ops.core.checks import BYTE_TYPES, check_tensor, one_of, shape_error
from bimetal.ops.core.op import needs_dispatcher, register_op
from bimetal.ops.gemm.plan import Plan, make_plan
from bimetal.ops.gemm.problem import MAX_ROW_BYTES, Operands, Options

LAYOUTS = ((16, 16), (32, 16))
_CHUNK, _ROW_MULTIPLE = 16, 32


def shuffle_weight(w: Tensor, layout: Sequence[int] = (16, 16)) -> Tensor:
    """A copy of `w` in AITER's layout `(R, 16)`, where each R rows take turns to give 16 bytes.

    The result has `w`'s shape, and its attribute `shuffled_layout` lets a call that needs another layout refuse it.

    Args:
        w: `[..., N, K]`, int8 or FP8 e4m3, with N a multiple of R and K of 32. Pad it first if need be.
        layout: `(16, 16)`, or `(32, 16)` for `gemm_a8w8_asm`.
    """
    if not needs_dispatcher(w):
        return _run(w, layout)
    _check(w, layout)
    return _noted(torch.ops.bimetal.shuffle_weight(w, layout), layout)


def _noted(weight: Tensor, layout: Sequence[int]) -> Tensor:
    weight.shuffled_layout = tuple(layout)  # type: ignore[attr-defined]
    return weight


def known_layout(weight: object) -> tuple[int, ...] | None:
    """As our shuffle_weight or AITER's noted it. Views and copies of a tensor lose the note."""
    layout = getattr(weight, "shuffled_layout", None) or getattr(weight, "aiter_shuffle_layout", None)
    return None if layout is None else tuple(layout)


def check_layout(name: str, weight: object, needed: tuple[int, int]) -> None:
    if (layout := known_layout(weight)) not in (None, needed):
        raise ValueError(f"{name} was shuffled with layout {layout}; this call needs shuffle_weight(w, {needed})")


def _check_shape(name: str, weight: Tensor, group_rows: int) -> None:
    if weight.dim() < 2 or weight.shape[-2] % group_rows or weight.shape[-1] % _ROW_MULTIPLE:
        needed = f"a multiple of {group_rows} rows and of {_ROW_MULTIPLE} columns, for layout ({group_rows}, {_CHUNK})"
        raise shape_error(name, weight, needed)


def _check(w: Tensor, layout: Sequence[int]) -> None:
    check_tensor("w", w, BYTE_TYPES)
    if not isinstance(layout, (tuple, list)) or tuple(layout) not in LAYOUTS:  # torch 2.8 cannot trace a union
        raise ValueError(f"layout is {layout!r}; it must be {one_of(LAYOUTS)}")
    if previous := known_layout(w):
        raise ValueError(f"w was already shuffled with layout {previous}; it must be a plain [N, K] weight")
    _check_shape("w", w, layout[0])


def _run(w: Tensor, layout: Sequence[int] = (16, 16)) -> Tensor:
    _check(w, layout)
    *batch, n, k = w.shape
    groups = (*batch, n // layout[0])
    result = w.new_empty(w.shape)
    chunks = w.detach().reshape(*groups, layout[0], k // _CHUNK, _CHUNK)
    result.view(*groups, k // _CHUNK, layout[0], _CHUNK).copy_(chunks.transpose(-3, -2))
    return _noted(result, layout)


def make_shuffled_plan(operands: Operands, options: Options, name: str = "b") -> Plan:
    """As `make_plan`, with `b` the whole of a weight in layout `(options.shuffle_rows, 16)`, which `name` stands for.

    Its rows may be longer than K, which `a` gives. The plan serves calls with the same signatures and alignments.
    """
    a, b = check_tensor("a", operands.a, BYTE_TYPES), check_tensor(name, operands.b, BYTE_TYPES)
    check_layout(name, b, (options.shuffle_rows, _CHUNK))
    _check_shape(name, b, options.shuffle_rows)
    if a.dim() == 0:
        raise shape_error("a", a, "[..., M, K]")
    if b.dim() != 2 or not (k := a.shape[-1]) <= b.shape[1] <= MAX_ROW_BYTES:
        raise shape_error(name, b, f"[N, L], with L from K = {a.shape[-1]} to {MAX_ROW_BYTES}")
    if k % _CHUNK and b.dtype != torch.int8:
        # Hopper loads whole chunks and relies on zeros in a, which do not cancel a NaN in the padding.
        raise ValueError(f"K is {k}; with a shuffled FP8 weight it must be a multiple of {_CHUNK}")

    # gemm's own repacking copies rows, which would scramble the first K columns. So it must find b dense and aligned.
    needs_copy = b.stride() != (b.shape[1], 1) or b.data_ptr() % 16 != 0
    if not needs_copy and k == b.shape[1]:
        return make_plan(operands, options)

    def with_usable_weight(given: Operands) -> Operands:
        given = Operands(*given)
        weight = given.b.new_empty(given.b.shape).copy_(given.b.detach()) if needs_copy else given.b
        return given._replace(b=weight[:, :k])

    plan = make_plan(with_usable_weight(operands), options)
    return lambda given: plan(with_usable_weight(given))


register_op("shuffle_weight(Tensor w, int[] layout=[16, 16]) -> Tensor", _run, lambda w, *_: w.new_empty(w.shape))
