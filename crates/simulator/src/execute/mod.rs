//! Executes a launch: its blocks sequentially, and each warp of a block up to the next barrier.

mod access;
mod collective;
mod matrix;

use tilery_base::gpu::WARP_SIZE;

use crate::counters::PerformanceCounters;
use crate::device::Options;
use crate::error::{ExecutionResult, LaneTrap, Trap, TrapKind, TrapSite};
use crate::memory::{Heap, Memory, MemoryKind};
use crate::module::{Kernel, Module, Op, Predicate, Preset};
use crate::races::Clock;
use crate::registers::{LaneMask, Register, RegisterFile, build_array, get_first_lane, iter_lanes};
use access::AsyncCopyQueue;

pub struct Launch<'a> {
    pub module: &'a Module,
    pub entry: &'a str,
    pub kernel: &'a Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub parameters: &'a [u64],
    /// The addresses of the module's arrays.
    pub arrays: &'a [u64],
}

/// The state that the warps of a block share.
struct BlockExecutor<'a> {
    launch: &'a Launch<'a>,
    options: Options,
    heap: &'a mut Heap,
    shared: Memory,
    local: Memory,
    clock: Clock,
    counters: PerformanceCounters,
    block: u32,
}

struct Warp {
    index: usize,
    /// The lanes that exist.
    lanes: LaneMask,
    registers: RegisterFile,
    /// The lane groups that have not exited, except the running one. No two have the same program counter.
    groups: Vec<LaneGroup>,
    async_copies: AsyncCopyQueue,
}

/// Lanes that execute in lockstep.
#[derive(Clone, Copy)]
struct LaneGroup {
    pc: usize,
    lanes: LaneMask,
    /// The lanes that the group waits for.
    awaited_lanes: LaneMask,
}

impl Warp {
    fn new(launch: &Launch, index: usize) -> Warp {
        let mut registers = RegisterFile::new(launch.kernel.row_count);
        for &(register, preset) in &launch.kernel.presets {
            let value = |lane: usize| match preset {
                Preset::Constant(value) => value,
                Preset::Parameter(preset_index) => launch.parameters[preset_index],
                Preset::Array(preset_index) => launch.arrays[preset_index],
                Preset::ThreadIndex => (index * WARP_SIZE + lane) as u64,
                Preset::LaneIndex => lane as u64,
                Preset::WarpIndex => index as u64,
                Preset::ThreadCount => launch.threads.into(),
                Preset::BlockIndex => 0,
                Preset::BlockCount => launch.blocks.into(),
                Preset::SharedBytes => launch.shared_bytes.into(),
            };
            registers.set_wide(register, &build_array(value), LaneMask::MAX);
        }
        let lanes = !LaneMask::MAX.unbounded_shl(launch.threads - (index * WARP_SIZE) as u32);
        Warp { index, lanes, registers, groups: Vec::new(), async_copies: AsyncCopyQueue::default() }
    }

    fn schedule_lanes(&mut self, lanes: LaneMask, pc: usize) {
        if lanes != 0 {
            match self.groups.iter_mut().find(|group| group.pc == pc) {
                Some(group) => *group = LaneGroup { pc, lanes: group.lanes | lanes, awaited_lanes: 0 },
                None => self.groups.push(LaneGroup { pc, lanes, awaited_lanes: 0 }),
            }
        }
    }

    /// Blocks `lanes` at `pc`, unless another group is there that may hold the `awaited_lanes`.
    fn block_lanes(&mut self, lanes: LaneMask, pc: usize, awaited_lanes: LaneMask) {
        if self.groups.iter().any(|group| group.pc == pc) {
            self.schedule_lanes(lanes, pc);
        } else {
            self.groups.push(LaneGroup { pc, lanes, awaited_lanes });
        }
    }

    #[inline(always)]
    fn evaluate_predicate(&self, predicate: Predicate) -> LaneMask {
        self.registers.get_true_lanes(predicate.register) ^ if predicate.negated { LaneMask::MAX } else { 0 }
    }
}

pub fn execute_launch(launch: &Launch, heap: &mut Heap, options: Options) -> Result<PerformanceCounters, Trap> {
    let (threads, bytes_per_thread) = (launch.threads as usize, launch.kernel.local_bytes);
    let mut warps: Vec<Warp> = (0..threads.div_ceil(WARP_SIZE)).map(|index| Warp::new(launch, index)).collect();
    let mut executor = BlockExecutor {
        launch,
        options,
        heap,
        shared: Memory::new(MemoryKind::Shared, launch.shared_bytes as usize),
        local: Memory::new(MemoryKind::Local { bytes_per_thread }, threads * bytes_per_thread),
        clock: Clock::new(warps.len()),
        counters: PerformanceCounters { launches: 1, ..PerformanceCounters::default() },
        block: 0,
    };
    let presets = launch.kernel.presets.iter();
    let block_registers: Vec<Register> =
        presets.filter(|(_, preset)| *preset == Preset::BlockIndex).map(|x| x.0).collect();
    for block in 0..launch.blocks {
        for warp in &mut warps {
            for &register in &block_registers {
                warp.registers.set_wide(register, &[block.into(); WARP_SIZE], LaneMask::MAX);
            }
            warp.async_copies = AsyncCopyQueue::default();
            warp.schedule_lanes(warp.lanes, 0);
        }
        executor.block = block;
        executor.run_block(&mut warps)?;
    }
    Ok(executor.counters)
}

fn make_divergence_trap(present: LaneMask, missing_thread: usize) -> Box<LaneTrap> {
    LaneTrap::new(
        TrapKind::Divergence,
        get_first_lane(present),
        format!("waits for thread {missing_thread}, which never arrives"),
    )
}

