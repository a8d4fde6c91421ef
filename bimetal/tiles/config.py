"""A tile config, and the kinds of GEMM that one can be built for."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from bimetal.backends.targets import Target
from bimetal.backends.yaml_files import FileError, check_keys, parse_yaml, whole_number
from bimetal.formats import Format

LOOPS = ("wgmma", "mma")
MODES = ("int8", "fp8", "fp8_fast", "fp8_block")
SCHEDULES = ("dense", "grouped")
QUANTIZING = "gated_gemm_quantize"  # what a yaml row calls fp8_block with that op's epilogue, which needs wider tiles

Gating = Literal["gated", "quantized"]  # see hip/gemm/epilogue
Grouping = Literal["dense", "grouped", "gathered"]  # see hip/gemm/args.h
Summation = Literal["plain", "zero_point", "promoted", "block"]

_RANGES = {"m": (16, 256), "n": (16, 256), "k": (64, 1024), "warps_m": (1, 8), "warps_n": (1, 8), "stages": (1, 32)}
_RANGES |= {"teams": (1, 2), "cluster_m": (1, 2), "cluster_n": (1, 2), "store_buffers": (0, 4)}
_RANGES |= {"split_k": (1, 32), "band": (1, 1024), "in_flight": (1, 8)}


class Shape(NamedTuple):
    m: int  # if grouped, of all the groups together
    n: int  # rows of the weight
    k: int
    batch: int = 1  # or groups


@dataclass(frozen=True)
class Variant:
    """What, besides its tile, a build of the GEMM is specialised for."""

    dtype: torch.dtype
    summation: Summation = "plain"
    shuffle_rows: int = 0  # R of a weight in shuffle_weight's (R, 16) layout
    gating: Gating | None = None
    grouping: Grouping = "dense"

    @classmethod
    def of_mode(cls, mode: str, fp8: torch.dtype = torch.float8_e4m3fn) -> "Variant":
        if mode == QUANTIZING:
            return cls(fp8, "block", gating="quantized")
        summations: dict[str, Summation] = {"fp8": "promoted", "fp8_fast": "plain", "fp8_block": "block"}
        return cls(torch.int8) if mode == "int8" else cls(fp8, summations[mode])

    @classmethod
    def of_operands(cls, a: Format, b: Format, fast_accum: bool) -> "Variant":
        if a.dtype == torch.int8:
            return cls(a.dtype, "zero_point" if a.has_zero_point else "plain", b.shuffle_rows)
        summation: Summation = "block" if b.granularity == "block" else "plain" if fast_accum else "promoted"
        return cls(a.dtype, summation, b.shuffle_rows)

    @property
    def mode(self) -> str:
        """The name that commands know it by."""
        if self.dtype == torch.int8:
            return "int8"
        return {"promoted": "fp8", "plain": "fp8_fast", "block": "fp8_block"}[self.summation]

    @property
    def listed_as(self) -> str:
        """The `dtype` of the yaml rows that serve it."""
        return QUANTIZING if self.gating == "quantized" else self.mode

    @property
    def schedule(self) -> str:
        """The `schedule` of the yaml rows that serve it."""
        return "dense" if self.grouping == "dense" else "grouped"

    def summation_on(self, target: Target) -> Summation:
        # AMD's matrix units already sum in full fp32.
        return "plain" if self.summation == "promoted" and target.vendor == "amd" else self.summation


@dataclass(frozen=True)
class TileConfig:
    """How a GEMM is cut up. docs/tiles.md explains the fields; `str()` gives the yaml that `parse` reads."""

    loop: str
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    teams: int = 1
    cluster_m: int = 1
    cluster_n: int = 1
    store_buffers: int = 0
    split_k: int = 1  # this and band are arguments of the kernel, so changing them compiles nothing
    band: int = 8
    in_flight: int = 1

    def __post_init__(self) -> None:
        if self.loop not in LOOPS:
            raise ValueError(f"loop is {self.loop!r}; it must be one of {', '.join(LOOPS)}")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise ValueError(f"{name} is {value!r}; it must be an integer from {least} to {most}")

    @classmethod
    def parse(cls, config: "TileConfig | Mapping[str, Any] | str") -> "TileConfig":
        if isinstance(config, TileConfig):
            return config
        try:
            fields = parse_yaml(config, "the tile's yaml") if isinstance(config, str) else config
        except FileError as error:
            raise ValueError(str(error)) from None  # so that a file that quotes this text adds its own place
        if not isinstance(fields, Mapping):
            raise ValueError(f"a tile config is a TileConfig, a mapping of its fields or yaml of one, not {config!r}")
        known = dataclasses.fields(cls)
        check_keys(fields, [f.name for f in known], [f.name for f in known if f.default is dataclasses.MISSING])
        return cls(**{name: whole_number(value) for name, value in fields.items()})

    def fields(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}

    def __str__(self) -> str:
        return "{" + ", ".join(f"{name}: {value}" for name, value in self.fields().items()) + "}"

    @property
    def multicast(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def compiled(self) -> "TileConfig":
        """This config without the fields that need no compile."""
        return dataclasses.replace(self, split_k=1, band=TileConfig.band)
