// The stand-in libamdhip64, and the emulator_* functions that Python controls it with. Every call is synchronous.
#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>

#include "core/dispatch.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// One device for each. RDNA reports workgroup processors as its compute units.
constexpr Target kDevices[] = {
    {"gfx90a:sramecc+:xnack-", 0x3f, 9, 0, 64, 104, 1, 64 << 10, false},
    {"gfx942:sramecc+:xnack-", 0x4c, 9, 4, 64, 304, 8, 64 << 10, true},
    {"gfx950:sramecc+:xnack-", 0x4f, 9, 5, 64, 256, 8, 160 << 10, false},
    {"gfx1100", 0x41, 11, 0, 32, 48, 1, 64 << 10, false},
    {"gfx1201", 0x4e, 12, 0, 32, 32, 1, 64 << 10, false},
    {"gfx1101", 0x46, 11, 0, 32, 30, 1, 64 << 10, false},
    {"gfx1102", 0x47, 11, 0, 32, 16, 1, 64 << 10, false},
    {"gfx1150", 0x43, 11, 5, 32, 8, 1, 64 << 10, false},
    {"gfx1151", 0x4a, 11, 5, 32, 20, 1, 64 << 10, false},
    {"gfx1200", 0x48, 12, 0, 32, 16, 1, 64 << 10, false},
};
constexpr int kVersion = 70000000, kMaxThreads = 1024;
constexpr size_t kLaunchesKept = 1024;

enum Error {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidConfiguration = 9,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
};

struct ErrorText {
  const char *name, *description;
};

ErrorText text_of(Error error) {
  static const std::map<Error, ErrorText> kTexts = {
      {kSuccess, {"hipSuccess", "no error"}},
      {kInvalidValue, {"hipErrorInvalidValue", "invalid argument"}},
      {kInvalidConfiguration, {"hipErrorInvalidConfiguration", "invalid configuration argument"}},
      {kInvalidDevice, {"hipErrorInvalidDevice", "invalid device ordinal"}},
      {kInvalidImage, {"hipErrorInvalidImage", "device kernel image is invalid"}},
      {kNoBinaryForGpu, {"hipErrorNoBinaryForGpu", "no kernel image is available for execution on the device"}},
      {kInvalidHandle, {"hipErrorInvalidHandle", "invalid resource handle"}},
      {kNotFound, {"hipErrorNotFound", "named symbol not found"}},
      {kLaunchFailure, {"hipErrorLaunchFailure", "unspecified launch failure"}},
  };
  return kTexts.contains(error) ? kTexts.at(error) : ErrorText{"hipErrorUnknown", "unknown error"};
}

// hipDeviceProp_tR0600, with the fields that are left at zero as padding.
struct DeviceProperties {
  char name[256], unused0[32];
  u64 total_memory, lds_per_block;
  int registers_per_block, warp_size;
  u64 memory_pitch;
  int max_threads_per_block, max_block[3], max_grid[3], unused1[3], major, minor, unused2[5], compute_units;
  char unused3[768], arch_name[256];
  u64 lds_per_compute_unit;
  char unused4[48];
};
static_assert(sizeof(DeviceProperties) == 1472);

// Mirrored by a ctypes structure.
struct LaunchRecord {
  char symbol[512];
  std::array<u32, 3> grid, block;
  u32 dynamic_lds_bytes;
  int device;
  u64 stream, instructions;
};

std::mutex mutex;
GlobalMemory memory;
Schedule schedule;
std::vector<std::unique_ptr<CodeObject>> modules;
std::deque<LaunchRecord> launches;
thread_local int current_device = 0;
thread_local Error last_error = kSuccess;
thread_local std::string last_fault;

Error refuse(Error error, std::string reason) {
  last_fault = std::move(reason);
  return last_error = error;
}

bool is_device(int device) { return device >= 0 && device < int(std::size(kDevices)); }

bool is_loaded(const CodeObject* module) {
  return std::ranges::any_of(modules, [&](const auto& loaded) { return loaded.get() == module; });
}

bool is_loaded(const Kernel* kernel) {
  for (const auto& module : modules) {
    if (std::ranges::any_of(module->kernels, [&](const auto& entry) { return &entry.second == kernel; })) return true;
  }
  return false;
}

// `extra` is a list of keys and values: 1 for the buffer, 2 for the address of its size, 3 for the end.
std::string_view packed_arguments(void** extra) {
  const char* buffer = nullptr;
  size_t size = 0;
  for (; extra && (u64(extra[0]) == 1 || u64(extra[0]) == 2); extra += 2) {
    if (u64(extra[0]) == 1) buffer = static_cast<const char*>(extra[1]);
    if (u64(extra[0]) == 2) size = *static_cast<size_t*>(extra[1]);
  }
  return {buffer, buffer ? size : 0};
}

