"""Real engines give transformers' log-probabilities, and do so with our ops."""

from unittest import mock

import pytest
import vllm
from vllm.config import CompilationMode

from bimetal.integrations.vllm import fusion
from tests.integrations.vllm.engine import checkpoints
from tests.integrations.vllm.engine.checkpoints import LAYERS, SCHEMES
from tests.integrations.vllm.engine.engines import NEW_TOKENS, assert_close, engine, forked, generate, ops_run, serve
from tests.integrations.vllm.idle_gpu import idle_gpu

MOE_SCHEMES = ["int8", "fp8", "fp8_static", "fp8_block", "fp8_online"]  # vLLM's experts take no zero points
MODELS = [*(("dense", name) for name in SCHEMES), *(("moe", name) for name in MOE_SCHEMES)]
PASSES = LAYERS * NEW_TOKENS  # through a layer


@pytest.fixture(autouse=True)
def _turned_on(monkeypatch):
    monkeypatch.setenv("BIMETAL_VLLM", "1")


def assert_serves(folder, kind, scheme, ranks, **settings):
    model = checkpoints.write(folder, kind, scheme)
    quantization = None if scheme.method else "fp8"
    results, calls = forked(serve, folder, tensor_parallel_size=ranks, quantization=quantization, **settings)
    assert_close(model, scheme, *results)
    assert len(calls) == ranks
    for each in calls:
        assert each["gemm"] >= 2 * PASSES if kind == "moe" else each["gemm"] == 4 * PASSES
        assert each["moe"] == PASSES * (kind == "moe")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("kind", "name"), MODELS)
def test_log_probabilities(kind, name, ranks, tmp_path):
    assert_serves(tmp_path, kind, SCHEMES[name], ranks)


def test_expert_parallelism(tmp_path):
    assert_serves(tmp_path, "moe", SCHEMES["int8"], 2, enable_expert_parallel=True)


def serve_compiled(folder):
    with engine(folder, enforce_eager=False, compilation_config={"mode": CompilationMode.VLLM_COMPILE}) as llm:
        return ops_run(lambda: generate(llm))


@pytest.mark.parametrize(
    ("kind", "name", "ops"),
    [
        ("dense", "fp8_block", {"rms_norm_quantize": 2, "gated_gemm_quantize": 1, "quantize": 1, "gemm": 3}),
        (
            "moe",
            "int8",
            {"rms_norm_quantize": 1, "quantize": 1, "gemm": 2, "moe_out": 1},
        ),  # the router needs its norm in floats
    ],
)
def test_compiled_models_have_the_fused_ops(kind, name, ops, tmp_path):
    model = checkpoints.write(tmp_path, kind, SCHEMES[name])
    results, counts = forked(serve_compiled, tmp_path)
    assert_close(model, SCHEMES[name], *results)
    assert counts == {op: count * PASSES for op, count in ops.items()}
    with mock.patch.object(fusion, "fuse"):  # so a second start can have its fusions only from vLLM's cache
        assert forked(serve_compiled, tmp_path) == (results, counts)


def kernels_loaded_late(folder):
    with (
        idle_gpu("sm_90a") as loaded,
        engine(folder, max_num_batched_tokens=2048, max_model_len=2048, kv_cache_memory_bytes=1 << 23) as llm,
    ):
        ready = set(loaded)
        for length in (1, 70, 700):
            llm.generate({"prompt_token_ids": [0] * length}, vllm.SamplingParams(temperature=0, max_tokens=1))
        return len(ready), loaded - ready


@pytest.mark.parametrize(("kind", "name"), [("dense", "int8_zero_point"), ("moe", "fp8"), ("moe", "fp8_block")])
def test_no_kernel_is_loaded_while_serving(kind, name, tmp_path):
    checkpoints.write(tmp_path, kind, SCHEMES[name], max_position_embeddings=2048)
    ready, late = forked(kernels_loaded_late, tmp_path)
    assert ready
    assert not late
