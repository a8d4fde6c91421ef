"""One vLLM engine for serving.py, in a process of its own, which calls `start` and then the others."""

import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import bimetal
from bimetal.integrations.vllm import register

CONTEXT = 128  # tokens before the first that is decoded
_engine: Any = None


def write_random_model(folder: Path, config: dict[str, Any], scheme: str) -> None:
    """Only its config. The engine makes the weights."""
    in_float = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(config["num_hidden_layers"]))]
    if scheme == "fp8_block":
        layers = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        layers |= {"ignored_layers": in_float}
    else:
        numbers = {"type": "int" if scheme == "int8" else "float", "num_bits": 8}
        inputs, weights = numbers | {"strategy": "token", "dynamic": True}, numbers | {"strategy": "channel"}
        groups = {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
        layers = {"quant_method": "compressed-tensors", "format": f"{numbers['type']}-quantized"}
        layers |= {"config_groups": groups, "ignore": in_float}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": layers}))


def write_real_model(folder: Path, name: str, scheme: str, text: str) -> list[int]:
    """Quantizes a checkpoint, and returns the text's tokens."""
    import transformers

    def is_quantized(name: str, layer: torch.nn.Linear) -> bool:
        return name != "lm_head" and (scheme != "fp8_block" or layer.in_features % 128 == 0)  # as vLLM needs

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    bimetal.save_pretrained(bimetal.quantize_(model, scheme, is_quantized), folder)
    return transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are near zero, and so draw too little power. Equal scales suit any kernel's layout."""
    torch.manual_seed(0)
    for layer in model.modules():
        own = dict(layer.named_parameters(recurse=False))
        largest = 127 if any(each.dtype == torch.int8 for each in own.values()) else 448
        for name, tensor in own.items():
            if tensor.itemsize == 1:
                tensor.copy_(torch.randn_like(tensor, dtype=torch.float16).mul_(largest / 4).clamp_(-largest, largest))
            elif "weight_scale" in name:
                tensor.fill_(2 ** round(math.log2(0.08 / largest)))
            elif name == "weight" and tensor.dim() == 1:
                tensor.fill_(1)
            elif name == "weight":
                # Tokens must outweigh what the layers add to them, or all would go to the same experts.
                tensor.normal_(0, 8 if "Embedding" in type(layer).__name__ else 0.02)


def start(is_ours: bool, folder: Path, is_random: bool, **settings: Any) -> dict[str, Any]:
    global _engine
    os.environ |= {"BIMETAL_VLLM": str(int(is_ours)), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the profiler sees the model
    began = time.perf_counter()
    import vllm

    register()  # a checkout that is not installed has no entry point
    _engine = vllm.LLM(
        str(folder),
        dtype="bfloat16",
        load_format="dummy" if is_random else "auto",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.01,  # only what must be free at the start, since the cache's size is given
        **settings,
    )
    seconds = time.perf_counter() - began
    from bimetal.integrations.vllm.support import taken

    if bool(taken) != is_ours:
        raise RuntimeError(f"bimetal took over {len(taken)} layers with BIMETAL_VLLM={int(is_ours)}: see the log")
    if is_random:
        _engine.apply_model(_randomize)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"start_s": seconds, "layers_taken": len(taken), "vllm": vllm.__version__, "device": device}


def _submit(prompts: list[list[int]], tokens: int, **options: Any) -> None:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
    for index, prompt in enumerate(prompts):
        _engine.llm_engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)


def _finish() -> list[Any]:
    results = []
    while _engine.llm_engine.has_unfinished_requests():
        results += _engine.llm_engine.step()
    return results


def _wall_seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _gpu_seconds(run: Callable[[], object]) -> float:
    """In which any kernel was running. Ours overlap, so a sum of their lengths would be too much."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    spans = [event.time_range for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    busy = latest = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        busy, latest = busy + max(span.end, latest) - max(span.start, latest), max(span.end, latest)
    return busy * 1e-6


def step_seconds(case: str, steps: int, on_gpu: bool) -> float:
    """Of one prefill, or of one of `steps` decode steps."""
    kind, size = case.split(":")
    shape = (1, int(size)) if kind == "prefill" else (int(size), CONTEXT)
    vocabulary, clock = _engine.model_config.get_vocab_size(), _gpu_seconds if on_gpu else _wall_seconds
    prompts = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).tolist()
    _submit(prompts, 2)
    _finish()  # the GPU has been idle, or busy with the other engine
    if kind == "prefill":
        _submit(prompts, 1)
        return clock(_finish)
    _submit(prompts, 1 + steps)
    while not _engine.llm_engine.step():  # until the prompts, which fit one step, have been read
        pass
    return clock(_finish) / steps


def perplexity(passages: list[list[int]]) -> float:
    _submit(passages, 1, prompt_logprobs=0)
    scores = [
        place[token].logprob
        for result in _finish()
        for token, place in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-sum(scores) / len(scores))
