"""Finds ROCm's libraries. A ROCm wheel of torch brings its own, and streams belong to one copy of the runtime."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import BackendError


def loaded_libraries(name: str) -> list[str]:
    """The copies of lib`name`.so in this process. Empty where the system does not say."""
    try:
        mappings = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    paths = {line.split(maxsplit=5)[-1] for line in mappings if f"/lib{name}." in line}
    return sorted(path for path in paths if Path(path).name.startswith(f"lib{name}.so"))


def _is_preloaded(library: Path) -> bool:
    """An entry without a slash is a name that the loader searches for."""
    entries = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return any(
        Path(entry).resolve() == library if "/" in entry else library.name.startswith(entry) for entry in entries
    )


@contextlib.contextmanager
def _redirected(library: str) -> Iterator[bool]:
    """Newer hip-python searches ROCm's folders, in its first call. Older ones only ask the loader."""
    try:
        from rocm.bindings.util import paths
    except ImportError:
        yield False
        return
    search = paths.get_library_path
    paths.get_library_path = lambda *_, **__: os.fsencode(library)
    try:
        yield True
    finally:
        paths.get_library_path = search


@functools.cache
def hip_runtime() -> Any:
    """hip-python's `hip` module, bound to the runtime that torch loaded."""
    try:
        from hip import hip
    except ImportError as error:
        raise BackendError(
            f"AMD GPUs need the hip-python package, for torch's ROCm ({torch.version.hip}): pip install 'bimetal[amd]'"
        ) from error
    runtime: Any = hip  # only some releases have type stubs
    before = loaded_libraries("amdhip64")
    # A preloaded copy's symbols come first, so torch calls that one, and its own copy lies idle.
    preloaded = [path for path in before if _is_preloaded(Path(path))]
    try:
        with _redirected((preloaded or before)[0]) if before else contextlib.nullcontext(False) as is_redirected:
            (status,) = runtime.hipInit(0)
    except RuntimeError as error:
        raise BackendError(f"hip-python could not load the HIP runtime: {error}") from error
    idle = set(before) - set(preloaded) if preloaded and is_redirected else ()
    if len(loaded := [path for path in loaded_libraries("amdhip64") if path not in idle]) > 1:
        raise BackendError(
            f"this process has {len(loaded)} HIP runtimes, which cannot share streams: {', '.join(loaded)}. "
            "Use bimetal before anything else calls hip-python, or put torch's lib folder first in LD_LIBRARY_PATH"
        )
    if status:
        raise BackendError(f"hipInit failed: {status.name}")
    return runtime


def find_hiprtc() -> Path | None:
    """torch's own if it has one, else that of a ROCm installation."""
    folders = [Path(runtime).parent for runtime in loaded_libraries("amdhip64")]
    folders += [root / "lib" for root in (Path(torch.__file__).parent, *rocm_roots())]
    return next((path for folder in folders for path in sorted(folder.glob("libhiprtc.so*"))), None)


def rocm_roots() -> list[Path]:
    return [Path(root) for root in (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), "/opt/rocm") if root]
