"""`bimetal check`: runs every op and tile config on a GPU, and compares each result with the CPU backend's."""

import argparse

import torch

from bimetal.backends.selector import require_gpu
from bimetal.cli.options import positive
from bimetal.tools.check import check_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="such as cuda:1 (default: the current GPU)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names contain this")
    parser.add_argument("--verbose", action="store_true", help="name each check before it runs, to find a crash")
    parser.add_argument("--jobs", type=positive, help="compiles at a time (default: one for each core)")


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; write cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no {text}: torch sees {torch.cuda.device_count()} GPUs")
    return device


def run(arguments: argparse.Namespace) -> int:
    return int(not check_gpu(require_gpu(arguments.device), arguments.only, arguments.verbose, arguments.jobs))
