// An HSACO, loaded: its segments in memory, its kernels' metadata, and its decoded instructions.
#pragma once

#include "core/memory.h"

class CodeObject;

// The 64 bytes that tell the hardware how to start a kernel.
struct KernelDescriptor {
  u32 lds_bytes, scratch_bytes, kernarg_bytes, reserved0;
  i64 entry_offset;
  u32 reserved1[5];
  u32 resources3, resources1, resources2;
  u16 properties, kernarg_preload;
  u32 reserved2;
};

struct KernelArgument {
  std::string kind;
  u32 offset, size;
};

struct Kernel {
  std::string name;
  const CodeObject* code;
  KernelDescriptor descriptor;
  u64 entry;
  u32 kernarg_bytes, max_threads;
  std::vector<KernelArgument> arguments;
};

class CodeObject {
 public:
  static bool is_amdgpu_elf(const u8* image);
  static u32 elf_machine(const u8* image);

  CodeObject(const u8* image, const Target& target);

  u64 base() const { return reinterpret_cast<u64>(pages_.data()); }
  Range range() const { return {base(), base() + pages_.size() * sizeof(Page)}; }
  const Instruction* instruction_at(u64 address) const;

  const Target& target;
  std::vector<Instruction> program;
  std::map<std::string, Kernel> kernels;
  std::map<std::string, Range> symbols;

 private:
  struct alignas(4096) Page {
    u8 bytes[4096];
  };

  void load_segments(const u8* image);
  void link(const u8* image);
  void read_metadata(const u8* notes, u64 size);

  std::vector<Page> pages_;
};
