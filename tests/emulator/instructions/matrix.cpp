// MFMA and WMMA: D = A * B + C on square tiles of 8-bit elements.
//
// The lanes form groups as wide as the tile. Within a group, lane i holds bytes of row i of A and of column i of B, and
// each group has its own part of K. A register of C or D holds one row for each group.
#include <cstring>

#include "core/wave.h"
#include "instructions/numbers.h"

namespace {

enum class Family { kMfma, kWmma11, kWmma12 };
enum class Element { kInt8, kUint8, kE4m3fn, kE4m3fnuz };

template <Family kFamily, int kSide>
constexpr int row_of(int accumulator, int group) {
  if (kFamily == Family::kWmma11) return 2 * accumulator + group;
  if (kFamily == Family::kWmma12) return 8 * group + accumulator;
  return (kSide == 32 ? 8 * (accumulator / 4) : 0) + 4 * group + accumulator % 4;
}

// A and B order K alike, so any order gives the same sum.
template <int kSide, int kDepth, class Convert>
void unpack(const Wave& wave, const Operand& operand, float (&__restrict tile)[kDepth][kSide], Convert convert) {
  for (int word = 0; word < kDepth / 4; ++word) {
    const u32* lanes = wave.vector[operand.index + word % operand.count] + word / operand.count * kSide;
    for (int byte = 0; byte < 4; ++byte) {
#pragma clang loop unroll(disable)
      for (int i = 0; i < kSide; ++i) tile[4 * word + byte][i] = convert(lanes[i] >> 8 * byte);
    }
  }
}

template <int kSide, int kDepth>
void unpack(const Wave& wave, const Operand& operand, float (&tile)[kDepth][kSide], Element element) {
  switch (element) {
    case Element::kInt8:
      return unpack(wave, operand, tile, [](u32 byte) { return float(i32(byte << 24) >> 24); });
    case Element::kUint8:
      return unpack(wave, operand, tile, [](u32 byte) { return float(i32(byte & 0xff)); });
    case Element::kE4m3fn:
      return unpack(wave, operand, tile, [](u32 byte) { return from_fp8<false>(byte); });
    case Element::kE4m3fnuz:
      return unpack(wave, operand, tile, [](u32 byte) { return from_fp8<true>(byte); });
  }
}

// Exact for integers too: no sum within one instruction reaches 2^24.
template <int kSide, int kDepth>
void multiply(const float (&a)[kDepth][kSide], const float (&b)[kDepth][kSide], float (&product)[kSide][kSide]) {
  using Strip = float __attribute__((ext_vector_type(16)));
  constexpr int kRows = 4;  // whose sums stay in the host's registers
  for (int row = 0; row < kSide; row += kRows) {
    for (int column = 0; column < kSide; column += 16) {
      Strip sums[kRows] = {}, strip;
      for (int k = 0; k < kDepth; ++k) {
#pragma clang fp contract(fast)
        memcpy(&strip, &b[k][column], sizeof strip);
        for (int i = 0; i < kRows; ++i) sums[i] += a[k][row + i] * strip;
      }
      for (int i = 0; i < kRows; ++i) memcpy(&product[row + i][column], &sums[i], sizeof strip);
    }
  }
}

// RDNA3 has all of K in the first group, and needs a copy of it in the second.
void require_mirrored(const Wave& wave, const Operand& operand) {
  for (int i = 0; i < operand.count; ++i) {
    const u32* lanes = wave.vector[operand.index + i];
    if (memcmp(lanes, lanes + 16, 16 * sizeof(u32))) fail("lanes 16 to 31 of a WMMA operand differ from lanes 0 to 15");
  }
}

// The scaled forms end in a power-of-two scale for A and one for B. Only one value for the whole tile is modelled.
float uniform_scale(const Wave& wave, const Instruction& instruction) {
  float scale = 1;
  for (size_t i = 4; i < instruction.operands.size(); ++i) {
    const u8 exponent = wave.read_lane(instruction.operands[i], 0);
    for_each_lane(wave.exec(), [&](int lane) {
      if (u8(wave.read_lane(instruction.operands[i], lane)) != exponent || instruction.op_sel ||
          instruction.op_sel_hi & 3) {
        fail("unknown modifier: matrix scales that vary by lane or are not in byte 0");
      }
    });
    scale = __builtin_ldexpf(scale, exponent - 127);
  }
  return scale;
}

template <Family kFamily, int kSide, int kDepth, Element kElement>
void execute_matrix(Wave& wave, const Instruction& instruction) {
  constexpr int kLanes = kFamily == Family::kMfma ? 64 : 32, kAccumulators = kSide * kSide / kLanes;
  if (wave.exec() == 0) return;
  if (wave.exec() != low_bits(kLanes)) fail("a matrix instruction needs every lane to be active");

  alignas(64) float factors[2][kDepth][kSide], product[kSide][kSide];
  for (int i = 0; i < 2; ++i) {
    const Operand& operand = instruction.operands[1 + i];
    const bool is_unsigned = instruction.opcode->traits & Opcode::kTakesSigns && !(instruction.neg_lo >> i & 1);
    if (kFamily == Family::kWmma11) require_mirrored(wave, operand);
    unpack(wave, operand, factors[i], is_unsigned ? Element::kUint8 : kElement);
  }
  multiply(factors[0], factors[1], product);

  const Operand& addend = instruction.operands[3];
  const float scale = uniform_scale(wave, instruction);
  alignas(64) u32 result[kAccumulators][kLanes];
  for (int i = 0; i < kAccumulators; ++i) {
    if (addend.kind == Operand::kVector) {
      memcpy(result[i], wave.vector[addend.index + i], sizeof result[i]);
    } else {
      for (u32& value : result[i]) value = wave.read(addend);
    }
    for (int group = 0; group < kLanes / kSide; ++group) {
      const float* row = product[row_of<kFamily, kSide>(i, group)];
      u32* sums = result[i] + group * kSide;
      for (int column = 0; column < kSide; ++column) {
        if (kElement == Element::kInt8) {
          sums[column] += i32(row[column]);
        } else {
          sums[column] = bit_cast<u32>(bit_cast<float>(sums[column]) + row[column] * scale);
        }
      }
    }
  }
  for (int i = 0; i < kAccumulators; ++i) {
    memcpy(wave.vector[instruction.operands[0].index + i], result[i], sizeof result[i]);
  }
}

void execute_wmma_int8(Wave& wave, const Instruction& instruction) {
  if (wave.target->generation == 11) return execute_matrix<Family::kWmma11, 16, 16, Element::kInt8>(wave, instruction);
  execute_matrix<Family::kWmma12, 16, 16, Element::kInt8>(wave, instruction);
}

}  // namespace

