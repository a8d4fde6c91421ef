// Scalar loads, and the global, flat, scratch and buffer instructions.
#include "instructions/transfer.h"

using std::string;

namespace {

void scalar_load(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const i64 offset = operands.size() > 2 ? wave.read(operands[2]) : 0;
  const Transfer transfer = instruction.opcode->transfer;
  const u64 address = wave.read(operands[1]) + offset + instruction.offset;
  if (address % least<int>(transfer.bytes, 4)) fail("misaligned scalar load, whose low address bits would be ignored");
  u32* destination = &wave.scalar[operands[0].index];
  *destination = 0;
  memcpy(destination, wave.memory->at(address, transfer.bytes, "scalar load"), transfer.bytes);
  if (transfer.is_signed) *destination = sign_extend(*destination, 8 * transfer.bytes);
  wave.scoreboard.issue_load(kScalarMemory, operands[0]);
}

// A per-lane pointer, or a scalar pointer plus a per-lane offset.
class GlobalAddress {
 public:
  GlobalAddress(const Wave& wave, const Instruction& instruction)
      : wave_(wave), per_lane_(instruction.operands[instruction.loads()]), base_(instruction.offset) {
    if (instruction.operands.back().kind == Operand::kScalar) base_ += wave.read(instruction.operands.back());
  }
  static const Operand& data(const Instruction& instruction) { return instruction.operands[1]; }
  u64 of(int lane) const { return base_ + wave_.read_lane(per_lane_, lane); }
  u32 bytes_in_range(int, u32 bytes) const { return bytes; }

 private:
  const Wave& wave_;
  const Operand& per_lane_;
  u64 base_;
};

// An offset into the lane's private memory: a per-lane part, a scalar part, both or neither.
class ScratchAddress {
 public:
  ScratchAddress(const Wave& wave, const Instruction& instruction)
      : ScratchAddress(wave, instruction.operands[instruction.loads()],
                       wave.read(instruction.operands.back()) + instruction.offset) {}
  static const Operand& data(const Instruction& instruction) { return instruction.operands[1]; }
  u64 of(int lane) const { return wave_.scratch + lane * wave_.scratch_bytes_per_lane + offset(lane); }
  u32 bytes_in_range(int lane, u32 bytes) const {
    const u32 size = wave_.scratch_bytes_per_lane;
    if (u64(offset(lane)) + bytes > size)
      fail("out of bounds: %u bytes at scratch offset %u of %u", bytes, offset(lane), size);
    return bytes;
  }

 protected:
  ScratchAddress(const Wave& wave, const Operand& per_lane, u32 offset)
      : wave_(wave), per_lane_(per_lane), offset_(offset) {}

 private:
  u32 offset(int lane) const { return wave_.read_lane(per_lane_, lane) + offset_; }

  const Wave& wave_;
  const Operand& per_lane_;
  u32 offset_;
};

// The same through a buffer instruction, whose scalar offset counts the bytes of the whole wave.
struct ScratchBufferAddress : ScratchAddress {
  ScratchBufferAddress(const Wave& wave, const Instruction& instruction)
      : ScratchAddress(wave, instruction.operands.end()[-3],
                       wave.read(instruction.operands.back()) / wave.lanes + instruction.offset) {}
  static const Operand& data(const Instruction& instruction) { return instruction.operands[0]; }
};

// An offset into a raw buffer. Words past its end read as zero and are not written.
class BufferAddress {
 public:
  BufferAddress(const Wave& wave, const Instruction& instruction)
      : wave_(wave), per_lane_(instruction.operands.end()[-3]), offset_(instruction.offset) {
    const int descriptor = instruction.operands.end()[-2].index;
    if (wave.scalar[descriptor + 1] >> 31) fail("unknown buffer addressing");
    base_ = (wave.pair(descriptor) & low_bits(48)) + u32(wave.read(instruction.operands.back()));
    size_ = wave.scalar[descriptor + 2];
  }
  static const Operand& data(const Instruction& instruction) { return instruction.operands[0]; }
  u64 of(int lane) const { return base_ + offset(lane); }
  u32 bytes_in_range(int lane, u32 bytes) const {
    const u32 room = size_ - least(size_, offset(lane));
    return room >= bytes ? bytes : room & ~3;
  }

