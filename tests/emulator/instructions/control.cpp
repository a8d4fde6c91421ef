// Branches, modes, barriers and waits.
#include "core/code_object.h"
#include "core/wave.h"

namespace {

void branch_if(bool taken, Wave& wave, const Instruction& instruction) {
  if (taken) wave.next = wave.code->instruction_at(instruction.address + 4 + 4 * i16(instruction.immediate));
}

u64 return_address(const Wave& wave, const Instruction& instruction) {
  return wave.code->base() + instruction.address + instruction.size;
}

void jump(Wave& wave, u64 address) { wave.next = wave.code->instruction_at(address - wave.code->base()); }

void signal_barrier(Wave& wave, const Instruction&) {
  wave.scoreboard.arrive();
  wave.has_signalled = true;
}

void wait_at_barrier(Wave& wave, const Instruction&) {
  if (!wave.has_signalled) fail("deadlock: the wave waits at a barrier that it has not signalled");
  wave.has_signalled = false;
  wave.state = Wave::kAtBarrier;
}

void wait_for_counters(Wave& wave, const Instruction& instruction) {
  const u32 fields = instruction.immediate;
  const bool gfx9 = wave.target->generation == 9;
  const u32 vmcnt = gfx9 ? (fields & 15) | fields >> 14 << 4 : fields >> 10;
  const u32 lgkmcnt = gfx9 ? fields >> 8 & 15 : fields >> 4 & 63;
  wave.scoreboard.wait(kVectorMemory, vmcnt);
  wave.scoreboard.wait(kLds, lgkmcnt);
  wave.scoreboard.wait(kScalarMemory, lgkmcnt);
}

template <Queue kQueue>
void wait_for(Wave& wave, const Instruction& instruction) {
  wave.scoreboard.wait(kQueue, instruction.immediate & 63);
}

}  // namespace

void add_control_opcodes(OpcodeTable& table) {
  using I = const Instruction&;
  const auto add = [&](const char* names, Execute execute) { table.add(names, {execute, Opcode::kImmediateOnly}); };

  add("s_branch", [](Wave& w, I i) { branch_if(true, w, i); });
  add("s_cbranch_scc0", [](Wave& w, I i) { branch_if(!w.scalar[kScc], w, i); });
  add("s_cbranch_scc1", [](Wave& w, I i) { branch_if(w.scalar[kScc], w, i); });
  add("s_cbranch_vccz", [](Wave& w, I i) { branch_if(!w.vcc(), w, i); });
  add("s_cbranch_vccnz", [](Wave& w, I i) { branch_if(w.vcc(), w, i); });
  add("s_cbranch_execz", [](Wave& w, I i) { branch_if(!w.exec(), w, i); });
  add("s_cbranch_execnz", [](Wave& w, I i) { branch_if(w.exec(), w, i); });
  add("s_endpgm", [](Wave& w, I) { w.scoreboard.arrive(), w.state = Wave::kEnded; });
  add("s_trap", [](Wave&, I) { fail("the kernel trapped"); });
  table.add("s_getpc_b64", {[](Wave& w, I i) { w.write(i.operands[0], return_address(w, i)); }});
  table.add("s_setpc_b64", {[](Wave& w, I i) { jump(w, w.read(i.operands[0])); }});
  table.add("s_swappc_b64", {[](Wave& w, I i) {
              jump(w, w.read(i.operands[1]));
              w.write(i.operands[0], return_address(w, i));
            }});

  // M0 keeps the index, and above it the operands that it applies to.
  table.add("s_set_gpr_idx_on", {[](Wave& w, I i) {
              w.scalar[kM0] = (w.scalar[kM0] & ~0xf0ffu) | 0x1000 | (w.read(i.operands[0]) & 0xff);
              w.is_indexing = true;
            }});
  add("s_set_gpr_idx_off", [](Wave& w, I) { w.is_indexing = false; });

  add("s_barrier", [](Wave& w, I i) { signal_barrier(w, i), wait_at_barrier(w, i); });
  add("s_barrier_signal", signal_barrier);
  add("s_barrier_wait", wait_at_barrier);

  add("s_waitcnt", wait_for_counters);
  add("s_wait_loadcnt", wait_for<kVectorMemory>);
  add("s_wait_dscnt, s_wait_storecnt_dscnt", wait_for<kLds>);
  add("s_wait_kmcnt", wait_for<kScalarMemory>);
  add("s_wait_loadcnt_dscnt", [](Wave& w, I i) {
    w.scoreboard.wait(kVectorMemory, i.immediate >> 8 & 63);
    wait_for<kLds>(w, i);
  });

  // There are no caches to maintain, but the counter still counts these.
  add("buffer_inv, buffer_invl2, buffer_wbl2, buffer_wbinvl1, buffer_wbinvl1_vol, global_inv",
      [](Wave& w, I) { w.scoreboard.issue(kVectorMemory); });

  // Scheduling hints, and waits for what is not modelled.
  add("s_nop, v_nop, s_sleep, s_setprio, s_clause, s_delay_alu, s_wait_alu, s_waitcnt_depctr, s_sendmsg, s_code_end,"
      "s_set_inst_prefetch_distance, s_waitcnt_vscnt, s_wait_storecnt, s_wait_samplecnt, s_wait_bvhcnt, s_wait_expcnt,"
      "buffer_gl0_inv, buffer_gl1_inv, global_wb, s_dcache_wb, s_dcache_inv",
      [](Wave&, I) {});
}
