"""merge_prefill_decode_output."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu.attention import merge_rows
from bimetal.backends.gpu import MAX_LAUNCH_THREADS, Geometry, Gpu
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.selector import find_gpu
from bimetal.formats import FLOAT_TYPES
from bimetal.ops.core.cases import Case, Inputs, check_cases
from bimetal.ops.core.checks import MAX_EXTENT, check_integer, check_tensor, merged_strides
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error
from bimetal.tiles.rounding import ceil_div

_LENGTHS = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "cu_seq_q")
_TENSORS = ("encoder_res", "decoder_res", *_LENGTHS)
_KERNELS = {size: Kernel("attention/merge_rows", "MergeArgs", (("UNIT_BYTES", size),)) for size in (16, 4, 2)}
_THREADS, _LOADS_IN_FLIGHT = 256, 4  # as in the kernel
_BLOCKS_PER_PROCESSOR = 24  # enough to even out, and few enough that reading the lengths in each costs little


@declare(kernels=lambda *_: _KERNELS.values(), writes=["encoder_res"], varying=["max_token"])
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
) -> Plan[Tensor]:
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
    values = encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q
    _check(tensors := dict(zip(_TENSORS, values, strict=True)), head_num, head_dim)
    gpu, is_empty = find_gpu(encoder_res.device), len(encoder_res) == 0 or len(seq_lens_encoder) == 0
    copy: Plan[None] = (
        (lambda *_: None) if is_empty else _launcher(gpu, tensors, head_num, head_dim) if gpu else merge_rows
    )

    def run(encoder_res: Tensor, *others: Any) -> Tensor:
        check_integer("max_token", others[-1], 0)
        copy(encoder_res, *others[:-1])
        return encoder_res

    return run


def _check(tensors: dict[str, Tensor], head_num: int, head_dim: int) -> None:
    check_integer("head_num", head_num, 1)
    check_integer("head_dim", head_dim, 1)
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
    for name in _LENGTHS:
        values = check_tensor(name, tensors[name], [torch.int32], beside)
        if values.dim() == 0 or values.shape[1:] not in ((), (1,)):
            raise shape_error(name, values, "[batch] or [batch, 1]")
        batch = len(tensors["seq_lens_encoder"])
        if len(values) < batch or (len(values) > batch and name != "cu_seq_q"):
            raise shape_error(name, values, f"{'at least ' * (name == 'cu_seq_q')}{batch} long, as seq_lens_encoder is")


def _in_units(tensor: Tensor, sizes: tuple[int, int, int], unit_bytes: int) -> tuple[int, int, int] | None:
    """The strides of `tensor` as [tokens, heads, units], or None if it cannot be moved in such units."""
    strides = merged_strides(tensor, sizes)
    if strides is None or unit_bytes < tensor.itemsize:
        return None
    row, head, element = strides
    elements = unit_bytes // tensor.itemsize
    if elements == 1:
        return row, head, element
    is_aligned = math.gcd(row, head, sizes[2]) % elements == 0 and tensor.data_ptr() % unit_bytes == 0
    return (row // elements, head // elements, 1) if element == 1 and is_aligned else None


def _launcher(gpu: Gpu, tensors: dict[str, Tensor], head_num: int, head_dim: int) -> Launcher:
    results = {name: tensors[name] for name in ("encoder_res", "decoder_res")}
    rows, sequences = len(results["encoder_res"]), len(tensors["seq_lens_encoder"])
    # Rows are split into heads only if their strides demand it, since a head may be no whole number of units.
    sizes = (rows, 1, head_num * head_dim)
    if any(merged_strides(result, sizes) is None for result in results.values()):
        sizes = (rows, head_num, head_dim)
    for unit_bytes in _KERNELS:
        strides = {name: found for name in results if (found := _in_units(results[name], sizes, unit_bytes))}
        if len(strides) == len(results):
            break

    kernel = _KERNELS[unit_bytes]
    args = kernel.new_args()
    for name in results:
        field = getattr(args, name)
        field.row_stride, field.head_stride, field.unit_stride = strides[name]
    for name in _LENGTHS:
        getattr(args, name).stride = tensors[name].stride(0)
    args.sequences, args.rows = sequences, rows
    args.head_units = sizes[2] * results["encoder_res"].itemsize // unit_bytes
    args.row_units = sizes[1] * args.head_units
    args.width_shift = (min(args.row_units, _THREADS) - 1).bit_length()
    args.strips = ceil_div(args.row_units, 1 << args.width_shift)
    args.turn_shift = (_LOADS_IN_FLIGHT * _THREADS - 1).bit_length() - args.width_shift
    # Only the device knows which rows are copied, so the grid is sized for all of them, up to a limit.
    groups = ceil_div(sequences, _THREADS)
    most_shares = ceil_div(_BLOCKS_PER_PROCESSOR * gpu.target.processors, groups * args.strips)
    args.shares = min(ceil_div(rows, groups << args.turn_shift), most_shares)
    if (blocks := groups * args.shares * args.strips) * _THREADS > MAX_LAUNCH_THREADS:
        raise ValueError(f"{sequences} sequences with rows of {head_num * head_dim} are too many for one launch")
    return Launcher(load_kernel(kernel, gpu), args, Geometry.line(blocks, _THREADS), tensors)


@check_cases
def _cases(_: object) -> Iterator[Case]:
    def run(inputs: Inputs) -> Iterator[Tensor]:
        lengths = [5, 0, 0, 3, 0], [0, 9, 0, 0, 2], [5, 1, 0, 3, 2], [0, 5, 6, 6, 9, 11]
        encoder, decoder, this_time, starts = (torch.tensor(each).int().to(inputs.device) for each in lengths)
        for head_dim in (64, 6, 5):  # which are copied in units of 16, 4 and 2 bytes
            into, source = inputs.normal(2, 11, 3 * head_dim, dtype=torch.bfloat16)
            yield merge_prefill_decode_output(into, source, encoder, decoder, this_time, starts, 3, head_dim, 5)

    yield Case("attention helpers", "merge_prefill_decode_output", lambda inputs: list(run(inputs)))
