// Runs a grid: one workgroup at a time, and within it one wave at a time from barrier to barrier.
#pragma once

#include <array>

#include "core/code_object.h"

struct Schedule {
  enum Order { kForward, kReverse, kShuffled } order = kShuffled;
  u64 seed = 0;
  bool detect_races = true;
  u64 instruction_limit = 50'000'000;  // for one workgroup, to end a wait for another that has not started
};

struct Launch {
  const Kernel& kernel;
  std::array<u32, 3> grid, block;
  u32 dynamic_lds_bytes;
  std::string_view arguments;
};

// Returns the number of instructions run, or throws a Fault that says where it happened.
u64 dispatch(const Launch& launch, const Schedule& schedule, GlobalMemory& memory);