Error validate(const Launch& launch) {
  const Kernel& kernel = launch.kernel;
  const Target& target = kernel.code->target;
  const u64 threads = u64(launch.block[0]) * launch.block[1] * launch.block[2];
  const u64 groups = u64(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  if (&target != &kDevices[current_device]) return refuse(kInvalidDevice, "the kernel was loaded on another device");
  if (groups == 0 || groups >> 32 || threads == 0 || threads > kMaxThreads) {
    return refuse(kInvalidConfiguration, "the grid or the block is empty or too large");
  }
  if (threads > kernel.max_threads) return refuse(kLaunchFailure, "the block exceeds the kernel's launch bounds");
  if (u64(kernel.descriptor.lds_bytes) + launch.dynamic_lds_bytes > target.lds_bytes) {
    return refuse(kInvalidValue, "the launch needs more LDS than the device has");
  }
  for (const KernelArgument& argument : kernel.arguments) {
    if (!argument.kind.starts_with("hidden_") && argument.offset + argument.size > launch.arguments.size()) {
      return refuse(kInvalidValue, "the argument buffer is shorter than the kernel's arguments");
    }
  }
  return kSuccess;
}

}  // namespace

EXPORT Error hipInit(unsigned) { return kSuccess; }
EXPORT Error hipRuntimeGetVersion(int* version) { return *version = kVersion, kSuccess; }
EXPORT Error hipDriverGetVersion(int* version) { return *version = kVersion, kSuccess; }
EXPORT Error hipGetDeviceCount(int* count) { return *count = std::size(kDevices), kSuccess; }
EXPORT Error hipGetDevice(int* device) { return *device = current_device, kSuccess; }
EXPORT Error hipSetDevice(int device) { return is_device(device) ? current_device = device, kSuccess : kInvalidDevice; }
EXPORT Error hipGetLastError() { return std::exchange(last_error, kSuccess); }
EXPORT Error hipDeviceSynchronize() { return kSuccess; }
EXPORT Error hipStreamSynchronize(void*) { return kSuccess; }
EXPORT const char* hipGetErrorName(Error error) { return text_of(error).name; }
EXPORT const char* hipGetErrorString(Error error) { return text_of(error).description; }

EXPORT Error hipGetDevicePropertiesR0600(DeviceProperties* properties, int device) {
  if (!is_device(device)) return kInvalidDevice;
  const Target& target = kDevices[device];
  *properties = {.name = "Emulated AMD GPU",
                 .total_memory = u64(16) << 30,
                 .lds_per_block = target.lds_bytes,
                 .registers_per_block = 65536,
                 .warp_size = target.lanes,
                 .max_threads_per_block = kMaxThreads,
                 .max_block = {kMaxThreads, kMaxThreads, kMaxThreads},
                 .max_grid = {INT32_MAX, 65536, 65536},
                 .major = target.generation,
                 .minor = target.minor,
                 .compute_units = target.compute_units,
                 .lds_per_compute_unit = target.lds_bytes};
  strcpy(properties->arch_name, target.name);
  return kSuccess;
}

EXPORT Error hipDeviceGetAttribute(int* value, int attribute, int device) {
  if (!is_device(device)) return kInvalidDevice;
  const Target& target = kDevices[device];
  const std::map<int, int> attributes = {
      {23, target.generation},     // ComputeCapabilityMajor
      {56, kMaxThreads},           // MaxThreadsPerBlock
      {61, target.minor},          // ComputeCapabilityMinor
      {63, target.compute_units},  // MultiprocessorCount
      {74, target.lds_bytes},      // MaxSharedMemoryPerBlock
      {87, target.lanes},          // WarpSize
      {10002, target.lds_bytes},   // MaxSharedMemoryPerMultiprocessor
      {10018, target.chiplets},    // NumberOfXccs
  };
  if (!attributes.contains(attribute)) return refuse(kInvalidValue, "this device attribute is not modelled");
  return *value = attributes.at(attribute), kSuccess;
}

EXPORT Error hipModuleLoadData(CodeObject** module, const u8* image) {
  const std::lock_guard lock(mutex);
  const Target& target = kDevices[current_device];
  if (!image || !CodeObject::is_amdgpu_elf(image)) return refuse(kInvalidImage, "not an AMD code object");
  if (CodeObject::elf_machine(image) != target.elf_machine) {
    return refuse(kNoBinaryForGpu, std::string("the code object is not for ") + target.name);
  }
  try {
    *module = modules.emplace_back(std::make_unique<CodeObject>(image, target)).get();
  } catch (const std::exception& error) {
    return refuse(kInvalidImage, error.what());
  }
  memory.add((*module)->range());
  return kSuccess;
}

