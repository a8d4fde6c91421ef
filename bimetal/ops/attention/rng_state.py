"""populate_rng_state, and the offset that each thread keeps for it."""

import enum
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.cpu.attention import write_rng_state
from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.selector import find_gpu
from bimetal.ops.core.cases import Case, Inputs, check_cases
from bimetal.ops.core.checks import MAX_EXTENT, check_integer, check_tensor
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import one_of, shape_error
from bimetal.tiles.rounding import ceil_div

_KERNEL = Kernel("attention/rng_state", "RngStateArgs")
_MAX_OFFSET = 2**63 - 1


class AttentionBackend(enum.IntEnum):
    """Transformer Engine's fused-attention kernels, which differ in how many random numbers a call draws."""

    F16_MAX512_SEQLEN = 0
    F16_ARBITRARY_SEQLEN = 1
    FP8 = 2


class _ThreadState(threading.local):
    offset = 0


_thread = _ThreadState()


def get_rng_offset() -> int:
    """The offset that this thread's next `populate_rng_state` will write."""
    return _thread.offset


def set_rng_offset(offset: int) -> None:
    """Sets this thread's offset, as when resuming from a checkpoint."""
    check_integer("offset", offset, 0, _MAX_OFFSET)
    _thread.offset = offset


def _number(backend: AttentionBackend | int) -> int:
    return int(backend) if isinstance(backend, AttentionBackend) else backend


@declare(
    kernels=lambda *_: [_KERNEL],
    writes=["rng_state", "offset"],
    varying=["q_max_seqlen", "kv_max_seqlen"],
    converts={"backend": _number},
)
def populate_rng_state(
    rng_state: Tensor,
    seed: Tensor,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    backend: AttentionBackend | int,
    *,
    offset: Tensor | None = None,
) -> Plan[Tensor]:
    """Writes `[seed[0], offset]` to `rng_state` without synchronising, advances the offset, and returns `rng_state`.

    Args:
        rng_state: int64 `[2]`.
        seed: int64, on the same device.
        backend: `F16_ARBITRARY_SEQLEN` advances by 16, the others by `ceil(q_max_seqlen * kv_max_seqlen / 128)`.
        offset: One int64 on the same device, to use and advance instead of this thread's offset. A graph capture needs
            it, since a replay does not run the host's code.
    """
    if not isinstance(backend, int) or isinstance(backend, bool) or backend not in tuple(AttentionBackend):
        known = one_of(f"{each.name} ({each.value})" for each in AttentionBackend)
        raise ValueError(f"backend is {backend!r}; it must be the AttentionBackend {known}")
    if check_tensor("rng_state", rng_state, [torch.int64]).shape != (2,):
        raise shape_error("rng_state", rng_state, "[2]")
    if check_tensor("seed", seed, [torch.int64], ("rng_state", rng_state)).numel() == 0:
        raise shape_error("seed", seed, "at least one element")
    if offset is not None and check_tensor("offset", offset, [torch.int64], ("rng_state", rng_state)).numel() != 1:
        raise shape_error("offset", offset, "one element")
    write: Plan[None] = write_rng_state
    if gpu := find_gpu(rng_state.device):
        args = _KERNEL.new_args()
        args.rng_state_stride = rng_state.stride(0)
        operands = {"rng_state": rng_state, "seed": seed, "device_offset": offset, "offset": 0, "increment": 0}
        write = Launcher(load_kernel(_KERNEL, gpu), args, Geometry.line(1, 1), operands)

    def run(rng_state: Tensor, seed: Tensor, q_max_seqlen: int, kv_max_seqlen: int, offset: Tensor | None) -> Tensor:
        check_integer("q_max_seqlen", q_max_seqlen, 0, MAX_EXTENT)
        check_integer("kv_max_seqlen", kv_max_seqlen, 0, MAX_EXTENT)
        is_fixed = backend == AttentionBackend.F16_ARBITRARY_SEQLEN
        increment = 16 if is_fixed else ceil_div(q_max_seqlen * kv_max_seqlen, 128)
        if (advanced := _thread.offset + increment * (offset is None)) > _MAX_OFFSET:
            raise OverflowError(
                f"this thread's offset, {_thread.offset}, cannot advance by {increment} within an int64"
            )
        if offset is None and gpu and gpu.is_capturing():
            raise RuntimeError(
                "populate_rng_state is being captured without offset, so every replay would repeat the same dropout "
                "mask; pass offset, an int64 tensor of one element, which is advanced on the device"
            )
        write(rng_state, seed, offset, _thread.offset, increment)
        _thread.offset = advanced  # last, so that a refused call uses none up
        return rng_state

    return run


@check_cases
def _cases(_: object) -> Iterator[Case]:
    def run(inputs: Inputs) -> list[Tensor]:
        state, seed, offset = (inputs.integers(size, dtype=torch.int64).abs() for size in (2, 1, 1))
        return [populate_rng_state(state, seed, 100, 300, AttentionBackend.FP8, offset=offset), offset]

    yield Case("attention helpers", "populate_rng_state", run)
