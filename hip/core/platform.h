// The HIP language, and the few primitives that every kernel may use, from whichever vendor is the target.
#pragma once

#ifdef __HIP__
#include "hip/core/amd/primitives.h"
#else
#include "cuda/shim.cuh"
#endif
