"""`bimetal bench`: measures on this machine's GPU, or reports on saved results."""

import argparse
from pathlib import Path

from bimetal.cli.options import moe_size, positive, weight_shape
from bimetal.tiles.config import MODES
from bimetal.tools.bench.moe.peers import MOE_PEERS
from bimetal.tools.bench.peers import PEERS
from bimetal.tools.bench.plot import check_can_plot, save_plot
from bimetal.tools.bench.report import heading, section_report
from bimetal.tools.bench.results import Results
from bimetal.tools.bench.sections import SECTIONS, run_section
from bimetal.tools.bench.settings import TOKENS, Settings
from bimetal.tools.output import say
from bimetal.tools.timing.rig import Rig

HOPPER_PEAK_TOPS = 1700


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sections", nargs="+", choices=[*SECTIONS, "all"], help="default: gemm, or all that --from's file has")
    add("section", nargs="?", choices=[*SECTIONS, "all"], help="short for --sections with this one")
    add("--modes", nargs="+", choices=MODES, help="default: all that the GPU has")
    add("--tokens", nargs="+", type=positive, default=TOKENS, metavar="M", help="default: %(default)s")
    add("--weights", nargs="+", type=weight_shape, metavar="NxK", help="default: layers of Llama 8B and 70B")
    add("--moe", nargs="+", type=moe_size, metavar="ExTOPxHxI", help="default: Qwen3's, DeepSeek-V3's and Mixtral's")
    add(
        "--peers",
        nargs="*",
        choices=(peers := [*PEERS | MOE_PEERS]),
        default=peers,
        help="default: all; give none to run alone",
    )
    add("--peak-tops", type=positive, help=f"the limit's 8-bit rate (default on Hopper: {HOPPER_PEAK_TOPS})")
    add("--json", type=Path, default=Path("bench.json"), metavar="FILE", help="where results go (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw speed by M, as .png, .svg or .pdf")
    add("--from", dest="saved", type=Path, metavar="FILE", help="report on saved results, without a GPU")


def _measure(arguments: argparse.Namespace) -> Results:
    rig = Rig.open()
    settings = Settings(
        rig.usable_modes(arguments.modes), arguments.peers, arguments.tokens, arguments.weights, arguments.moe
    )
    results = Results.start(rig, arguments.peak_tops or (HOPPER_PEAK_TOPS if rig.target.is_hopper else None))
    results.save(arguments.json)  # a bad path should fail before any time is spent
    say(heading(results))
    asked = arguments.sections or ["gemm"]
    for name in SECTIONS if "all" in asked else dict.fromkeys(asked):
        run_section(name, rig, settings, results, arguments.json)
        say(section_report(results, name))
    say(f"The results are in {arguments.json}.")
    return results


def _report_saved(arguments: argparse.Namespace) -> Results:
    results = Results.load(arguments.saved)
    results.peak_tops = arguments.peak_tops or results.peak_tops
    names = results.sections if "all" in (arguments.sections or ["all"]) else arguments.sections
    try:
        if missing := [name for name in names if name not in results.sections]:
            raise ValueError(f"--sections has {missing[0]}, but {arguments.saved} has {', '.join(results.sections)}")
        say("\n".join([heading(results), *(section_report(results, name) for name in names)]))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{arguments.saved} is not as bimetal bench wrote it: {error!r}") from None
    return results


def run(arguments: argparse.Namespace) -> int:
    if arguments.section:
        arguments.sections = [arguments.section, *(arguments.sections or ())]
    if arguments.plot:
        check_can_plot(arguments.plot)
    results = _report_saved(arguments) if arguments.saved else _measure(arguments)
    if arguments.plot:
        save_plot(results, arguments.plot)
    return int(results.has_failures and not arguments.saved)
