// Hopper's asynchronous machinery: barriers in shared memory, clusters, and the copy engine (TMA).
#pragma once

#include "hip/core/platform.h"
#include "hip/gemm/args.h"

namespace bimetal {

// True in one lane of a converged warp. Unlike `lane == 0`, it lets the compiler keep that lane's code uniform.
BIMETAL_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

BIMETAL_INLINE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The address of the same shared variable in another block of the cluster.
BIMETAL_INLINE u32 address_in_block(const void* local, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// Waits for the threads of the cluster that have not exited. It orders no memory access, which would cost 1 us.
BIMETAL_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

class Barrier {
 public:
  BIMETAL_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  static BIMETAL_INLINE void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  BIMETAL_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  BIMETAL_INLINE void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }
  BIMETAL_INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // The thread goes on, and arrives when its copies to shared memory have. This does not publish its ordinary stores.
  BIMETAL_INLINE void arrive_with_own_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Waits for the end of a phase with this parity. A new barrier counts as having ended an odd one. The long time
  // limit lets the warp sleep, where it would spin and take issue slots and power from those that multiply.
  BIMETAL_INLINE void await(u32 parity) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, %2; @!p bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity), "n"(/*nanoseconds=*/10'000'000)
        : "memory");
  }

 private:
  u64 state_;
};

// The barriers of kSlots buffers that producers fill and consumers empty in turn.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots], emptied[kSlots];

  struct Cursor {
    u32 slot = 0, lap = 0;  // only the lap's parity is kept

    BIMETAL_INLINE void advance() {
      if (++slot == kSlots) slot = 0, lap ^= 1;
    }
    BIMETAL_INLINE void skip(u32 slots) {
      lap ^= (slot + slots) / kSlots % 2;
      slot = (slot + slots) % kSlots;
    }
  };

  BIMETAL_INLINE void init(int producers, int consumers) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) filled[slot].init(producers), emptied[slot].init(consumers);
  }
  BIMETAL_INLINE void await_filled(Cursor at) { filled[at.slot].await(at.lap); }
  BIMETAL_INLINE void await_emptied(Cursor at) { emptied[at.slot].await(at.lap ^ 1); }
};

struct BoxCorner {
  int x, y, z;  // innermost first
};

BIMETAL_INLINE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

BIMETAL_INLINE void prefetch_box(const TensorMap& map, BoxCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.x), "r"(at.y),
               "r"(at.z));
}

// With kBlocks > 1 the box lands at `to`, and counts on `filled`, in every block of the cluster.
//
// What is read once is marked for early eviction. Nothing else may carry a cache hint, not even evict_normal: with
// one, boxes that many SMs want at once arrive at two thirds of the speed.
template <int kBlocks>
BIMETAL_INLINE void load_box(void* to, const TensorMap& map, BoxCorner at, Barrier& filled, bool read_once = false) {
  u64 evict_first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
#define BIMETAL_LOAD_BOX(modifiers, operands)                                                                          \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers                 \
               " [%0], [%1, {%2, %3, %4}], [%5]" operands ";" ::"r"(shared_address(to)),                               \
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&filled)), "h"(u16((1 << kBlocks) - 1)), \
               "l"(evict_first)                                                                                        \
               : "memory")
  if (kBlocks > 1) {
    BIMETAL_LOAD_BOX(".multicast::cluster", ", %6");
  } else if (read_once) {
    BIMETAL_LOAD_BOX(".L2::cache_hint", ", %7");
  } else {
    BIMETAL_LOAD_BOX("", "");
  }
#undef BIMETAL_LOAD_BOX
}

// Both addresses and the size are multiples of 16 bytes.
BIMETAL_INLINE void load_bytes(void* to, const void* from, u32 bytes, Barrier& filled) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&filled))
               : "memory");
}

// Writes to the same variable in another block of the cluster, and counts the bytes on that block's `arrived`.
BIMETAL_INLINE void send_to_block(u32 rank, void* to, Pack<u32, 4> words, Barrier& arrived) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   address_in_block(to, rank)),
               "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
               "r"(address_in_block(&arrived, rank))
               : "memory");
}

// Orders this thread's accesses to shared memory before the copy engine's.
BIMETAL_INLINE void order_before_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

BIMETAL_INLINE void store_box(const TensorMap& map, BoxCorner at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from))
      : "memory");
}

// Waits until all but this thread's last kPending stores have read their shared memory.
template <int kPending>
BIMETAL_INLINE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace bimetal
