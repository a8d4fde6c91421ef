// From disassembly text to instructions. What is not understood here faults when it is reached.
#include <algorithm>
#include <cstdlib>

#include "core/instruction.h"

using std::string;
using std::string_view;

namespace {

bool strip_prefix(string_view& text, string_view prefix) {
  return text.starts_with(prefix) && (text.remove_prefix(prefix.size()), true);
}

bool strip_suffix(string_view& text, string_view suffix) {
  return text.ends_with(suffix) && (text.remove_suffix(suffix.size()), true);
}

// Splits at any of `separators`, except inside brackets.
std::vector<string_view> split(string_view text, string_view separators) {
  std::vector<string_view> parts;
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    if (i == text.size() || (depth == 0 && separators.find(text[i]) != string_view::npos)) {
      if (i > start) parts.push_back(text.substr(start, i - start));
      start = i + 1;
    } else {
      depth += (text[i] == '[' || text[i] == '(') - (text[i] == ']' || text[i] == ')');
    }
  }
  return parts;
}

i64 parse_integer(string_view text, int base = 0) { return strtoull(string(text).c_str(), nullptr, base); }

// "3" or "[1,0,1]".
std::vector<int> parse_list(string_view text) {
  strip_prefix(text, "[") && strip_suffix(text, "]");
  std::vector<int> values;
  for (string_view item : split(text, ",")) values.push_back(parse_integer(item));
  return values;
}

u8 as_mask(const std::vector<int>& bits) {
  u8 mask = 0;
  for (size_t i = 0; i < bits.size(); ++i) mask |= bits[i] << i;
  return mask;
}

Operand scalar(int index, int count = 1) { return {.kind = Operand::kScalar, .index = u16(index), .count = u8(count)}; }
Operand integer(i64 value) { return {.kind = Operand::kInteger, .integer = value}; }
void select(Operand& operand, int shift, int bits) { operand.shift = shift, operand.bits = bits; }

std::optional<Operand> parse_register(string_view text) {
  static const std::map<string_view, Operand> kNamed = {
      {"vcc", scalar(kVcc, 2)},   {"vcc_lo", scalar(kVcc)},   {"vcc_hi", scalar(kVcc + 1)},   {"m0", scalar(kM0)},
      {"exec", scalar(kExec, 2)}, {"exec_lo", scalar(kExec)}, {"exec_hi", scalar(kExec + 1)}, {"null", scalar(kNull)},
      {"src_scc", scalar(kScc)},  {"off", Operand{}}};
  if (text == "src_shared_base") return integer(kLdsAperture);
  if (auto named = kNamed.find(text); named != kNamed.end()) return named->second;

  Operand operand{.kind = Operand::kVector};
  if (strip_prefix(text, "ttmp")) {
    operand = scalar(kTtmp);
  } else if (strip_prefix(text, "s")) {
    operand = scalar(0);
  } else if (strip_prefix(text, "a")) {
    operand.index = kFirstAccumulator;
  } else if (!strip_prefix(text, "v")) {
    return {};
  }
  const bool is_range = strip_prefix(text, "[");
  if (text.empty() || !isdigit(text[0])) return {};
  const int first = parse_integer(text, 10);
  operand.index += first;
  if (is_range) operand.count = parse_integer(text.substr(text.find(':') + 1), 10) - first + 1;
  if (text.ends_with(".l")) select(operand, 0, 16);
  if (text.ends_with(".h")) select(operand, 16, 16);
  return operand;
}

std::optional<Operand> parse_operand(string_view text) {
  const auto wrapped = [&](string_view open, string_view close) {
    return strip_prefix(text, open) && strip_suffix(text, close);
  };
  const bool minus = text.size() > 1 && !isdigit(text[1]) && strip_prefix(text, "-");
  const bool negate = minus || wrapped("neg(", ")");
  const bool absolute = wrapped("|", "|");
  const bool sign_extend = wrapped("sext(", ")");
  wrapped("lit(", ")");  // a literal whose value an inline constant could have had

  std::optional<Operand> operand;
  if (!isdigit(text[0]) && text[0] != '-') {
    operand = parse_register(text);
  } else if (text.find('.') != string_view::npos) {
    operand = Operand{.kind = Operand::kReal, .real = atof(string(text).c_str())};
  } else {
    operand = integer(parse_integer(text));
  }
  if (operand) operand->negate = negate, operand->absolute = absolute, operand->sign_extend = sign_extend;
  return operand;
}

class Decoder {
 public:
  Decoder(Instruction& instruction, const Target& target) : out_(instruction), target_(target) {}

