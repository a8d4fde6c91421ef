"""The limit at decode sizes: a kernel that only reads the weight, once."""

import ctypes
import functools

from torch import Tensor

from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.module import Module
from bimetal.backends.kernel_args import Field, pack_layout

MARKER = 0x5EED5EED
_THREADS = 512

SOURCE = (
    f"constexpr unsigned kMarker = {MARKER}, kThreads = {_THREADS}, kInFlight = 8;\n"
    + r"""
#ifdef __HIP__
using Words = bimetal::Vector<unsigned, 4>;
__device__ inline Words read_and_evict(const Words* words) { return __builtin_nontemporal_load(words); }
__device__ inline void prefetch(const Words*) {}
#else
using Words = uint4;
__device__ inline Words read_and_evict(const Words* words) { return __ldcs(words); }
__device__ inline void prefetch(const Words* words) { asm volatile("prefetch.global.L2 [%0];" ::"l"(words)); }
#endif

using bimetal::u64;

extern "C" __global__ __launch_bounds__(kThreads)
void read_once(const Words* weight, unsigned* found, u64 count, u64 prefetched, u64 stride) {
  const u64 first = blockIdx.x * kThreads + threadIdx.x;
  bimetal::allow_next_kernel();
  if (threadIdx.x % 8 == 0)
    for (u64 i = first; i < prefetched; i += stride) prefetch(weight + i);
  bimetal::await_previous_kernel();
  unsigned mix = 0;
  for (u64 i = first; i < count; i += stride * kInFlight) {
    Words words[kInFlight];
#pragma unroll
    for (unsigned j = 0; j < kInFlight; ++j)
      words[j] = i + j * stride < count ? read_and_evict(weight + i + j * stride) : Words{};
#pragma unroll
    for (unsigned j = 0; j < kInFlight; ++j) mix ^= words[j].x ^ words[j].y ^ words[j].z ^ words[j].w;
  }
  if (mix == kMarker) *found = 1;  // so that the loads cannot be dropped
}
"""
)

_ARGS = [Field(name, ctypes.c_uint64) for name in ("weight", "found", "count", "prefetched", "stride")]


@functools.cache
def _module() -> Module:
    return Module.from_source(SOURCE)


def read_once(weight: Tensor, found: Tensor, prefetch_bytes: int) -> Tensor:
    """Like a GEMM, it may overlap the kernel before it only to prefetch. It sets `found` if it meets MARKER."""
    function = _module().get_function("read_once", weight.device)
    blocks = function.gpu.target.processors
    args = pack_layout("ReadArgs", _ARGS)()
    args.weight, args.found, args.stride = weight.data_ptr(), found.data_ptr(), blocks * _THREADS
    args.count, args.prefetched = weight.nbytes // 16, min(weight.nbytes, prefetch_bytes) // 16
    function.prepare(args, Geometry((blocks, 1, 1), (_THREADS, 1, 1), overlaps=True))(function.gpu.current_stream())
    return found
