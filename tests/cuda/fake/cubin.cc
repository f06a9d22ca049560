// NVIDIA does not document these layouts. They agree with `cuobjdump -elf`, and fake_test.cc checks each
// fact against a kernel that was written to have it.
#include "tests/cuda/fake/cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace tandem::fake {
namespace {

template <typename T>
T Read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

struct Image {
  const char* elf = nullptr;
  uint32_t architecture = ~0U;
};

// A fat binary is a header and a run of entries, each a header and an image.
Image OldestImage(const void* wrapper) {
  const char* binary = Read<const char*>(static_cast<const char*>(wrapper) + 8);
  const char* entry = binary + Read<uint16_t>(binary + 6);
  const char* end = entry + Read<uint64_t>(binary + 8);
  Image oldest;
  while (entry < end) {
    const Image image = {entry + Read<uint32_t>(entry + 4), Read<uint32_t>(entry + 28)};
    if (std::memcmp(image.elf, ELFMAG, SELFMAG) == 0 && image.architecture < oldest.architecture) {
      oldest = image;
    }
    entry = image.elf + Read<uint64_t>(entry + 8);
  }
  return oldest;
}

enum Attribute : uint8_t {
  kMaxThreads = 0x05,
  kParameter = 0x17,
  kParameterBytes = 0x19,
  kRegisters = 0x2F,
  kLargeParameter = 0x45,
};

// An .nv.info section is a run of records: a format, an attribute, and 16 bits that are either the value
// or the length of the value that follows.
template <typename Visit>
void ForEachAttribute(const char* elf, const Elf64_Shdr& section, Visit visit) {
  constexpr char kValueFollows = 4;
  const char* end = elf + section.sh_offset + section.sh_size;
  for (const char* at = elf + section.sh_offset; at < end;) {
    const bool follows = at[0] == kValueFollows;
    visit(Read<uint8_t>(at + 1), at + (follows ? 4 : 2));
    at += 4 + (follows ? Read<uint16_t>(at + 2) : 0);
  }
}

void Learn(KernelFacts& kernel, uint8_t attribute, const char* value) {
  if (attribute == kMaxThreads) {
    kernel.max_threads = Read<int32_t>(value) * Read<int32_t>(value + 4) * Read<int32_t>(value + 8);
  } else if (attribute == kParameterBytes) {
    kernel.parameter_bytes = Read<uint16_t>(value);
  } else if (attribute == kParameter || attribute == kLargeParameter) {
    const size_t ordinal = Read<uint16_t>(value + 4);
    kernel.parameters.resize(std::max(kernel.parameters.size(), ordinal + 1));
    kernel.parameters[ordinal] =
        attribute == kParameter ? Read<uint32_t>(value + 8) >> 18 : Read<uint16_t>(value + 8);
  }
}

}  // namespace

std::map<std::string, KernelFacts> ReadKernels(const void* fat_binary_wrapper) {
  const Image image = OldestImage(fat_binary_wrapper);
  const char* elf = image.elf;
  if (elf == nullptr) return {};
  const auto header = Read<Elf64_Ehdr>(elf);
  const auto section_at = [&](size_t index) {
    return Read<Elf64_Shdr>(elf + header.e_shoff + index * header.e_shentsize);
  };
  const std::string info = ".nv.info.";
  const std::string shared = ".nv.shared.";
  // From sm_90 on, the section also holds the driver's own kilobyte.
  const size_t reserved_bytes = image.architecture >= 90 ? 1024 : 0;

  std::map<std::string, KernelFacts> kernels;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr section = section_at(index);
    const std::string name = elf + section_at(header.e_shstrndx).sh_offset + section.sh_name;
    if (name.rfind(shared, 0) == 0) {
      kernels[name.substr(shared.size())].shared_bytes =
          std::max<size_t>(section.sh_size, reserved_bytes) - reserved_bytes;
    } else if (name.rfind(info, 0) == 0) {
      KernelFacts& kernel = kernels[name.substr(info.size())];
      ForEachAttribute(elf, section,
                       [&](uint8_t attribute, const char* value) { Learn(kernel, attribute, value); });
    } else if (name == ".nv.info") {
      const Elf64_Shdr symbols = section_at(section.sh_link);
      ForEachAttribute(elf, section, [&](uint8_t attribute, const char* value) {
        if (attribute != kRegisters) return;
        const auto symbol =
            Read<Elf64_Sym>(elf + symbols.sh_offset + Read<uint32_t>(value) * sizeof(Elf64_Sym));
        kernels[elf + section_at(symbols.sh_link).sh_offset + symbol.st_name].registers =
            Read<int32_t>(value + 4);
      });
    }
  }
  return kernels;
}

}  // namespace tandem::fake
