// The Epilogue of this build.
#pragma once

#include "hip/gemm/epilogue/plain.h"
#include "hip/gemm/epilogue/quantized.h"

namespace bimetal {

template <class Layout>
using Epilogue =
    Either<kQuantizes, QuantizedEpilogue<Layout>, Either<kIsGated, GatedEpilogue<Layout>, PlainEpilogue<Layout>>>;

template <class Layout>
using ResultsOf = typename Epilogue<Layout>::Results;

}  // namespace bimetal
