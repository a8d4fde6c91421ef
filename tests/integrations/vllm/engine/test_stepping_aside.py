"""What the plugin cannot do, or is not asked to, vLLM does as if it were not installed."""

import functools
import json
import logging
import os
from unittest import mock

import pytest
import vllm
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8
from vllm.model_executor.models import qwen3_moe
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

import bimetal
from bimetal.backends.errors import BackendError
from bimetal.integrations import vllm as plugin
from bimetal.integrations.vllm import support
from tests.integrations.vllm.engine import checkpoints
from tests.integrations.vllm.engine.checkpoints import SCHEMES
from tests.integrations.vllm.engine.engines import assert_close, engine, forked, serve
from tests.integrations.vllm.idle_gpu import idle_gpu


@pytest.fixture
def said(tmp_path, monkeypatch):
    """Gives what the plugin has logged, in any fork. vLLM would remove a handler."""

    def note(record):
        with path.open("a") as file:
            print(logging.Formatter().format(record), file=file)

    (path := tmp_path / "log").touch()
    monkeypatch.setattr(plugin.log, "handle", note)
    return lambda: path.read_text().splitlines()


@pytest.fixture(autouse=True)
def _turned_on(monkeypatch):
    monkeypatch.setenv("BIMETAL_VLLM", "1")
    monkeypatch.setattr(TritonExperts, "_supports_current_device", staticmethod(lambda: True))
    monkeypatch.setattr(TritonExperts, "_supports_quant_scheme", staticmethod(lambda *_: True))
    monkeypatch.setattr(TritonExperts, "apply", lambda *_, output, **__: output.zero_())  # only its choice is tested


def changes_of_vllm():
    """Whether loading the plugins changes its kernels, and the key of its compile cache."""

    def state():
        return linear._POSSIBLE_INT8_KERNELS, fp8.backend_to_kernel_cls, envs.compile_factors()

    before = state()
    vllm.plugins.load_general_plugins()
    return {old != new for old, new in zip(before, state(), strict=True)}


@pytest.mark.parametrize(
    ("setting", "chips", "is_on"),
    [("", set(), False), ("", {"sm_90a"}, True), ("0", {"sm_90a"}, False), ("1", set(), True)],
)
def test_the_setting_on_a_hopper(setting, chips, is_on, monkeypatch, said):
    monkeypatch.setenv("BIMETAL_VLLM", setting)
    monkeypatch.setattr(plugin, "DEFAULT_CHIPS", chips)
    monkeypatch.setattr(type(current_platform), "is_cuda", lambda _: True)
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda _: DeviceCapability(9, 0))
    assert forked(changes_of_vllm) == {is_on}
    assert not said()


def test_an_unknown_release(monkeypatch, said):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    assert forked(changes_of_vllm) == {False}
    assert said() == ["bimetal's plugin is off: it knows vLLM 0.26, 0.35, 0.36, and not 0.99.0"]


def test_a_failure_half_way_changes_nothing(monkeypatch, said):
    monkeypatch.delattr(int8, "backend_to_kernel_cls")
    assert forked(changes_of_vllm) == {False}
    assert "failed to register" in said()[0]
    assert "backend_to_kernel_cls" in said()[-1]


def overrides_that_we_refuse(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return {"quantization_config": config | {"scale_fmt": "ue8m0"}}


def test_vllm_serves_what_we_leave(tmp_path, said):
    model = checkpoints.write(tmp_path, "dense", scheme := SCHEMES["fp8_static"])
    results, calls = forked(serve, tmp_path, hf_overrides=overrides_that_we_refuse(tmp_path))
    assert_close(model, scheme, *results)
    assert calls == [{"gemm": 0, "moe": 0}]
    assert said() == [
        "bimetal leaves FP8 linear layers to vLLM: the checkpoint asks for scales that are powers of two",
        f"bimetal {bimetal.__version__} took over no layers",
    ]


def start(folder, **settings):
    """Returns the classes that run the experts, and our part of the compile cache's key."""
    with engine(folder, **settings) as llm:
        methods = llm.apply_model(lambda model: [getattr(each, "quant_method", None) for each in model.modules()])[0]
        kernels = [method.moe_kernel for method in methods if hasattr(method, "moe_kernel")]
        return {type(kernel.fused_experts).__name__ for kernel in kernels}, envs.compile_factors()["BIMETAL_VLLM"]


def test_the_log_and_the_cache_know_what_was_taken(tmp_path, said):
    checkpoints.write(tmp_path, "moe", SCHEMES["int8"])
    ours, theirs = forked(start, tmp_path), forked(start, tmp_path, moe_backend="triton")
    assert (ours[0], theirs[0]) == ({"BimetalExperts"}, {"TritonExperts"})
    assert ours[1] != theirs[1]
    assert said() == [
        f"bimetal {bimetal.__version__} took over 2 int8 MoE layers, 4 int8 linear layers",
        "bimetal leaves MoE layers to vLLM: --moe-backend is triton",
        f"bimetal {bimetal.__version__} took over 4 int8 linear layers",
    ]


def triton_cache_after_a_start(folder, **settings):
    with engine(folder, **settings):
        return os.environ.get("TRITON_CACHE_DIR")


def test_tritons_cache_is_held_where_it_is_if_we_took_layers(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "dense", SCHEMES["fp8_static"])
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    assert forked(triton_cache_after_a_start, tmp_path) == str(tmp_path / ".triton" / "cache")
    assert forked(triton_cache_after_a_start, tmp_path, hf_overrides=overrides_that_we_refuse(tmp_path)) is None
    monkeypatch.setenv("TRITON_CACHE_DIR", own := str(tmp_path / "own"))
    assert forked(triton_cache_after_a_start, tmp_path) == own


def test_experts_that_clamp_go_back_to_triton(tmp_path, monkeypatch, said):
    checkpoints.write(tmp_path, "moe", SCHEMES["fp8_block"])
    factory = "FusedMoEFactory" if hasattr(qwen3_moe, "FusedMoEFactory") else "FusedMoE"
    monkeypatch.setattr(qwen3_moe, factory, functools.partial(getattr(qwen3_moe, factory), swiglu_limit=7.0))
    assert forked(start, tmp_path)[0] == {"TritonExperts"}
    assert said()[0] == "bimetal leaves MoE layers to vLLM: their activation is clamped"


def start_on(target, folder):
    with idle_gpu(target):
        return start(folder)


@pytest.mark.parametrize(
    ("target", "has_compiler", "reason"), [("gfx90a", True, "has no matrix units for"), ("sm_90a", False, "no NVRTC")]
)
def test_a_gpu_that_we_cannot_use(target, has_compiler, reason, tmp_path, monkeypatch, said):
    checkpoints.write(tmp_path, "dense", SCHEMES["fp8_static"])
    if not has_compiler:
        monkeypatch.setattr(support, "load_kernel", mock.Mock(side_effect=BackendError("no NVRTC")))
    forked(start_on, target, tmp_path)
    assert reason in said()[0]
    assert said()[1].endswith("took over no layers")
