"""Many calls from many threads, and forks. `--calls` says how many."""

import dataclasses
import functools
import gc
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import bimetal
from bimetal.backends.jit.kernels import load_kernel
from bimetal.ops.core import plans
from bimetal.tiles.config import Variant
from bimetal.tiles.loops import tensor_maps
from bimetal.tiles.selection import candidate_builds, default_loop
from tests.support import assert_gemm, random_problem

THREADS, ROUNDS, CALLS_PER_SHAPE = 8, 4, 5
# The long ones split K, and the wide ones reach the large tiles.
WEIGHTS = [(32, 2048), (72, 256), (136, 1040), (1024, 128), (40, 4096), (200, 528), (4104, 64)]


class Memory(NamedTuple):
    resident_bytes: int
    python_blocks: int
    device_bytes: int

    @classmethod
    def in_use(cls, device):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        return cls(pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks(), on_device)


class Worker:
    """Multiplies ever-changing windows of rows and columns, whose results are windows of the whole problem's."""

    def __init__(self, seed, problems, device):
        self._rng, self._problems = random.Random(seed), problems
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, calls):
        if self._stream is None:
            return self._run(calls)
        with torch.cuda.stream(self._stream):
            return self._run(calls)

    def _run(self, calls):
        rng, wrong = self._rng, 0
        for _ in range(calls // CALLS_PER_SHAPE):
            a, b, a_scale, b_scale, whole = rng.choice(self._problems)
            m, n = rng.randint(1, len(a)), len(b) - rng.choice([0, 1, 8, 9])
            weight, weight_scale = b[:n], b_scale[:n]
            windows = [slice(first, first + m) for first in rng.choices(range(len(a) - m + 1), k=CALLS_PER_SHAPE)]
            results = [bimetal.gemm(a[rows], weight, a_scale[rows], weight_scale) for rows in windows]
            # The count stays on the device, so that the stream is never drained.
            wrong += (torch.cat(results) != torch.cat([whole[rows, :n] for rows in windows])).sum()
        return int(wrong)


@pytest.mark.needs("native")  # the emulator remembers every view that it is given
def test_threads_with_changing_shapes_stay_right_and_memory_stays_flat(backend, request, monkeypatch):
    calls, device = request.config.getoption("calls"), backend.device
    # A short run would not fill the caches, and they must be full before memory can be flat.
    plans.plans.clear()
    monkeypatch.setattr(plans, "_MAX_KEYS", min(plans._MAX_KEYS, calls // 24))
    for name in ("_encoder", "_encoded"):
        cached = getattr(tensor_maps, name)
        smaller = functools.lru_cache(min(cached.cache_info().maxsize, calls // 24))
        monkeypatch.setattr(tensor_maps, name, smaller(cached.__wrapped__))
    pool = ThreadPoolExecutor(THREADS)
    request.addfinalizer(pool.shutdown)
    if gpu := backend.gpu:  # a late compile would look like a leak
        builds = candidate_builds(Variant(torch.int8), gpu.target, default_loop(gpu.target))
        kernels = {
            dataclasses.replace(build, epilogue=name).kernel for build in builds for name in ("plain", "general")
        }
        list(pool.map(lambda kernel: load_kernel(kernel, gpu), kernels))
    problems = []
    for n, k in WEIGHTS:
        problem = random_problem(1000 if device.type == "cuda" else 24, n, k, torch.int8, device)
        assert_gemm(whole := bimetal.gemm(*problem), *problem)
        problems.append((*problem, whole))

    workers, history = [Worker(seed, problems, device) for seed in range(THREADS)], []
    for _ in range(ROUNDS):
        assert list(pool.map(lambda worker: worker.run(calls // (ROUNDS * THREADS)), workers)) == [0] * THREADS
        history.append(Memory.in_use(device))
        print(history[-1], f"with {len(plans.plans)} keys", flush=True)
    assert len(plans.plans) == plans._MAX_KEYS
    middle, last = history[ROUNDS // 2 - 1], history[-1]
    # Full caches still differ in what they hold. One object lost per call, or ten per plan, is more than this.
    assert last.python_blocks - middle.python_blocks < 1000 + calls // 4
    assert last.resident_bytes - middle.resident_bytes < 64 << 20
    assert last.device_bytes - middle.device_bytes <= THREADS << 16  # a stream's split-K counters may come late


FORKS = """
import os, signal, sys, torch, bimetal
a = torch.ones(4, 64, dtype=torch.int8).to(sys.argv[1])
call = lambda: bimetal.gemm(a, a, 1.0, 1.0)[0, 0].item()
assert call() == 64
if os.fork() == 0:
    signal.alarm(60)
    try:
        print("child:", call(), flush=True)
    except bimetal.BackendError as error:
        print("child:", error, flush=True)
    finally:
        os._exit(0)
os.wait()
print("parent:", call())
"""


@pytest.mark.needs("native")
def test_a_forked_child_works_on_the_cpu_and_is_refused_the_gpu(backend):
    command = [sys.executable, "-c", FORKS, str(backend.device)]
    run = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    refusal = "a forked process cannot use its parent's GPU: start workers with the 'spawn' method"
    assert run.stdout.splitlines() == [f"child: {refusal if backend.gpu else 64.0}", "parent: 64.0"], run.stderr