  void decode(string_view text) {
    const auto words = split(text, " ,");
    out_.clamp = std::ranges::count(words, "clamp");
    find_opcode(words[0]);
    if (has(Opcode::kImmediateOnly)) return;

    // From gfx10 on, v_cmpx writes EXEC alone and does not name it.
    if (has(Opcode::kWritesExec) && target_.generation >= 10) out_.operands.push_back(scalar(kExec));
    for (size_t i = 1; i < words.size(); ++i) {
      if (auto operand = parse_operand(words[i])) {
        out_.operands.push_back(*operand);
      } else if (!apply_modifier(words[i])) {
        fail("unknown operand or modifier %s", string(words[i]).c_str());
      }
    }
    if (out_.opcode->formula.per_lane) place_narrow_result();
    if (out_.opcode->formula.per_lane || (out_.opcode->formula.once && !has(Opcode::kAtomic))) add_implied_sources();
  }

 private:
  bool has(u32 trait) const { return out_.opcode->traits & trait; }

  int first_source() const {
    const Formula& formula = out_.opcode->formula;
    return formula.per_lane ? 1 + formula.flagged : formula.result != Type::kFlag;
  }

  Operand& source(int index) { return out_.operands.at(first_source() + index); }

  void find_opcode(string_view mnemonic) {
    static const OpcodeTable table;
    for (string_view suffix : {"_dpp", "_sdwa", "_e32", "_e64"}) has_short_form_ |= strip_suffix(mnemonic, suffix);
    const string name = strip_prefix(mnemonic, "v_dual_") ? "v_" + string(mnemonic) : string(mnemonic);
    out_.returns = name.find("_rtn_") != string::npos;
    out_.to_lds = name.find("_load_lds_") != string::npos;
    if (out_.clamp && (out_.opcode = table.find(name + " clamp"))) {
      out_.clamp = false;
      return;
    }
    if (target_.fnuz) out_.opcode = table.find(name + " fnuz");
    if (!out_.opcode) out_.opcode = table.find(name);
    if (!out_.opcode) fail("unknown opcode %s", name.c_str());
    if (out_.clamp && !has(Opcode::kTakesClamp)) fail("unknown modifier clamp");
  }

  bool apply_modifier(string_view word) {
    const size_t colon = word.find(':');
    const string_view name = word.substr(0, colon), value = colon == string_view::npos ? "" : word.substr(colon + 1);
    return apply_memory_modifier(name, value) || apply_selection(name, value) || apply_dpp(name, parse_list(value));
  }

