// The Schedule of this build.
#pragma once

#include "hip/gemm/schedule/dense.h"
#include "hip/gemm/schedule/grouped.h"

namespace bimetal {

using Schedule = Either<kIsGrouped, GroupedSchedule, DenseSchedule>;

}  // namespace bimetal
