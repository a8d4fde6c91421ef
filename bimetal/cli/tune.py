"""`bimetal tune`: times the candidate tiles on given shapes, and writes the winners as an overlay table."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from bimetal.cli.options import moe_size, positive, weight_shape
from bimetal.tiles.config import MODES, Shape
from bimetal.tools.bench.settings import TOKENS
from bimetal.tools.output import number, say
from bimetal.tools.timing.rig import Rig
from bimetal.tools.tune.model_shapes import model_experts, model_weights
from bimetal.tools.tune.table import TunedTable
from bimetal.tools.tune.trials import Task, Trial, dump, run_moe_trials, run_trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", nargs="+", type=weight_shape, default=[], metavar="NxK", help="the weights to tune for")
    add("--moe", nargs="+", type=moe_size, default=[], metavar="ExTOPxHxI", help="the MoE layers to tune for")
    add("--model", type=Path, metavar="CONFIG", help="also those of this Hugging Face config.json, or its folder")
    add("--tp", type=positive, help="the model's tensor-parallel size (default: 1)")
    add("--tokens", nargs="+", type=positive, default=TOKENS, metavar="M", help="default: %(default)s")
    add("--modes", nargs="+", choices=MODES, help="default: all that the GPU has")
    add("--bands", nargs="+", type=positive, default=[], metavar="ROWS", help="also try these values of a tile's band")
    add("--spaced", action="store_true", help="time each launch after a torch kernel, not after another GEMM")
    add("--output", type=Path, default=Path("tuned.yaml"), metavar="FILE", help="added to (default: %(default)s)")
    add("--min-gain", type=float, metavar="PERCENT", help="write only rows that gain more than this")
    add("--dump", type=Path, metavar="FILE", help="append every timing to this file, as JSON lines")


def _weights(arguments: argparse.Namespace) -> list[tuple[int, int]]:
    if arguments.tp and not arguments.model:
        raise ValueError(f"--tp is {arguments.tp}, but it shards only the weights of --model, which is not given")
    weights = arguments.weights + (model_weights(arguments.model, arguments.tp or 1) if arguments.model else [])
    if not weights and not arguments.moe:
        raise ValueError("there is nothing to tune: give --weights NxK, --moe ExTOPxHxI or --model config.json")
    return list(dict.fromkeys(weights))


def _label(trial: Trial) -> str:
    mode, (m, n, k, batch), schedule = trial.task
    return f"{mode} {f'{batch}x' * (schedule == 'grouped')}{n}x{k} M={m}"


def _describe(trial: Trial) -> str:
    best = f"best {number(trial.best.us):>8} us {trial.best.tile}" if trial.best else "no candidate works"
    line = f"{_label(trial):<28} untuned {number(trial.untuned.us):>8} us ({number(trial.gain, '+5.1f')}%), {best}"
    if failed := [timing for timing in trial.timings if timing.failure]:
        line += f"\n  FAILED: {len(failed)} of {len(trial.timings)} tiles, first {failed[0].tile}: {failed[0].failure}"
    return line


def _summarize(trials: list[Trial]) -> Iterator[str]:
    for mode in dict.fromkeys(trial.task.mode for trial in trials):
        if gains := [(t.gain, _label(t)) for t in trials if t.task.mode == mode and t.gain is not None]:
            mean = 100 * (statistics.geometric_mean(1 + gain / 100 for gain, _ in gains) - 1)
            worst, where = max(gains)
            yield f"The untuned {mode} choice takes {mean:.1f}% longer than the best, and {worst:.1f}% at {where}."


def run(arguments: argparse.Namespace) -> int:
    weights, tokens, least = _weights(arguments), sorted(set(arguments.tokens)), arguments.min_gain
    if least is not None and not least >= 0:
        raise ValueError(f"--min-gain is {least}; it must be a percentage of 0 or more")
    sizes = dict.fromkeys(
        arguments.moe + (model_experts(arguments.model, arguments.tp or 1) if arguments.model else [])
    )
    rig = Rig.open()
    modes, table = rig.usable_modes(arguments.modes), TunedTable(arguments.output, rig.target)
    plan = {
        (mode, n, k): todo
        for mode in modes
        for n, k in weights
        if (todo := [m for m in tokens if not table.has(Task(mode, Shape(m, n, k)))])
    }
    left, total = sum(map(len, plan.values())), len(modes) * len(weights) * len(tokens)
    layers = [(mode, size) for mode in modes for size in sizes if size.can_have(rig.variant(mode))]
    tasks = [Task.of(*gemm) for mode, size in layers for m in tokens for gemm in size.gemms(m, rig.variant(mode))]
    left, total = left + sum(not table.has(task) for task in tasks), total + len(tasks)
    say(f"{rig.name}: {left} shapes to tune, and {total - left} already in {arguments.output}")

    runs = [(1, run_trials(rig, plan, arguments.bands, arguments.spaced))]
    runs += [(size.top, run_moe_trials(rig, mode, size, tokens, arguments.bands, table.has)) for mode, size in layers]
    trials = []
    for top, trial in ((top, trial) for top, each in runs for trial in each):
        if arguments.dump:
            dump(arguments.dump, rig.target, trial, arguments.spaced)
        table.add(trial, [top * m for m in tokens], with_row=least is None or trial.gain is None or trial.gain > least)
        say(_describe(trial))
        trials.append(trial)
    say("\n".join([*_summarize(trials), f"To use the rows: export BIMETAL_CONFIGS={arguments.output.absolute()}"]))
    return int(any(timing.failure for trial in trials for timing in trial.timings))
