"""Releases of NVRTC besides the one that cuda-bindings finds. .ci/install-test-tools installs them."""

import ctypes
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".build"


class OtherNvrtc:
    """A compiler that gives the assembler's log in place of the code object, so that the disk cache keeps logs."""

    no_contraction = "--fmad=false"

    def __init__(self, release):
        libraries = sorted((TOOLS / f"nvrtc-{release}").glob("**/libnvrtc.so.*"))
        assert libraries, "run .ci/install-test-tools"
        self._builtins = ctypes.CDLL(str(next(libraries[0].parent.glob("libnvrtc-builtins.so.*"))))
        self._api, self.version = ctypes.CDLL(str(libraries[0])), f"NVRTC {release}, its log"
        self._flags = ["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"]
        self._flags += ["--no-cache"] * (release >= "12.9")

    def compile(self, source, headers, target, options):
        def strings(texts):
            return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))

        program, size, flags = ctypes.c_void_p(), ctypes.c_size_t(), [f"-arch={target.name}", *self._flags, *options]
        files = len(headers), strings(headers.values()), strings(headers)
        assert self._api.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source.hip", *files) == 0
        status = self._api.nvrtcCompileProgram(program, len(flags), strings(flags))
        assert self._api.nvrtcGetProgramLogSize(program, ctypes.byref(size)) == 0
        log = ctypes.create_string_buffer(size.value)
        assert self._api.nvrtcGetProgramLog(program, log) == 0
        assert self._api.nvrtcDestroyProgram(ctypes.byref(program)) == 0
        assert status == 0, log.value.decode()
        return log.value
