"""The stand-in library, as hip-python sees it."""

import pytest
import torch
from hip import hip

from tests import emulator

from .harness import LANES, HipError, check, compile_hip, launch, loaded

SOURCE = """
#define BUILTIN(name) __builtin_amdgcn_##name
extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 128))) void coordinates(int* out) {
  const int place[] = {int(BUILTIN(workgroup_id_z)()), int(BUILTIN(workgroup_id_y)()), int(BUILTIN(workgroup_id_x)()),
                       int(BUILTIN(workitem_id_z)()), int(BUILTIN(workitem_id_y)()), int(BUILTIN(workitem_id_x)())};
  const int* block_counts = (const int*)BUILTIN(implicitarg_ptr)();
  const int size[] = {block_counts[2], block_counts[1], int(BUILTIN(grid_size_x)() / BUILTIN(workgroup_size_x)()),
                      BUILTIN(workgroup_size_z)(), BUILTIN(workgroup_size_y)(), BUILTIN(workgroup_size_x)()};
  int index = 0;
  for (int i = 0; i < 6; ++i) index = index * size[i] + place[i];
  for (int i = 0; i < 6; ++i) out[6 * index + i] = place[i];
}
"""


@pytest.fixture(autouse=True)
def installed():
    emulator.install()


@pytest.fixture
def module():
    with loaded(compile_hip(SOURCE, "gfx942"), "gfx942") as module:
        yield module


@pytest.mark.parametrize(("device", "target"), list(enumerate(emulator.TARGETS)))
def test_device_properties(device, target):
    properties = check(hip.hipGetDeviceProperties(device))
    assert properties.gcnArchName.split(":")[0] == target
    assert properties.warpSize == LANES[target]
    assert properties.sharedMemPerBlock == (160 if target == "gfx950" else 64) * 1024
    for name, value in {
        "WarpSize": properties.warpSize,
        "MultiprocessorCount": properties.multiProcessorCount,
        "MaxThreadsPerBlock": properties.maxThreadsPerBlock,
        "MaxSharedMemoryPerBlock": properties.sharedMemPerBlock,
        "MaxSharedMemoryPerMultiprocessor": properties.maxSharedMemoryPerMultiProcessor,
        "ComputeCapabilityMajor": properties.major,
        "ComputeCapabilityMinor": properties.minor,
        "NumberOfXccs": 8 if target in ("gfx942", "gfx950") else 1,
    }.items():
        assert check(hip.hipDeviceGetAttribute(hip.hipDeviceAttribute_t[f"hipDeviceAttribute{name}"], device)) == value


def test_devices_versions_and_error_names():
    assert check(hip.hipGetDeviceCount()) == len(emulator.DEVICES)
    assert check(hip.hipRuntimeGetVersion()) // 10_000_000 == 7
    (error,) = hip.hipSetDevice(len(emulator.DEVICES))
    assert error.name == str(check(hip.hipGetErrorName(error))) == "hipErrorInvalidDevice"
    assert "device" in str(check(hip.hipGetErrorString(error)))


@pytest.mark.parametrize("target", emulator.TARGETS)
def test_three_dimensional_launch_with_a_partial_wave(target):
    grid, block = (4, 3, 2), (5, 7, 3)
    expected = torch.cartesian_prod(*(torch.arange(size) for size in (*grid[::-1], *block[::-1]))).int()
    out = torch.zeros_like(expected)
    emulator.take_launches()
    with loaded(compile_hip(SOURCE, target), target) as module:
        launch(module, "coordinates", out, grid=grid, block=block, lds=32, stream=0x1234)
    assert torch.equal(out, expected)
    (record,) = emulator.take_launches()
    assert record[:-1] == ("coordinates", grid, block, 32, emulator.TARGETS.index(target), 0x1234)


def test_objects_that_are_refused():
    with pytest.raises(HipError, match="hipErrorNoBinaryForGpu"), loaded(compile_hip(SOURCE, "gfx942"), "gfx950"):
        pass
    with pytest.raises(HipError, match="hipErrorInvalidImage"), loaded(bytes(100), "gfx950"):
        pass


def test_launches_that_are_refused(module):
    out = torch.zeros(256, 6, dtype=torch.int32)
    with pytest.raises(HipError, match="hipErrorNotFound"):
        launch(module, "absent", out)
    with pytest.raises(HipError, match="argument buffer is shorter"):
        launch(module, "coordinates")
    with pytest.raises(HipError, match="hipErrorInvalidConfiguration"):
        launch(module, "coordinates", out, grid=(0, 1, 1))
    with pytest.raises(HipError, match="launch bounds"):
        launch(module, "coordinates", out, block=(256, 1, 1))
    with pytest.raises(HipError, match="more LDS"):
        launch(module, "coordinates", out, lds=65537)
    check(hip.hipSetDevice(0))
    with pytest.raises(HipError, match="another device"):
        launch(module, "coordinates", out)
    assert not out.any()


def test_a_freed_tensor_is_out_of_bounds(module):
    out = torch.zeros(64, 6, dtype=torch.int32)
    emulator.register(out)
    address = out.data_ptr()
    launch(module, "coordinates", address)
    del out
    with pytest.raises(HipError, match="out of bounds"):
        launch(module, "coordinates", address)


def test_memset():
    buffer = torch.zeros(16, dtype=torch.uint8)
    emulator.register(buffer[:8])
    check(hip.hipMemsetAsync(buffer.data_ptr(), 7, 8, 0))
    with pytest.raises(HipError, match="out of bounds"):
        check(hip.hipMemsetAsync(buffer.data_ptr(), 9, 9, 0))
    assert buffer.tolist() == [7] * 8 + [0] * 8
