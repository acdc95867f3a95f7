//! Lowers a scheduled function to the program of each GPU thread.
//!
//! A function has sequential semantics, and its bound loops are known to be race-free. Each pass preserves those
//! semantics. A thread binding that cannot be implemented becomes a serial loop; a scope that cannot is an error.

mod barriers;
mod context;
mod cross_thread_reduction;
mod finalize;
mod fragments;
mod grid;
mod memory;
mod node;
mod phases;
mod pipeline;
mod registers;
mod rewrite;
mod uniformity;

pub use memory::BANK_ROW_BYTES;
pub use node::{Node, StoreMode, ThreadBlock};
use tilery_base::gpu::Gpu;
use tilery_ir::analysis::plan_allocations;
use tilery_ir::{Buffer, Constraints, DType, Func, Index, Loop, LoopKind, Stmt, Var};

use crate::Error;
use crate::lower::StorageLocation;
use grid::Grid;
use memory::MemoryPlanner;

pub struct LoweredGpuFunc {
    pub steps: Vec<Step>,
    pub workspace_bytes: Index,
}

pub enum Step {
    Launch(Launch),
    Repeat { var: Var, count: Index, body: Vec<Step> },
}

pub struct Launch {
    /// The axes of the block index with their extents, outermost first.
    pub block_axes: Vec<(Var, Index)>,
    pub threads: ThreadBlock,
    /// The flat buffers that it uses.
    pub buffers: Vec<(Buffer, StorageLocation)>,
    pub shared_bytes: i64,
    /// Int32 if every index fits it.
    pub index_type: DType,
    pub body: Vec<Node>,
}

impl Launch {
    pub fn writes_buffer(&self, buffer: &Buffer) -> bool {
        node::collect_phases(&self.body).iter().any(|phase| node::find_written_buffers(&phase.stmts).contains(buffer))
    }
}

pub fn lower_for_gpu(func: &Func, gpu: &Gpu) -> Result<LoweredGpuFunc, Error> {
    let func = grid::split_into_launches(func)?;
    let mut lowering = GpuLowering { memory: MemoryPlanner::new(&func, plan_allocations(&func), gpu) };
    let steps = lowering.lower_steps(&func.body, &Constraints::default())?;
    Ok(LoweredGpuFunc { steps, workspace_bytes: lowering.memory.workspace_bytes })
}

struct GpuLowering<'a> {
    memory: MemoryPlanner<'a>,
}

impl GpuLowering<'_> {
    fn lower_steps(&mut self, stmts: &[Stmt], constraints: &Constraints) -> Result<Vec<Step>, Error> {
        let step = |stmt: &Stmt| match stmt {
            Stmt::Loop(x) if x.kind == LoopKind::Serial => {
                let Loop { var, extent, body, .. } = &**x;
                let body = self.lower_steps(body, &constraints.with_bound_var(var, extent))?;
                Ok(Step::Repeat { var: var.clone(), count: extent.clone(), body })
            }
            _ => self.lower_launch(&Grid::from_stmt(stmt), constraints.clone()).map(Step::Launch),
        };
        stmts.iter().map(step).collect()
    }

    fn lower_launch(&mut self, grid: &Grid, mut constraints: Constraints) -> Result<Launch, Error> {
        grid.loops.iter().for_each(|x| constraints.bind_var(&x.var, &x.extent));
        let mut reductions = Vec::new();
        let body = rewrite::remove_blocks(grid.body, &[], &mut reductions);
        let (body, mut temps) = self.memory.compact_buffers(&body, grid)?;
        reductions.iter_mut().for_each(|(_, buffer)| *buffer = self.memory.get_compacted_buffer(buffer));
        let body = rewrite::simplify_with_loop_ranges(&body, &constraints);

        let (body, threads) = phases::split_into_phases(&body, &mut temps, &reductions, &constraints)?;
        threads.bind_thread_vars(&mut constraints);
        let body = cross_thread_reduction::expand_all_reduces(&body, &threads, &mut temps);
        let body = registers::privatize_temporaries(body, &threads, &mut temps)?;
        let body = barriers::insert_barriers(&body, &threads, &temps);
        let body = pipeline::pipeline_loops(&body, &mut temps);
        let (locations, shared_bytes) = self.memory.assign_locations(&body, &temps, grid)?;
        let (body, buffers) = finalize::flatten_and_unroll(&body, locations, &temps, &constraints);
        let index_type = finalize::select_index_type(&body, &buffers, grid, &constraints);
        Ok(Launch { block_axes: grid.get_block_axes(), threads, buffers, shared_bytes, index_type, body })
    }
}
