"""shuffle_weight, and the note on a tensor that says how it was shuffled."""

from collections.abc import Callable, Sequence

from torch import Tensor

from bimetal.formats import BYTE_TYPES
from bimetal.ops.core.checks import check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import one_of, refusal, shape_error

LAYOUTS = ((16, 16), (32, 16))
CHUNK, _ROW_MULTIPLE = 16, 32


def known_layout(weight: object) -> tuple[int, ...] | None:
    """By our shuffle_weight's note or AITER's. Views and copies lose the note, as may what a torch op is given."""
    layout = getattr(weight, "shuffled_layout", None) or getattr(weight, "aiter_shuffle_layout", None)
    return layout and tuple(layout)


def needing_layout(name: str, needed: tuple[int, int] | None = None) -> Callable[[Tensor], Tensor]:
    def check(weight: Tensor) -> Tensor:
        if (layout := known_layout(weight)) and layout != needed:
            advice = f"shuffle_weight(w, {needed})" if needed else "a plain [N, K] weight"
            raise refusal(ValueError, name, f" was shuffled with layout {layout}; this call needs {advice}")
        return weight

    return check


def check_shape(name: str, weight: Tensor, group_rows: int) -> None:
    if weight.dim() < 2 or weight.shape[-2] % group_rows or weight.shape[-1] % _ROW_MULTIPLE:
        needed = f"a multiple of {group_rows} rows and of {_ROW_MULTIPLE} columns, for layout ({group_rows}, {CHUNK})"
        raise shape_error(name, weight, needed)


def shuffle_weight(w: Tensor, layout: Sequence[int] = (16, 16)) -> Tensor:
    """A copy of `w` in AITER's layout `(R, 16)`, where each R rows take turns to give 16 bytes.

    The result has `w`'s shape, and its attribute `shuffled_layout` lets a call that needs another layout refuse it.

    Args:
        w: `[..., N, K]`, int8 or FP8 e4m3, with N a multiple of R and K of 32. Pad it first if need be.
        layout: `(16, 16)`, or `(32, 16)` for `gemm_a8w8_asm`.
    """
    return _noted(_shuffle(w, layout), layout)  # again, since a traced op loses the note


def _noted(weight: Tensor, layout: Sequence[int]) -> Tensor:
    weight.shuffled_layout = tuple(layout)  # type: ignore[attr-defined]
    return weight


def _valid_layout(layout: Sequence[int]) -> Sequence[int]:
    if not isinstance(layout, (tuple, list)) or tuple(layout) not in LAYOUTS:  # torch 2.8 cannot trace a union
        raise ValueError(f"layout is {layout!r}; it must be {one_of(LAYOUTS)}")
    return tuple(layout)


@declare(
    lambda w, **_: w.new_empty(w.shape),
    name="shuffle_weight",
    converts={"w": needing_layout("w"), "layout": _valid_layout},
)
def _shuffle(w: Tensor, layout: Sequence[int] = (16, 16)) -> Plan[Tensor]:
    check_shape("w", check_tensor("w", w, BYTE_TYPES), rows := layout[0])
    groups, chunks = (*w.shape[:-2], w.shape[-2] // rows), w.shape[-1] // CHUNK

    def run(w: Tensor) -> Tensor:
        result = w.new_empty(w.shape)
        pieces = w.detach().reshape(*groups, rows, chunks, CHUNK)
        result.view(*groups, chunks, rows, CHUNK).copy_(pieces.transpose(-3, -2))
        return _noted(result, layout)

    return run
