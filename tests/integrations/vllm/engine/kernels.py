"""torch in place of those of vLLM's compiled kernels that the tests' models reach."""

import inspect
import re

import torch
from vllm import _custom_ops
from vllm.compilation.passes.utility import fix_functionalization
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt8
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.workspace import init_workspace_manager

_library = torch.library.Library("_C", "FRAGMENT")

# As on a GPU, where the CPU's experts are never chosen, and each worker has a workspace.
CPUExpertsInt8._supports_current_device = staticmethod(lambda: False)
init_workspace_manager(torch.device("cpu"))
# Only a warm-up samples at random, for which it would run a C++ compiler, and a kernel that the interpreter cannot.
topk_topp_sampler.HAS_TRITON, topk_topp_sampler.compiled_random_sample = False, lambda logits: logits.argmax(-1)


def replacing(module):
    return lambda function: setattr(module, function.__name__, function)


def defining(schema):
    def define(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")

    return define


@replacing(cpu_attn.ops)
def cpu_attn_get_scheduler_metadata(**_):
    pass


@replacing(cpu_attn.ops)
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    used, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[used] // size, :, slots[used] % size] = new[used]


@replacing(cpu_attn.ops)
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **given):
    starts = query_start_loc.tolist()
    for first, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        is_seen = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        output[first:end] = torch.nn.functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1), key, value, is_seen, scale=given["scale"], enable_gqa=True
        ).transpose(0, 1)


@replacing(_custom_ops)
def topk_softmax(weights, ids, _, logits, renormalize, **__):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


@replacing(_custom_ops)
def scaled_fp8_quant(x, scale=None, **_):
    scale = x.float().abs().max().reshape(1) / 448 if scale is None else scale
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@defining("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@defining("(Tensor! result, Tensor input) -> ()")
def silu_and_mul(result, input):
    gate, up = input.chunk(2, -1)
    result.copy_(torch.nn.functional.silu(gate) * up)


@defining("(Tensor! result, Tensor input, Tensor scale) -> ()")
def silu_and_mul_quant(result, input, scale):
    gate, up = input.float().chunk(2, -1)
    result.copy_((torch.nn.functional.silu(gate) * up / scale).clamp(-448, 448))


# vLLM's compiler looks these up, to compare each op that writes with them.
for name in sorted(set(re.findall(r"ops\._C\.(\w+)", inspect.getsource(fix_functionalization)))):
    if not hasattr(torch.ops._C, name):
        _library.define(f"{name}() -> ()")
