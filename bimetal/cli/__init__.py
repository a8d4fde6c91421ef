"""The command line. Each command is a module here with `add_arguments(parser)` and `run(arguments) -> exit status`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from bimetal import BackendError, __version__

COMMANDS = {
    "info": "show the devices, compilers and folders in use",
    "demo": "run a real model's layers on the best device here",
    "check": "test every op and tile config on this machine's GPU",
    "bench": "time the kernels beside other libraries'",
    "explain": "show which tile a shape gets, and why",
    "tune": "time the tiles on your shapes, and write the winners as yaml",
    "fit": "fit the cost model to tune's timings",
    "build": "compile the kernels ahead of time into a bundle",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="bimetal", description="int8 and FP8 kernels for NVIDIA and AMD GPUs.")
    parser.add_argument("--version", action="version", version=f"bimetal {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv and argv[0] == name:  # some commands are slow to import
            module = importlib.import_module(f"bimetal.cli.{name}")
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(module.run(arguments))
    except (BackendError, OSError, ValueError) as error:
        print(f"bimetal {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
