// The vector ALU's integer and bit opcodes.
#include "instructions/vector.h"

namespace {

Flagged<u32> carried(u64 value) { return {u32(value), value >> 32 != 0}; }
i64 signed24(u32 x) { return sign_extend(x, 24); }
u64 unsigned24(u32 x) { return x & 0xffffff; }

u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 selector = selectors >> shift & 0xff;
    const u32 picked = bytes >> (8 * selector & 63), sign = -(bytes >> ((16 * selector + 15) & 63) & 1);
    result |= ((selector < 8 ? picked : selector < 12 ? sign : selector == 12 ? 0 : 0xff) & 0xff) << shift;
  }
  return result;
}

u32 apply_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
  }
  return result;
}

// Bits 0 and 1 of `signs` say whether the bytes of a and of b are signed.
i32 dot4(u32 a, u32 b, u32 signs) {
  i32 sum = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (signs & 1 ? i8(a >> shift) : u8(a >> shift)) * (signs & 2 ? i8(b >> shift) : u8(b >> shift));
  }
  return sum;
}

void add_moves_and_logic(VectorTable add) {
  add("v_mov_b32, v_accvgpr_read_b32, v_accvgpr_write_b32, v_accvgpr_mov_b32", [](u32 a) { return a; });
  add("v_mov_b16", [](u16 a) { return a; });
  add("v_mov_b64", [](u64 a) { return a; });
  add("v_cndmask_b32", [](u32 a, u32 b, bool second) { return second ? b : a; });
  add("v_cndmask_b16", [](u16 a, u16 b, bool second) { return second ? b : a; });
  add("v_not_b32", [](u32 a) { return ~a; });
  add("v_and_b32", [](u32 a, u32 b) { return a & b; });
  add("v_or_b32", [](u32 a, u32 b) { return a | b; });
  add("v_xor_b32", [](u32 a, u32 b) { return a ^ b; });
  add("v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  add("v_not_b16", [](u16 a) -> u16 { return ~a; });
  add("v_and_b16", [](u16 a, u16 b) -> u16 { return a & b; });
  add("v_or_b16", [](u16 a, u16 b) -> u16 { return a | b; });
  add("v_xor_b16", [](u16 a, u16 b) -> u16 { return a ^ b; });
  add("v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  add("v_xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  add("v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  add("v_bitop3_b32", [](u32 a, u32 b, u32 c, u32 table) { return apply_truth_table(a, b, c, table); }, 0, 0);
  add("v_bitop3_b16", [](u16 a, u16 b, u16 c, u32 table) -> u16 { return apply_truth_table(a, b, c, table); }, 0, 0);
}

void add_shifts_and_fields(VectorTable add) {
  add("v_lshlrev_b32", [](u32 n, u32 a) { return a << (n & 31); });
  add("v_lshrrev_b32", [](u32 n, u32 a) { return a >> (n & 31); });
  add("v_ashrrev_i32", [](u32 n, i32 a) { return a >> (n & 31); });
  add("v_lshlrev_b64", [](u32 n, u64 a) { return a << (n & 63); });
  add("v_lshrrev_b64", [](u32 n, u64 a) { return a >> (n & 63); });
  add("v_ashrrev_i64", [](u32 n, i64 a) { return a >> (n & 63); });
  add.and_packed("v_lshlrev_b16", "v_pk_lshlrev_b16", [](u16 n, u16 a) -> u16 { return a << (n & 15); });
  add.and_packed("v_lshrrev_b16", "v_pk_lshrrev_b16", [](u16 n, u16 a) -> u16 { return a >> (n & 15); });
  add.and_packed("v_ashrrev_i16", "v_pk_ashrrev_i16", [](u16 n, i16 a) -> i16 { return a >> (n & 15); });
  add("v_lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << (n & 31) | c; });
  add("v_lshl_add_u32", [](u32 a, u32 n, u32 c) { return (a << (n & 31)) + c; });
  add("v_lshl_add_u64", [](u64 a, u32 n, u64 c) { return (a << (n & 7)) + c; });
  add("v_add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << (n & 31); });
  add("v_alignbit_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64(a) << 32 | b) >> (n & 31); });
  add("v_alignbyte_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64(a) << 32 | b) >> 8 * (n & 3); });
  add("v_bfe_u32", [](u32 a, u32 first, u32 bits) { return a >> (first & 31) & ((1u << (bits & 31)) - 1); });
  add("v_bfe_i32",
      [](i32 a, u32 first, u32 bits) -> i32 { return bits & 31 ? sign_extend(a >> (first & 31), bits & 31) : 0; });
  add("v_bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  add("v_bfm_b32", [](u32 bits, u32 first) { return ((1u << (bits & 31)) - 1) << (first & 31); });
  add("v_perm_b32", [](u32 a, u32 b, u32 selectors) { return permute_bytes(a, b, selectors); });
  add("v_bfrev_b32", [](u32 a) { return __builtin_bitreverse32(a); });
  add("v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  add("v_ffbh_u32, v_clz_i32_u32", [](u32 a) { return leading_zeros(a); });
  add("v_ffbh_i32, v_cls_i32", [](i32 a) { return leading_sign_bits(a); });
  add("v_ffbl_b32, v_ctz_i32_b32", [](u32 a) { return trailing_zeros(a); });
  add("v_cvt_u32_u16", [](u16 a) -> u32 { return a; });
  add("v_cvt_i32_i16", [](i16 a) -> i32 { return a; });
  add("v_cvt_pk_i16_i32", [](i32 a, i32 b) { return pack(saturate<i16>(a), saturate<i16>(b)); });
  add("v_cvt_pk_u16_u32", [](u32 a, u32 b) { return pack(saturate<u16>(a), saturate<u16>(b)); });
  add("v_ashr_pk_i8_i32",
      [](i32 a, i32 b, u32 n) -> u16 { return u8(saturate<i8>(a >> (n & 31))) | saturate<i8>(b >> (n & 31)) << 8; });
}

void add_sums(VectorTable add) {
  add("v_add_u32, v_add_nc_u32, v_add_i32, v_add_nc_i32", [](u32 a, u32 b) { return a + b; });
  add("v_sub_u32, v_sub_nc_u32, v_sub_i32, v_sub_nc_i32", [](u32 a, u32 b) { return a - b; });
  add("v_subrev_u32, v_subrev_nc_u32", [](u32 a, u32 b) { return b - a; });
  add("v_add_u32 clamp, v_add_nc_u32 clamp", [](u32 a, u32 b) { return saturate<u32>(i64(a) + b); });
  add("v_sub_u32 clamp, v_sub_nc_u32 clamp", [](u32 a, u32 b) { return saturate<u32>(i64(a) - b); });
  add("v_subrev_u32 clamp, v_subrev_nc_u32 clamp", [](u32 a, u32 b) { return saturate<u32>(i64(b) - a); });
  add("v_add_i32 clamp, v_add_nc_i32 clamp", [](i32 a, i32 b) { return saturate<i32>(i64(a) + b); });
  add("v_sub_i32 clamp, v_sub_nc_i32 clamp", [](i32 a, i32 b) { return saturate<i32>(i64(a) - b); });
  add("v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  add("v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  add("v_sad_u32", [](u32 a, u32 b, u32 c) { return most(a, b) - least(a, b) + c; });
  add("v_add_co_u32", [](u32 a, u32 b) { return carried(u64(a) + b); });
  add("v_sub_co_u32", [](u32 a, u32 b) { return carried(u64(a) - b); });
  add("v_subrev_co_u32", [](u32 a, u32 b) { return carried(u64(b) - a); });
  add("v_addc_co_u32, v_add_co_ci_u32", [](u32 a, u32 b, bool carry) { return carried(u64(a) + b + carry); });
  add("v_subb_co_u32, v_sub_co_ci_u32", [](u32 a, u32 b, bool borrow) { return carried(u64(a) - b - borrow); });
  add("v_subbrev_co_u32, v_subrev_co_ci_u32", [](u32 a, u32 b, bool borrow) { return carried(u64(b) - a - borrow); });

  add.and_packed("v_add_u16, v_add_nc_u16, v_add_i16, v_add_nc_i16", "v_pk_add_u16, v_pk_add_i16",
                 [](u16 a, u16 b) -> u16 { return a + b; });
  add.and_packed("v_sub_u16, v_sub_nc_u16, v_sub_i16, v_sub_nc_i16", "v_pk_sub_u16, v_pk_sub_i16",
                 [](u16 a, u16 b) -> u16 { return a - b; });
  add("v_subrev_u16", [](u16 a, u16 b) -> u16 { return b - a; });
  add.and_packed("v_add_u16 clamp, v_add_nc_u16 clamp", "v_pk_add_u16 clamp",
                 [](u16 a, u16 b) { return saturate<u16>(a + b); });
  add.and_packed("v_sub_u16 clamp, v_sub_nc_u16 clamp", "v_pk_sub_u16 clamp",
                 [](u16 a, u16 b) { return saturate<u16>(a - b); });
  add.and_packed("v_add_i16 clamp, v_add_nc_i16 clamp", "v_pk_add_i16 clamp",
                 [](i16 a, i16 b) { return saturate<i16>(a + b); });
  add.and_packed("v_sub_i16 clamp, v_sub_nc_i16 clamp", "v_pk_sub_i16 clamp",
                 [](i16 a, i16 b) { return saturate<i16>(a - b); });
}

void add_products(VectorTable add) {
  add("v_mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  add("v_mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64(a) * b >> 32; });
  add("v_mul_hi_i32", [](i32 a, i32 b) -> i32 { return i64(a) * b >> 32; });
  add("v_mul_u32_u24", [](u32 a, u32 b) -> u32 { return unsigned24(a) * unsigned24(b); });
  add("v_mul_i32_i24", [](u32 a, u32 b) -> u32 { return signed24(a) * signed24(b); });
  add("v_mul_hi_u32_u24", [](u32 a, u32 b) -> u32 { return unsigned24(a) * unsigned24(b) >> 32; });
  add("v_mul_hi_i32_i24", [](u32 a, u32 b) -> u32 { return signed24(a) * signed24(b) >> 32; });
  add("v_mad_u32_u24", [](u32 a, u32 b, u32 c) -> u32 { return unsigned24(a) * unsigned24(b) + c; });
  add("v_mad_i32_i24", [](u32 a, u32 b, u32 c) -> u32 { return signed24(a) * signed24(b) + c; });
  add("v_mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32(a) * b + c; });
  add("v_mad_i32_i16", [](i16 a, i16 b, i32 c) { return a * b + c; });
  add("v_mad_u64_u32, v_mad_co_u64_u32",
      [](u32 a, u32 b, u64 c) { return Flagged{u64(a) * b + c, u64(a) * b + c < c}; });
  add("v_mad_i64_i32, v_mad_co_i64_i32",
      [](i32 a, i32 b, i64 c) { return Flagged{i64(a) * b + c, __int128(i64(a) * b) + c < 0}; });
  add.and_packed("v_mul_lo_u16", "v_pk_mul_lo_u16", [](u16 a, u16 b) -> u16 { return u32(a) * b; });
  add.and_packed("v_mad_u16, v_mad_i16, v_mad_legacy_u16, v_mad_legacy_i16", "v_pk_mad_u16, v_pk_mad_i16",
                 [](u16 a, u16 b, u16 c) -> u16 { return u32(a) * b + c; });
  add("v_dot4_i32_i8, v_dot4c_i32_i8", [](u32 a, u32 b, i32 c) { return dot4(a, b, 3) + c; });
  add("v_dot4_u32_u8", [](u32 a, u32 b, i32 c) { return dot4(a, b, 0) + c; });
  add("v_dot4_i32_iu8", [](u32 a, u32 b, i32 c, u32 signs) { return dot4(a, b, signs) + c; }, Opcode::kTakesSigns);
  add("v_dot2_i32_i16, v_dot2c_i32_i16",
      [](i32 a, i32 b, i32 c) { return i16(a) * i16(b) + (a >> 16) * (b >> 16) + c; });
  add("v_dot2_u32_u16", [](u32 a, u32 b, u32 c) { return (a & 0xffff) * (b & 0xffff) + (a >> 16) * (b >> 16) + c; });
}

template <class T>
void add_orderings(VectorTable add, const std::string& type) {
  const bool packs = sizeof(T) == 2;
  add.and_packed("v_min" + type, packs ? "v_pk_min" + type : "", [](T a, T b) { return least(a, b); });
  add.and_packed("v_max" + type, packs ? "v_pk_max" + type : "", [](T a, T b) { return most(a, b); });
  add("v_min3" + type, [](T a, T b, T c) { return least(least(a, b), c); });
  add("v_max3" + type, [](T a, T b, T c) { return most(most(a, b), c); });
  add("v_med3" + type, [](T a, T b, T c) { return median(a, b, c); });
  add("v_minmax" + type, [](T a, T b, T c) { return most(least(a, b), c); });
  add("v_maxmin" + type, [](T a, T b, T c) { return least(most(a, b), c); });
  add.comparisons<T>(type);
}

}  // namespace

void add_vector_integer_opcodes(OpcodeTable& table) {
  const VectorTable add{table};
  add_moves_and_logic(add);
  add_shifts_and_fields(add);
  add_sums(add);
  add_products(add);
  add_orderings<i16>(add, "_i16");
  add_orderings<u16>(add, "_u16");
  add_orderings<i32>(add, "_i32");
  add_orderings<u32>(add, "_u32");
  add.comparisons<i64>("_i64");
  add.comparisons<u64>("_u64");
}
