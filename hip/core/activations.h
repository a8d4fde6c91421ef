// The smooth activations, alone and as gates.
#pragma once

#include "hip/core/numbers.h"

namespace bimetal {

// Each is y * sigmoid(z): z = y for silu, 1.702 y for gpt-oss's, and sqrt(8 / pi) (y + 0.044715 y^3) for gelu's tanh
// form.
class Swish {
 public:
  BIMETAL_INLINE Swish(float slope, bool is_gelu)
      : linear_(is_gelu ? kMinusLog2E * kGeluSlope : kMinusLog2E * slope),
        cubic_(is_gelu ? kMinusLog2E * kGeluSlope * 0.044715f : 0) {}

  BIMETAL_INLINE float operator()(float y) const {
    return y * approximate_reciprocal(1 + approximate_exp2(y * multiply_add(cubic_ * y, y, linear_)));
  }

 private:
  static constexpr float kMinusLog2E = -1.44269504f, kGeluSlope = 1.59576912f;
  const float linear_, cubic_;
};

// gates = activation(gates) * ups
template <int kCount>
BIMETAL_INLINE void apply_gates(Activation activation, float (&gates)[kCount], float (&ups)[kCount]) {
  const bool is_oai = activation == Activation::kSwigluOai;
  if (rarely(is_oai)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gates[i] = gates[i] > 7 ? 7 : gates[i];
      ups[i] = clamped(ups[i], 7) + 1;
    }
  }
  const Swish swish(is_oai ? 1.702f : 1, activation == Activation::kGelu);
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] = swish(gates[i]) * ups[i];
}

}  // namespace bimetal
