//! GEMMs: tiles of both operands are copied to shared memory a few K steps ahead of their use, and the accumulators
//! stay in registers until their epilogue.

use tilery_ir::te::Descriptor;
use tilery_ir::te::descriptor::{BlockGemm, BlockTile};
use tilery_ir::{Annotation, BlockId, Cond, Constraints, Index, Scope, Var};
use tilery_schedule::{Intrinsic, Result};

use super::GpuScheduler;
use crate::analysis::Access;
use crate::cost::gpu::{MAX_PIPELINE_BYTES, SOFTMAX_STATISTICS_BYTES, VECTOR_BYTES, WARP_SIZE};
use crate::schedule::group::{FusionGroup, StageBlock};
use crate::schedule::loops::{fuse_loops, get_inner_loops, reorder_loops};

/// Without tensor cores, the lanes of a warp along the rows and along the columns.
const LANE_GRID: [i64; 2] = [4, 8];
/// The rows and columns of one tensor core instruction.
const INSTRUCTION_SHAPE: [i64; 2] = [16, 8];

pub struct GemmStages<'a> {
    gemm: &'a BlockGemm,
    accumulator: &'a StageBlock,
    epilogue: &'a StageBlock,
    /// That of the rows, then that of the columns.
    operands: [OperandStages<'a>; 2],
}

/// A constant operand has neither stage, since its tiles are prepacked.
struct OperandStages<'a> {
    fragment: Option<&'a StageBlock>,
    shared_tile: Option<&'a StageBlock>,
}

impl<'a> GemmStages<'a> {
    pub fn from_group(group: &'a FusionGroup) -> Option<GemmStages<'a>> {
        let (gemm, accumulator) = (group.get_descriptor().as_block_gemm()?, group.get_accumulator()?);
        let operands = gemm.operands.map(|operand| match group.find_producer(accumulator, operand.load) {
            Some(stage) if stage.descriptor == Descriptor::Fragment => {
                OperandStages { fragment: Some(stage), shared_tile: group.find_producer(stage, 0) }
            }
            shared_tile => OperandStages { fragment: None, shared_tile },
        });
        Some(GemmStages { gemm, accumulator, epilogue: &group.root, operands })
    }

    /// The epilogue's batch axes, its row axis and its column axis.
    fn list_epilogue_axes(&self) -> Vec<usize> {
        let load = self.epilogue.find_load(&self.accumulator.output).expect("an epilogue loads its accumulator");
        let (batch, tile) = self.epilogue.loads[load].indices.split_at(self.gemm.batch_rank);
        let find_axis = |indices: [&Index; 2]| {
            self.epilogue.spatial_axes.iter().position(|x| indices.iter().any(|i| i.uses_var(&x.var)))
        };
        let indices = batch.iter().map(|index| [index; 2]).chain([0, 1].map(|side| [&tile[side], &tile[side + 2]]));
        indices.map(|indices| find_axis(indices).expect("an epilogue has the axes of its GEMM's output")).collect()
    }
}

impl GpuScheduler<'_> {
    /// Each tile of columns gets a thread block of its own if the GEMM `is_whole_kernel`.
    pub(super) fn schedule_gemm(&mut self, stages: &GemmStages, is_whole_kernel: bool) -> Result<Vec<Var>> {
        let (shared_bytes, tile) = (self.gpu.shared_bytes as i64, stages.gemm.tile);
        let pipeline_bytes = match is_whole_kernel {
            true => shared_bytes.min(MAX_PIPELINE_BYTES),
            false => shared_bytes.min(2 * MAX_PIPELINE_BYTES) / 2 - SOFTMAX_STATISTICS_BYTES,
        };
        let mut block_loops = self.schedule_accumulator(stages, pipeline_bytes)?;
        let loops = self.s.get_loops(&stages.epilogue.block)?;
        let loops: Vec<Var> = stages.list_epilogue_axes().into_iter().map(|axis| loops[axis].clone()).collect();
        reorder_loops(&mut self.s, &loops)?;
        let [row_tile, row] = self.split_loop(&loops[loops.len() - 2], [None, Some(tile.row_count)])?;
        let [column_tile, column] = self.split_loop(&loops[loops.len() - 1], [None, Some(tile.column_count)])?;
        reorder_loops(&mut self.s, [&row_tile, &column_tile, &row, &column])?;
        if tile.uses_tensor_cores {
            let [warp_row, row] = self.split_loop(&row, [Some(tile.warp_grid[0]), None])?;
            let [warp_column, column] = self.split_loop(&column, [Some(tile.warp_grid[1]), None])?;
            reorder_loops(&mut self.s, [&warp_row, &warp_column, &row, &column])?;
            let warp = self.s.fuse(&[warp_row, warp_column])?;
            self.bind_thread_y(&warp);
        } else {
            let inner_loops = self.distribute_tile(stages.gemm, [&row, &column], &[])?;
            self.unroll_thread_tile(&inner_loops)?;
        }
        self.s.merge(&[block_loops[block_loops.len() - 1].clone(), column_tile])?;
        block_loops.truncate(block_loops.len() - usize::from(!is_whole_kernel));
        Ok(block_loops)
    }

