"""ROCm's run-time compiler, which torch's ROCm wheels bring."""

import ctypes
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ..errors import BackendError, CompileError
from ..jit import cache
from ..targets import Target

_OLDEST = (6, 3)
_OLDEST_FOR = {"gfx950": (7, 0)}

_VERSION_PROBE = """
#define TEXT(x) #x
#define VALUE(x) TEXT(x)
static_assert(false, "version=" VALUE(HIP_VERSION_MAJOR) "." VALUE(HIP_VERSION_MINOR) "." VALUE(HIP_VERSION_PATCH));
"""


class Hiprtc:
    """Called through ctypes: hip-python allows no choice of library, and building a bundle should not need it."""

    no_contraction = "-ffp-contract=off"

    def __init__(self, library: Path) -> None:
        try:
            self._api = ctypes.CDLL(str(library))
            self._api.hiprtcGetErrorString.restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            raise BackendError(f"{library} cannot be loaded as hiprtc: {error}") from error
        release = self._find_release(library)
        self._release = tuple(int(part) for part in release.split("."))
        self.version = f"hiprtc {release}"

    def _find_release(self, library: Path) -> str:
        """hiprtcVersion() does not follow ROCm's releases, so this has the compiler say it in an error message."""
        status = library.stat()
        key = cache.cache_key(_VERSION_PROBE, str(library), status.st_size, status.st_mtime_ns)
        if (known := cache.read(key)) is not None:
            return known.decode()
        _, log = self._run(_VERSION_PROBE, {}, ["--offload-arch=gfx90a"])
        if (found := re.search(r"version=(\d+\.\d+\.\d+)", log)) is None:
            raise CompileError(f"{library} could not compile a one-line program:", log)
        cache.write(key, found[1].encode())
        return found[1]

    def require_support(self, target_name: str) -> None:
        """Given a chip that it does not know, hiprtc crashes the process."""
        if self._release < (oldest := _OLDEST_FOR.get(target_name, _OLDEST)):
            raise BackendError(f"{self.version} is too old for {target_name}, which needs {oldest[0]}.{oldest[1]}")

    def compile(self, source: str, headers: Mapping[str, str], target: Target, options: Sequence[str]) -> bytes:
        self.require_support(target.name)
        image, log = self._run(source, headers, [f"--offload-arch={target.name}", "-O3", "-std=c++17", *options])
        if image is None:
            raise CompileError(f"{self.version} could not compile for {target.name}:", log)
        return image

    def _run(self, source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes | None, str]:
        program = ctypes.c_void_p()
        files = len(headers), _c_strings(headers.values()), _c_strings(headers)
        self._call("hiprtcCreateProgram", ctypes.byref(program), source.encode(), b"source.hip", *files)
        try:
            status = self._api.hiprtcCompileProgram(program, len(options), _c_strings(options))
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            return (None, log or self._describe(status)) if status else (self._output(program, "Code"), log)
        finally:
            self._call("hiprtcDestroyProgram", ctypes.byref(program))

    def _describe(self, status: int) -> str:
        return str(self._api.hiprtcGetErrorString(status).decode())

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._api, name)(*arguments):
            raise BackendError(f"{name} failed: {self._describe(status)}")

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"hiprtcGet{kind}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self._call(f"hiprtcGet{kind}", program, buffer)
        return buffer.raw[: size.value]


def _c_strings(texts: Collection[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