impl BlockExecutor<'_> {
    fn build_trap(&self, warp: usize, pc: usize, lane_trap: &LaneTrap) -> Trap {
        let line = self.launch.kernel.instructions[pc].line;
        let text = self.launch.module.text.lines().nth(line as usize - 1).unwrap_or_default();
        let site = TrapSite {
            entry: self.launch.entry.to_owned(),
            line,
            instruction: text.split_whitespace().collect::<Vec<_>>().join(" "),
            block: self.block,
            thread: (warp * WARP_SIZE + lane_trap.lane) as u32,
        };
        Trap { kind: lane_trap.kind, message: lane_trap.message.clone(), site: Some(Box::new(site)) }
    }

    fn run_block(&mut self, warps: &mut [Warp]) -> Result<(), Trap> {
        self.shared.mark_uninitialized();
        self.local.mark_uninitialized();
        self.clock.start_block();
        loop {
            let barrier = self.run_warp(&mut warps[0])?;
            for warp in &mut warps[1..] {
                match (barrier, self.run_warp(warp)?) {
                    (Some(pc), other) if other != barrier => {
                        return Err(self.build_trap(0, pc, &make_divergence_trap(1, warp.index * WARP_SIZE)));
                    }
                    (None, Some(pc)) => return Err(self.build_trap(warp.index, pc, &make_divergence_trap(1, 0))),
                    _ => {}
                }
            }
            if barrier.is_none() {
                return Ok(());
            }
            self.counters.barriers += 1;
            self.clock.record_barrier();
        }
    }

    /// Returns the program counter of the barrier that the warp reached, or `None` if it exited.
    fn run_warp(&mut self, warp: &mut Warp) -> Result<Option<usize>, Trap> {
        self.clock.warp = warp.index;
        loop {
            let ready = warp.groups.iter().enumerate().filter(|(_, group)| group.awaited_lanes == 0);
            let Some((next, _)) = ready.min_by_key(|(_, group)| self.launch.kernel.ranks[group.pc]) else {
                let Some(blocked) = warp.groups.first() else { return Ok(None) };
                let lane_trap =
                    make_divergence_trap(blocked.lanes, warp.index * WARP_SIZE + get_first_lane(blocked.awaited_lanes));
                return Err(self.build_trap(warp.index, blocked.pc, &lane_trap));
            };
            let LaneGroup { mut pc, lanes, .. } = warp.groups.swap_remove(next);
            if self.run_group(warp, &mut pc, lanes).map_err(|lane_trap| self.build_trap(warp.index, pc, &lane_trap))? {
                return Ok(Some(pc));
            }
        }
    }

    /// Runs until another lane group should be scheduled. Returns whether the whole warp is at a barrier.
    fn run_group(&mut self, warp: &mut Warp, pc: &mut usize, lanes: LaneMask) -> ExecutionResult<bool> {
        let (instructions, start) = (&self.launch.kernel.instructions[..], *pc);
        loop {
            let (instruction, next) = (&instructions[*pc], *pc + 1);
            let active = instruction.guard.map_or(lanes, |guard| lanes & warp.evaluate_predicate(guard));
            let count = &mut self.counters.by_class[instruction.class as usize];
            *count += 1;
            match &instruction.op {
                Op::Compute(compute) => compute(&mut warp.registers, active),
                _ if active == 0 => {}
                Op::Memory(op) => self.execute_memory_op(warp, op, active)?,
                Op::Label => {
                    *count -= 1;
                    if *pc != start && !warp.groups.is_empty() {
                        warp.schedule_lanes(lanes, *pc);
                        return Ok(false);
                    }
                }
                Op::Branch(target) if active == lanes && warp.groups.is_empty() => {
                    *pc = *target;
                    continue;
                }
                Op::Collective { members, op } => {
                    let member_masks =
                        members.map_or([LaneMask::MAX; WARP_SIZE], |members| *warp.registers.get(members));
                    let awaited_lanes = iter_lanes(active).fold(0, |all, lane| all | member_masks[lane]) & !active;
                    if awaited_lanes != 0 {
                        *count -= 1;
                        warp.block_lanes(active, *pc, awaited_lanes);
                        warp.schedule_lanes(lanes & !active, next);
                        return Ok(false);
                    }
                    self.execute_collective(warp, op, active, &member_masks)?;
                }
                Op::Barrier if active == warp.lanes => {
                    warp.schedule_lanes(lanes, next);
                    return Ok(true);
                }
                Op::Trap => {
                    return Err(LaneTrap::new(TrapKind::Illegal, get_first_lane(active), "the kernel executed `trap`"));
                }
                op @ (Op::Barrier | Op::Branch(_) | Op::BranchTable(..) | Op::Exit) => {
                    match op {
                        Op::Barrier => {
                            *count -= 1;
                            warp.block_lanes(active, *pc, warp.lanes & !active);
                        }
                        Op::Branch(target) => warp.schedule_lanes(active, *target),
                        Op::BranchTable(index, targets) => execute_branch_table(warp, active, *index, targets)?,
                        _ => {}
                    }
                    warp.schedule_lanes(lanes & !active, next);
                    return Ok(false);
                }
            }
            *pc = next;
        }
    }
}

fn execute_branch_table(warp: &mut Warp, lanes: LaneMask, index: Register, targets: &[usize]) -> ExecutionResult {
    for lane in iter_lanes(lanes) {
        let index = warp.registers.get(index)[lane] as usize;
        let make_trap = || LaneTrap::new(TrapKind::Illegal, lane, format!("the table has no target {index}"));
        warp.schedule_lanes(1 << lane, *targets.get(index).ok_or_else(make_trap)?);
    }
    Ok(())
}
