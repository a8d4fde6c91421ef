"""The attention helpers on the CPU, in plain torch."""

import torch
from torch import Tensor


@torch.no_grad()
def merge_rows(encoder_res: Tensor, decoder_res: Tensor, *lengths: Tensor) -> None:
    """`lengths` are seq_lens_encoder, seq_lens_decoder, seq_lens_this_time and cu_seq_q, which may be longer."""
    encoder, decoder, this_time, starts = (values.flatten()[: len(lengths[0])].long() for values in lengths)
    is_copied = (encoder <= 0) & (decoder != 0) & (this_time > 0)
    rows = len(encoder_res)
    firsts, ends = (edges[is_copied].clamp(0, rows) for edges in (starts, starts + this_time))
    coverage = (firsts.bincount(minlength=rows + 1) - ends.bincount(minlength=rows + 1)).cumsum(0)
    (copied,) = coverage[:rows].nonzero(as_tuple=True)
    encoder_res[copied] = decoder_res[copied].reshape(-1, *encoder_res.shape[1:])


def write_rng_state(rng_state: Tensor, seed: Tensor, device_offset: Tensor | None, offset: int, increment: int) -> None:
    rng_state[0] = seed.flatten()[0]
    rng_state[1] = offset if device_offset is None else device_offset.view(())
    if device_offset is not None:
        device_offset += increment


def count_segments(cu_seqlens: Tensor) -> Tensor:
    return (cu_seqlens > 0).sum(dtype=torch.int32)
