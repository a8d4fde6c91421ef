// Ordinary C++ that is compiled twice, for a GPU and for the host. The host's answers are the interpreter's oracle.

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f16 = _Float16;
template <class T, int N>
using Vector __attribute__((ext_vector_type(N))) = T;

#ifdef __HIP_DEVICE_COMPILE__
#define INLINE __attribute__((device, always_inline)) inline
#else
#define INLINE inline
#endif

constexpr int kResults = 128;

template <class To, class From>
INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}
// For finite values. A host without the instruction would call a function that libgcc has only from version 13.
INLINE u16 bfloat16_bits(float x) {
#ifdef __HIP_DEVICE_COMPILE__
  return as<u16>(__bf16(x));
#else
  return (as<u32>(x) + 0x7fff + (as<u32>(x) >> 16 & 1)) >> 16;
#endif
}
template <class T>
INLINE T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T most(T a, T b) {
  return a > b ? a : b;
}

struct Results {
  u32* next;
  INLINE void word(u32 value) { *next++ = value; }
  INLINE void wide(u64 value) { word(value), word(value >> 32); }
  // NaN payloads differ between machines.
  INLINE void real(float value) { word(value != value ? 1 : as<u32>(value)); }
  INLINE void half(f16 value) { word(value != value ? 1 : as<u16>(value)); }
};

INLINE void integers(u32 a, u32 b, u32 c, Results& out) {
  const i32 x = a, y = b, z = c;
  const u32 divisor = (b >> (c & 31)) | 1;
  for (u32 value : (u32[]){a + b + c, a - b, a * b + c, (a << 3) + b, (a + b) << 2, (a << (c & 31)) | b, (a & b) | c}) {
    out.word(value);
  }
  out.word(a ^ b ^ c), out.word((a & b) | (~a & c)), out.word(~(a | b) ^ c), out.word((a ^ b) + c);
  out.word(a / divisor), out.word(a % divisor), out.word((x | 1) / i32(divisor)), out.word(x % 7);
  out.word(x >> (b & 31)), out.word((a >> 5) & 0x7ff), out.word(i32(a << 7) >> 20);
  out.word((a & 0xffffff) * (b & 0xffff) + c), out.word((x >> 8) * (y >> 12));
  out.word(least(x, least(y, z))), out.word(most(a, most(b, c))), out.word(least(most(x >> 20, -127), 127));
  out.word(__builtin_popcount(a) + __builtin_clz(b | 1) + __builtin_ctz(c | 1u << 31));
  out.word(__builtin_bswap32(a)), out.word(__builtin_bitreverse32(b)), out.word(__builtin_rotateleft32(a, b));
  out.word(__builtin_elementwise_sub_sat(a, b)), out.word(__builtin_elementwise_add_sat(x, y));
  out.word(__builtin_elementwise_abs(x >> 1));

  const u64 p = u64(a) << 32 | b, q = u64(c) << 32 | a;
  out.wide(p + q), out.wide(p - q), out.wide(p * q), out.wide(i64(x) * y + p), out.wide((p << 2) + q);
  out.wide(p << (c & 63)), out.wide(p >> (c & 63)), out.wide(i64(p) >> (c & 63)), out.wide(least<i64>(p, q));
  out.wide(p / (q >> (b & 63) | 1)), out.wide(i64(p | 1) % i64(q >> (b & 63) | 1));
}

INLINE void narrow_integers(u32 a, u32 b, u32 c, Results& out) {
  const auto p = as<Vector<u16, 2>>(a), q = as<Vector<u16, 2>>(b);
  const auto s = as<Vector<i8, 4>>(a), t = as<Vector<i8, 4>>(b);
  out.word(as<u32>(p * q + p.yx)), out.word(as<u32>((p - q.yy) >> 3));
  out.word(as<u32>(__builtin_elementwise_max(as<Vector<i16, 2>>(a), as<Vector<i16, 2>>(c))));
  out.word(as<u32>(s + t)), out.word(as<u32>(s * t)), out.word(as<u32>(s >> 2)), out.word(as<u32>(s < t));
  out.word(as<u32>(__builtin_shufflevector(s, t, 6, 1, 4, 3)));
  out.word(u16(u32(p.x) * q.y + c)), out.word(least<i16>(p.y, q.x)), out.word(u16(p.x / (q.y | 1)));
  out.word(s.x * t.x + s.y * t.y + s.z * t.z + s.w * t.w + c);
  out.word(as<u32>(as<Vector<u8, 4>>(a) == 0x80 ? Vector<u8, 4>(0) : as<Vector<u8, 4>>(a)));
}

