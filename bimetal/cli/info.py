"""`bimetal info`: what is installed and in use. A missing piece is a line of the answer, never a failure."""

import argparse
import os
import platform
from collections.abc import Callable, Iterator

import torch

import bimetal
from bimetal.backends.jit.cache import cache_folder
from bimetal.backends.jit.compiler import find_compiler
from bimetal.backends.selector import best_device, find_gpu, require_gpu
from bimetal.backends.targets import AMD_NAMES
from bimetal.integrations.vllm import decide
from bimetal.tiles.tables import SHIPPED, tables_for
from bimetal.tools.bench.results import installed_version

_EXTRAS = {"cuda-bindings": "nvidia", "hip-python": "amd", "transformers": "models", "safetensors": "models"}
_EXTRAS |= {"matplotlib": "bench"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _attempt(question: Callable[..., str], *arguments: object) -> str:
    try:
        return question(*arguments)
    except Exception as error:
        return f"unavailable: {' '.join(str(error).split())}"


def _torch_build() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"


def _describe_gpu(index: int) -> str:
    gpu = require_gpu(torch.device("cuda", index))
    target, operands = gpu.target, "int8 and FP8" if gpu.target.fp8_types else "int8 only"
    chip = f"{target.name}, {target.processors} processors, {target.shared_bytes >> 10} KiB shared, {operands}"
    return f"{gpu.name} ({chip}); backend {target.vendor}, through {gpu.vendor_library}"


def _devices() -> Iterator[tuple[str, str]]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        yield f"cuda:{index}", _attempt(_describe_gpu, index)
    if not count:
        has_gpu_build = torch.version.cuda or torch.version.hip
        advice = "check the driver" if has_gpu_build else "using one needs torch built for CUDA or ROCm"
        yield "GPU", f"none; {advice}"
    yield "cpu", "backend cpu: the same numerics in plain torch"


def _cache() -> str:
    folder = cache_folder()
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return f"{folder} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB); BIMETAL_CACHE_DIR moves it"


def _overlays() -> str:
    if not os.environ.get("BIMETAL_CONFIGS"):
        return "none; BIMETAL_CONFIGS names files or folders of them"
    targets = [*AMD_NAMES, "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]
    tables = {table.path: table for name in targets for table in tables_for(name) if table.path.parent != SHIPPED}
    found = (
        f"{path} ({', '.join(table.architectures)}: {len(table.rows)} rows, {len(table.candidates)} candidates)"
        for path, table in tables.items()
    )
    return "; ".join(found) or f"none found in {os.environ['BIMETAL_CONFIGS']}"


def _vllm() -> str:
    if (version := installed_version("vllm")) is None:
        return "not installed"
    verdict = decide(version, gpu.target.name if (gpu := find_gpu(best_device())) else "cpu")
    return f"{version}; the plugin is {'on' if verdict.is_on else 'off'}: {verdict.reason}"


def _lines() -> Iterator[tuple[str, str]]:
    yield "bimetal", bimetal.__version__
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, built for {_torch_build()}"
    for package, extra in _EXTRAS.items():
        yield package, installed_version(package) or f"not installed: pip install 'bimetal[{extra}]'"
    yield "vllm", _attempt(_vllm)
    yield from _devices()
    for vendor, target in (("NVIDIA", "sm_90a"), ("AMD", "gfx942")):
        yield f"{vendor} compiler", _attempt(lambda name: find_compiler(name).version, target)
    yield "targets", f"sm_80 and later, {', '.join(AMD_NAMES)}"
    yield "cache", _attempt(_cache)
    yield "tile tables", str(SHIPPED)
    yield "overlay tables", _attempt(_overlays)
    yield from sorted((name, value) for name, value in os.environ.items() if name.startswith("BIMETAL_"))


def run(arguments: argparse.Namespace) -> int:
    for label, text in _lines():
        print(f"{label:<17} {text}")
    return 0
