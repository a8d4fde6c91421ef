"""The section on the host's time: an eager call, and the first call of a process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

import bimetal
from bimetal.tools.bench.comparisons import comparison
from bimetal.tools.bench.settings import Record, Settings
from bimetal.tools.timing.contest import describe
from bimetal.tools.timing.operands import random_tokens, random_weight
from bimetal.tools.timing.rig import Rig

_TOKENS = 32
_ROUNDS = 21
_CALLS = 100  # well under the length of the launch queue, so that no call waits for the device

_FIRST_CALL = """
import json, sys, time, torch
size = int(sys.argv[2])
a = torch.ones(size, size, dtype=torch.int8, device=sys.argv[1])
a[0, 0].item()
start = time.perf_counter()
import bimetal
imported = time.perf_counter()
assert bimetal.gemm(a, a, 1.0, 1.0, out_dtype=torch.float32)[0, 0].item() == size, "wrong result"
print(json.dumps([imported - start, time.perf_counter() - imported]))
"""


def _time_eager(rig: Rig, calls: dict[str, Callable[[], object]]) -> tuple[dict[str, float], dict[str, str]]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    failed = {}
    for name, call in calls.items():
        try:
            call()
        except Exception as error:
            failed[name] = describe(error)
            del samples[name]
    for name in list(samples) * _ROUNDS:
        call = calls[name]
        rig.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        samples[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}, failed


def _eager_records(rig: Rig, size: int) -> Iterator[Record]:
    mode = "fp8" if rig.target.fp8_types else "int8"
    tokens, weight = random_tokens(rig, mode, _TOKENS, size), random_weight(rig, mode, size, size)
    a, a_scale, x = tokens.q, tokens.scale, tokens.real.bfloat16()
    b, b_scale, wide = weight.q, weight.scale, weight.real.bfloat16()
    columns, column_scale, out = b.t(), b_scale.t(), torch.empty_like(x)
    peer = "torch._scaled_mm" if mode == "fp8" else "torch._int_mm"
    calls: dict[str, Callable[[], object]] = {
        "gemm": lambda: bimetal.gemm(a, b, a_scale, b_scale),
        "gemm with out": lambda: bimetal.gemm(a, b, a_scale, b_scale, out=out),
        "linear": lambda: bimetal.linear(x, b, b_scale),
        "torch._scaled_mm": lambda: torch._scaled_mm(a, columns, a_scale, column_scale, out_dtype=torch.bfloat16),
        "torch._int_mm": lambda: torch._int_mm(a, columns),
        "bf16 F.linear": lambda: functional.linear(x, wide),
    }
    baselines = {"gemm": peer, "gemm with out": peer, "linear": "bf16 F.linear"}
    times, failed = _time_eager(rig, {name: calls[name] for name in (*baselines, *baselines.values())})
    for name, baseline in baselines.items():
        yield comparison(failed, times, name, f"{name}, beside {baseline}", beside=baseline)


def _first_call_records(rig: Rig, size: int) -> Iterator[Record]:
    """The import of torch and the start of the device are left out. NVRTC has a cache of its own, which is off."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BIMETAL_BUNDLE")}
    with tempfile.TemporaryDirectory(prefix="bimetal-") as folder:
        environment |= {"BIMETAL_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", _FIRST_CALL, str(rig.device), str(size)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if child.returncode:
        raise RuntimeError(f"the fresh process failed: {child.stderr.strip()[-250:]}")
    cases = ("import bimetal", f"first gemm of {size}x{size}x{size}, with an empty cache")
    for case, seconds in zip(cases, json.loads(child.stdout.splitlines()[-1]), strict=True):
        yield {"case": case, "us": round(seconds * 1e6)}


def measure_host(rig: Rig, settings: Settings) -> Iterator[Record]:
    yield from _eager_records(rig, settings.square)
    yield from _first_call_records(rig, settings.square)
