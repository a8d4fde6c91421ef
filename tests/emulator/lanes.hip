// Small kernels for what has no host equivalent: traffic between lanes, memory instructions and FP8 conversions.

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
template <class T, int N>
using Vector __attribute__((ext_vector_type(N))) = T;

#define KERNEL extern "C" __attribute__((global)) void
#define SHARED __attribute__((shared))
#define THREAD __builtin_amdgcn_workitem_id_x()
#define GROUP __builtin_amdgcn_workgroup_id_x()

__attribute__((device)) inline void synchronize() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KERNEL exchange(const int* in, int* out) {
  const int value = in[THREAD];
  out += THREAD * 12;
  out[0] = __builtin_amdgcn_ds_bpermute((THREAD ^ 21) * 4, value);
  out[1] = __builtin_amdgcn_ds_swizzle(value, 0x1f | 9 << 10);
  out[2] = __builtin_amdgcn_ds_swizzle(value, 0x801b);
  out[3] = __builtin_amdgcn_update_dpp(-1, value, 0xb1, 15, 15, false);
  out[4] = __builtin_amdgcn_update_dpp(-1, value, 0x113, 15, 15, false);
  out[5] = __builtin_amdgcn_update_dpp(-1, value, 0x102, 15, 15, true);
  out[6] = __builtin_amdgcn_update_dpp(-1, value, 0x125, 15, 15, false);
  out[7] = __builtin_amdgcn_update_dpp(-1, value, 0x140, 15, 15, false);
  out[8] = __builtin_amdgcn_update_dpp(-1, value, 0x141, 15, 5, false);
  out[9] = __builtin_amdgcn_readlane(value, 7);
  out[10] = __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0));
  out[11] = __builtin_popcountll(__builtin_amdgcn_ballot_w64(value > 0));
}

// Reverses 256 elements through LDS.
template <class T>
__attribute__((device)) void reverse(const T* in, T* out) {
  extern SHARED __attribute__((aligned(16))) char dynamic[];
  T* staged = reinterpret_cast<T*>(dynamic);
  staged[THREAD] = in[THREAD];
  synchronize();
  out[THREAD] = staged[255 - THREAD];
}
struct Words3 {
  u32 words[3];
};
KERNEL reverse1(const u8* in, u8* out) { reverse(in, out); }
KERNEL reverse2(const u16* in, u16* out) { reverse(in, out); }
KERNEL reverse4(const u32* in, u32* out) { reverse(in, out); }
KERNEL reverse8(const u64* in, u64* out) { reverse(in, out); }
KERNEL reverse12(const Words3* in, Words3* out) { reverse(in, out); }
KERNEL reverse16(const Vector<u32, 4>* in, Vector<u32, 4>* out) { reverse(in, out); }

// Separate narrow loads into one register, and narrow stores out of one, become the d16 forms.
KERNEL gather_halves(const i8* in, Vector<short, 2>* out, short* sums) {
  const Vector<short, 2> pair = {in[THREAD], in[THREAD + 64]};
  out[THREAD] = pair;
  sums[THREAD] = (pair + pair.yx).y;
}

// Every workgroup publishes a value, and the last to arrive sums them all.
KERNEL last_arriver(const int* in, int* slices, int* totals, int groups) {
  SHARED int arrival, group_sum;
  if (THREAD == 0) group_sum = 0;
  synchronize();
  const int value = in[GROUP * 128 + THREAD];
  __hip_atomic_fetch_add(&group_sum, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  __hip_atomic_fetch_max(&totals[1], value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  synchronize();
  if (THREAD == 0) {
    slices[GROUP] = group_sum;
    arrival = __hip_atomic_fetch_add(&totals[0], 1, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
  }
  synchronize();
  if (arrival != groups - 1 || THREAD != 127) return;
  int sum = 0;
  for (int group = 0; group < groups; ++group) sum += slices[group];
  totals[2] = sum;
  totals[3] = GROUP;
}

// An index that varies by lane puts the array in scratch.
KERNEL private_array(const int* in, int* out) {
  int values[100];
  for (int i = 0; i < 100; ++i) values[i] = in[100 * THREAD + i];
  values[THREAD] += 1;
  out[THREAD] = values[THREAD] + values[99 - THREAD] + values[0];
}

// A pointer that may be to LDS or to global memory makes flat instructions.
KERNEL either_memory(const int* in, int* staging, int* out, int use_lds) {
  SHARED int staged[64];
  int* place = use_lds ? staged : staging;
  place[THREAD] = in[THREAD];
  synchronize();
  out[THREAD] = place[63 - THREAD];
}

__attribute__((device)) int table[4] = {2, 3, 5, 7};
KERNEL look_up(int* out) { out[THREAD] = table[THREAD & 3]; }

KERNEL transcendental(const float* in, float* out) {
  const float x = in[THREAD];
  out[THREAD] = __builtin_amdgcn_rcpf(1 + __builtin_amdgcn_exp2f(x)) + __builtin_expf(x) + __builtin_log2f(x * x);
}

#ifdef __GFX9__
#ifdef __gfx950__
#define DIRECT_BYTES 16
#else
#define DIRECT_BYTES 4
#endif
// Reverses 128 elements, which go straight from global memory to LDS.
KERNEL reverse_direct(Vector<u8, DIRECT_BYTES>* in, Vector<u8, DIRECT_BYTES>* out, int waits) {
  SHARED Vector<u8, DIRECT_BYTES> staged[128];
  __builtin_amdgcn_global_load_lds((__attribute__((address_space(1))) void*)(in + THREAD),
                                   (__attribute__((address_space(3))) void*)(staged + (THREAD & 64)), DIRECT_BYTES, 0,
                                   0);
  if (waits) asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
  asm volatile("s_barrier" ::: "memory");
  out[THREAD] = staged[127 - THREAD];
}
#endif

#if defined(__gfx942__) || defined(__gfx950__) || defined(__gfx1201__)
KERNEL fp8_round_trip(const float* in, u32* packed, float* out) {
  const u32 i = GROUP * 64 + THREAD;
  int word = __builtin_amdgcn_cvt_pk_fp8_f32(in[4 * i], in[4 * i + 1], 0, false);
  word = __builtin_amdgcn_cvt_pk_fp8_f32(in[4 * i + 2], in[4 * i + 3], word, true);
  packed[i] = word;
  out[4 * i] = __builtin_amdgcn_cvt_f32_fp8(word, 0);
  out[4 * i + 1] = __builtin_amdgcn_cvt_f32_fp8(word, 1);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(word, true);
  out[4 * i + 2] = high[0];
  out[4 * i + 3] = high[1];
}
#endif

#ifdef __GFX9__
// So long a vector, with an index that all lanes share, is read by register indexing.
KERNEL pick(const Vector<u32, 32>* in, u32* out, int index) {
  const Vector<u32, 32> sums = in[THREAD] + in[THREAD + 64];
  out[THREAD] = sums[index] + sums[0];
}
#endif
