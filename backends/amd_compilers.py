"""The compilers for AMD GPUs."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from bimetal.backends.errors import BackendError, CompileError
from bimetal.backends.targets import Target


class Clang:
    """Any recent clang with lld. It needs no part of ROCm."""

    no_contraction = "-ffp-contract=off"

    def __init__(self, program: str) -> None:
        self._program = program
        banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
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


def find_amd_compiler(target_name: str) -> Clang:
    if program := shutil.which("clang-22"):
        return Clang(program)
    raise BackendError(f"compiling for {target_name} needs clang-22")
