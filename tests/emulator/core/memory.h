// Device memory is the process's own, but a kernel may touch only the ranges that it has been given.
#pragma once

#include <vector>

#include "core/hazards.h"

struct Range {
  u64 begin = 0, end = 0;

  bool holds(u64 address, u64 bytes) const { return address >= begin && address <= end && bytes <= end - address; }
  bool operator==(const Range&) const = default;
};

class GlobalMemory {
 public:
  void add(Range range) { ranges_.push_back(range); }
  void remove(Range range);
  bool holds(u64 address, u64 bytes);

  u8* at(u64 address, u32 bytes, const char* access) {
    if (!recent_.holds(address, bytes) && !holds(address, bytes)) report(address, bytes, access);
    return reinterpret_cast<u8*>(address);
  }

 private:
  [[noreturn]] void report(u64 address, u32 bytes, const char* access) const;

  std::vector<Range> ranges_;  // they overlap where tensors are views of one another
  Range recent_;
};

class Lds {
 public:
  void reset(u32 bytes, std::vector<const Scoreboard*> waves);
  const u8* read(int wave, u32 address, u32 bytes);
  void write(u32 write_id, u32 address, const void* data, u32 bytes);
  u8* at(u32 address, u32 bytes);  // checks bounds, not races

  RaceDetector races;
  bool detect_races = true;

 private:
  std::vector<u32> words_;
  u32 size_ = 0;
};
