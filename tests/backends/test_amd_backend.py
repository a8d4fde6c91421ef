"""AmdGpu itself: which runtime it binds, which device and stream it launches on, and what it refuses."""

import ctypes
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from hip import hip

import bimetal
from bimetal.backends.amd import gpu as amd
from bimetal.backends.amd import libraries as amd_libraries
from bimetal.backends.amd.hsaco import read_code_object
from bimetal.backends.gpu import Geometry
from bimetal.backends.kernel_args import Field, pack_layout
from bimetal.backends.targets import AMD_TARGETS
from tests import emulator
from tests.emulated_gpu import EmulatedGpu, emulated_gpu
from tests.emulator.build import CLANG
from tests.emulator.harness import compile_hip

ROOT = Path(__file__).parents[2]
STORE = """
extern "C" __attribute__((global)) void store(char tag, int* out, short index) {
  out[index] = tag + __builtin_amdgcn_workgroup_size_x();
}
"""


def store_module(target):
    return bimetal.Module.from_hsaco(compile_hip(STORE, target))


def opened_after_loading(libraries, **environment):
    """What a new process says of device 1, once it has loaded these as torch would."""
    script = (
        "import ctypes, sys, torch\n"
        "from bimetal.backends.amd.gpu import AmdGpu\n"
        "libraries = [ctypes.CDLL(path) for path in sys.argv[1:]]\n"
        "gpu = AmdGpu(torch.device('cuda', 1))\n"
        "print(gpu.name, gpu.target.name)"
    )
    command = [sys.executable, "-c", script, *map(str, libraries)]
    run = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    return run.stdout + run.stderr


def test_binds_the_runtime_that_is_already_loaded(tmp_path):
    (tmp_path / "lib").mkdir()
    shutil.copy(emulator.library_path(), tmp_path / "lib")  # which hip-python would prefer
    assert opened_after_loading([emulator.library_path()], ROCM_PATH=str(tmp_path)) == "Emulated AMD GPU gfx942\n"


def test_two_runtimes_are_refused(tmp_path):
    second = shutil.copy(emulator.library_path(), tmp_path)
    message = opened_after_loading([emulator.library_path(), second])
    assert "has 2 HIP runtimes" in message
    assert second in message


def test_a_preloaded_runtime_is_the_one_that_torch_uses(tmp_path):
    """torch's own copy is loaded too, and is never called."""
    preloaded = shutil.copy(emulator.library_path(), tmp_path)
    (own := tmp_path / "a" / "libamdhip64.so").parent.mkdir()
    subprocess.run([CLANG, "-shared", "-x", "c", "-o", own, "-"], input=b"int hipInit() { return 100; }", check=True)
    assert opened_after_loading([own], LD_PRELOAD=preloaded) == "Emulated AMD GPU gfx942\n"


def test_missing_hip_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "hip", None)
    with pytest.raises(bimetal.BackendError, match=r"hip-python.*pip install 'bimetal\[amd\]'"):
        amd_libraries.hip_runtime.__wrapped__()


def test_unsupported_target(monkeypatch):
    monkeypatch.setattr(amd, "AMD_NAMES", ("gfx942", "gfx950"))
    with pytest.raises(bimetal.BackendError, match="is a gfx90a; bimetal supports gfx942, gfx950"):
        EmulatedGpu("gfx90a")


def test_the_older_bindings_way_of_giving_properties(monkeypatch):
    emulator.install()

    class OlderBindings:
        hipDeviceProp_t = types.SimpleNamespace
        hipRuntimeGetVersion = staticmethod(hip.hipRuntimeGetVersion)

        @staticmethod
        def hipGetDeviceProperties(properties, device):
            status, found = hip.hipGetDeviceProperties(device)
            properties.name, properties.gcnArchName = found.name.encode(), found.gcnArchName.encode()
            properties.multiProcessorCount = 228
            return (status,)

    monkeypatch.setattr(amd, "hip_runtime", OlderBindings)
    gpu = EmulatedGpu("gfx942")
    assert (gpu.name, gpu.target.name, gpu.target.processors) == ("Emulated AMD GPU", "gfx942", 228)


def test_a_device_that_does_not_exist():
    emulator.install()
    with pytest.raises(bimetal.BackendError, match="hipGetDeviceProperties failed: hipErrorInvalidDevice"):
        amd.AmdGpu(torch.device("cuda", 99))


@pytest.mark.parametrize("current", [1, 3])
def test_launches_on_its_own_device_and_torchs_stream(current, monkeypatch):
    out = torch.zeros(4, dtype=torch.int32)
    with emulated_gpu("gfx942") as gpu, store_module("gfx942") as module:
        monkeypatch.setattr(gpu, "current_stream", lambda: 0x7F0012345678)
        hip.hipSetDevice(current)
        try:
            module.launch("store", 1, 64, (5, out, 2))
            assert hip.hipGetDevice()[1] == current
        finally:
            hip.hipSetDevice(0)
    launch = emulator.take_launches()[-1]
    assert (launch.device, launch.stream, out.tolist()) == (1, 0x7F0012345678, [0, 0, 69, 0])


def test_a_failed_launch_is_raised_and_not_left_for_torch():
    with emulated_gpu("gfx942"), store_module("gfx942") as module:
        with pytest.raises(bimetal.BackendError, match=r"hipModuleLaunchKernel failed.*out of bounds"):
            module.launch("store", 1, 64, (5, torch.zeros(4, dtype=torch.int32), 4))
        assert hip.hipGetLastError() == (hip.hipError_t.hipSuccess,)


def test_too_few_argument_bytes():
    args = pack_layout("Short", [Field("only", ctypes.c_uint64)])()
    with emulated_gpu("gfx942"), store_module("gfx942") as module:
        function = module.get_function("store")
        with pytest.raises(bimetal.BackendError, match="takes 18 bytes of arguments, and was given 8"):
            function.prepare(args, Geometry((1, 1, 1), (64, 1, 1)))


@pytest.mark.parametrize("target", ["gfx90a", "gfx950", "gfx1030"])
def test_an_object_for_another_chip_is_named(target):
    with emulated_gpu("gfx942"), pytest.raises(bimetal.BackendError, match=f"is for {target};.*needs one for gfx942"):
        store_module(target).get_function("store")


@pytest.mark.parametrize("target", AMD_TARGETS)
def test_metadata(target):
    code = read_code_object(compile_hip(STORE, target))
    assert code.target == target
    assert code.kernels["store"].parameters == ((0, 1), (8, 8), (16, 2))  # and none of the hidden ones


def test_damaged_metadata():
    image = compile_hip(STORE, "gfx942")
    for damaged in (image[:100], image.replace(b"amdhsa.kernels", b"\xc1" * 14), image.replace(b"AMDGPU\0", b"x" * 7)):
        with pytest.raises(bimetal.BackendError, match="metadata is missing or damaged"):
            read_code_object(damaged)
    with pytest.raises(bimetal.BackendError, match="not an ELF file for an AMD GPU"):
        read_code_object(emulator.library_path().read_bytes())
