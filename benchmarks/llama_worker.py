"""One process of llama.py: compiles one scheme and case, waits for its turn, and times it."""

import gc
import statistics
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from llama_model import VOCABULARIES, Steps, build_model, run_layer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import bimetal

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
FEW_LAYERS, FEW_WORDS = 2, 512
PLAIN_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]  # cuDNN's would plan again for every length
MOST_FROM_EAGER = 0.25  # fusion changes roundings, which FP8 magnifies; unrelated logits are 1.4 apart


def distance(actual: Tensor, expected: Tensor) -> float:
    found = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not found < MOST_FROM_EAGER:
        raise RuntimeError(f"the compiled model's logits are {found:.2f} from the eager model's")
    return found


def make_steps(job: Namespace, layers: int, vocabulary: int) -> Steps:
    model = build_model(job.size, layers, vocabulary, job.scheme, "grouped", DEVICE)
    kind, count = job.case.split(":")
    if kind == "prefill":
        return Steps(model, 1, int(count), int(count), 0)
    return Steps(model, int(count), 1, job.context, job.context - job.steps)


def attention_backends() -> list[SDPBackend]:
    """cuDNN's is the fastest on Hopper, where it loads."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    heads = torch.zeros(1, 8, 256, 128, dtype=torch.bfloat16, device=DEVICE)
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    except RuntimeError:
        return others
    return [SDPBackend.CUDNN_ATTENTION, *others]


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    if not ON_GPU:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def figures(seconds: list[float], tokens: int) -> dict[str, Any]:
    median = statistics.median(seconds)
    return {"ms": 1e3 * median, "tokens_per_s": tokens / median, "rounds_ms": [1e3 * each for each in seconds]}


def measure(job: Namespace, compiled: Callable[..., Tensor]) -> dict[str, Any]:
    steps = make_steps(job, job.layers, VOCABULARIES[job.size])
    steps.step(compiled)
    step = captured(lambda: steps.step(compiled))
    count, seconds = job.steps if job.case.startswith("decode") else 2, []
    for _ in range(1 + job.rounds):
        steps.rewind()
        steps.positions.cpu()  # waits for the device
        start = time.perf_counter()
        for _ in range(count):
            logits = step()
        steps.positions.cpu()
        seconds.append((time.perf_counter() - start) / count)
    if not logits.isfinite().all():
        raise RuntimeError("the logits are not finite")
    return figures(seconds[1:], steps.ids.numel())


def measure_generate(job: Namespace, layers: int, vocabulary: int) -> dict[str, Any]:
    """Greedy, at batch 1, after a prompt of 16 tokens. The host sets its pace."""
    model = build_model(job.size, layers, vocabulary, job.scheme, "sdpa", DEVICE)
    prompt, seconds = torch.randint(vocabulary, (1, 16), device=DEVICE), []
    for _ in range(1 + job.rounds):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=job.steps, max_new_tokens=job.steps, do_sample=False).cpu()
        seconds.append((time.perf_counter() - start) / job.steps)
    return figures(seconds[1:], 1)


def check_whole_model(job: Namespace) -> float:
    """The model's own forward, attention and StaticCache in one graph, under inductor's CUDA graphs."""
    model = build_model(job.size, FEW_LAYERS, FEW_WORDS, job.scheme, "sdpa", DEVICE)
    options = bimetal.compile_options() | {"triton.cudagraphs": ON_GPU}
    ids, results = torch.randint(FEW_WORDS, (1, 12), device=DEVICE), []
    for forward in (model, torch.compile(model, fullgraph=True, dynamic=False, options=options)):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        model(ids[:, :8], past_key_values=cache)
        for token in ids[0, 8:]:
            torch.compiler.cudagraph_mark_step_begin()
            logits = forward(token.view(1, 1).clone(), past_key_values=cache).logits.clone()
        results.append(logits)
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError("inductor skipped CUDA graphs")
    return distance(results[1], results[0])


def wait_for_turn(pipe: Connection, facts: dict[str, Any]) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    pipe.send(facts)
    pipe.recv()


@torch.no_grad()
def _work(job: Namespace, pipe: Connection) -> dict[str, Any]:
    facts = {module.__name__: str(module.__version__) for module in (bimetal, torch, transformers)}
    facts["device"] = torch.cuda.get_device_name() if ON_GPU else "cpu"
    if job.case == "whole":
        return facts | {"from_eager": check_whole_model(job)}
    if job.case == "generate":
        with sdpa_kernel(PLAIN_ATTENTION):
            measure_generate(job, FEW_LAYERS, FEW_WORDS)
            wait_for_turn(pipe, facts)
            return measure_generate(job, job.layers, VOCABULARIES[job.size])
    backends = attention_backends() if ON_GPU and job.case.startswith("prefill") else None
    compiled = torch.compile(run_layer, fullgraph=True, dynamic=False, options=bimetal.compile_options())
    with sdpa_kernel(backends or PLAIN_ATTENTION, set_priority=True):
        # A shallow model compiles the same layer, and leaves memory for the other processes.
        from_eager = distance(*(make_steps(job, FEW_LAYERS, FEW_WORDS).step(run) for run in (compiled, run_layer)))
        wait_for_turn(pipe, facts | {"from_eager": from_eager, "attention": backends and backends[0].name})
        return measure(job, compiled) | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def work(job: Namespace, pipe: Connection) -> None:
    try:
        pipe.send(_work(job, pipe))
    except Exception:
        pipe.send({"error": traceback.format_exc()[-1500:]})
