"""Module, with kernels as a user would write them."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bimetal import BackendError, CompileError, Module
from bimetal.backends.jit.compiler import compile_source
from bimetal.backends.targets import find_target

SOURCE = """
#include <hip/hip_runtime.h>
__device__ float offsets[2] = {1, 2};

extern "C" __global__ void axpy(float* y, char sign, const float* x, float a, long long n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += sign * a * x[i] + offsets[i % 2];
}

extern "C" __global__ void reverse(int* values) {
  extern __shared__ int staged[];
  const int i = threadIdx.y * blockDim.x + threadIdx.x, n = blockDim.x * blockDim.y;
  values += (blockIdx.y * gridDim.x + blockIdx.x) * n;
  staged[i * 100] = values[i];
  __syncthreads();
  values[i] = staged[(n - 1 - i) * 100];
}

extern "C" __global__ void reset() { offsets[0] = offsets[1] = 0; }
"""

on_gpu = pytest.mark.needs("gpu")


def assert_axpy(module, backend, offsets=(1, 2), **options):
    x, y = torch.randint(99, (2, 1000), device=backend.device).float()
    wanted = y - 2 * x + torch.tensor(offsets, device=backend.device).repeat(500)
    backend.gpu.synchronize()
    module.launch("axpy", grid=4, block=256, args=(y, -1, x, 2.0, 1000), **options)
    backend.gpu.synchronize()
    assert torch.equal(y, wanted)


@on_gpu
def test_from_source(backend):
    with Module.from_source(SOURCE) as module:
        assert_axpy(module, backend)


@on_gpu
def test_from_a_compiled_file(backend, tmp_path):
    path = tmp_path / ("k.cubin" if backend.gpu.target.vendor == "nvidia" else "k.hsaco")
    path.write_bytes(compile_source(SOURCE, backend.gpu.target))
    with Module.from_file(path) as module:
        assert_axpy(module, backend)


@on_gpu
def test_from_ptx(backend):
    module = Module.from_ptx("""
.version 7.0
.target sm_80
.address_size 64
.visible .entry put(.param .u64 to, .param .u32 value) {
  .reg .u64 address; .reg .u32 word;
  ld.param.u64 address, [to]; ld.param.u32 word, [value]; st.u32 [address], word; ret;
}""")
    out = torch.zeros(1, dtype=torch.int32, device=backend.device)
    if backend.gpu.target.vendor == "amd":
        with pytest.raises(BackendError, match="this module is PTX, which a gfx"):
            module.launch("put", 1, 1, (out, 7))
    else:
        module.launch("put", 1, 1, (out, ctypes.c_uint32(7)))
        assert out.item() == 7


@on_gpu
def test_dynamic_shared_memory_and_two_dimensions(backend):
    values = torch.arange(6 * 128, dtype=torch.int32, device=backend.device).view(6, 128)
    wanted = values.flip(1)
    with Module.from_source(SOURCE) as module:
        module.launch("reverse", (2, 3), (32, 4), [values], shared_memory=128 * 400)  # above NVIDIA's default limit
    assert torch.equal(values, wanted)


@pytest.mark.needs("hardware")
def test_a_given_stream(backend):
    with Module.from_source(SOURCE) as module:
        assert_axpy(module, backend, stream=torch.cuda.Stream())


@on_gpu
def test_globals(backend):
    with Module.from_source(SOURCE) as module:
        offsets = module.get_global("offsets", 8, backend.device)
        assert offsets.read() == struct.pack("2f", 1, 2)
        offsets.write(struct.pack("2f", 5, 9))
        assert_axpy(module, backend, (5, 9))
        module.launch("reset", 1, 1, device=backend.device)
        assert offsets.read() == bytes(8)
        with pytest.raises(ValueError, match="size is 4, but the global 'offsets' has 8 bytes"):
            module.get_global("offsets", 4, backend.device)
        with pytest.raises(ValueError, match="data has 4 bytes"):
            offsets.write(bytes(4))
        with pytest.raises(ValueError, match="no such global"):
            module.get_global("absent", device=backend.device)


@on_gpu
def test_it_loads_lazily_once_and_unloads_when_closed(backend, monkeypatch):
    calls = []
    for name in ("load_module", "unload_module"):
        method = getattr(backend.gpu, name)
        monkeypatch.setattr(backend.gpu, name, lambda it, name=name, method=method: calls.append(name) or method(it))
    module = Module.from_source(SOURCE)
    assert calls == []
    with ThreadPoolExecutor(8) as pool:
        functions = list(pool.map(lambda _: module.get_function("reset", backend.device), range(8)))
    assert all(function is functions[0] for function in functions)
    module.close()
    module.close()
    assert calls == ["load_module", "unload_module"]
    for use in (lambda: functions[0].launch(1, 1), lambda: module.get_function("reset", backend.device)):
        with pytest.raises(BackendError, match="closed"):
            use()


@on_gpu
def test_bad_launches(backend):
    x = torch.zeros(8, device=backend.device)
    with Module.from_source(SOURCE) as module:
        for changes, message in [
            ({"name": "absent"}, "name is 'absent'; the module has no such kernel"),
            ({"args": (x, 1)}, "args has 2 items; the kernel axpy takes 5"),
            ({"args": (x, x, x, 1.0, 8)}, r"args\[1\] is Tensor; axpy takes a value of 1 bytes"),
            ({"args": (x, 300, x, 1.0, 8)}, r"args\[1\] is 300"),
            ({"args": (x, 1, x.to("meta"), 1.0, 8)}, r"args\[2\] is on meta"),
            ({"grid": 0}, "grid is 0"),
            ({"shared_memory": 1 << 20}, "shared_memory is 1048576"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                module.launch(**{"name": "axpy", "grid": 1, "block": 8, "args": (x, 1, x, 1.0, 8), **changes})
    assert not x.any()


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_compile_error_carries_the_log(target):
    with pytest.raises(CompileError, match=r"(?s)source\.hip.2.*undeclared_thing") as caught:
        compile_source('\nextern "C" __global__ void f() { undeclared_thing(); }', find_target(target))
    assert "undeclared_thing" in caught.value.log


def test_damaged_images_are_refused():
    cubin = compile_source(SOURCE, find_target("sm_90a"))
    with pytest.raises(ValueError, match="cubin is truncated"):
        Module.from_cubin(cubin[:-100])
    with pytest.raises(ValueError, match="must be an ELF"):
        Module.from_hsaco(b"text" * 40)