  bool apply_memory_modifier(string_view name, string_view value) {
    // Memory is coherent here, so cache policy matters only where it asks an atomic for the old value.
    constexpr string_view kCachePolicy[] = {"glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "th", "scope"};
    if (std::ranges::count(kCachePolicy, name)) {
      out_.returns |= name == "glc" || name == "sc0" || value.ends_with("_RETURN");
    } else if (name == "offset") {
      out_.offset = parse_integer(value);
    } else if (name == "offset0") {
      out_.offset0 = parse_integer(value);
    } else if (name == "offset1") {
      out_.offset1 = parse_integer(value);
    } else if (name == "offen") {
      out_.offen = true;
    } else if (name == "lds") {
      out_.to_lds = true;
    } else {
      return false;
    }
    return true;
  }

  bool apply_selection(string_view name, string_view value) {
    if (name == "op_sel") {
      apply_op_sel(parse_list(value));
    } else if (name == "op_sel_hi" && has(Opcode::kOwnOpSel)) {
      out_.op_sel_hi = as_mask(parse_list(value));
      for (int i = 0; has(Opcode::kMixed) && i < 3; ++i) {
        if (out_.op_sel_hi >> i & 1) source(i).from_half = true, select(source(i), out_.op_sel >> i & 1 ? 16 : 0, 16);
      }
    } else if (name == "neg_lo" && has(Opcode::kOwnOpSel | Opcode::kTakesSigns)) {
      out_.neg_lo = as_mask(parse_list(value));
    } else if (name == "neg_hi" && has(Opcode::kOwnOpSel)) {
      out_.neg_hi = as_mask(parse_list(value));
    } else if (name == "dst_sel") {
      apply_sdwa(out_.operands[0], value);
    } else if (name == "src0_sel" || name == "src1_sel") {
      apply_sdwa(source(name[3] - '0'), value);
    } else if (name == "dst_unused" && value != "UNUSED_SEXT") {
      out_.operands[0].keep_others = value == "UNUSED_PRESERVE";
    } else if (name == "byte_sel") {
      select(source(0), 8 * parse_integer(value), 8);
    } else if (name == "bitop3") {
      truth_table_ = parse_integer(value);
    } else {
      return name == "clamp" || name == "gpr_idx(SRC0)";  // no other operand's indexing is modelled
    }
    return true;
  }

  // The list has an entry for each source, then one for the destination.
  void apply_op_sel(const std::vector<int>& high) {
    out_.op_sel = as_mask(high);
    if (has(Opcode::kOwnOpSel)) return;
    if (!out_.opcode->formula.per_lane) fail("unknown modifier op_sel");
    for (size_t i = 0; i < high.size(); ++i) {
      if (high[i]) select(i + 1 == high.size() ? out_.operands[0] : source(i), 16, 16);
    }
  }

  static void apply_sdwa(Operand& operand, string_view field) {
    if (strip_prefix(field, "BYTE_")) select(operand, 8 * parse_integer(field), 8);
    if (strip_prefix(field, "WORD_")) select(operand, 16 * parse_integer(field), 16);
  }

  bool apply_dpp(string_view name, const std::vector<int>& arguments) {
    if (!out_.opcode->formula.per_lane) return false;
    if (!out_.dpp) return set_dpp_pattern(*(out_.dpp = std::make_shared<Dpp>()), name, arguments);
    if (name == "row_mask" || name == "bank_mask") {
      for (int lane = 0; lane < kMaxLanes; ++lane) {
        const int bit = name == "row_mask" ? lane / 16 : lane / 4 % 4;
        if (!(arguments[0] >> bit & 1)) out_.dpp->enabled &= ~(u64(1) << lane);
      }
    } else if (name == "bound_ctrl") {
      out_.dpp->zero_invalid = true;
    } else if (name == "fi") {
      out_.dpp->read_inactive = true;
    } else {
      return false;
    }
    return true;
  }

  // A 16-bit result leaves the other half alone, except from the gfx9 opcodes that predate op_sel, which clear it.
  void place_narrow_result() {
    Operand& result = out_.operands[0];
    if (!is_narrow(out_.opcode->formula.result) || result.bits != 32) return;
    const bool clears = target_.generation == 9 && (has_short_form_ || out_.text.find("_legacy_") != string::npos);
    if (!clears) select(result, has(Opcode::kWritesHigh) ? 16 : 0, 16);
  }

  // A formula may have more sources than the text names.
  void add_implied_sources() {
    const Formula& formula = out_.opcode->formula;
    for (int i = out_.operands.size() - first_source(); i < formula.arity; ++i) {
      if (formula.sources[i] == Type::kFlag) {
        out_.operands.push_back(formula.once ? scalar(kScc) : scalar(kVcc, target_.lanes / 32));
      } else if (has(Opcode::kTakesSigns)) {
        out_.operands.push_back(integer(out_.neg_lo));
      } else if (out_.opcode->constant) {
        out_.operands.push_back(integer(truth_table_.value_or(*out_.opcode->constant)));
      } else {
        out_.operands.push_back(Operand(out_.operands[0]));  // accumulates into its destination
      }
    }
    if (int(out_.operands.size()) != first_source() + formula.arity) fail("unexpected number of operands");
  }

  Instruction& out_;
  const Target& target_;
  bool has_short_form_ = false;
  std::optional<u32> truth_table_;
};

// "\tv_mov_b32_e32 v1, 1    // 000000001000: 7E020281 <comment>"
Instruction decode_line(string_view line, const Target& target) {
  Instruction instruction;
  const size_t comment = line.find("//");
  const string_view text = line.substr(1, line.find_last_not_of(' ', comment - 1));
  const auto encoding = split(line.substr(comment + 2), " :");
  instruction.text = text;
  instruction.address = parse_integer(encoding[0], 16);
  instruction.immediate = parse_integer(encoding[1], 16);
  for (size_t i = 1; i < encoding.size() && isxdigit(encoding[i][0]); ++i) instruction.size += 4;
  try {
    const size_t pair = text.find(" :: ");
    Decoder(instruction, target).decode(text.substr(0, pair));
    if (pair != string_view::npos) {
      instruction.partner = std::make_shared<Instruction>();
      Decoder(*instruction.partner, target).decode(text.substr(pair + 4));
    }
  } catch (const std::exception& error) {
    instruction.unsupported = error.what();
  }
  return instruction;
}

}  // namespace

OpcodeTable::OpcodeTable() {
  for (auto add_unit : {add_control_opcodes, add_scalar_opcodes, add_vector_integer_opcodes, add_vector_float_opcodes,
                        add_cross_lane_opcodes, add_matrix_opcodes, add_global_opcodes, add_lds_opcodes}) {
    add_unit(*this);
  }
}

void OpcodeTable::add(string_view names, const Opcode& opcode) {
  for (string_view name : split(names, ",")) {
    strip_prefix(name, " ");
    if (!opcodes_.emplace(name, opcode).second) fail("opcode %s is defined twice", string(name).c_str());
  }
}

const Opcode* OpcodeTable::find(const string& name) const {
  const auto entry = opcodes_.find(name);
  return entry == opcodes_.end() ? nullptr : &entry->second;
}

std::vector<Instruction> decode(string_view disassembly, const Target& target) {
  std::vector<Instruction> program;
  while (!disassembly.empty()) {
    const string_view line = disassembly.substr(0, disassembly.find('\n'));
    disassembly.remove_prefix(std::min(line.size() + 1, disassembly.size()));
    if (line.starts_with('\t') && line.find("//") != string_view::npos) program.push_back(decode_line(line, target));
  }
  return program;
}