    /// Returns the loops over the batch and the tiles. The operands may take `pipeline_bytes` of shared memory.
    fn schedule_accumulator(&mut self, stages: &GemmStages, pipeline_bytes: i64) -> Result<Vec<Var>> {
        let (GemmStages { gemm, accumulator, .. }, tile) = (stages, stages.gemm.tile);
        let mut block_loops = self.s.get_loops(&accumulator.block)?;
        let [row, column, step, k] =
            block_loops.split_off(gemm.batch_rank + 2).try_into().expect("a BlockGemm has these loops");
        // A tensor core instruction takes 32 bytes along K, and a lane on its own one vector.
        let k_bytes = if tile.uses_tensor_cores { 2 * VECTOR_BYTES } else { VECTOR_BYTES };
        let [k_outer, k_inner] = self.split_loop(&k, [None, Some(k_bytes / tile.operand_dtype.byte_width() as i64)])?;
        reorder_loops(&mut self.s, [&step, &row, &column])?;
        let inner_loops = self.distribute_tile(gemm, [&row, &column], &[&k_outer, &k_inner])?;
        let init = self.s.decompose_reduction(&accumulator.block, &step)?;
        let init_loops = self.s.get_loops(&init)?.split_off(block_loops.len());
        self.bind_thread_y(&init_loops[0]);
        if !tile.uses_tensor_cores {
            self.bind_thread_x(&init_loops[1]);
        }

        // The columns' operand comes first, since in an attention only that can be copied ahead.
        let mut step_bytes = 0;
        for side in [1, 0] {
            let (operand, buffer) = (&stages.operands[side], &accumulator.loads[gemm.operands[side].load].buffer);
            let fragment_level = tile.uses_tensor_cores.then_some((operand.fragment, Scope::Fragment, &k_outer));
            let mut copy = accumulator.block.clone();
            for (stage, scope, var) in fragment_level.into_iter().chain([(operand.shared_tile, Scope::Shared, &step)]) {
                copy = match stage {
                    Some(stage) => self.s.set_scope(&stage.block, 0, scope).map(|()| stage.block.clone())?,
                    None => {
                        let read_index = self.s.reads(&copy)?.iter().position(|input| input == buffer);
                        self.s.cache_read(&copy, read_index.unwrap_or_default(), scope)?
                    }
                };
                self.s.compute_at(&copy, var, false)?;
            }
            let is_padded = self.schedule_shared_copy(&copy, operand, gemm.operands[side].is_k_innermost, tile)?;
            let element_bytes = self.s.writes(&copy)?[0].dtype().byte_width() as i64;
            let element_count = [tile.row_count, tile.column_count][side] * tile.k_extent;
            step_bytes += element_bytes * if is_padded { element_count * 5 / 4 } else { element_count };
        }
        self.s.unroll(&k_outer)?;
        if tile.uses_tensor_cores {
            self.s.set_scope(&accumulator.block, 0, Scope::Accumulator)?;
            reorder_loops(&mut self.s, inner_loops.iter().chain([&k_inner]))?;
            self.s.tensorize(&inner_loops[2], &Intrinsic::matrix_product(tile.operand_dtype)?)?;
        } else {
            self.s.unroll(&k_inner)?;
            self.unroll_thread_tile(&inner_loops)?;
        }
        let pipeline_depth = tile.pipeline_depth.min(pipeline_bytes / step_bytes);
        self.s.annotate(&step, "pipeline_stages", Annotation::Int(pipeline_depth))?;
        Ok(block_loops)
    }

