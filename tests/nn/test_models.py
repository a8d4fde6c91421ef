"""SmolLM2 under each scheme, and the model that benchmarks/llama.py times."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

import bimetal
from bimetal.tools.demo.model import load_model
from bimetal.tools.demo.text import GETTYSBURG_ADDRESS, perplexity
from tests.simulation import SIMULATIONS, simulate_


@pytest.fixture(scope="module")
def smollm():
    model, tokenizer = load_model()
    return model, tokenizer(GETTYSBURG_ADDRESS, return_tensors="pt").input_ids


@pytest.mark.parametrize("scheme", SIMULATIONS)
@torch.no_grad()
def test_perplexity_is_that_of_a_simulation(smollm, scheme):
    model, ids = smollm
    ours = perplexity(bimetal.quantize_(copy.deepcopy(model), scheme), ids)
    simulated = float(simulate_(copy.deepcopy(model), *SIMULATIONS[scheme])(ids, labels=ids).loss.exp())
    print(f"{scheme}: {ours:.3f}, simulated {simulated:.3f}")
    assert ours == pytest.approx(simulated, rel=0.01)


@pytest.mark.parametrize("scheme", ["bf16", "bf16_fused"])
@torch.no_grad()
def test_the_benchmarks_steps_give_the_models_own_logits(scheme):
    parts = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "llama_model.py"))
    own, timed = (
        parts["build_model"]("tiny", 2, 64, *names, torch.device("cpu"))
        for names in (("bf16", "sdpa"), (scheme, "grouped"))
    )
    prefill, decode = parts["Steps"](timed, 3, 5, 16, 0), parts["Steps"](timed, 3, 1, 16, 5)
    for source, cache in zip(prefill.caches, decode.caches, strict=True):
        cache.keys, cache.values = source.keys, source.values
    ids, logits = [prefill.ids], [prefill.step(parts["run_layer"])]
    for _ in range(3):
        ids.append(decode.ids.clone())
        logits.append(decode.step(parts["run_layer"]))
    expected = own(torch.cat(ids, 1)).logits[:, 4:].float()
    assert (torch.stack(logits, 1) - expected).norm() < 0.02 * expected.norm()