EXPORT Error hipModuleUnload(CodeObject* module) {
  const std::lock_guard lock(mutex);
  if (!is_loaded(module)) return refuse(kInvalidHandle, "the module is not loaded");
  memory.remove(module->range());
  std::erase_if(modules, [&](const auto& loaded) { return loaded.get() == module; });
  return kSuccess;
}

EXPORT Error hipModuleGetFunction(const Kernel** kernel, const CodeObject* module, const char* name) {
  const std::lock_guard lock(mutex);
  if (!is_loaded(module)) return refuse(kInvalidHandle, "the module is not loaded");
  if (!module->kernels.contains(name)) return refuse(kNotFound, std::string("no kernel is named ") + name);
  return *kernel = &module->kernels.at(name), kSuccess;
}

EXPORT Error hipModuleGetGlobal(u64* address, size_t* bytes, const CodeObject* module, const char* name) {
  const std::lock_guard lock(mutex);
  if (!is_loaded(module)) return refuse(kInvalidHandle, "the module is not loaded");
  if (!module->symbols.contains(name)) return refuse(kNotFound, std::string("no variable is named ") + name);
  const Range range = module->symbols.at(name);
  if (address) *address = range.begin;
  if (bytes) *bytes = range.end - range.begin;
  return kSuccess;
}

EXPORT Error hipModuleLaunchKernel(const Kernel* kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                                   u32 block_z, u32 lds_bytes, u64 stream, void** parameters, void** extra) {
  const std::lock_guard lock(mutex);
  if (!is_loaded(kernel)) return refuse(kInvalidHandle, "the kernel's module is not loaded");
  if (parameters) return refuse(kInvalidValue, "only the `extra` form of arguments is modelled");
  const Launch launch{
      *kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, lds_bytes, packed_arguments(extra)};
  if (const Error error = validate(launch)) return error;

  if (launches.size() == kLaunchesKept) launches.pop_front();
  LaunchRecord& record =
      launches.emplace_back(LaunchRecord{"", launch.grid, launch.block, lds_bytes, current_device, stream});
  kernel->name.copy(record.symbol, sizeof record.symbol - 1);
  try {
    record.instructions = dispatch(launch, schedule, memory);
  } catch (const Fault& fault) {
    return refuse(kLaunchFailure, fault.what());
  }
  return kSuccess;
}

// Either side may be host memory, so copies are not checked.
EXPORT Error hipMemcpy(void* to, const void* from, size_t bytes, int) { return memmove(to, from, bytes), kSuccess; }
EXPORT Error hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void*) {
  return hipMemcpy(to, from, bytes, kind);
}
EXPORT Error hipMemcpyDtoH(void* to, const void* from, size_t bytes) { return hipMemcpy(to, from, bytes, 0); }
EXPORT Error hipMemcpyHtoD(void* to, const void* from, size_t bytes) { return hipMemcpy(to, from, bytes, 0); }

EXPORT Error hipMemsetAsync(void* to, int value, size_t bytes, void*) {
  const std::lock_guard lock(mutex);
  if (bytes && !memory.holds(u64(to), bytes)) return refuse(kInvalidValue, "out of bounds: memset");
  return memset(to, value, bytes), kSuccess;
}
EXPORT Error hipMemset(void* to, int value, size_t bytes) { return hipMemsetAsync(to, value, bytes, nullptr); }

EXPORT void emulator_add_range(u64 begin, u64 end) {
  const std::lock_guard lock(mutex);
  memory.add({begin, end});
}

EXPORT void emulator_remove_range(u64 begin, u64 end) {
  const std::lock_guard lock(mutex);
  memory.remove({begin, end});
}

EXPORT void emulator_set_order(Schedule::Order order, u64 seed) {
  const std::lock_guard lock(mutex);
  schedule.order = order;
  schedule.seed = seed;
}

// Returns the previous setting.
EXPORT bool emulator_detect_races(bool detect) {
  const std::lock_guard lock(mutex);
  return std::exchange(schedule.detect_races, detect);
}

EXPORT const char* emulator_last_fault() { return last_fault.c_str(); }

// Removes the oldest record, if there is one.
EXPORT bool emulator_take_launch(LaunchRecord* record) {
  const std::lock_guard lock(mutex);
  if (launches.empty()) return false;
  *record = launches.front();
  launches.pop_front();
  return true;
}

// One line for each instruction that would fault if it were reached.
EXPORT const char* emulator_unsupported(const CodeObject* module) {
  thread_local std::string lines;
  lines.clear();
  for (const Instruction& instruction : module->program) {
    if (instruction.size && !instruction.unsupported.empty())
      lines += instruction.unsupported + ": " + instruction.text + "\n";
  }
  return lines.c_str();
}
