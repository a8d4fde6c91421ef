"""The work around a grouped GEMM, on the CPU. In place of bands, that takes each group's end row."""

import torch
from torch import Tensor


def group_ends(offsets: Tensor, rows: int) -> Tensor:
    return offsets.clamp(0, rows).cummax(0).values


def route(ids: Tensor, expert_map: Tensor | None, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each expert's end row, the place of each slot or -1, and the slot in each place."""
    ids = ids.flatten().long()
    if expert_map is not None:
        ids = torch.cat([expert_map, expert_map.new_full([1], -1)])[ids.clamp(-1, len(expert_map))].long()
    is_routed = (ids >= 0) & (ids < experts)
    slots = ids.where(is_routed, experts).argsort(stable=True)
    return ids[is_routed].bincount(minlength=experts).cumsum(0), slots.argsort().where(is_routed, -1), slots


def weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """`places` and `weights` have a column for each term."""
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for place, weight in zip(places.T, weights.T, strict=True):
        total += (rows[place].float() * weight.float()[:, None]).where(place[:, None] >= 0, 0)
    return total.to(rows.dtype)
