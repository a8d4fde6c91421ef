"""The benchmark's sections, and running one."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from bimetal.tools.bench.comparisons import measure_epilogue, measure_linear, measure_shuffled
from bimetal.tools.bench.fused import measure_fused, measure_gated
from bimetal.tools.bench.grid import measure_grid
from bimetal.tools.bench.host import measure_host
from bimetal.tools.bench.moe.section import measure_moe
from bimetal.tools.bench.results import Results
from bimetal.tools.bench.settings import Record, Settings
from bimetal.tools.bench.streaming import measure_bandwidth, measure_quantize
from bimetal.tools.timing.contest import describe
from bimetal.tools.timing.rig import Rig


class Section(NamedTuple):
    measure: Callable[[Rig, Settings], Iterator[Record]]
    title: str
    baseline: str
    figure: Literal["speed", "time"]  # the report gives ours over the baseline's


SECTIONS = {
    "gemm": Section(measure_grid, "gemm beside other libraries", "best peer", "speed"),
    "host": Section(measure_host, "Host time", "torch", "time"),
    "epilogue": Section(measure_epilogue, "Bias and activations", "plain gemm", "time"),
    "bandwidth": Section(measure_bandwidth, "Share of a device copy's bandwidth", "copy of as many bytes", "speed"),
    "linear": Section(measure_linear, "linear from bf16, quantization included", "bf16 F.linear", "speed"),
    "shuffled": Section(measure_shuffled, "gemm_a8w8_asm on a shuffled weight", "gemm", "time"),
    "quantize": Section(measure_quantize, "The per-token quantizer", "torch.compile", "speed"),
    "fused": Section(measure_fused, "Norm or gate, with the quantizer", "peer", "speed"),
    "gated": Section(measure_gated, "The gated GEMM", "baseline", "time"),
    "moe": Section(measure_moe, "A whole MoE layer beside other libraries'", "best peer", "speed"),
}


def run_section(name: str, rig: Rig, settings: Settings, results: Results, path: Path) -> None:
    """Saves each record as it comes. A failure ends this section only."""
    records = results.sections[name] = []
    try:
        for record in SECTIONS[name].measure(rig, settings):
            records.append(record)
            results.save(path)
    except Exception as error:
        results.failures[name] = describe(error)
    results.save(path)
