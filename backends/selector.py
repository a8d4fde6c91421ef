"""Chooses the backend from a tensor's device."""

import threading

import torch

from .errors import BackendError
from .gpu import Gpu
from .torch_internals import is_in_bad_fork

_gpus: dict[torch.device, Gpu] = {}
_lock = threading.Lock()


def find_gpu(device: torch.device) -> Gpu | None:
    """The GPU that runs ops on this device's tensors, or None where the CPU backend does."""
    if device.type == "cuda" and is_in_bad_fork():
        raise BackendError("a forked process cannot use its parent's GPU: start workers with the 'spawn' method")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if gpu := _gpus.get(device):
        return gpu
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f"tensors on {device} are not supported: use the CPU, or an NVIDIA or AMD GPU ('cuda')")
    with _lock:
        if device not in _gpus:
            _gpus[device] = _open(device)
        return _gpus[device]


def _open(device: torch.device) -> Gpu:
    # ROCm builds of torch also call their devices "cuda", and `import hip` succeeds without hip-python.
    if torch.version.hip:
        from .amd.gpu import AmdGpu

        return AmdGpu(device)
    from .nvidia.gpu import NvidiaGpu

    return NvidiaGpu(device)


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def require_gpu(device: torch.device | str | int | None = None) -> Gpu:
    """The GPU at `device`, or the current one."""
    device = best_device() if device is None else torch.device(device)
    if (gpu := find_gpu(device)) is None:
        raise BackendError(f"this needs a GPU, but the device is {device} (torch {torch.__version__})")
    return gpu
