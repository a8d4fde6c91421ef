"""benchmarks/serving.py works, on models that the CPU can run."""

import importlib
import json

import pytest

from tests.integrations.vllm.engine import engines  # noqa: F401


def test_it_times_both_engines(tmp_path, monkeypatch, capfd, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    serving = importlib.import_module("serving")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    monkeypatch.setitem(serving.MODELS, "llama", serving.MODELS["llama"] | sizes | {"num_hidden_layers": 1})
    monkeypatch.setattr(serving, "KV_CACHE_BYTES", 1 << 20)
    options = "--models llama --schemes fp8 --cases decode:2 prefill:9 --steps 3 --rounds 1 --eager"
    serving.main([*options.split(), "--folder", str(tmp_path), "--json", str(tmp_path / "results.json")])

    start, *times = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (start["layers_taken"], [row["case"] for row in times]) == (4, ["decode:2", "prefill:9"])
    mean = capfd.readouterr().out.splitlines()[-1].strip("| ").split()[-1]
    assert float(mean) == pytest.approx(times[1]["stock"] / times[1]["ours"], abs=1e-3)
