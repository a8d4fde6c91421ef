"""populate_rng_state, its torch op, and the offset that each thread keeps for it."""

import enum
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from bimetal.backends.cpu import attention as cpu_attention
from bimetal.backends.selector import find_gpu
from bimetal.ops.attention.launch import RngStateLaunch
from bimetal.ops.core.checks import MAX_EXTENT, check_integer, check_tensor, one_of, shape_error
from bimetal.ops.core.in_place import guarding_writes
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op
from bimetal.tiles.rounding import ceil_div

_MAX_OFFSET = 2**63 - 1


class AttentionBackend(enum.IntEnum):
    """Transformer Engine's fused-attention kernels, which differ in how many random numbers a call draws."""

    F16_MAX512_SEQLEN = 0
    F16_ARBITRARY_SEQLEN = 1
    FP8 = 2


class _ThreadState(threading.local):
    offset = 0


_thread = _ThreadState()
_BACKENDS = tuple(AttentionBackend)


def get_rng_offset() -> int:
    """The offset that this thread's next `populate_rng_state` will write."""
    return _thread.offset


def set_rng_offset(offset: int) -> None:
    """Sets this thread's offset, as when resuming from a checkpoint."""
    check_integer("offset", offset, 0, _MAX_OFFSET)
    _thread.offset = offset


def populate_rng_state(
    rng_state: Tensor,
    seed: Tensor,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    backend: AttentionBackend | int,
    *,
    offset: Tensor | None = None,
) -> Tensor:
    """Writes `[seed[0], offset]` to `rng_state` without synchronising, advances the offset, and returns `rng_state`.

    Args:
        rng_state: int64 `[2]`.
        seed: int64, on the same device.
        backend: `F16_ARBITRARY_SEQLEN` advances by 16, the others by `ceil(q_max_seqlen * kv_max_seqlen / 128)`.
        offset: One int64 on the same device, to use and advance instead of this thread's offset. A graph capture needs
            it, since a replay does not run the host's code.
    """
    if needs_dispatcher(rng_state):
        torch.ops.bimetal.populate_rng_state(rng_state, seed, q_max_seqlen, kv_max_seqlen, int(backend), offset)
    else:
        _run(rng_state, seed, q_max_seqlen, kv_max_seqlen, backend, offset)
    return rng_state


def _increment(q_max_seqlen: int, kv_max_seqlen: int, backend: int) -> int:
    check_integer("q_max_seqlen", q_max_seqlen, 0, MAX_EXTENT)
    check_integer("kv_max_seqlen", kv_max_seqlen, 0, MAX_EXTENT)
    if not isinstance(backend, int) or isinstance(backend, bool) or backend not in _BACKENDS:
        known = one_of(f"{each.name} ({each.value})" for each in _BACKENDS)
        raise ValueError(f"backend is {backend!r}; it must be the AttentionBackend {known}")
    return 16 if backend == AttentionBackend.F16_ARBITRARY_SEQLEN else ceil_div(q_max_seqlen * kv_max_seqlen, 128)


def _run(
    rng_state: Tensor, seed: Tensor, q_max_seqlen: int, kv_max_seqlen: int, backend: int, offset: Tensor | None = None
) -> None:
    increment = _increment(q_max_seqlen, kv_max_seqlen, backend)
    key, tensors = ("rng_state", getattr(rng_state, "device", None)), (rng_state, seed, offset)
    plan = find_plan(key, tensors) or keep_plan(key, tensors, _make_plan(*tensors))
    advanced = _thread.offset + increment * (offset is None)
    if advanced > _MAX_OFFSET:
        raise OverflowError(f"this thread's offset, {_thread.offset}, cannot advance by {increment} within an int64")
    plan((*tensors, _thread.offset, increment))
    _thread.offset = advanced  # last, so that a refused call uses none up


def _make_plan(rng_state: Tensor, seed: Tensor, offset: Tensor | None) -> Callable[..., None]:
    if check_tensor("rng_state", rng_state, [torch.int64]).shape != (2,):
        raise shape_error("rng_state", rng_state, "[2]")
    if check_tensor("seed", seed, [torch.int64], ("rng_state", rng_state)).numel() == 0:
        raise shape_error("seed", seed, "at least one element")
    if offset is not None and check_tensor("offset", offset, [torch.int64], ("rng_state", rng_state)).numel() != 1:
        raise shape_error("offset", offset, "one element")
    gpu = find_gpu(rng_state.device)
    run = RngStateLaunch(gpu, rng_state) if gpu else cpu_attention.write_rng_state
    samples = {"rng_state": rng_state, "seed": seed, "offset": offset}
    return guarding_writes(lambda given: run(*given), samples, ["rng_state", "offset"])


register_op(
    "populate_rng_state(Tensor(a!) rng_state, Tensor seed, SymInt q_max_seqlen, SymInt kv_max_seqlen, int backend, "
    "Tensor(b!)? offset=None) -> ()",
    _run,
    lambda *_: None,
)
