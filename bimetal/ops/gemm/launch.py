"""A gemm problem on a GPU: its kernel and packed arguments, ready for each call's pointers."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from bimetal.backends.gpu import MAX_LAUNCH_THREADS, Geometry, Gpu
from bimetal.backends.jit.kernels import load_kernel
from bimetal.backends.kernel_args import KernelArgs, dtype_code, enum_value, set_divisor
from bimetal.ops.core.op import BoundedCache
from bimetal.ops.gemm.problem import COEFFICIENTS, Operands, Problem
from bimetal.tiles.counts import count_blocks, count_tiles
from bimetal.tiles.loops.loop import Epilogue
from bimetal.tiles.loops.tensor_maps import TensorMaps, describe_block_scales, describe_matrices
from bimetal.tiles.loops.wgmma_cost import PREFETCH_BYTES
from bimetal.tiles.rounding import ceil_div
from bimetal.tiles.selection import MAX_WORKSPACE_BYTES, select_tile

if TYPE_CHECKING:
    from bimetal.backends.nvidia.gpu import NvidiaGpu

Strides = tuple[int, ...]  # of the three dimensions in Problem.sizes

_MAX_SPLIT_TILES = MAX_WORKSPACE_BYTES // (2 * 16 * 16 * 4)

_arrival_counters: BoundedCache[Tensor] = BoundedCache(256)


def _counters_for(gpu: Gpu, stream: int, tiles: int) -> Tensor:
    """Zeros, which the kernel leaves as zeros. Launches on one stream never overlap in using them."""
    if gpu.is_capturing():
        # Graphs captured on one stream may be replayed on several at once, so each gets its own.
        return torch.zeros(tiles, dtype=torch.int32, device=gpu.device)
    if (counters := _arrival_counters.get((gpu, stream))) is None:
        # Another thread allocates them, because torch.compile may be routing this one's memory to a graph's pool.
        with ThreadPoolExecutor(1) as other_thread:
            zeros = torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device="cpu")
            counters = _arrival_counters.add((gpu, stream), other_thread.submit(zeros.to, gpu.device).result())
    return counters


def _simplest_epilogue(problem: Problem, operands: Operands, out_is_aligned: bool) -> Epilogue:
    has_extras = operands.alpha != 1 or operands.beta != 0 or operands.out_scale is not None
    if has_extras or problem.out_dtype.itemsize != 2 or not out_is_aligned:
        return "general"
    return "activated" if problem.activation else "plain"


class GemmLaunch:
    def __init__(self, problem: Problem, gpu: Gpu, operands: Operands, strides: dict[str, Strides]) -> None:
        """`strides` has an entry for each of `problem.sizes`. The rows of `a` and `b` must be aligned to 16 bytes."""
        shape = problem.shape
        out_bytes = [stride * problem.out_dtype.itemsize for stride in (*strides["out"][:2], shape.n)]
        out_address = 0 if operands.out is None else operands.out.data_ptr()
        out_is_aligned = all(offset % 16 == 0 for offset in (*out_bytes, out_address))
        build = select_tile(shape, problem.variant, gpu.target, problem.config).build
        build = dataclasses.replace(build, epilogue=_simplest_epilogue(problem, operands, out_is_aligned))
        tile = build.tile
        self._gpu, self._lock = gpu, threading.Lock()
        self._new_out = gpu.allocator(problem.out_shape, problem.out_dtype)
        self._tiles = count_tiles(build, shape)
        if self._tiles * tile.split_k * build.threads > MAX_LAUNCH_THREADS:
            raise ValueError(f"the output has shape {list(problem.out_shape)}, too large for one launch; split it")
        uses_workspace = tile.split_k > 1 and not build.is_wgmma
        self._workspace_bytes = 4 * self._tiles * tile.split_k * tile.m * tile.n if uses_workspace else 0

        args = self._args = build.kernel.new_args()
        self._matrices, self._addresses = (args.a, args.b, args.out), (0, 0, 0)
        self._current_stream = gpu.current_stream
        for name in ("a", "b", "out"):
            matrix = getattr(args, name)
            matrix.batch_stride, matrix.stride, _ = strides[name]
        args.m, args.n, args.k = shape[:3]
        rows, cols = ceil_div(shape.m, tile.m * tile.cluster_m), ceil_div(shape.n, tile.n * tile.cluster_n)
        band = min(tile.band, rows)
        set_divisor(args.split_k, tile.split_k)
        set_divisor(args.batch_clusters, rows * cols)
        set_divisor(args.band_clusters, band * cols)
        set_divisor(args.band_rows, band)
        set_divisor(args.last_band_rows, rows % band or band)
        args.work_count = self._tiles // tile.multicast * tile.split_k
        args.activation = enum_value("Activation", problem.activation or "none")
        args.out_dtype = dtype_code(problem.out_dtype)
        args.has_bias, args.has_out_scale = operands.bias is not None, operands.out_scale is not None
        args.out_is_aligned = out_is_aligned

        self._tensors: list[tuple[int, KernelArgs]] = []
        self._numbers: list[tuple[int, KernelArgs]] = []
        for name in COEFFICIENTS:
            index, field = Operands._fields.index(name), getattr(args, name)
            if isinstance(value := operands[index], Tensor):
                field.batch_stride, field.stride, field.group_stride = strides[name]
                field.dtype = dtype_code(value.dtype)
                self._tensors.append((index, field))
            elif value is not None:
                self._numbers.append((index, field))

        args.alpha = 1
        self._has_numbers = bool(self._numbers) or operands.alpha != 1 or operands.beta != 0

        self._maps: tuple[TensorMaps, ...] = ()
        self._scale_maps: tuple[TensorMaps, ...] = ()
        if build.is_wgmma:
            self._maps = describe_matrices(cast("NvidiaGpu", gpu), args, build, shape, problem.out_dtype.itemsize)
            if problem.variant.summation == "block":
                self._scale_maps = describe_block_scales(cast("NvidiaGpu", gpu), args, build, shape)
            weight_bytes_per_step = min(shape.batch * shape.n * tile.split_k, gpu.target.processors * tile.n) * tile.k
            args.prefetch_steps = round(PREFETCH_BYTES / weight_bytes_per_step)
        blocks, cluster = count_blocks(build, shape), tile.multicast * tile.split_k if build.is_wgmma else 1
        geometry = Geometry((blocks, 1, 1), (build.threads, 1, 1), build.shared_bytes, cluster, overlaps=True)
        self._launch = load_kernel(build.kernel, gpu).prepare(args, geometry)

    def _point_at(self, addresses: tuple[int, int, int]) -> None:
        self._addresses = (0, 0, 0)  # in case encoding a map fails half way
        a, b, out = self._matrices
        a.data, b.data, out.data = addresses
        for index, maps in enumerate(self._maps):
            if maps.address != addresses[index]:
                maps.point_at(addresses[index])
        self._addresses = addresses

    def _point_at_scales(self, a_scale: int, b_scale: int) -> None:
        self._args.has_scale_maps = is_aligned = (a_scale | b_scale) % 16 == 0
        for maps, address in zip(self._scale_maps, (a_scale, b_scale), strict=True):
            if is_aligned and maps.address != address:
                maps.point_at(address)

    def __call__(self, operands: Operands) -> Tensor:
        out = operands[7]
        if out is None:
            out = self._new_out()
        stream, args = self._current_stream(), self._args
        addresses = operands[0].data_ptr(), operands[1].data_ptr(), out.data_ptr()
        with self._lock:
            if addresses != self._addresses:
                self._point_at(addresses)
            for index, field in self._tensors:
                field.data = operands[index].data_ptr()  # type: ignore[union-attr]
            if self._scale_maps:
                self._point_at_scales(args.a_scale.data, args.b_scale.data)
            if self._has_numbers:
                args.alpha, args.beta = operands[8:]
                for index, field in self._numbers:
                    field.value = operands[index]
            if self._workspace_bytes:
                # torch's allocator knows streams and graphs, so it can hand this out again right after the launch.
                partial_sums = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._gpu.device)
                counters = _counters_for(self._gpu, stream, self._tiles)
                args.partial_sums, args.arrivals = partial_sums.data_ptr(), counters.data_ptr()
            self._launch(stream)
        return out
