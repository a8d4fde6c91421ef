"""merge_prefill_decode_output, and its torch op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu import attention as cpu_attention
from bimetal.backends.selector import find_gpu
from bimetal.ops.attention.launch import LENGTHS, MergeLaunch
from bimetal.ops.core.checks import FLOAT_TYPES, MAX_EXTENT, check_integer, check_tensor, shape_error
from bimetal.ops.core.in_place import guarding_writes
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op

_TENSORS = ("encoder_res", "decoder_res", *LENGTHS)


def merge_prefill_decode_output(
    encoder_res: Tensor,
    decoder_res: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    cu_seq_q: Tensor,
    head_num: int,
    head_dim: int,
    max_token: int,
) -> Tensor:
    """Copies the rows of each decoding sequence from `decoder_res` into `encoder_res`, and returns that.

    Sequence `b` is decoding if `seq_lens_encoder[b] <= 0` and `seq_lens_decoder[b] != 0`. Its rows are the
    `seq_lens_this_time[b]` from `cu_seq_q[b]` on, less any that lie outside the tensor.

    Args:
        encoder_res: `[tokens, head_num * head_dim]` or `[tokens, head_num, head_dim]`; float32, bfloat16 or float16.
        decoder_res: Of either shape, and the same dtype.
        seq_lens_encoder: int32 `[batch]` or `[batch, 1]`, as are the other two lengths.
        cu_seq_q: The same, but it may be longer, as it usually is by one.
        max_token: A hint of the longest sequence. No result depends on it.
    """
    run = torch.ops.bimetal.merge_prefill_decode_output if needs_dispatcher(encoder_res) else _run
    lengths = seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q
    run(encoder_res, decoder_res, *lengths, head_num, head_dim, max_token)
    return encoder_res


def _run(*arguments: Any) -> None:
    *tensors, head_num, head_dim, max_token = arguments
    check_integer("head_num", head_num, 1)
    check_integer("head_dim", head_dim, 1)
    check_integer("max_token", max_token, 0)
    places = [(each.shape, each.device, each.data_ptr() & 15) for each in tensors[:3] if isinstance(each, Tensor)]
    if (plan := find_plan(key := ("merge", head_num, head_dim, *places), tensors)) is None:
        plan = keep_plan(key, tensors, _make_plan(dict(zip(_TENSORS, tensors, strict=True)), head_num, head_dim))
    plan(tensors)


def _check(tensors: dict[str, Tensor], head_num: int, head_dim: int) -> None:
    encoder_res = check_tensor("encoder_res", tensors["encoder_res"], FLOAT_TYPES)
    beside = ("encoder_res", encoder_res)
    check_tensor("decoder_res", tensors["decoder_res"], [encoder_res.dtype], beside)
    if (width := head_num * head_dim) > MAX_EXTENT:
        raise ValueError(f"head_num * head_dim is {width}; it must be at most {MAX_EXTENT}")
    for name in _TENSORS[:2]:
        if tensors[name].shape[1:] not in ((width,), (head_num, head_dim)):
            raise shape_error(name, tensors[name], f"[tokens, {width}] or [tokens, {head_num}, {head_dim}]")
        if len(tensors[name]) != len(encoder_res):
            raise shape_error(name, tensors[name], f"{len(encoder_res)} tokens long, as encoder_res is")
    for name in LENGTHS:
        values = check_tensor(name, tensors[name], [torch.int32], beside)
        if values.dim() == 0 or values.shape[1:] not in ((), (1,)):
            raise shape_error(name, values, "[batch] or [batch, 1]")
        batch = len(tensors["seq_lens_encoder"])
        if len(values) < batch or (len(values) > batch and name != "cu_seq_q"):
            raise shape_error(name, values, f"{'at least ' * (name == 'cu_seq_q')}{batch} long, as seq_lens_encoder is")


def _make_plan(tensors: dict[str, Tensor], head_num: int, head_dim: int) -> Callable[..., object]:
    _check(tensors, head_num, head_dim)
    gpu = find_gpu(tensors["encoder_res"].device)
    if len(tensors["encoder_res"]) == 0 or len(tensors["seq_lens_encoder"]) == 0:
        return lambda _: None
    run = MergeLaunch(gpu, tensors, head_num, head_dim) if gpu else cpu_attention.merge_rows
    return guarding_writes(lambda given: run(*given), tensors, ["encoder_res"])


register_op(
    "merge_prefill_decode_output(Tensor(a!) encoder_res, Tensor decoder_res, Tensor seq_lens_encoder, "
    "Tensor seq_lens_decoder, Tensor seq_lens_this_time, Tensor cu_seq_q, SymInt head_num, SymInt head_dim, "
    "SymInt max_token) -> ()",
    _run,
    lambda *_: None,
)
