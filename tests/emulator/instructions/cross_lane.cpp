// Moves between lanes and between registers.
#include "core/wave.h"

namespace {

// Sets operand 0 to `value(lane)` in the active lanes, reading everything before writing anything.
template <class Value>
void assign(Wave& wave, const Operand& destination, Value value) {
  u32 values[kMaxLanes];
  for_each_lane(wave.exec(), [&](int lane) { values[lane] = value(lane); });
  for_each_lane(wave.exec(), [&](int lane) { wave.vector[destination.index][lane] = values[lane]; });
}

u32 read_if_active(const Wave& wave, const Operand& operand, int lane) {
  return wave.exec() >> lane & 1 ? wave.read_lane(operand, lane) : 0;
}

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.exec() ? std::countr_zero(wave.exec()) : 0;
  wave.write(instruction.operands[0], wave.read_lane(instruction.operands[1], lane));
}

void read_lane(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  wave.write(operands[0], wave.read_lane(operands[1], wave.read(operands[2]) % wave.lanes));
}

void write_lane(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  wave.vector[operands[0].index][wave.read(operands[2]) % wave.lanes] = wave.read(operands[1]);
}

template <int kFirstLane>
void count_lower_lanes(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  assign(wave, operands[0], [&](int lane) {
    const u32 lower = low_bits(lane) >> kFirstLane & wave.read_lane(operands[1], lane);
    return std::popcount(lower) + wave.read_lane(operands[2], lane);
  });
}

void backward_permute(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  assign(wave, operands[0], [&](int lane) {
    return read_if_active(wave, operands[2], (wave.read_lane(operands[1], lane) + instruction.offset) / 4 % wave.lanes);
  });
  wave.scoreboard.issue_load(kLds, operands[0]);
}

void swizzle(Wave& wave, const Instruction& instruction) {
  const u32 pattern = instruction.immediate;
  if (pattern >= 0xc000) fail("unknown modifier: the rotate and FFT swizzles");
  assign(wave, instruction.operands[0], [&](int lane) {
    const int in_quad = (lane & ~3) | (pattern >> 2 * (lane & 3) & 3);
    const int by_masks = (lane & 32) | ((((lane & pattern) | pattern >> 5) ^ pattern >> 10) & 31);
    return read_if_active(wave, instruction.operands[1], pattern & 0x8000 ? in_quad : by_masks);
  });
  wave.scoreboard.issue_load(kLds, instruction.operands[0]);
}

// Operands 2 and 3 hold a lane number for each lane of a row. op_sel holds the two DPP flags.
template <int kOtherRow>
void permute_in_rows(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const u64 selectors = u32(wave.read(operands[2])) | wave.read(operands[3]) << 32;
  const bool read_inactive = instruction.op_sel & 1, zero_invalid = instruction.op_sel & 2;
  assign(wave, operands[0], [&](int lane) -> u32 {
    const int from = ((lane & ~15) ^ kOtherRow) | (selectors >> 4 * (lane & 15) & 15);
    if (read_inactive || wave.exec() >> from & 1) return wave.read_lane(operands[1], from);
    return zero_invalid ? 0 : wave.read_lane(operands[0], lane);
  });
}

// Swaps operand 0's odd groups of kLanes lanes with operand 1's even groups.
template <int kLanes>
void swap_groups(Wave& wave, const Instruction& instruction) {
  u32 *first = wave.vector[instruction.operands[0].index], *second = wave.vector[instruction.operands[1].index];
  for_each_lane(wave.exec(), [&](int lane) {
    if (lane & kLanes) std::swap(first[lane], second[lane - kLanes]);
  });
}

void swap_registers(Wave& wave, const Instruction& instruction) {
  const Operand &a = instruction.operands[0], &b = instruction.operands[1];
  for_each_lane(wave.exec(), [&](int lane) {
    u32 &first = wave.vector[a.index][lane], &second = wave.vector[b.index][lane];
    const u32 difference = (first >> a.shift ^ second >> b.shift) & low_bits(a.bits);
    first ^= difference << a.shift;
    second ^= difference << b.shift;
  });
}

void move_pair(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  for_each_lane(wave.exec(), [&](int lane) {
    const u32 low = wave.read_lane(operands[1], lane) >> (instruction.op_sel & 1 ? 32 : 0);
    const u32 high = wave.read_lane(operands[2], lane) >> (instruction.op_sel & 2 ? 32 : 0);
    wave.vector[operands[0].index][lane] = low;
    wave.vector[operands[0].index + 1][lane] = high;
  });
}

}  // namespace

bool set_dpp_pattern(Dpp& dpp, std::string_view name, const std::vector<int>& arguments) {
  const int n = arguments.empty() ? 0 : arguments[0];
  for (int lane = 0; lane < kMaxLanes; ++lane) {
    const int row = lane & ~15, column = lane & 15;
    i8& source = dpp.source[lane];
    if (name == "quad_perm") {
      source = (lane & ~3) + arguments[lane & 3];
    } else if (name == "dpp8") {
      source = (lane & ~7) + arguments[lane & 7];
      dpp.zero_invalid = true;
    } else if (name == "row_shl") {
      source = column + n < 16 ? lane + n : -1;
    } else if (name == "row_shr") {
      source = column >= n ? lane - n : -1;
    } else if (name == "row_ror") {
      source = row + ((column - n) & 15);
    } else if (name == "row_mirror") {
      source = lane ^ 15;
    } else if (name == "row_half_mirror") {
      source = lane ^ 7;
    } else if (name == "row_xmask") {
      source = lane ^ n;
    } else if (name == "row_share" || name == "row_newbcast") {
      source = row + n;
    } else if (name == "row_bcast") {
      source = n == 15 ? row - 1 : lane >= 32 ? 31 : -1;
    } else if (name == "wave_shl") {
      source = lane < 63 ? lane + 1 : -1;
    } else if (name == "wave_shr") {
      source = lane - 1;
    } else if (name == "wave_rol" || name == "wave_ror") {
      source = (lane + (name == "wave_rol" ? 1 : -1)) & 63;
    } else {
      return false;
    }
  }
  return true;
}

void add_cross_lane_opcodes(OpcodeTable& table) {
  table.add("v_readfirstlane_b32", {read_first_lane});
  table.add("v_readlane_b32", {read_lane});
  table.add("v_writelane_b32", {write_lane});
  table.add("v_mbcnt_lo_u32_b32", {count_lower_lanes<0>});
  table.add("v_mbcnt_hi_u32_b32", {count_lower_lanes<32>});
  table.add("ds_bpermute_b32", {backward_permute, Opcode::kLoads});
  table.add("ds_swizzle_b32", {swizzle, Opcode::kLoads});
  table.add("v_permlane16_b32", {permute_in_rows<0>, Opcode::kOwnOpSel});
  table.add("v_permlanex16_b32", {permute_in_rows<16>, Opcode::kOwnOpSel});
  table.add("v_permlane16_swap_b32", {swap_groups<16>});
  table.add("v_permlane32_swap_b32", {swap_groups<32>});
  table.add("v_swap_b32, v_swap_b16", {swap_registers});
  table.add("v_pk_mov_b32", {move_pair, Opcode::kOwnOpSel});
}
