"""Runs the ops' cases on a GPU and on the CPU backend, and compares them."""

import os
import platform
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

import bimetal
from bimetal.backends.errors import BackendError
from bimetal.backends.gpu import Gpu
from bimetal.backends.jit.compiler import find_compiler
from bimetal.backends.jit.kernels import load_kernel
from bimetal.backends.jit.parallel import compile_ahead
from bimetal.backends.kernel_args import dtype_name
from bimetal.ops.core.cases import Case, Inputs, all_cases
from bimetal.ops.core.op import all_kernels
from bimetal.tools.output import grouped

_FAULTS_SHOWN = 5  # in each group
_LINES_SHOWN = 8  # of each fault


def _setting(gpu: Gpu) -> Iterator[str]:
    yield f"bimetal {bimetal.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    yield platform.platform()
    yield f"{gpu.name} ({gpu.target.name}, {gpu.target.processors} processors), through {gpu.vendor_library}"
    try:
        yield f"compiler: {find_compiler(gpu.target.name).version}"
    except BackendError as error:
        yield f"compiler: {error}"
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("BIMETAL_"))


def _difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype} {list(actual.shape)}, and should be {expected.dtype} {list(expected.shape)}"
    actual, expected = torch.atleast_1d(actual.cpu()), torch.atleast_1d(expected)
    found, wanted = actual.double(), expected.double()
    if tolerance and expected.is_floating_point():
        is_wrong = ~((found - wanted).abs() <= tolerance * (wanted.abs() + wanted.abs().mean()))
    else:
        found_bytes, wanted_bytes = (values.contiguous().view(torch.uint8) for values in (actual, expected))
        is_wrong = (found_bytes != wanted_bytes).view(*actual.shape, -1).any(-1)
    if len(places := is_wrong.nonzero()) == 0:
        return None
    first = tuple(places[0].tolist())
    return (
        f"({dtype_name(actual.dtype)} {list(actual.shape)}) has {len(places)} wrong, from {list(first)} to "
        f"{places[-1].tolist()}; the first is {found[first].item():.9g} and should be {wanted[first].item():.9g}"
    )


def _on_cpu(case: Case) -> Sequence[Tensor]:
    return case.run(Inputs(torch.device("cpu")))


def _fault(case: Case, gpu: Gpu) -> str | None:
    expected = _on_cpu(case)
    try:
        actual = case.run(Inputs(gpu.device))
        gpu.synchronize()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        if difference := _difference(*pair, case.tolerance):
            return f"result {index} {difference}"
    return None


def _run_group(group: str, cases: Sequence[Case], gpu: Gpu, verbose: bool) -> int:
    """Prints its part of the report, and returns how many failed."""
    faults = []
    for case in tqdm(cases, group, leave=False, disable=verbose or None):
        if verbose:
            print(f"      {group}: {case.name}", flush=True)
        if fault := _fault(case, gpu):
            faults.append((case.name, fault))
    print(f"{'FAIL' if faults else 'ok':<5} {group}: {len(cases) - len(faults)} of {len(cases)}", flush=True)
    for name, fault in faults[:_FAULTS_SHOWN]:
        print(f"      {name}", *fault.splitlines()[:_LINES_SHOWN], sep="\n        ", flush=True)
    return len(faults)


def check_gpu(gpu: Gpu, only: str, verbose: bool, jobs: int | None) -> bool:
    """Prints a report on the cases whose names contain `only`, and says whether all passed."""
    started, cases = time.monotonic(), [case for case in all_cases(gpu.target) if only in f"{case.group}: {case.name}"]
    if not cases:
        raise ValueError(f"--only is {only!r}, which is in no check's name; --verbose shows the names")
    print(*_setting(gpu), "", sep="\n", flush=True)
    kernels = [kernel for case in cases for kernel in case.kernels] if only else all_kernels(gpu.target)
    compile_ahead(lambda kernel: load_kernel(kernel, gpu), kernels, jobs)
    failed = sum(_run_group(*group, gpu, verbose) for group in grouped(cases, lambda case: case.group).items())
    print(f"\n{len(cases) - failed} passed, {failed} failed in {time.monotonic() - started:.0f} s")
    if failed:
        print("Please put all of the above in a bug report.")
    return not failed
