"""`pytest --backend cpu|cuda|hip` picks where the op tests run. The default is all three."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import bimetal
from bimetal.backends.gpu import Gpu
from bimetal.backends.selector import find_gpu
from bimetal.backends.targets import AMD_TARGETS

HAS_GPU = torch.cuda.is_available()
HAS_AMD = HAS_GPU and bool(torch.version.hip)
HAS_NVIDIA = HAS_GPU and not HAS_AMD

# Without an AMD GPU, `hip` runs each target's machine code on the emulator.
PLACES = {"cpu": ["cpu"], "cuda": ["cuda-wgmma", "cuda-mma"], "hip": ["hip"] if HAS_AMD else list(AMD_TARGETS)}


@dataclass(frozen=True)
class Backend:
    name: str  # one of PLACES' values
    device: torch.device  # where tests put their tensors: the CPU for an emulated GPU
    gpu: Gpu | None

    @property
    def is_emulated(self):
        return self.name in AMD_TARGETS

    @property
    def operand_types(self):
        fp8 = self.gpu.target.fp8_types if self.gpu else (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        return (torch.int8, *fp8)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*features): run only on backends with fp8, fnuz, a gpu or real hardware")


def _has(place, feature):
    target = AMD_TARGETS.get(place)
    return {
        "fp8": not target or bool(target.fp8_types),
        "fnuz": place in ("cpu", "gfx942", "hip"),
        "gpu": place != "cpu",
        "hardware": place != "cpu" and not target,
        "native": not target,  # torch knows the device, as tracing needs
    }[feature]


def pytest_generate_tests(metafunc):
    """Gives `backend`, and `dtype` (an operand type) where a test takes it, only the values that go together."""
    if "backend" not in metafunc.fixturenames:
        return
    features = [feature for mark in metafunc.definition.iter_markers("needs") for feature in mark.args]
    chosen = metafunc.config.getoption("backend") or PLACES
    places = [place for name in chosen for place in PLACES[name] if all(_has(place, feature) for feature in features)]
    if "dtype" not in metafunc.fixturenames:
        metafunc.parametrize("backend", places, indirect=True)
        return
    dtypes = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
    pairs = [(place, name) for place in places for name in dtypes if name == "int8" or _has(place, "fp8")]
    cases = [pytest.param(place, dtypes[name], id=f"{place}-{name}") for place, name in pairs]
    metafunc.parametrize(("backend", "dtype"), cases, indirect=["backend"])


def pytest_collection_modifyitems(config, items):
    """With --backend, only tests that run on one of those remain."""
    if config.getoption("backend"):
        on_backend = [
            item
            for item in items
            if isinstance(getattr(item, "callspec", None) and item.callspec.params.get("backend"), str)
        ]
        config.hook.pytest_deselected(items=[item for item in items if item not in set(on_backend)])
        items[:] = on_backend


@pytest.fixture
def backend(request, monkeypatch):
    name = request.param
    with contextlib.ExitStack() as stack:
        if name in AMD_TARGETS:
            from tests.emulated_gpu import emulated_gpu

            stack.enter_context(emulated_gpu(name))
        elif name.startswith("cuda"):
            if not HAS_NVIDIA:
                pytest.skip("needs an NVIDIA GPU")
            if name == "cuda-mma":
                monkeypatch.setenv("BIMETAL_LOOP", "mma")
            elif torch.cuda.get_device_capability() != (9, 0):
                pytest.skip("needs a Hopper GPU")
        device = torch.device("cuda", 0) if name.startswith(("cuda", "hip")) else torch.device("cpu")
        backend = Backend(name, device, find_gpu(device))
        wants_fp8 = request.node.callspec.params.get("dtype") == torch.float8_e4m3fn
        for mark in request.node.iter_markers("needs"):
            wants_fp8 |= "fp8" in mark.args
            if "fnuz" in mark.args and torch.float8_e4m3fnuz not in backend.operand_types:
                pytest.skip("needs a gfx942 GPU")
        if wants_fp8 and len(backend.operand_types) == 1:
            pytest.skip("needs a GPU with FP8 matrix units")
        bimetal.reload_configs()
        stack.callback(bimetal.reload_configs)
        torch.manual_seed(0)
        yield backend
