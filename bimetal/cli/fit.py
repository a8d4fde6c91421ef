"""`bimetal fit`: fits the cost model to timings, and writes its constants as an overlay table. It needs no GPU."""

import argparse
from pathlib import Path

from bimetal.tools.tune.fit import fit_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dumps", nargs="+", type=Path, metavar="DUMP", help="from tune --dump; may be packed as .xz")
    parser.add_argument("--output", type=Path, default=Path("costs.yaml"), metavar="FILE", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    print(fit_table(arguments.dumps, arguments.output))
    print(f"To use the constants: export BIMETAL_CONFIGS={arguments.output.absolute()}")
    return 0
