#include "core/memory.h"

#include <algorithm>
#include <cstring>

void GlobalMemory::remove(Range range) {
  if (auto found = std::ranges::find(ranges_, range); found != ranges_.end()) ranges_.erase(found);
  recent_ = {};
}

bool GlobalMemory::holds(u64 address, u64 bytes) {
  for (auto range = ranges_.rbegin(); range != ranges_.rend(); ++range) {
    if (range->holds(address, bytes)) return recent_ = *range, true;
  }
  return false;
}

void GlobalMemory::report(u64 address, u32 bytes, const char* access) const {
  const auto distance = [&](Range range) {
    return address < range.begin ? range.begin - address : address - std::min(address, range.end);
  };
  const Range nearest = std::ranges::min(ranges_, {}, distance);  // never empty: the kernel's arguments are there
  fail("out of bounds: %u-byte %s at 0x%lx, which is offset %ld of the nearest range, of %lu bytes", bytes, access,
       address, i64(address - nearest.begin), nearest.end - nearest.begin);
}

void Lds::reset(u32 bytes, std::vector<const Scoreboard*> waves) {
  size_ = bytes;
  words_.assign((bytes + 3) / 4, kPoison);
  races.reset(bytes, std::move(waves));
}

u8* Lds::at(u32 address, u32 bytes) {
  if (u64(address) + bytes > size_) fail("out of bounds: %u bytes at LDS offset %u of %u", bytes, address, size_);
  return reinterpret_cast<u8*>(words_.data()) + address;
}

const u8* Lds::read(int wave, u32 address, u32 bytes) {
  const u8* data = at(address, bytes);
  if (detect_races) races.read(wave, address, bytes);
  return data;
}

void Lds::write(u32 write_id, u32 address, const void* data, u32 bytes) {
  u8* place = at(address, bytes);
  if (detect_races) races.write(write_id, address, bytes, memcmp(place, data, bytes) != 0);
  memcpy(place, data, bytes);
}
