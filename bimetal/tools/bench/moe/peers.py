"""Other libraries' whole MoE layers. A peer yields its contestants for some experts, or raises if it is absent.

Humming and DeepGEMM have only the GEMMs, so vLLM's kernels sort and sum for them, as they do in vLLM.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bimetal.formats import GROUP
from bimetal.tools.bench.peers import humming_layer
from bimetal.tools.timing.contest import Call
from bimetal.tools.timing.experts import Batch, Experts

Bind = Callable[[Batch], Call | None]  # None if the contestant is not for so many tokens
Contestants = Iterator[tuple[str, Bind]]  # names that agree up to a "/" are settings of one peer, whose best counts

_TRITON_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_TRITON_TILES = (
    *((16, n, k, 1, 4, stages) for n, k, stages in itertools.product((64, 128), (128, 256), (3, 5))),
    *((64, 128, 128, group, 4, stages) for group, stages in itertools.product((1, 32), (3, 4))),
    *((64, 256, 128, 16, 8, 4), (128, 128, 128, 16, 8, 4), (128, 256, 128, 1, 8, 4), (128, 256, 128, 16, 8, 4)),
)


def _triton(mode: str, experts: Experts) -> Contestants:
    """With the tile that vLLM picks, and with those that its tuned tables favour."""
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    up, down, by_block = experts.up, experts.down, mode == "fp8_block"
    scales = {"w1_scale": up.scale, "w2_scale": down.scale, "block_shape": [GROUP, GROUP] if by_block else None}
    quantization = FusedMoEQuantConfig.make(up.q.dtype, not by_block, not by_block, **scales)

    def bind(tile: tuple[int, ...], batch: Batch) -> Call | None:
        config = dict(zip(_TRITON_FIELDS, tile, strict=True), SPLIT_K=1) if tile else None
        rows = max(batch.weights.numel() / experts.size.experts, 1)
        if tile and not (rows <= 64 if tile[0] == 16 else rows >= tile[0] / 8):
            return None

        def call(i: int) -> Any:
            with override_config(config):
                return fused_experts(batch.x, up.q, down.q, batch.weights, batch.ids[i], quant_config=quantization)

        return call

    for tile in ((), *(each for each in _TRITON_TILES if not by_block or each[2] == GROUP)):
        yield f"triton/{'x'.join(map(str, tile)) or 'default'}", functools.partial(bind, tile)


def _humming(mode: str, experts: Experts) -> Contestants:
    """Its indexed GEMM, which gathers the tokens itself, with its own fused gate and quantizer."""
    from humming.layer import HummingMethod
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    size, layers = experts.size, [humming_layer(mode, weight) for weight in (experts.up, experts.down)]
    tables = [HummingMethod.get_default_tuning_configs(layer, gemm_type="indexed") for layer in layers]
    silu = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}

    def bind(batch: Batch) -> Call:
        slots = batch.weights.numel()
        heights = [next(tile["block_shape"][0] for low, high, tile in table if low < slots <= high) for table in tables]
        common = {"valid_shape_m": slots, "compute_config": json.dumps({"gemm_type": "indexed"})}
        settings = [
            common | {"top_k": top, "tuning_config": json.dumps(table)}
            for top, table in zip((size.top, 1), tables, strict=True)
        ]

        def call(i: int) -> Any:
            rows = batch.x
            sorts = {height: moe_align_block_size(batch.ids[i], height, size.experts) for height in set(heights)}
            for layer, height, own, before in zip(layers, heights, settings, ({}, silu), strict=True):
                q, by_group, by_token = HummingMethod.may_process_input(layer, rows, **before)
                order = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), sorts[height], strict=True))
                rows = batch.x.new_empty(slots, layer.shape_n)
                layer(q, rows, by_token if by_group is None else by_group, **order, **own)
            return moe_fused_mul_sum(rows.view(-1, size.top, size.width), batch.weights)

        return call

    yield "humming", bind


def _deepgemm(mode: str, experts: Experts) -> Contestants:
    """Its contiguous grouped GEMM, through vLLM, which overlaps its launches and picks its padding."""
    if mode != "fp8_block":
        return
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as sorting
    from vllm.model_executor.layers.quantization.utils import fp8_utils as quantizers
    from vllm.utils import deep_gemm

    def multiply(tokens: tuple[Tensor, Tensor], weight: Any, owners: Tensor) -> Tensor:
        out = torch.empty(len(owners), weight.q.shape[1], dtype=torch.bfloat16, device=owners.device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(tokens, (weight.q, weight.scale), out, owners)
        return out

    def call(batch: Batch, i: int) -> Tensor:
        ids, out = batch.ids[i], torch.empty_like(batch.x)
        q, scale = quantizers.per_token_group_quant_fp8(batch.x, GROUP, use_ue8m0=False)
        q, scale, owners, places, padding = sorting.deepgemm_moe_permute(
            q, scale, ids, experts.size.experts, None, None
        )
        with deep_gemm.mk_alignment_scope(padding):
            gated = quantizers.silu_mul_per_token_group_quant_fp8_colmajor(
                multiply((q, scale), experts.up, owners), use_ue8m0=False
            )
            rows = multiply(gated, experts.down, owners)
        sorting.deepgemm_unpermute_and_reduce(rows, ids, batch.weights, places, None, out)
        return out

    yield "deepgemm", lambda batch: functools.partial(call, batch)


MOE_PEERS = {"triton": _triton, "humming": _humming, "deepgemm": _deepgemm}
