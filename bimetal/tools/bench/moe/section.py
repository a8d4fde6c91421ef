"""The section on a whole MoE layer, from bf16 tokens and the router's choices to the bf16 result."""

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence

from bimetal.ops.moe.layer import moe
from bimetal.tiles.groups import MoeSize
from bimetal.tiles.selection import select_tile
from bimetal.tools.bench.grid import OURS, best_of_each_peer, time_read
from bimetal.tools.bench.moe.peers import MOE_PEERS, Bind
from bimetal.tools.bench.settings import MOE_MODELS, Record, Settings
from bimetal.tools.output import progress
from bimetal.tools.timing.contest import Call, Contest, describe, rest_for
from bimetal.tools.timing.experts import ROUTINGS, Batch, Experts, random_batch, random_experts
from bimetal.tools.timing.operands import cold_copies
from bimetal.tools.timing.rig import Rig


def _bind_ours(mode: str, experts: Experts, batch: Batch) -> Call:
    return lambda i: moe(*batch.layer(experts, i)[:7], fast_accum=mode == "fp8_fast")


def _measure_model(rig: Rig, settings: Settings, modes: Sequence[str], size: MoeSize) -> Iterator[Record]:
    data_mode = modes[0].removesuffix("_fast")
    builds = {
        (mode, tokens): [select_tile(*gemm, rig.target).build for gemm in size.gemms(tokens, rig.variant(mode))]
        for mode, tokens in itertools.product(modes, settings.tokens)
    }
    rig.compile_ahead(build.kernel for own in builds.values() for build in own)
    experts = random_experts(rig, data_mode, size)
    ups_read_us, absent = time_read(rig, cold_copies(experts.up.q))
    binds: dict[str, Bind] = {f"{OURS}/{mode}": functools.partial(_bind_ours, mode, experts) for mode in modes}
    for peer in (each for each in settings.peers if each in MOE_PEERS):
        try:
            binds |= dict(MOE_PEERS[peer](data_mode, experts))
        except Exception as error:
            absent[peer] = describe(error)

    for routing, tokens in itertools.product(ROUTINGS, settings.tokens):
        batch = random_batch(rig, experts, tokens, routing)
        contest = Contest(rig, len(batch.ids), launches=1)
        for name, bind in binds.items():
            try:
                if call := bind(batch):
                    contest.enter(name, call, batch.check)
            except Exception as error:
                contest.fail(name, error)
        times = contest.run(rest=rest_for(tokens))
        chosen = statistics.fmean(len(ids.unique()) for ids in batch.ids) / size.experts
        failures = {mode: contest.failed.pop(f"{OURS}/{mode}", None) for mode in modes}
        yield from (
            {
                "mode": mode,
                "model": str(size),
                "routing": routing,
                "tokens": tokens,
                **{"m": tokens * size.top, "n": 3 * size.inner, "k": size.width},  # a GEMM of as much arithmetic
                "tile": " and ".join(str(build.tile) for build in builds[mode, tokens]),
                "us": times.get(f"{OURS}/{mode}"),
                "peer_us": best_of_each_peer(times, mode),
                "failure": failures[mode],
                "peer_failures": absent | contest.failed,
                "read_us": ups_read_us and 1.5 * ups_read_us * chosen,
                "errors": contest.errors,
            }
            for mode in modes
        )


def measure_moe(rig: Rig, settings: Settings) -> Iterator[Record]:
    layers = itertools.product(settings.modes_by_operands(), settings.moe_sizes or MOE_MODELS)
    for modes, size in progress([each for each in layers if each[1].can_have(rig.variant(each[0][0]))], "moe"):
        yield from _measure_model(rig, settings, modes, size)
