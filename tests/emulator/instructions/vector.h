// The vector ALU: it applies a formula to every lane.
#pragma once

#include "core/instruction.h"
#include "instructions/numbers.h"

struct VectorTable {
  OpcodeTable& table;

  template <class Lambda>
  void operator()(std::string_view names, Lambda lambda, u32 traits = 0, std::optional<u32> constant = {}) const {
    add(names, vector_formula(lambda), traits, constant);
  }

  // Also defines `packed_names`, which apply the formula to both halves of a register, or of a register pair.
  template <class Lambda>
  void and_packed(std::string_view names, std::string_view packed_names, Lambda lambda) const {
    add(names, vector_formula(lambda), 0, {});
    add_packed(packed_names, vector_formula(lambda));
  }

  template <class T>
  void comparisons(const std::string& type) const {
    const Formula formula = vector_formula([](T a, T b, u32 relations) { return related(a, b, relations); });
    for (const auto [name, accepted] : kPredicates) add_comparison(name + type, formula, accepted);
  }

  void add(std::string_view names, const Formula& formula, u32 traits, std::optional<u32> constant) const;
  void add_packed(std::string_view names, const Formula& formula) const;
  void add_comparison(const std::string& name, const Formula& formula, std::optional<u32> constant) const;
};
