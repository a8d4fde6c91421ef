"""Launches each family of kernels on tiny shapes, for compute-sanitizer: `make sanitize`.

Tensors are made on the CPU and copied, so they have no slack and almost every kernel that runs is ours.
"""

import argparse
import dataclasses

import torch

import bimetal
from bimetal.backends.jit.kernels import load_kernel
from bimetal.backends.jit.parallel import compile_each
from bimetal.backends.selector import require_gpu
from bimetal.ops.core.cases import Inputs, all_cases
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.quantize.zero_point import quantize_with_zero_point
from tests.fused_oracle import assert_quantized, check_gated_build
from tests.moe_oracle import assert_moe, check_grouped_build, on, random_layer
from tests.ops.quantize.test_fused import both_ops
from tests.ops.quantize.test_quantize import GRANULARITIES, activations, expected
from tests.support import (
    EPILOGUES,
    FP8,
    assert_gemm,
    assert_same_bits,
    random_block_problem,
    random_problem,
    run_gemm,
    shuffled,
    with_processors,
)


def features(build):
    """The ways in which its code differs from other builds', other than by a size."""
    tile, variant = build.tile, build.variant
    summation = variant.summation_on(build.target)
    found = {summation, str(variant.dtype)} | ({"shuffled"} if variant.shuffle_rows else set())
    found |= {variant.gating, f"{variant.gating} {summation}"} if variant.gating else set()
    found |= {f"{variant.grouping} {summation}"} if build.is_grouped else set()
    if build.tile.loop == "wgmma":
        structure = {
            "split-K cluster": build.max_split_k > 1,
            "multicast along m": tile.cluster_m > 1,
            "multicast along n": tile.cluster_n > 1,
            "teams": tile.teams > 1,
            "TMA store": tile.store_buffers > 0,
            "direct store": tile.store_buffers == 0,
            "short tile": tile.m < 64,
            "several store buffers": tile.store_buffers > 1,
            "two partial sets": build.partial_sets > 1,
            "zero points under multicast": summation == "zero_point" and tile.multicast > 1,
            "shuffled under multicast": variant.shuffle_rows and tile.cluster_m > 1,
            "block scales under multicast": summation == "block" and tile.multicast > 1,
            "block scales in a split": summation == "block" and build.max_split_k > 1,
            "strips under multicast": variant.gating and tile.cluster_m > 1,
            f"{variant.grouping} under multicast": build.is_grouped and tile.multicast > 1,
            f"{variant.grouping} with teams": build.is_grouped and tile.teams > 1,
        }
        found |= {name for name, holds in structure.items() if holds}
    return {f"{tile.loop} {name}" for name in found}


def covering_builds(target):
    """For each feature, the smallest listed build that has it, unless one already chosen does."""
    builds = sorted(gemm_builds(target), key=lambda build: build.tile.m * build.tile.n)
    having = {name: [build for build in builds if name in features(build)] for b in builds for name in features(b)}
    chosen = []
    for name in sorted(having, key=lambda name: (len(having[name]), name)):
        if not any(name in features(build) for build in chosen):
            chosen.append(having[name][0])
    return chosen


