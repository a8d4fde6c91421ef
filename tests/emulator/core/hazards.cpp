#include "core/hazards.h"

#include <cstring>

namespace {

struct Halves {
  int begin, end;
};

Halves halves_of(const Operand& operand) {
  if (!operand.is_register()) return {0, 0};
  const int first = 2 * (operand.index + (operand.kind == Operand::kVector ? kScalarRegisters : 0));
  if (operand.bits == 32) return {first, first + 2 * operand.count};
  return {first + operand.shift / 16, first + operand.shift / 16 + 1};
}

[[noreturn]] void report_early_use(int half, Ticket ticket) {
  constexpr const char* kLoads[] = {"global", "LDS", "scalar"};
  const int index = half / 2, vector = index - kScalarRegisters;
  fail("missing waitcnt: %c%d is used while its %s load is in flight",
       vector < 0 ? 's' : "va"[vector / kFirstAccumulator], vector < 0 ? index : vector % kFirstAccumulator,
       kLoads[ticket.queue]);
}

}  // namespace

void Scoreboard::reset() { memset(this, 0, sizeof *this); }

Ticket Scoreboard::issue_load(Queue queue, const Operand& destination) {
  const Ticket ticket = issue(queue);
  const auto [begin, end] = halves_of(destination);
  for (int half = begin; half < end; ++half) {
    if (writers_[half].queue != queue && !has_returned(writers_[half])) report_early_use(half, writers_[half]);
    writers_[half] = ticket;
  }
  return ticket;
}

void Scoreboard::wait(Queue queue, u32 still_in_flight) {
  if (queue == kScalarMemory && still_in_flight > 0) return;  // any of them may be the ones in flight
  if (issued_[queue] - returned_[queue] > still_in_flight) returned_[queue] = issued_[queue] - still_in_flight;
}

void Scoreboard::check(const Instruction& instruction) const {
  if (memcmp(issued_, returned_, sizeof issued_) == 0) return;
  for (size_t i = instruction.loads(); i < instruction.operands.size(); ++i) {
    const auto [begin, end] = halves_of(instruction.operands[i]);
    for (int half = begin; half < end; ++half) {
      if (!has_returned(writers_[half])) report_early_use(half, writers_[half]);
    }
  }
  if (instruction.partner) check(*instruction.partner);
}

void Scoreboard::arrive() { memcpy(arrived_, returned_, sizeof arrived_); }
void Scoreboard::publish() { memcpy(published_, arrived_, sizeof published_); }

void RaceDetector::reset(u32 bytes, std::vector<const Scoreboard*> waves) {
  waves_ = std::move(waves);
  writes_.assign(1, Write{});
  last_write_.assign(bytes, 0);
  last_read_.assign(bytes, 0);
  interval_ = kNextInterval;
}

u32 RaceDetector::begin_write(int wave, Ticket ticket, u32 pc, bool atomic) {
  writes_.push_back({wave, ticket, pc, atomic});
  return writes_.size() - 1;
}

// A wave's LDS instructions run in order, but its direct-to-LDS loads do not keep that order.
bool RaceDetector::is_visible(u32 id, int wave) const {
  const Write& write = writes_[id];
  if (write.wave != wave) return waves_[write.wave]->is_published(write.ticket);
  return write.ticket.queue == kLds || waves_[wave]->has_returned(write.ticket);
}

void RaceDetector::report(const char* access, u32 address, int wave) const {
  const Write& write = writes_[last_write_[address]];
  fail("LDS race: %s of byte %u, which wave %d wrote at pc 0x%x with no %s since", access, address, write.wave,
       write.pc, write.wave == wave ? "waitcnt" : "waitcnt and barrier");
}

void RaceDetector::write(u32 id, u32 address, u32 bytes, bool changes_value) {
  const Write write = writes_[id];
  const u32 own_read = interval_ + write.wave;
  u32 checked = 0;
  for (u32 byte = address; byte < address + bytes; ++byte) {
    if (last_read_[byte] >= interval_ && last_read_[byte] != own_read) {
      fail("LDS race: write of byte %u, which another wave read with no barrier since", byte);
    }
    if (last_write_[byte] != checked) {
      const Write& earlier = writes_[checked = last_write_[byte]];
      const bool commutes = write.atomic ? earlier.atomic : !changes_value;
      const bool in_order = earlier.wave == write.wave && earlier.ticket.queue == write.ticket.queue;
      if (!commutes && !in_order && !is_visible(checked, write.wave)) report("write", byte, write.wave);
    }
    last_write_[byte] = id;
  }
}

// The hottest loop of a GEMM. A fixed size and the one-writer shortcut let it compile to a few SIMD instructions.
template <u32 kBytes>
void RaceDetector::read_bytes(int wave, u32 address) {
  const u32* writes = &last_write_[address];
  u32 differences = 0;
  for (u32 i = 0; i < kBytes; ++i) differences |= writes[i] ^ writes[0];
  for (u32 i = 0; i < (differences ? kBytes : 1); ++i) {
    if (!is_visible(writes[i], wave)) report("read", address + i, wave);
  }
  u32* reads = &last_read_[address];
  const u32 interval = interval_, own = interval + wave;
  for (u32 i = 0; i < kBytes; ++i) reads[i] = reads[i] >= interval && reads[i] != own ? interval + kSeveralWaves : own;
}

void RaceDetector::read(int wave, u32 address, u32 bytes) {
  if (bytes == 16) return read_bytes<16>(wave, address);
  if (bytes == 8) return read_bytes<8>(wave, address);
  if (bytes == 4) return read_bytes<4>(wave, address);
  for (u32 i = 0; i < bytes; ++i) read_bytes<1>(wave, address + i);
}
