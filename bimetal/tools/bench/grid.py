"""The main section: our GEMM beside every peer's, for each mode, weight and token count."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bimetal.ops.gemm.dense import gemm
from bimetal.tiles.config import Shape
from bimetal.tiles.selection import select_tile
from bimetal.tools.bench.peers import PEERS, Bind
from bimetal.tools.bench.settings import LLAMA_8B, LLAMA_70B_SHARDS, Record, Settings
from bimetal.tools.output import progress
from bimetal.tools.timing import limit
from bimetal.tools.timing.contest import Call, Contest, describe, rest_for
from bimetal.tools.timing.operands import TOLERANCE, Operand, cold_copies, random_tokens, random_weight, relative_error
from bimetal.tools.timing.rig import Rig

OURS = "bimetal"
_MOST_SPACED_TOKENS = 512  # beyond this, what precedes a launch hardly matters
_PREFETCH_BYTES = (0, 8 << 20)


def bind_ours(
    mode: str, weight: Operand, copies: list[Tensor], a: Operand, bias: Any = None, activation: Any = None
) -> Call:
    fast = mode == "fp8_fast"
    return lambda i: gemm(a.q, copies[i], a.scale, weight.scale, bias, activation=activation, fast_accum=fast)


def time_read(rig: Rig, copies: list[Tensor]) -> tuple[float | None, dict[str, str]]:
    contest, found = Contest(rig, len(copies), launches=32), torch.zeros(1, dtype=torch.int32, device=rig.device)

    def read(prefetch_bytes: int, i: int) -> Tensor:
        return limit.read_once(copies[i], found, prefetch_bytes)

    for size in _PREFETCH_BYTES:
        contest.enter(f"read_only/{size}", functools.partial(read, size), lambda _: 0)
    return min(contest.run().values(), default=None), contest.failed


def _check(name: str, a: Operand, weight: Operand, expected: Tensor, out: Tensor) -> float:
    if name.endswith("unscaled"):
        out = out * a.scale * weight.scale.t()
    # Humming quantizes the weight again, its own way.
    return relative_error(out, expected, 3 * TOLERANCE if name == "humming" else TOLERANCE)


def _may_face(name: str, mode: str) -> bool:
    """Like against like: only `fast_accum=True` faces the peers that accumulate fast."""
    return not name.startswith(OURS) and (mode == "fp8_fast" or "fast" not in name)


def best_of_each_peer(times: dict[str, float], mode: str) -> dict[str, float]:
    slowest_first = sorted(times.items(), key=lambda item: -item[1])
    return {name.split("/")[0]: us for name, us in slowest_first if _may_face(name, mode)}


def _measure_weight(rig: Rig, settings: Settings, modes: Sequence[str], n: int, k: int) -> Iterator[Record]:
    data_mode = modes[0].removesuffix("_fast")
    weight = random_weight(rig, data_mode, n, k)
    copies = cold_copies(weight.q)
    read_us, absent = time_read(rig, copies)
    binds: dict[str, Bind] = {f"{OURS}/{mode}": functools.partial(bind_ours, mode, weight, copies) for mode in modes}
    for peer in (each for each in settings.peers if each in PEERS):
        try:
            found = PEERS[peer](data_mode, weight, copies)
            binds |= {name: bind for name, bind in found if any(_may_face(name, mode) for mode in modes)}
        except Exception as error:
            absent[peer] = describe(error)

    for m in settings.tokens:
        a = random_tokens(rig, data_mode, m, k)
        expected = a.real @ weight.real.t()
        chained, calls = Contest(rig, len(copies)), {}
        for name, bind in binds.items():
            try:
                calls[name] = bind(a)
            except Exception as error:
                chained.fail(name, error)
        contests = [chained, Contest(rig, len(copies), spaced=True)] if m <= _MOST_SPACED_TOKENS else [chained]
        for contest, (name, call) in itertools.product(contests, calls.items()):
            contest.enter(name, call, functools.partial(_check, name, a, weight, expected))
        times = [contest.run(rest=rest_for(m)) for contest in contests]
        failed = {name: why for contest in contests for name, why in contest.failed.items()}
        for mode in modes:
            ours = f"{OURS}/{mode}"
            first, *second = ({"us": each.get(ours), "peer_us": best_of_each_peer(each, mode)} for each in times)
            yield {
                "mode": mode,
                "m": m,
                "n": n,
                "k": k,
                "tile": str(select_tile(Shape(m, n, k), rig.variant(mode), rig.target).build.tile),
                **first,
                **({"spaced": second[0]} if second else {}),
                "failure": failed.get(ours),
                "peer_failures": absent | {name: why for name, why in failed.items() if _may_face(name, mode)},
                "read_us": read_us,
                "errors": {name: e for name, e in chained.errors.items() if name == ours or _may_face(name, mode)},
            }


def measure_grid(rig: Rig, settings: Settings) -> Iterator[Record]:
    weights = settings.weights or (*LLAMA_70B_SHARDS, *LLAMA_8B)
    rig.compile_for(settings.shapes(weights), map(rig.variant, settings.modes))
    for modes, (n, k) in progress(list(itertools.product(settings.modes_by_operands(), weights)), "gemm"):
        yield from _measure_weight(rig, settings, modes, n, k)
