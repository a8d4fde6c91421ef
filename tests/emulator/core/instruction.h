// Decoded instructions, and the table of opcodes that each unit adds to.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "instructions/formula.h"

struct Wave;
struct Instruction;

// Special registers live in the scalar file, and accumulation registers in the vector file.
enum ScalarRegister {
  kVcc = 106,
  kTtmp = 108,
  kM0 = 124,
  kNull = 125,
  kExec = 126,
  kScc = 128,
  kScalarRegisters = 130
};
enum VectorRegister { kFirstAccumulator = 256, kVectorRegisters = 512 };

// Flat addresses from here on mean LDS. No host address is this high.
constexpr u64 kLdsAperture = u64(1) << 60;

// In the last word of a buffer descriptor: each lane has its own part. This is how gfx90a reaches scratch.
constexpr u32 kPerLaneBuffer = 1 << 23;

struct Operand {
  enum Kind : u8 { kOff, kScalar, kVector, kInteger, kReal } kind = kOff;
  u16 index = 0;
  u8 count = 1;
  u8 shift = 0, bits = 32;  // the field that SDWA, op_sel or a .l/.h suffix selects
  bool sign_extend = false, negate = false, absolute = false;
  bool from_half = false;   // a mixed-precision source that is fp16
  bool keep_others = true;  // a write to a field leaves the rest of the register alone
  i64 integer = 0;
  double real = 0;

  bool is_register() const { return kind == kScalar || kind == kVector; }
};

// What a memory opcode moves for each lane.
struct Transfer {
  u8 bytes = 4;
  bool is_signed = false;
  enum Part : u8 { kWhole, kLowHalf, kHighHalf } part = kWhole;
  u16 pair_stride = 0;  // of the two-address LDS opcodes: the bytes in one unit of offset0 and offset1
};

using Execute = void (*)(Wave&, const Instruction&);

struct Opcode {
  enum Trait : u32 {
    kImmediateOnly = 1,  // the operand text is ignored in favour of the encoding's low 16 bits
    kLoads = 2,          // operand 0 is written later, when a counter says so
    kAtomic = 4,         // as kLoads, if the instruction asks for the old value
    kOwnOpSel = 8,       // op_sel does not simply pick the high half of an operand
    kMixed = 16,         // op_sel_hi marks the sources that are fp16
    kWritesHigh = 32,
    kWritesExec = 64,
    kTakesClamp = 128,
    kTakesSigns = 256,  // neg_lo says which sources are signed, and is the formula's last source
  };

  Execute execute;
  u32 traits = 0;
  Formula formula = {};
  std::optional<u32> constant;  // the formula's last source, fixed by the opcode
  Transfer transfer;
};

// Where each lane's first source comes from.
struct Dpp {
  i8 source[kMaxLanes];  // -1 where the pattern runs off its row
  u64 enabled = ~u64(0);
  bool zero_invalid = false, read_inactive = false;
};

struct Instruction {
  const Opcode* opcode = nullptr;
  std::vector<Operand> operands;
  u16 immediate = 0;
  i32 offset = 0, offset0 = 0, offset1 = 0;
  u8 op_sel = 0, op_sel_hi = 0xff, neg_lo = 0, neg_hi = 0;
  bool clamp = false, offen = false, to_lds = false, returns = false;
  std::shared_ptr<Dpp> dpp;
  std::shared_ptr<Instruction> partner;  // the second half of a dual-issue pair
  u32 address = 0, size = 0;
  std::string text;
  std::string unsupported;  // why it cannot run

  bool loads() const { return opcode->traits & Opcode::kAtomic ? returns : opcode->traits & Opcode::kLoads && !to_lds; }
};

// A name may end in " clamp" or " fnuz". That entry wins if the instruction has the modifier, or the chip the format.
class OpcodeTable {
 public:
  OpcodeTable();
  void add(std::string_view names, const Opcode& opcode);  // aliases are separated by commas
  const Opcode* find(const std::string& name) const;

 private:
  std::map<std::string, Opcode> opcodes_;
};

void add_control_opcodes(OpcodeTable&);
void add_scalar_opcodes(OpcodeTable&);
void add_vector_integer_opcodes(OpcodeTable&);
void add_vector_float_opcodes(OpcodeTable&);
void add_cross_lane_opcodes(OpcodeTable&);
void add_matrix_opcodes(OpcodeTable&);
void add_global_opcodes(OpcodeTable&);
void add_lds_opcodes(OpcodeTable&);

// Decodes the output of llvm-objdump -d, in order of address.
std::vector<Instruction> decode(std::string_view disassembly, const Target& target);

// False if `name` is no DPP pattern.
bool set_dpp_pattern(Dpp& dpp, std::string_view name, const std::vector<int>& arguments);
