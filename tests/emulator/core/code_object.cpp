#include "core/code_object.h"

#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <span>

using std::string;

namespace {

constexpr u32 kMetadataNote = 32, kAbsoluteRelocation = 3, kRelativeRelocation = 13;

const Elf64_Ehdr& header_of(const u8* image) { return *reinterpret_cast<const Elf64_Ehdr*>(image); }

template <class Entry>
std::span<const Entry> entries(const u8* image, u64 offset, u64 count) {
  return {reinterpret_cast<const Entry*>(image + offset), count};
}

auto segments_of(const u8* image) {
  return entries<Elf64_Phdr>(image, header_of(image).e_phoff, header_of(image).e_phnum);
}
auto sections_of(const u8* image) {
  return entries<Elf64_Shdr>(image, header_of(image).e_shoff, header_of(image).e_shnum);
}

template <class Entry>
auto contents(const u8* image, const Elf64_Shdr& section) {
  return entries<Entry>(image, section.sh_offset, section.sh_size / sizeof(Entry));
}

// hipModuleLoadData is not told the size.
u64 file_size(const u8* image) {
  u64 size = header_of(image).e_shoff + sections_of(image).size_bytes();
  for (const Elf64_Shdr& section : sections_of(image)) {
    if (section.sh_type != SHT_NOBITS) size = std::max(size, section.sh_offset + section.sh_size);
  }
  return size;
}

string disassemble(const u8* image) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(tmpfile(), fclose);
  if (!file || !fwrite(image, file_size(image), 1, file.get()) || fflush(file.get())) fail("no temporary file");
  FILE* output = popen((OBJDUMP " -d /dev/fd/" + std::to_string(fileno(file.get()))).c_str(), "r");
  string text;
  char block[1 << 16];
  while (const size_t bytes = output ? fread(block, 1, sizeof block, output) : 0) text.append(block, bytes);
  if (!output || pclose(output) != 0) fail(OBJDUMP " could not disassemble the object");
  return text;
}

// The part of MessagePack that the metadata note uses. A map's items are its keys and values in turn.
struct Node {
  u64 number = 0;
  string text;
  std::vector<Node> items;

  explicit Node(const u8*& cursor) {
    const auto big_endian = [&](int bytes) {
      u64 value = 0;
      while (bytes--) value = value << 8 | *cursor++;
      return value;
    };
    const u8 tag = *cursor++;
    u64 letters = 0, children = 0;
    switch (tag) {
      case 0x00 ... 0x7f:
        number = tag;
        break;
      case 0x80 ... 0x9f:
        children = (tag & 15) * (tag < 0x90 ? 2 : 1);
        break;
      case 0xa0 ... 0xbf:
        letters = tag & 31;
        break;
      case 0xc2 ... 0xc3:
        number = tag & 1;
        break;
      case 0xcc ... 0xd3:
        number = big_endian(1 << (tag & 3));
        break;
      case 0xd9 ... 0xdb:
        letters = big_endian(1 << (tag - 0xd9));
        break;
      case 0xdc ... 0xdf:
        children = big_endian(tag & 1 ? 4 : 2) * (tag >= 0xde ? 2 : 1);
        break;
      default:
        fail("unknown tag 0x%x in the metadata note", tag);
    }
    text.assign(cursor, cursor + letters);
    cursor += letters;
    while (children--) items.emplace_back(cursor);
  }
  Node() = default;

  const Node& operator[](const char* key) const {
    static const Node kAbsent;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i].text == key) return items[i + 1];
    }
    return kAbsent;
  }
};

}  // namespace

bool CodeObject::is_amdgpu_elf(const u8* image) {
  return memcmp(image, ELFMAG, SELFMAG) == 0 && header_of(image).e_machine == EM_AMDGPU &&
         header_of(image).e_type == ET_DYN;
}

u32 CodeObject::elf_machine(const u8* image) { return header_of(image).e_flags & 0xff; }

CodeObject::CodeObject(const u8* image, const Target& target) : target(target) {
  program = decode(disassemble(image), target);
  program.push_back({.address = ~0u, .unsupported = "the wave ran past the end of the code"});
  load_segments(image);
  link(image);
  for (const Elf64_Phdr& segment : segments_of(image)) {
    if (segment.p_type == PT_NOTE) read_metadata(image + segment.p_offset, segment.p_filesz);
  }
}

const Instruction* CodeObject::instruction_at(u64 address) const {
  const auto found = std::ranges::lower_bound(program, address, {}, &Instruction::address);
  if (found == program.end() || found->address != address) fail("no instruction starts at 0x%lx", address);
  return &*found;
}

void CodeObject::load_segments(const u8* image) {
  u64 size = 0;
  for (const Elf64_Phdr& segment : segments_of(image)) size = std::max(size, segment.p_vaddr + segment.p_memsz);
  pages_.resize(size / sizeof(Page) + 1);
  for (const Elf64_Phdr& segment : segments_of(image)) {
    if (segment.p_type != PT_LOAD) continue;
    memcpy(reinterpret_cast<void*>(base() + segment.p_vaddr), image + segment.p_offset, segment.p_filesz);
  }
}

void CodeObject::link(const u8* image) {
  const auto sections = sections_of(image);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type == SHT_DYNSYM) {
      const char* names = contents<char>(image, sections[section.sh_link]).data();
      for (const Elf64_Sym& symbol : contents<Elf64_Sym>(image, section)) {
        const u64 address = base() + symbol.st_value;
        if (symbol.st_shndx != SHN_UNDEF) symbols[names + symbol.st_name] = {address, address + symbol.st_size};
      }
    } else if (section.sh_type == SHT_RELA) {
      for (const Elf64_Rela& relocation : contents<Elf64_Rela>(image, section)) {
        const u32 type = ELF64_R_TYPE(relocation.r_info);
        if (type != kAbsoluteRelocation && type != kRelativeRelocation) fail("unknown relocation type %u", type);
        const Elf64_Sym& symbol = contents<Elf64_Sym>(image, sections[section.sh_link])[ELF64_R_SYM(relocation.r_info)];
        if (type == kAbsoluteRelocation && symbol.st_shndx == SHN_UNDEF) fail("the object has an undefined symbol");
        *reinterpret_cast<u64*>(base() + relocation.r_offset) = base() + symbol.st_value + relocation.r_addend;
      }
    }
  }
}

void CodeObject::read_metadata(const u8* notes, u64 size) {
  const auto padded = [](u32 bytes) { return (bytes + 3) & ~3; };
  for (const u8* end = notes + size; notes < end;) {
    const auto& note = *reinterpret_cast<const Elf64_Nhdr*>(notes);
    const u8* body = notes + sizeof note + padded(note.n_namesz);
    notes = body + padded(note.n_descsz);
    if (note.n_type != kMetadataNote) continue;

    const Node metadata(body);
    for (const Node& entry : metadata["amdhsa.kernels"].items) {
      const u64 descriptor = symbols.at(entry[".symbol"].text).begin;
      Kernel& kernel = kernels[entry[".name"].text];
      kernel.name = entry[".name"].text;
      kernel.code = this;
      kernel.descriptor = *reinterpret_cast<const KernelDescriptor*>(descriptor);
      kernel.entry = descriptor - base() + kernel.descriptor.entry_offset;
      kernel.kernarg_bytes = entry[".kernarg_segment_size"].number;
      kernel.max_threads = entry[".max_flat_workgroup_size"].number;
      for (const Node& argument : entry[".args"].items) {
        kernel.arguments.push_back(
            {argument[".value_kind"].text, u32(argument[".offset"].number), u32(argument[".size"].number)});
      }
    }
  }
}
