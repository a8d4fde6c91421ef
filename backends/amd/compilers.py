"""clang as a compiler for AMD GPUs, and the choice between it and hiprtc."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import BackendError, CompileError
from ..targets import Target
from .hiprtc import Hiprtc
from .libraries import find_hiprtc, rocm_roots

_CLANG_RELEASES = (22, 23, 21, 20)  # the tested one first


class Clang:
    """Any recent clang with lld. It needs no part of ROCm."""

    no_contraction = "-ffp-contract=off"

    def __init__(self, program: str) -> None:
        self._program = program
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        if "clang version" not in banner:
            raise BackendError(f"{program} is not clang")
        self.version = banner.splitlines()[0]

    def compile(self, source: str, headers: Mapping[str, str], target: Target, options: Sequence[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="bimetal-") as name:
            folder = Path(name)
            for path, text in {**headers, "source.hip": source}.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
            command = [self._program, "-x", "hip", f"--offload-arch={target.name}", "--offload-device-only"]
            command += ["--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-O3", "-std=c++17", "-I.", *options]
            run = subprocess.run([*command, "source.hip", "-o", "hsaco"], cwd=folder, capture_output=True, text=True)
            if run.returncode:
                raise CompileError(f"{self.version} could not compile for {target.name}:", run.stderr)
            return (folder / "hsaco").read_bytes()


def find_amd_compiler(target_name: str) -> Clang | Hiprtc:
    """The one that BIMETAL_AMD_COMPILER names, else hiprtc if it knows the target, else clang."""
    if choice := os.environ.get("BIMETAL_AMD_COMPILER"):
        try:
            return _chosen(choice, target_name)
        except BackendError as error:
            raise BackendError(f"BIMETAL_AMD_COMPILER is {choice!r}, but {error}") from error
    faults = []
    for choice in ("hiprtc", "clang"):
        try:
            return _chosen(choice, target_name)
        except BackendError as error:
            faults.append(str(error))
    raise BackendError(
        f"nothing can compile for {target_name}: {'; '.join(faults)}. Install a ROCm build of torch, or clang and lld "
        "(apt install clang-22 lld-22), or set BIMETAL_BUNDLE to prebuilt kernels"
    )


def llvm_programs(name: str) -> list[str]:
    """Where to look for one, in order."""
    in_rocm = [str(root / "llvm/bin" / name) for root in rocm_roots()]
    return [*(f"{name}-{major}" for major in _CLANG_RELEASES), *in_rocm, name]


def _chosen(choice: str, target_name: str) -> Clang | Hiprtc:
    path = Path(choice).expanduser()
    if choice == "hiprtc" or path.name.startswith("libhiprtc"):
        if (library := find_hiprtc() if choice == "hiprtc" else path.absolute()) is None:
            raise BackendError("hiprtc was not found")
        (hiprtc := Hiprtc(library)).require_support(target_name)
        return hiprtc
    clangs = llvm_programs("clang")
    if program := next(filter(None, map(shutil.which, clangs if choice == "clang" else [str(path)])), None):
        return Clang(str(Path(program).absolute()))
    needed = "it must be hiprtc, clang, a clang program or the path of a libhiprtc.so"
    raise BackendError("clang was not found" if choice == "clang" else needed)