INLINE void floats(u32 a, u32 b, u32 c, Results& out) {
  const float x = as<float>(a), y = as<float>(b), z = as<float>(c), small = float(i32(a)) * 0x1p-23f;
  out.real(x + y), out.real(-x * __builtin_fabsf(y)), out.real(z - x), out.real(x / y), out.real(1 / z);
  out.real(small / 127), out.real(__builtin_fmaf(x, y, z)), out.real(__builtin_fmaf(x, 1.7f, y));
  out.real(__builtin_sqrtf(x)), out.real(__builtin_rintf(small)), out.real(__builtin_floorf(small));
  out.real(__builtin_truncf(small)), out.real(__builtin_ceilf(small)), out.real(__builtin_ldexpf(small, i8(b)));
  out.real(__builtin_fmaxf(__builtin_fabsf(x * 3), __builtin_fmaxf(__builtin_fabsf(y * 3), small)));
  out.real(__builtin_fminf(__builtin_fmaxf(small, -127), 127)), out.real(__builtin_copysignf(small, y));
  out.real(float(a)), out.real(float(u8(b >> 8))), out.real(float(i8(b >> 16))), out.real(float(i64(u64(a) << 20)));
  out.word(i32(small)), out.word(u32(__builtin_fabsf(small)));
  out.word((x < y) | (x >= z) << 1 | !(y > z) << 2 | (x == y) << 3 | __builtin_isunordered(x, z) << 4);
  out.word(__builtin_isinf(x) | __builtin_isnormal(y) << 1 | __builtin_isfinite(z) << 2);

  const Vector<float, 2> pair = Vector<float, 2>{x, small} * Vector<float, 2>{z, z} + Vector<float, 2>{y, -x};
  const Vector<float, 2> by_high = __builtin_elementwise_fma(Vector<float, 2>{y, z}, pair.yy, pair);
  out.real(pair.x), out.real(pair.y), out.real(by_high.x), out.real(by_high.y);

  const auto h = as<Vector<f16, 2>>(b), g = as<Vector<f16, 2>>(c);
  out.half(f16(x)), out.half(f16(small)), out.real(float(h.x) * float(h.y)), out.half(h.x + g.y), out.half((h * g).y);
  out.word(as<u32>(__builtin_convertvector(Vector<float, 2>{small, small * 300}, Vector<f16, 2>)));
  out.half(h.y / g.x);
  out.word(bfloat16_bits(small)), out.real(float(as<__bf16>(u16(c))) * 2);
}

INLINE void evaluate(const u32* in, u32* results) {
  const u32 a = in[0], b = in[1], c = in[2];
  Results out{results};
  integers(a, b, c, out);
  narrow_integers(a, b, c, out);
  floats(a, b, c, out);
  u32 state = a;
  for (u32 trip = 0; trip < (b & 15); ++trip) {  // lanes leave at different times
    if (state % 5 == 0) break;
    state = state & 1 ? 3 * state + c : state / (trip + 2);
  }
  out.word(state);
}

#ifdef __HIP_DEVICE_COMPILE__
extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 64))) void per_lane(const u32* in, u32* out) {
  const u32 i =
      __builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + __builtin_amdgcn_workitem_id_x();
  evaluate(in + 3 * i, out + kResults * i);
}

// The inputs are the same in every lane, so the compiler uses the scalar unit wherever it can.
extern "C" __attribute__((global)) void per_group(const u32* __restrict in, u32* __restrict out) {
  const u32 i = __builtin_amdgcn_workgroup_id_x();
  evaluate(in + 3 * i, out + kResults * i);
}
#else
extern "C" void on_host(const u32* in, u32* out, int count) {
  for (int i = 0; i < count; ++i) evaluate(in + 3 * i, out + kResults * i);
}
#endif