 private:
  u32 offset(int lane) const { return wave_.read_lane(per_lane_, lane) + offset_; }

  const Wave& wave_;
  const Operand& per_lane_;
  u32 offset_, size_;
  u64 base_;
};

template <class Address>
const u8* read(Wave& wave, const Address& address, int lane, u32 bytes, u8 (&padded)[kMaxTransferBytes]) {
  const u32 present = address.bytes_in_range(lane, bytes);
  if (present == bytes) return wave.memory->at(address.of(lane), bytes, "load");
  memset(padded, 0, sizeof padded);
  if (present) memcpy(padded, wave.memory->at(address.of(lane), present, "load"), present);
  return padded;
}

// The lanes' data lands side by side from M0 on.
template <class Address>
void load_to_lds(Wave& wave, const Instruction& instruction) {
  const Address address(wave, instruction);
  const u32 bytes = instruction.opcode->transfer.bytes, slot = bytes > 4 ? 16 : 4;
  if (bytes < 4) fail("unknown modifier: a direct-to-LDS load of less than a word");
  const u32 first = (wave.scalar[kM0] & low_bits(18)) + instruction.offset;
  const u32 id =
      wave.lds->races.begin_write(wave.index, wave.scoreboard.issue(kVectorMemory), instruction.address, false);
  u8 padded[kMaxTransferBytes];
  for_each_lane(wave.exec(), [&](int lane) {
    wave.lds->write(id, first + lane * slot, read(wave, address, lane, bytes, padded), bytes);
  });
}

template <class Address>
void load(Wave& wave, const Instruction& instruction) {
  if (instruction.to_lds) return load_to_lds<Address>(wave, instruction);
  const Address address(wave, instruction);
  const Transfer transfer = instruction.opcode->transfer;
  u8 padded[kMaxTransferBytes];
  for_each_lane(wave.exec(), [&](int lane) {
    to_registers(wave, instruction.operands[0].index, lane, transfer,
                 read(wave, address, lane, transfer.bytes, padded));
  });
  wave.scoreboard.issue_load(kVectorMemory, loaded_field(instruction));
}

void count_store(Wave& wave) {
  if (wave.target->generation == 9) wave.scoreboard.issue(kVectorMemory);
}

template <class Address>
void store(Wave& wave, const Instruction& instruction) {
  const Address address(wave, instruction);
  for_each_lane(wave.exec(), [&](int lane) {
    Transfer transfer = instruction.opcode->transfer;
    transfer.bytes = address.bytes_in_range(lane, transfer.bytes);
    if (transfer.bytes == 0) return;
    u8* place = wave.memory->at(address.of(lane), transfer.bytes, "store");
    from_registers(wave, Address::data(instruction).index, lane, transfer, place);
  });
  count_store(wave);
}

void atomic(Wave& wave, const Instruction& instruction) {
  const GlobalAddress address(wave, instruction);
  const u32 bytes = instruction.opcode->transfer.bytes;
  for_each_lane(wave.exec(), [&](int lane) {
    if (address.of(lane) % bytes) fail("misaligned atomic at 0x%lx", address.of(lane));
    apply_atomic(wave, instruction, lane, wave.memory->at(address.of(lane), bytes, "atomic"));
  });
  if (!instruction.returns) return count_store(wave);
  wave.scoreboard.issue_load(kVectorMemory, instruction.operands[0]);
}

template <Execute kRaw, Execute kScratch>
void by_descriptor(Wave& wave, const Instruction& instruction) {
  const bool is_scratch = wave.scalar[instruction.operands.end()[-2].index + 3] & kPerLaneBuffer;
  (is_scratch ? kScratch : kRaw)(wave, instruction);
}

// The LDS opcodes take the same operands, and the low word of a flat address is the offset into LDS.
template <Execute kGlobal, Execute kLocal>
void by_aperture(Wave& wave, const Instruction& instruction) {
  const GlobalAddress address(wave, instruction);
  const auto is_lds = [&](int lane) { return address.of(lane) >> 32 == kLdsAperture >> 32; };
  u64 lds_lanes = 0;
  for_each_lane(wave.exec(), [&](int lane) { lds_lanes |= u64(is_lds(lane)) << lane; });
  if (lds_lanes && lds_lanes != wave.exec()) fail("a flat access to LDS and global memory at once is not modelled");
  (lds_lanes ? kLocal : kGlobal)(wave, instruction);
}

constexpr NamedTransfer kWords[] = {
    {"dword", "b32", {4}}, {"dwordx2", "b64", {8}}, {"dwordx3", "b96", {12}}, {"dwordx4", "b128", {16}}};
constexpr NamedTransfer kLongScalarLoads[] = {{"dwordx8", "b256", {32}}, {"dwordx16", "b512", {64}}};
constexpr NamedTransfer kNarrowLoads[] = {
    {"ubyte", "u8", {1}}, {"sbyte", "i8", {1, true}}, {"ushort", "u16", {2}}, {"sshort", "i16", {2, true}}};
constexpr NamedTransfer kHalfRegisterLoads[] = {
    {"ubyte_d16", "d16_u8", {1, false, Transfer::kLowHalf}},
    {"sbyte_d16", "d16_i8", {1, true, Transfer::kLowHalf}},
    {"short_d16", "d16_b16", {2, false, Transfer::kLowHalf}},
    {"ubyte_d16_hi", "d16_hi_u8", {1, false, Transfer::kHighHalf}},
    {"sbyte_d16_hi", "d16_hi_i8", {1, true, Transfer::kHighHalf}},
    {"short_d16_hi", "d16_hi_b16", {2, false, Transfer::kHighHalf}},
};
constexpr NamedTransfer kNarrowStores[] = {
    {"byte", "b8", {1}},
    {"short", "b16", {2}},
    {"byte_d16_hi", "d16_hi_b8", {1, false, Transfer::kHighHalf}},
    {"short_d16_hi", "d16_hi_b16", {2, false, Transfer::kHighHalf}},
};

void add_transfers(OpcodeTable& table, const string& prefix, Execute execute, u32 traits, const auto&... lists) {
  const auto add_list = [&](const auto& list) {
    for (const auto& [gfx9, gfx11, transfer] : list) {
      table.add(prefix + gfx9 + "," + prefix + gfx11, {.execute = execute, .traits = traits, .transfer = transfer});
    }
  };
  (add_list(lists), ...);
}

void add_loads_and_stores(OpcodeTable& table, const string& family, Execute load, Execute store) {
  add_transfers(table, family + "_load_", load, Opcode::kLoads, kWords, kNarrowLoads, kHalfRegisterLoads);
  add_transfers(table, family + "_store_", store, 0, kWords, kNarrowStores);
}

}  // namespace

void add_global_opcodes(OpcodeTable& table) {
  add_transfers(table, "s_load_", scalar_load, Opcode::kLoads, kWords, kLongScalarLoads, kNarrowLoads);
  add_transfers(table, "global_load_lds_", load<GlobalAddress>, Opcode::kLoads, kWords);
  add_loads_and_stores(table, "global", load<GlobalAddress>, store<GlobalAddress>);
  add_loads_and_stores(table, "scratch", load<ScratchAddress>, store<ScratchAddress>);
  add_loads_and_stores(table, "flat", by_aperture<load<GlobalAddress>, read_lds>,
                       by_aperture<store<GlobalAddress>, write_lds>);
  add_loads_and_stores(table, "buffer", by_descriptor<load<BufferAddress>, load<ScratchBufferAddress>>,
                       by_descriptor<store<BufferAddress>, store<ScratchBufferAddress>>);
  for (const auto& [gfx9, gfx11, formula] : atomic_operations()) {
    for (const char* name : {gfx9, gfx11}) {
      if (!name) continue;
      table.add(string("global_atomic_") + name, atomic_opcode(atomic, formula));
      table.add(string("flat_atomic_") + name, atomic_opcode(by_aperture<atomic, update_lds>, formula));
    }
  }
}
