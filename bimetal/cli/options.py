"""Argument types that several commands share."""

import argparse
import re

from bimetal.tiles.groups import MoeSize


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {2**31 - 1}")
    return int(text)


def weight_shape(text: str) -> tuple[int, int]:
    if not (sizes := re.fullmatch(r"([0-9]+)[xX]([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a weight's shape; write NxK, as in 4096x14336")
    return positive(sizes[1]), positive(sizes[2])


def moe_size(text: str) -> MoeSize:
    if not (sizes := re.fullmatch("[xX]".join(["([0-9]+)"] * 4), text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a MoE layer's size; write ExTOPxHxI, as in 128x8x2048x768")
    if (size := MoeSize(*map(positive, sizes.groups()))).top > size.experts:
        raise argparse.ArgumentTypeError(f"{text!r} picks {size.top} of {size.experts} experts; write ExTOPxHxI")
    return size
