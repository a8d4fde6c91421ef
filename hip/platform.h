// The HIP language, and the few primitives that every kernel may use, from whichever vendor is the target.
#pragma once

#ifdef __HIP__
#include "hip/arch/amd.h"
#else
#include "cuda/shim.cuh"
#endif
