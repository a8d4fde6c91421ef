"""A GPU of any target that compiles and runs nothing, and notes which kernels are loaded on it."""

import contextlib
import functools
from unittest import mock

import torch

import bimetal
from bimetal.backends import selector
from bimetal.backends.jit import kernels
from bimetal.backends.targets import find_target

CPU = torch.device("cpu")


@contextlib.contextmanager
def idle_gpu(target_name):
    """Inside, CPU tensors are on it. Yields the set of kernels loaded so far."""
    gpu, loaded = mock.MagicMock(device=CPU, target=find_target(target_name)), set()
    gpu.allocator = lambda shape, dtype: functools.partial(torch.empty, shape, dtype=dtype)
    gpu.parameter, gpu.prepare_launch = lambda *_: mock.ANY, lambda *_: lambda stream: None
    gpu.tensor_map_encoder = lambda *_: lambda address: bytes(128)
    gpu.current_stream, gpu.is_capturing, gpu.largest_cluster = int, bool, lambda *_: 8

    def module(kernel):
        loaded.add(kernel)
        return gpu

    with mock.patch.dict(selector._gpus, {CPU: gpu}), mock.patch.object(kernels, "_module", module):
        bimetal.reload_configs()
        try:
            yield loaded
        finally:
            bimetal.reload_configs()
