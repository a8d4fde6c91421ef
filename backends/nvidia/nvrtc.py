"""NVIDIA's run-time compiler, which torch's CUDA wheels bring."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import BackendError, CompileError
from ..targets import Target


class Nvrtc:
    no_contraction = "--fmad=false"

    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            self._api = nvrtc
            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError) as error:
            raise BackendError(
                "compiling for NVIDIA needs the cuda-bindings package, of the same major version as torch's CUDA, "
                f"and NVRTC (the nvidia-cuda-nvrtc package): {error}"
            ) from error
        self.version = f"NVRTC {major}.{minor}"

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise BackendError(f"{name} failed: {status.name}")
        return results[0] if results else None

    def _output(self, program: object, kind: str) -> bytes:
        buffer = bytearray(self._call(f"nvrtcGet{kind}Size", program))
        self._call(f"nvrtcGet{kind}", program, buffer)
        return bytes(buffer)

    def compile(self, source: str, headers: Mapping[str, str], target: Target, options: Sequence[str]) -> bytes:
        return self.compile_with_log(source, headers, target, options)[0]

    def compile_with_log(
        self, source: str, headers: Mapping[str, str], target: Target, options: Sequence[str], *, ptx: bool = False
    ) -> tuple[bytes, str]:
        """Gives a cubin, or for a GPU newer than this NVRTC, PTX for the driver to finish.

        With `ptx`, it gives the PTX that the cubin was assembled from.
        """
        capability = int(target.name.removeprefix("sm_").removesuffix("a"))
        known = self._call("nvrtcGetSupportedArchs")
        if capability in known:
            architecture, kind = target.name, "PTX" if ptx else "CUBIN"
        else:
            architecture, kind = f"compute_{max(older for older in known if older < capability)}", "PTX"
        # Without --device-as-default-execution-space, NVRTC takes a generic lambda for host code.
        own = [f"--gpu-architecture={architecture}", "--std=c++17", "--device-as-default-execution-space"]
        flags = [flag.encode() for flag in (*own, *options)]
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        program = self._call("nvrtcCreateProgram", source.encode(), b"source.hip", len(names), texts, names)
        try:
            (status,) = self._api.nvrtcCompileProgram(program, len(flags), flags)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(f"{self.version} could not compile for {target.name}:", log)
            return self._output(program, kind), log
        finally:
            self._call("nvrtcDestroyProgram", program)
