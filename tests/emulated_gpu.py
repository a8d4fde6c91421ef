"""Runs ops on CPU tensors through the production AMD backend, with the emulator as its GPU."""

import contextlib
import functools
import os
from unittest import mock

import torch

import bimetal
from bimetal.backends import selector
from bimetal.backends.amd.gpu import AmdGpu
from bimetal.backends.errors import BackendError
from bimetal.backends.jit.compiler import find_compiler
from bimetal.ops.core.plans import plans
from tests import emulator

CPU = torch.device("cpu")


class EmulatedGpu(AmdGpu):
    """Replaces only what asks torch, which knows of no such device."""

    def __init__(self, target_name):
        emulator.install()
        super().__init__(torch.device("cuda", emulator.DEVICES.index(target_name)))
        self.device, self.current_stream = CPU, lambda: 0

    def is_capturing(self):
        return False

    def synchronize(self):
        pass  # every launch has finished when it returns

    def _failure(self, call, status):
        return BackendError(f"{super()._failure(call, status)}: {emulator.last_fault()}")


@contextlib.contextmanager
def amd_compiler(choice):
    """Sets BIMETAL_AMD_COMPILER, which is otherwise read once."""
    find_compiler.cache_clear()
    try:
        with mock.patch.dict(os.environ, BIMETAL_AMD_COMPILER=str(choice)):
            yield
    finally:
        find_compiler.cache_clear()


# One for each target, so that its kernels are loaded once.
_gpu = functools.cache(EmulatedGpu)


@contextlib.contextmanager
def plain_cpu():
    """Suspends `emulated_gpu`."""
    with mock.patch.dict(selector._gpus), mock.patch.dict(plans, clear=True):
        del selector._gpus[CPU]
        yield


@contextlib.contextmanager
def emulated_gpu(target_name, *, fresh=False):
    """Inside, CPU tensors are on a GPU of that target, which this yields. A `fresh` one has loaded no kernels yet."""
    gpu = (EmulatedGpu if fresh else _gpu)(target_name)
    with mock.patch.dict(selector._gpus, {CPU: gpu}), emulator.tracking_pointers():
        bimetal.reload_configs()
        try:
            yield gpu
        finally:
            bimetal.reload_configs()