def launch_gemm(build, device):
    """Whole with a straight epilogue, then split with the general one. On two processors, blocks take many tiles."""
    tile, variant = build.tile, build.variant
    activation = "relu" if variant.shuffle_rows else None
    whole = (tile.m + 5, 2 * tile.n + 32, (tile.stages // 2 + 1) * tile.k + 32), 1, torch.bfloat16
    split = (5, 32, 2 * tile.k + 32), min(3, build.max_split_k), torch.int8
    if build.is_grouped:
        for (m, n, k), split_k, out_dtype in (whole, split):
            check_grouped_build(build, device, [3, 0, m], n, k + -k % 512 * (split_k == 1), split_k, out_dtype)
        return
    if variant.gating:
        for (m, n, k), split_k, out_dtype in (whole, split):
            check_gated_build(build, device, m, n // 2, k + -k % 512, split_k, out_dtype)
        return
    has_blocks, is_fast = variant.summation == "block", variant.mode == "fp8_fast"
    launches = [whole, split]
    if has_blocks and build.tile.loop == "wgmma":  # with groups in eights, the copy engine brings the scales
        launches += [((m, n, k + -k % 1024), *rest) for (m, n, k), *rest in launches]
    for (m, n, k), split_k, out_dtype in launches:
        n += -n % (variant.shuffle_rows or 1)
        a, b, *scales = (random_block_problem if has_blocks else random_problem)(m, n, k, variant.dtype)
        bias = torch.randn(n)
        zero_point = torch.randint(-128, 128, (m,)).int() if variant.summation == "zero_point" else None
        tensors = (
            a,
            shuffled(b, variant.shuffle_rows) if variant.shuffle_rows else b,
            *scales,
            bias,
            None,
            None,
            zero_point,
        )
        operands = Operands(*(None if tensor is None else tensor.to(device) for tensor in tensors))
        config = dataclasses.replace(tile, split_k=split_k)
        result = run_gemm(operands, Options(out_dtype, activation, is_fast, config, variant.shuffle_rows)).cpu()
        options = {"activation": activation, "a_zero_point": zero_point, "blocks": has_blocks, "fast_accum": is_fast}
        assert_gemm(result, a, b, *scales, bias, **options)


def launch_quantizers(device):
    """Wide and narrow accesses, whole groups, and rows that are too long to hold in registers."""
    for shape in ((130, 136), (3, 133), (3, 384), (2, 20008)):
        x = activations(*shape, kind=torch.float32 if shape[1] % 8 else torch.bfloat16)
        for granularity, dtype in zip(GRANULARITIES, (torch.int8, torch.int8, FP8, FP8), strict=True):
            q, scale = expected(x, dtype, granularity)
            assert_same_bits(bimetal.quantize(x.to(device), dtype, granularity)[0], q)
        assert_same_bits(bimetal.quantize(x.to(device), dtype, granularity, scale.to(device))[0], q)
        q, scale, zero_point = (result.cpu() for result in bimetal.quantize_asymmetric(x.to(device)))
        assert (((q - zero_point) * scale - x.float()).abs() <= 0.51 * scale).all()
        again = quantize_with_zero_point(*(tensor.to(device) for tensor in (x, scale[0], zero_point[0])))
        assert_same_bits(again[0], q[0])
        for op, formula, x in both_ops("cpu", *shape, weight_device=device):
            for granularity, dtype in (("token", torch.int8), ("group", FP8)):
                assert_quantized(op(x.to(device), dtype, granularity), formula(x), dtype, granularity)
        x, residual = (activations(*shape) for _ in range(2))
        bimetal.rms_norm_quantize(x.to(device), x[0].to(device), residual=(total := residual.to(device, copy=True)))
        assert_same_bits(total, x + residual)


def launch_moe(device):
    """With ids that name no expert, and enough slots for several blocks to sort. Whole runs, and then not.

    Last, one token, which is not sorted.
    """
    for tokens, width in ((600, 64), (3, 20)):
        layer = random_layer(tokens, 2, 3, width, 16, torch.int8) | {"topk_ids": torch.randint(-40, 5, (tokens, 2))}
        layer["topk_ids"][0] = 1
        layer |= {"expert_map": torch.tensor([2, 0, 1, -1]), "weights_on_input": tokens == 3}
        assert_moe(bimetal.moe(**on(device, layer)).cpu(), layer)
    layer = random_layer(1, 3, 3, 32, 16, torch.int8) | {"topk_ids": torch.tensor([[2, 3, -1]])}
    assert_moe(bimetal.moe(**on(device, layer)).cpu(), layer)


def launch_all(gpu, loop=None):
    """Yields the name of each family before launching it, so that a report follows the name."""
    torch.manual_seed(0)
    with with_processors(gpu, 2):
        for build in covering_builds(gpu.target):
            if loop in (None, build.tile.loop):
                yield f"{build.tile}: {', '.join(sorted(features(build)))}"
                launch_gemm(build, gpu.device)
    yield "quantizers"
    launch_quantizers(gpu.device)
    yield "moe"
    launch_moe(gpu.device)
    for case in all_cases(gpu.target):
        if case.group == "attention helpers":
            yield case.name
            case.run(Inputs(gpu.device))
    gpu.synchronize()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, outside the sanitizer")
    parser.add_argument("--loop", choices=["wgmma", "mma"], help="leave out the other loop's GEMMs")
    arguments, gpu = parser.parse_args(), require_gpu()
    if arguments.compile_only:
        builds = covering_builds(gpu.target)
        gemms = {dataclasses.replace(build, epilogue=name).kernel for build in builds for name in EPILOGUES}
        compile_each(lambda kernel: load_kernel(kernel, gpu), [*gemms, *all_kernels(gpu.target, modes=())], None)
        return
    torch.set_num_threads(1)
    for name in launch_all(gpu, arguments.loop):
        print(name, flush=True)
    print("Every family ran")


if __name__ == "__main__":
    main()
