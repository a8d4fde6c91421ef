// The part of the HIP language that <hip/hip_runtime.h> defines, for a clang that has no ROCm headers.
#pragma once

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))

struct dim3 {
  unsigned x, y, z;
};

#define BIMETAL_DIM3(name) \
  (dim3{__builtin_amdgcn_##name##_x(), __builtin_amdgcn_##name##_y(), __builtin_amdgcn_##name##_z()})
#define threadIdx BIMETAL_DIM3(workitem_id)
#define blockIdx BIMETAL_DIM3(workgroup_id)
#define blockDim BIMETAL_DIM3(workgroup_size)
#define gridDim (*(const __attribute__((address_space(4))) dim3*)__builtin_amdgcn_implicitarg_ptr())

__device__ __forceinline__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
