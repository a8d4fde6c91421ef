"""Finds AITER's code objects on this machine, confirms them by hash, and loads them."""

import functools
import hashlib
import importlib.util
import os
import struct
from pathlib import Path

from ..errors import BackendError
from ..gpu import Gpu
from ..jit.module import Function, Module
from .aiter_manifest import AiterGemm

_TWO_NOPS = struct.pack("<2I", 0xBF800000, 0xBF800000)
_BUFFER_ENCODING = 0b111000  # the top bits of a buffer instruction's first word


class ObjectUnavailableError(BackendError):
    """No file on this machine is the object that the manifest describes."""


def _hsa_folders() -> list[Path]:
    if named := os.environ.get("AITER_ASM_DIR"):
        return [Path(named).expanduser()]
    folders = []
    # Importing AITER would start its own compiler. A wheel has hsa/ in aiter_meta, and a checkout beside the package.
    for package, below in (("aiter_meta", "hsa"), ("aiter", "../hsa")):
        try:
            spec = importlib.util.find_spec(package)
        except ValueError:  # it is a stand-in that someone put in sys.modules
            continue
        folders += [Path(place, below).resolve() for place in (spec and spec.submodule_search_locations) or ()]
    return folders


def find_object(gemm: AiterGemm) -> tuple[Path, bytes]:
    """The file and its contents."""
    if not (folders := _hsa_folders()):
        raise ObjectUnavailableError("AITER is not installed, and AITER_ASM_DIR is not set")
    fault = f"it is not in {' or '.join(map(str, folders))}"
    # AITER_ASM_DIR has meant both hsa/ and hsa/<arch>/.
    for path in (folder / arch / gemm.file for folder in folders for arch in (gemm.arch, "")):
        try:
            image = path.read_bytes()
        except FileNotFoundError:
            continue
        except OSError as error:
            fault = f"{path}: {error.strerror}"
            continue
        if hashlib.sha256(image).hexdigest() == gemm.sha256:
            return path, image
        fault = f"{path} does not have the manifest's hash"
    raise ObjectUnavailableError(fault)


def is_present(gemm: AiterGemm) -> bool:
    try:
        return bool(find_object(gemm))
    except ObjectUnavailableError:
        return False


def _without_zeroing(gemm: AiterGemm, image: bytes) -> bytes:
    """Each split-K workgroup zeroes part of the output while others may already add to it, so the host does it."""
    if (offset := gemm.zeroing_store) is None:
        return image
    if offset % 4 or offset + len(_TWO_NOPS) > len(image) or image[offset + 3] >> 2 != _BUFFER_ENCODING:
        raise BackendError(f"zeroing_store is {offset:#x}, where {gemm.file} has no buffer instruction")
    return image[:offset] + _TWO_NOPS + image[offset + len(_TWO_NOPS) :]


# Never evicted, since a captured graph may launch any of them. The manifest bounds their number.
@functools.cache
def load_object(gemm: AiterGemm, gpu: Gpu) -> Function:
    return Module.from_hsaco(_without_zeroing(gemm, find_object(gemm)[1])).get_function(gemm.symbol, gpu.device)