void add_matrix_opcodes(OpcodeTable& table) {
  using enum Family;
  using enum Element;
  table.add("v_mfma_i32_16x16x16i8", {execute_matrix<kMfma, 16, 16, kInt8>});
  table.add("v_mfma_i32_32x32x8i8", {execute_matrix<kMfma, 32, 8, kInt8>});
  table.add("v_mfma_i32_16x16x32_i8", {execute_matrix<kMfma, 16, 32, kInt8>});
  table.add("v_mfma_i32_32x32x16_i8", {execute_matrix<kMfma, 32, 16, kInt8>});
  table.add("v_mfma_i32_16x16x64_i8", {execute_matrix<kMfma, 16, 64, kInt8>});
  table.add("v_mfma_i32_32x32x32_i8", {execute_matrix<kMfma, 32, 32, kInt8>});
  table.add("v_mfma_f32_16x16x32_fp8_fp8 fnuz", {execute_matrix<kMfma, 16, 32, kE4m3fnuz>});
  table.add("v_mfma_f32_32x32x16_fp8_fp8 fnuz", {execute_matrix<kMfma, 32, 16, kE4m3fnuz>});
  table.add("v_mfma_f32_16x16x32_fp8_fp8", {execute_matrix<kMfma, 16, 32, kE4m3fn>});
  table.add("v_mfma_f32_32x32x16_fp8_fp8", {execute_matrix<kMfma, 32, 16, kE4m3fn>});
  table.add("v_mfma_f32_16x16x128_f8f6f4, v_mfma_scale_f32_16x16x128_f8f6f4",
            {execute_matrix<kMfma, 16, 128, kE4m3fn>, Opcode::kOwnOpSel});
  table.add("v_mfma_f32_32x32x64_f8f6f4, v_mfma_scale_f32_32x32x64_f8f6f4",
            {execute_matrix<kMfma, 32, 64, kE4m3fn>, Opcode::kOwnOpSel});
  table.add("v_wmma_i32_16x16x16_iu8", {execute_wmma_int8, Opcode::kTakesSigns});
  table.add("v_wmma_f32_16x16x16_fp8_fp8", {execute_matrix<kWmma12, 16, 16, kE4m3fn>});
}