    /// Distributes the rows and columns of a block tile among threads, and puts `k_loops` around the loops that are
    /// left to each thread or warp, which it returns.
    fn distribute_tile(&mut self, gemm: &BlockGemm, tile_loops: [&Var; 2], k_loops: &[&Var]) -> Result<[Var; 4]> {
        let (tile, mut warps, mut lanes, mut inner_loops) = (gemm.tile, Vec::new(), Vec::new(), Vec::new());
        for (side, var) in tile_loops.into_iter().enumerate() {
            let warp_count = tile.warp_grid[side];
            if tile.uses_tensor_cores {
                let [warp, outer, inner] =
                    self.split_loop(var, [Some(warp_count), None, Some(INSTRUCTION_SHAPE[side])])?;
                warps.push(warp);
                inner_loops.insert(side, outer);
                inner_loops.push(inner);
                continue;
            }
            // Where an operand's rows or columns are contiguous, a lane loads a vector of them.
            let thread_extent = [tile.row_count, tile.column_count][side] / warp_count / LANE_GRID[side];
            let vector_length = match gemm.operands[side].is_k_innermost {
                true => 1,
                false => thread_extent.min(VECTOR_BYTES / tile.operand_dtype.byte_width() as i64),
            };
            let [warp, outer, lane, inner] =
                self.split_loop(var, [Some(warp_count), None, Some(LANE_GRID[side]), Some(vector_length)])?;
            warps.push(warp);
            lanes.push(lane);
            inner_loops.extend([outer, inner]);
        }
        reorder_loops(&mut self.s, warps.iter().chain(&lanes).chain(k_loops.iter().copied()).chain(&inner_loops))?;
        let (warp, lane) = (self.s.fuse(&warps)?, fuse_loops(&mut self.s, lanes)?);
        self.bind_thread_y(&warp);
        lane.iter().for_each(|lane| self.bind_thread_x(lane));
        Ok(inner_loops.try_into().expect("the rows and the columns each have two loops"))
    }

    fn unroll_thread_tile(&mut self, [outer @ .., innermost]: &[Var; 4]) -> Result<()> {
        outer.iter().try_for_each(|var| self.s.unroll(var))?;
        self.s.vectorize(innermost)
    }

    /// All threads of the block copy a tile, with the widest aligned accesses. Returns whether its rows are padded.
    fn schedule_shared_copy(
        &mut self,
        copy: &BlockId,
        operand: &OperandStages,
        is_k_innermost: bool,
        tile: BlockTile,
    ) -> Result<bool> {
        let element_bytes = self.s.writes(copy)?[0].dtype().byte_width() as i64;
        let max_length = VECTOR_BYTES / element_bytes;
        let mut lengths = std::iter::successors(Some(max_length), |length| (*length > 1).then_some(length / 2));
        let length = lengths.find(|length| operand.shared_tile.is_none_or(|stage| has_aligned_vectors(stage, *length)));
        let loops = get_inner_loops(&self.s, copy, 2)?;
        let fused = self.s.fuse(&loops)?;
        let [step, y, x, lane] =
            self.split_loop(&fused, [None, Some(tile.get_warp_count()), Some(WARP_SIZE), length.or(Some(1))])?;
        reorder_loops(&mut self.s, [&y, &x, &step])?;
        self.s.unroll(&step)?;
        self.s.vectorize(&lane)?;
        self.bind_thread_y(&y);
        self.bind_thread_x(&x);

        // Rows that lanes load across are padded onto different banks, by at most a quarter. Lowering swizzles those
        // that are loaded as matrices.
        let padding = match (operand.fragment, operand.shared_tile) {
            (Some(fragment), Some(shared_tile)) => {
                let is_transposed = shared_tile.descriptor == Descriptor::SharedTile { is_k_innermost: false };
                let is_converted = fragment.output.dtype() != shared_tile.output.dtype();
                let is_matrix_load = !is_converted && (!is_transposed || element_bytes == 2);
                (!is_matrix_load).then_some((16, if is_transposed && is_converted { 4 } else { 8 }))
            }
            _ => (!tile.uses_tensor_cores && is_k_innermost).then_some((2 * max_length, max_length)),
        };
        let Some((factor, offset)) = padding else { return Ok(false) };
        self.s.storage_align(copy, 0, -2, factor, offset).map(|()| true)
    }
}

/// Whether each vector of `length` along the last axis is one aligned load, under one condition.
fn has_aligned_vectors(stage: &StageBlock, length: i64) -> bool {
    let Some((last, outer_axes)) = stage.spatial_axes.split_last() else { return false };
    let (vector, lane, mut constraints) = (Var::new("vector"), Var::new("lane"), Constraints::default());
    outer_axes.iter().for_each(|axis| constraints.bind_var(&axis.var, &axis.extent));
    constraints.bind_var(&vector, &(&last.extent / length));
    constraints.bind_var(&lane, &length.into());
    let value = stage.value.replace_var(&last.var, &(&vector * length + &lane)).simplify(&constraints);
    let mut is_uniform = true;
    value.walk(&mut |node| is_uniform &= !node.as_cond().is_some_and(|cond: Cond| cond.uses_var(&lane)));
    let is_aligned = |load: &Access| {
        (constraints.simplify_index(&load.offset) - &lane).exact_div(&length.into()).is_some_and(|x| !x.uses_var(&lane))
    };
    is_uniform && Access::collect_loads(&value).iter().all(is_aligned)
}
