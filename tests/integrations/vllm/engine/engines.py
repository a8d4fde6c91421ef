"""Runs an engine in a fork, so that vLLM is imported once, and yet each test finds it with no plugin loaded."""

import collections
import contextlib
import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import vllm.compilation.backends
import vllm.entrypoints.llm
import vllm.entrypoints.openai.chat_completion.protocol
import vllm.model_executor.models.qwen3_moe
import vllm.model_executor.models.transformers
import vllm.v1.worker.cpu_worker
from vllm.distributed.device_communicators import shm_broadcast
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry

from bimetal.backends.cpu import gemm, moe
from tests.integrations.vllm.engine import kernels  # noqa: F401
from tests.integrations.vllm.engine.checkpoints import FP8, INT8, VOCABULARY

registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again for each architecture
shm_broadcast.sched_yield = lambda: time.sleep(0.005)  # idle ranks would spin
torch.set_num_threads(1)  # OpenMP's pool would hang in a fork
gc.freeze()
gc.collect = gc.unfreeze = lambda *_: 0  # it would be half of an engine's short life
get_quantization_config("fp8")  # imports them all

PROMPTS = [torch.randint(VOCABULARY, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (19, 6)]
NEW_TOKENS = 2
# Rounding an input costs about 1% of a GEMM's result in int8, and 2.7% in FP8. A token goes through eight.
_TOLERANCE = {INT8: 0.01 * 8**0.5, FP8: 0.027 * 8**0.5}


def forked(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


@contextlib.contextmanager
def engine(folder, **settings):
    usual = {"skip_tokenizer_init": True, "enforce_eager": True, "max_logprobs": VOCABULARY, "max_num_seqs": 2}
    usual |= {"max_model_len": 64, "max_num_batched_tokens": 64, "block_size": 32, "kv_cache_memory_bytes": 1 << 20}
    usual |= {"enable_prefix_caching": False}
    llm = vllm.LLM(str(folder), **usual | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(llm):
    """Each prompt with its new tokens, and the log-probabilities of all tokens after each but the last."""
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY
    )
    texts, rows = [], []
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False):
        texts.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
        places = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        rows += [[place[token].logprob for token in range(VOCABULARY)] for place in places]
    return texts, rows


@torch.no_grad()
def assert_close(model, scheme, texts, rows):
    """To transformers' log-probabilities, as a share of their spread."""
    expected = torch.cat([model(torch.tensor([text[:-1]])).logits[0].log_softmax(-1) for text in texts])
    error = (torch.tensor(rows) - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm()
    assert error < _TOLERANCE[scheme.dtype]


def ops_run(function):
    """Its result, and how often it called each of our torch ops, as compiled code does."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    names = (event.name.partition("::") for event in profile.events())
    return result, collections.Counter(name for library, _, name in names if library == "bimetal")


def _start_counting(worker):
    """What our GEMMs, and our MoE layers, do on the CPU."""
    worker.spies = {"gemm": mock.patch.object(gemm, "product", wraps=gemm.product).start()}
    worker.spies["moe"] = mock.patch.object(moe, "route", wraps=moe.route).start()


def _counts(worker):
    return {name: spy.call_count for name, spy in worker.spies.items()}


def serve(folder, **settings):
    """What `generate` gives, and each rank's counts."""
    with engine(folder, **settings) as llm:
        llm.collective_rpc(_start_counting)
        return generate(llm), llm.collective_rpc(_counts)
