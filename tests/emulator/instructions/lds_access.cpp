// LDS reads, writes and atomics.
#include "instructions/transfer.h"

using std::string;

namespace {

// One offset, or two for the two-address opcodes.
struct Offsets {
  int count;
  u32 bytes[2];
};

Offsets offsets_of(const Instruction& instruction) {
  const u32 stride = instruction.opcode->transfer.pair_stride;
  if (stride) return {2, {instruction.offset0 * stride, instruction.offset1 * stride}};
  return {1, {u32(instruction.offset)}};
}

}  // namespace

void read_lds(Wave& wave, const Instruction& instruction) {
  const Transfer transfer = instruction.opcode->transfer;
  const Offsets offsets = offsets_of(instruction);
  const int destination = instruction.operands[0].index;
  const u32* addresses = wave.vector[instruction.operands[1].index];
  for_each_lane(wave.exec(), [&](int lane) {
    const u32 address = addresses[lane];  // the first read may overwrite it
    for (int i = 0; i < offsets.count; ++i) {
      const u8* data = wave.lds->read(wave.index, address + offsets.bytes[i], transfer.bytes);
      to_registers(wave, destination + i * transfer.bytes / 4, lane, transfer, data);
    }
  });
  wave.scoreboard.issue_load(kLds, loaded_field(instruction));
}

void write_lds(Wave& wave, const Instruction& instruction) {
  const Transfer transfer = instruction.opcode->transfer;
  const Offsets offsets = offsets_of(instruction);
  const u32* addresses = wave.vector[instruction.operands[0].index];
  const u32 id = wave.lds->races.begin_write(wave.index, wave.scoreboard.issue(kLds), instruction.address, false);
  for_each_lane(wave.exec(), [&](int lane) {
    for (int i = 0; i < offsets.count; ++i) {
      u8 data[kMaxTransferBytes];
      from_registers(wave, instruction.operands[1 + i].index, lane, transfer, data);
      wave.lds->write(id, addresses[lane] + offsets.bytes[i], data, transfer.bytes);
    }
  });
}

void update_lds(Wave& wave, const Instruction& instruction) {
  const u32 bytes = instruction.opcode->transfer.bytes;
  const Ticket ticket = wave.scoreboard.issue_load(kLds, instruction.returns ? instruction.operands[0] : Operand{});
  const u32 id = wave.lds->races.begin_write(wave.index, ticket, instruction.address, true);
  for_each_lane(wave.exec(), [&](int lane) {
    const u32 address = wave.read_lane(instruction.operands[instruction.returns], lane) + instruction.offset;
    apply_atomic(wave, instruction, lane, wave.lds->at(address, bytes));
    if (wave.lds->detect_races) wave.lds->races.write(id, address, bytes, true);
  });
}

namespace {

struct Width {
  const char* name;
  Transfer transfer;
};

constexpr Width kWords[] = {{"b32", {4}}, {"b64", {8}}, {"b96", {12}}, {"b128", {16}}};
constexpr Width kNarrowReads[] = {
    {"u8", {1}},
    {"i8", {1, true}},
    {"u16", {2}},
    {"i16", {2, true}},
    {"u8_d16", {1, false, Transfer::kLowHalf}},
    {"i8_d16", {1, true, Transfer::kLowHalf}},
    {"u16_d16", {2, false, Transfer::kLowHalf}},
    {"u8_d16_hi", {1, false, Transfer::kHighHalf}},
    {"i8_d16_hi", {1, true, Transfer::kHighHalf}},
    {"u16_d16_hi", {2, false, Transfer::kHighHalf}},
};
constexpr Width kNarrowWrites[] = {
    {"b8", {1}},
    {"b16", {2}},
    {"b8_d16_hi", {1, false, Transfer::kHighHalf}},
    {"b16_d16_hi", {2, false, Transfer::kHighHalf}},
};
constexpr NamedTransfer kPairs[] = {
    {"2_b32", "_2addr_b32", {.bytes = 4, .pair_stride = 4}},
    {"2_b64", "_2addr_b64", {.bytes = 8, .pair_stride = 8}},
    {"2st64_b32", "_2addr_stride64_b32", {.bytes = 4, .pair_stride = 4 * 64}},
    {"2st64_b64", "_2addr_stride64_b64", {.bytes = 8, .pair_stride = 8 * 64}},
};

void add_direction(OpcodeTable& table, const string& gfx9, const string& gfx11, Opcode opcode, const auto& narrow) {
  const auto add = [&](const string& gfx9_suffix, const string& gfx11_suffix, Transfer transfer) {
    opcode.transfer = transfer;
    table.add(gfx9 + gfx9_suffix + "," + gfx11 + gfx11_suffix, opcode);
  };
  for (const auto& [name, transfer] : kWords) add(string("_") + name, string("_") + name, transfer);
  for (const auto& [name, transfer] : narrow) add(string("_") + name, string("_") + name, transfer);
  for (const NamedTransfer& pair : kPairs) add(pair.gfx9, pair.gfx11, pair.transfer);
}

}  // namespace

void add_lds_opcodes(OpcodeTable& table) {
  add_direction(table, "ds_read", "ds_load", {read_lds, Opcode::kLoads}, kNarrowReads);
  add_direction(table, "ds_write", "ds_store", {write_lds}, kNarrowWrites);
  for (const AtomicOperation& operation : atomic_operations()) {
    string name = string("ds_") + operation.gfx11;
    table.add(name, atomic_opcode(update_lds, operation.formula));
    table.add(name.insert(name.rfind('_'), "_rtn"), atomic_opcode(update_lds, operation.formula));
  }
}
