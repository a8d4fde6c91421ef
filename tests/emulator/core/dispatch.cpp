#include "core/dispatch.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/wave.h"

namespace {

// Unregistered space after the arguments, so that a load past their end cannot land in a tensor.
constexpr int kGuardWords = 1024;

// The HSA packet, which kernels may read their sizes from.
struct DispatchPacket {
  u16 header, dimensions, block[3], reserved;
  u32 grid_threads[3], scratch_bytes, lds_bytes;
  u64 unused[4];
};

u64 hidden_argument(std::string_view kind, const Launch& launch) {
  const int axis = kind.back() - 'x';
  if (kind.starts_with("hidden_block_count_")) return launch.grid[axis];
  if (kind.starts_with("hidden_group_size_")) return launch.block[axis];
  if (kind == "hidden_grid_dims") return 3;
  if (kind == "hidden_dynamic_lds_size") return launch.dynamic_lds_bytes;
  return 0;  // remainders, global offsets, and services that do not exist here
}

void execute(Wave& wave, const Instruction& instruction) {
  wave.scoreboard.check(instruction);
  instruction.opcode->execute(wave, instruction);
}

Instruction with_indexed_source(Instruction instruction, int index) {
  const Formula& formula = instruction.opcode->formula;
  if (!formula.per_lane) fail("register indexing is modelled only for lane-wise instructions");
  Operand& source = instruction.operands.at(1 + formula.flagged);
  if (source.kind == Operand::kVector && (source.index += index) + source.count > kFirstAccumulator) {
    fail("the indexed source is past the last vector register");
  }
  return instruction;
}

class Dispatcher {
 public:
  Dispatcher(const Launch& launch, const Schedule& schedule, GlobalMemory& memory)
      : launch_(launch),
        descriptor_(launch.kernel.descriptor),
        target_(launch.kernel.code->target),
        schedule_(schedule),
        memory_(memory),
        random_(schedule.seed),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]) {
    const bool wave32 = descriptor_.properties >> 10 & 1;
    if ((wave32 ? 32 : 64) != target_.lanes) fail("only %d-lane waves are modelled on this target", target_.lanes);
    for (u32 first = 0; first < threads_; first += target_.lanes) waves_.emplace_back(new Wave);
    lds_.detect_races = schedule.detect_races;
    fill_arguments();
    scratch_.resize(waves_.size() * target_.lanes * descriptor_.scratch_bytes / 4);
    for (Range range : {packet_range(), kernarg_range(), scratch_range()}) memory_.add(range);
  }

  ~Dispatcher() {
    for (Range range : {packet_range(), kernarg_range(), scratch_range()}) memory_.remove(range);
  }

  u64 run() {
    const auto [width, height, depth] = launch_.grid;
    for (u32 index : in_order(width * height * depth)) {
      group_ = {index % width, index / width % height, index / width / height};
      run_workgroup();
    }
    return executed_;
  }

 private:
  Range packet_range() const { return {u64(&packet_), u64(&packet_ + 1)}; }
  Range scratch_range() const { return {u64(scratch_.data()), u64(scratch_.data() + scratch_.size())}; }
  Range kernarg_range() const { return {u64(kernarg_.data()), u64(kernarg_.data() + kernarg_.size() - kGuardWords)}; }

  void fill_arguments() {
    // The compiler widens a load of the last arguments to a power of two, so the segment is padded.
    kernarg_.assign((launch_.kernel.kernarg_bytes + 63) / 64 * 16 + kGuardWords, kPoison);
    char* bytes = reinterpret_cast<char*>(kernarg_.data());
    launch_.arguments.copy(bytes, launch_.kernel.kernarg_bytes);
    for (const KernelArgument& argument : launch_.kernel.arguments) {
      if (!argument.kind.starts_with("hidden_")) continue;
      const u64 value = hidden_argument(argument.kind, launch_);
      memcpy(bytes + argument.offset, &value, std::min<u32>(argument.size, sizeof value));
    }
    packet_ = {.dimensions = 3, .lds_bytes = descriptor_.lds_bytes + launch_.dynamic_lds_bytes};
    for (int axis = 0; axis < 3; ++axis) {
      packet_.block[axis] = launch_.block[axis];
      packet_.grid_threads[axis] = launch_.grid[axis] * launch_.block[axis];
    }
  }

  std::vector<u32> in_order(u32 count) {
    std::vector<u32> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (schedule_.order == Schedule::kReverse) std::ranges::reverse(order);
    for (u32 i = count; schedule_.order == Schedule::kShuffled && i > 1; --i) {
      random_ = random_ * 6364136223846793005 + 1442695040888963407;
      std::swap(order[i - 1], order[(random_ >> 33) % i]);
    }
    return order;
  }

  void set_scalar_registers(Wave& wave) const {
    std::ranges::fill(wave.scalar, kPoison);
    wave.scalar[kNull] = wave.scalar[kScc] = 0;

    // Each bit of `properties` asks for one of these. Arguments are not preloaded: such a kernel starts with a
    // prologue that loads them, for firmware that does not either.
    constexpr int kScratchBuffer = 0, kPacket = 1, kKernarg = 3, kUserRegisters[] = {4, 2, 2, 2, 2, 2, 1};
    u16 next = 0;
    for (int bit = 0; bit < 7; ++bit) {
      if (!(descriptor_.properties >> bit & 1)) continue;
      if (bit == kScratchBuffer) wave.scalar[next + 3] = kPerLaneBuffer;
      if (bit == kPacket) wave.write({.index = next, .count = 2}, packet_range().begin);
      if (bit == kKernarg) wave.write({.index = next, .count = 2}, kernarg_range().begin);
      next += kUserRegisters[bit];
    }
    if (target_.generation >= 12) {
      wave.scalar[kTtmp + 9] = group_[0];
      wave.scalar[kTtmp + 7] = group_[1] | group_[2] << 16;
      wave.scalar[kTtmp + 8] = wave.index << 25;
      return;
    }
    next = descriptor_.resources2 >> 1 & 31;
    for (int axis = 0; axis < 3; ++axis) {
      if (descriptor_.resources2 >> (7 + axis) & 1) wave.scalar[next++] = group_[axis];
    }
  }

  void set_vector_registers(Wave& wave) const {
    const int allocated = std::min<int>(8 * ((descriptor_.resources1 & 63) + 1), kFirstAccumulator);
    for (int i = 0; i < allocated; ++i) {
      std::ranges::fill(wave.vector[i], kPoison);
      if (target_.generation == 9) std::ranges::fill(wave.vector[kFirstAccumulator + i], kPoison);
    }
    const u32 first = wave.index * wave.lanes, width = launch_.block[0], height = launch_.block[1];
    wave.set_exec(low_bits(std::min<u32>(threads_ - first, wave.lanes)));
    for_each_lane(wave.exec(), [&](int lane) {
      const u32 thread = first + lane;
      wave.vector[0][lane] = thread % width | thread / width % height << 10 | thread / width / height << 20;
    });
  }

  void start(Wave& wave, int index) {
    wave.index = index;
    wave.lanes = target_.lanes;
    wave.target = &target_;
    wave.code = launch_.kernel.code;
    wave.memory = &memory_;
    wave.lds = &lds_;
    wave.scratch_bytes_per_lane = descriptor_.scratch_bytes;
    wave.scratch = scratch_range().begin + index * target_.lanes * descriptor_.scratch_bytes;
    wave.next = wave.code->instruction_at(launch_.kernel.entry);
    wave.state = Wave::kRunning;
    wave.has_signalled = wave.is_indexing = false;
    wave.scoreboard.reset();
    set_scalar_registers(wave);
    set_vector_registers(wave);
  }

  void run_workgroup() {
    std::vector<const Scoreboard*> scoreboards;
    for (size_t i = 0; i < waves_.size(); ++i) {
      start(*waves_[i], i);
      scoreboards.push_back(&waves_[i]->scoreboard);
    }
    lds_.reset(packet_.lds_bytes, std::move(scoreboards));
    std::ranges::fill(scratch_, kPoison);
    deadline_ = executed_ + schedule_.instruction_limit;
    do {
      for (u32 index : in_order(waves_.size())) run_wave(*waves_[index]);
    } while (is_any_running() || open_barrier());
  }

  bool is_any_running() const {
    return std::ranges::any_of(waves_, [](const auto& wave) { return wave->state == Wave::kRunning; });
  }

  // As on the hardware, a barrier does not wait for waves that have ended. False once they all have.
  bool open_barrier() {
    bool any_waiting = false;
    for (auto& wave : waves_) {
      wave->scoreboard.publish();
      if (wave->state == Wave::kAtBarrier) wave->state = Wave::kRunning, any_waiting = true;
    }
    lds_.races.pass_barrier();
    return any_waiting;
  }

  void run_wave(Wave& wave) {
    const Instruction* instruction = nullptr;
    try {
      while (wave.state == Wave::kRunning) {
        instruction = wave.next++;
        if (!instruction->unsupported.empty()) throw Fault(instruction->unsupported);
        if (++executed_ > deadline_) fail("no end after %lu instructions", schedule_.instruction_limit);
        if (wave.is_indexing && instruction->text.starts_with("v_")) {
          execute(wave, with_indexed_source(*instruction, wave.scalar[kM0] & 0xff));
        } else {
          execute(wave, *instruction);
        }
        // Code that relies on timing counts on the other waves to catch up while one waits for memory.
        if (!schedule_.detect_races && instruction->text.starts_with("s_waitcnt")) return;
      }
    } catch (const Fault& fault) {
      fail("%s\n  at pc 0x%x: %s\n  in workgroup (%u, %u, %u), wave %d of %s on %s", fault.what(), instruction->address,
           instruction->text.c_str(), group_[0], group_[1], group_[2], wave.index, launch_.kernel.name.c_str(),
           target_.name);
    }
  }

  const Launch& launch_;
  const KernelDescriptor& descriptor_;
  const Target& target_;
  const Schedule& schedule_;
  GlobalMemory& memory_;
  u64 random_;
  const u32 threads_;
  DispatchPacket packet_;
  std::vector<u32> kernarg_, scratch_;
  std::vector<std::unique_ptr<Wave>> waves_;
  Lds lds_;
  std::array<u32, 3> group_;
  u64 executed_ = 0, deadline_ = 0;
};

}  // namespace

u64 dispatch(const Launch& launch, const Schedule& schedule, GlobalMemory& memory) {
  return Dispatcher(launch, schedule, memory).run();
}
