// Memory operations take effect at once in the interpreter. These checks find the code that relies on that.
#pragma once

#include <vector>

#include "core/instruction.h"

// Operations return in order within a queue, except scalar loads. Stores share kVectorMemory on gfx9 only.
enum Queue : u8 { kVectorMemory, kLds, kScalarMemory, kQueues };

// An operation's place in its queue. Number 0 has always returned.
struct Ticket {
  u32 number : 30;
  u32 queue : 2;
};

// One wave's operations in flight, and the registers that they have yet to write.
class Scoreboard {
 public:
  void reset();
  Ticket issue(Queue queue) { return {++issued_[queue], queue}; }
  Ticket issue_load(Queue queue, const Operand& destination);
  void wait(Queue queue, u32 still_in_flight);
  void check(const Instruction& instruction) const;
  bool has_returned(Ticket ticket) const { return ticket.number <= returned_[ticket.queue]; }

  // Other waves may see what had returned when this one arrived at a barrier, once that barrier opens.
  void arrive();
  void publish();
  bool is_published(Ticket ticket) const { return ticket.number <= published_[ticket.queue]; }

 private:
  u32 issued_[kQueues], returned_[kQueues], arrived_[kQueues], published_[kQueues];
  Ticket writers_[2 * (kScalarRegisters + kVectorRegisters)];  // by half register, for the d16 loads
};

// Finds LDS bytes that two waves use, one of them to write, with no barrier between.
class RaceDetector {
 public:
  void reset(u32 bytes, std::vector<const Scoreboard*> waves);
  void pass_barrier() { interval_ += kNextInterval; }

  // Names one instruction's writes.
  u32 begin_write(int wave, Ticket ticket, u32 pc, bool atomic);
  void write(u32 id, u32 address, u32 bytes, bool changes_value);
  void read(int wave, u32 address, u32 bytes);

 private:
  struct Write {
    int wave;
    Ticket ticket;
    u32 pc;
    bool atomic;
  };
  static constexpr u32 kSeveralWaves = 0xff, kNextInterval = 0x100;

  bool is_visible(u32 id, int wave) const;
  [[noreturn]] void report(const char* access, u32 address, int wave) const;
  template <u32 kBytes>
  void read_bytes(int wave, u32 address);

  std::vector<const Scoreboard*> waves_;
  std::vector<Write> writes_;
  std::vector<u32> last_write_;  // by byte: an index into writes_, or 0
  std::vector<u32> last_read_;   // by byte: the interval between barriers, plus the wave or kSeveralWaves
  u32 interval_;
};
