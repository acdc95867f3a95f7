//! Matmuls and convolutions as a [`BlockGemm`]. A convolution's patches exist only as tiles in shared memory.

use tilery_base::Target;
use tilery_base::gpu::{Gpu, Precision};
use tilery_ir::te::descriptor::{BlockGemm, BlockOperand, BlockTile};
use tilery_ir::te::{Descriptor, Reducer, Tensor};
use tilery_ir::{BinaryOp, Cond, DType, Expr, ExprKind, Index};

use super::reduction::lower_reduction;
use super::strip_widening;
use crate::Knobs;
use crate::algorithm::LoweredStage;
use crate::algorithm::layout::inline_weights;
use crate::algorithm::winograd::lower_winograd;
use crate::analysis::{
    Access, Contraction, Domain, LoopAxis, count_iterations, is_epilogue, list_extents, list_indices, simplify_stage,
    substitute_axes,
};
use crate::cost::block_tile::{GemmProblem, GemmTiling};
use crate::cost::gpu::{
    MAX_HEAD_DIMENSION, MAX_KEYS_PER_ATTENTION_ROW, MIN_CONTIGUOUS_K_EXTENT, MIN_REUSE_TO_ROUND, MIN_TILED_EXTENT,
};
use crate::cost::graph::MAX_PRODUCER_DEPTH;
use crate::cost::{MAX_ACCUMULATION_LENGTH, MAX_DENSE_STRIDE, estimate_gpu_extent};

pub fn lower_contraction(domain: &Domain, target: &Target, gpu: &Gpu, knobs: &Knobs) -> Option<LoweredStage> {
    let [a, b] = domain.body.as_binary(BinaryOp::Mul)?.each_ref().map(convert_to_load);
    let contraction = &Contraction::from_domain(&Domain { body: a? * b?, ..domain.clone() })?;
    let Contraction { domain, batch_axes, row_axes, column_axes, .. } = contraction;
    let [batch_size, row_count, column_count, k_extent] =
        [batch_axes, row_axes, column_axes, &domain.reduction_axes].map(|axes| count_iterations(axes));
    let dtype = contraction.get_dtype();
    if estimate_gpu_extent(&row_count).min(estimate_gpu_extent(&column_count)) < MIN_TILED_EXTENT
        || dtype.byte_width() < 4
    {
        return None;
    }
    let operands = [&contraction.data, &contraction.weights].map(|load| Operand::from_load(load, contraction));
    let operand_dtype = match (operands.each_ref().map(|operand| operand.value.dtype()), gpu.precision) {
        ([a, b], _) if a == b && a != dtype => a,
        (_, Precision::Fp16) if dtype == DType::F32 => DType::F16,
        (_, Precision::Bf16) if dtype == DType::F32 => DType::BF16,
        _ => dtype,
    };
    if operand_dtype == DType::F32
        && gpu.precision == Precision::Fp32
        && let Some(lowered) = lower_winograd(contraction, target, knobs)
    {
        return Some(lowered);
    }
    let mut problem =
        GemmProblem { batch_size, row_count, column_count, k_extent, operand_dtype, has_attention_shape: false };
    problem.has_attention_shape = has_attention_shape(contraction, &problem);
    let GemmTiling { tile, slice_count } = problem.select_tiling(gpu, knobs);
    Some(TiledGemm { contraction, problem, tile, slice_count }.lower_to_stages(operands, target, gpu))
}

fn has_attention_shape(contraction: &Contraction, problem: &GemmProblem) -> bool {
    let GemmProblem { batch_size, row_count, column_count, k_extent, .. } = problem;
    let has_head = [column_count, k_extent].iter().any(|x| x.as_const().is_some_and(|x| x <= MAX_HEAD_DIMENSION));
    // Without a batch, only square scores suggest an attention.
    let has_scores = !contraction.batch_axes.is_empty() || row_count == column_count || row_count == k_extent;
    let key_count = estimate_gpu_extent(column_count).max(estimate_gpu_extent(k_extent));
    has_head
        && has_scores
        && estimate_gpu_extent(batch_size) * estimate_gpu_extent(row_count) >= key_count / MAX_KEYS_PER_ATTENTION_ROW
        && key_count <= MAX_ACCUMULATION_LENGTH
        && contraction.get_dtype() == DType::F32
        && !contraction.weights.is_constant()
        && contraction.row_axes.len() == 1
}

/// `operand` as a load, which a contraction requires, if it is one or widens one.
fn convert_to_load(operand: &Expr) -> Option<Expr> {
    let Some((source, indices)) = strip_widening(operand).and_then(Expr::as_load) else {
        return operand.as_load().map(|_| operand.clone());
    };
    Some(Tensor::compute("widened", source.shape(), |i| source.at(i).cast(operand.dtype())).at(indices))
}

/// An operand as it is stored, in terms of the contraction's axes. It is zero where `guard` is false.
struct Operand {
    guard: Cond,
    /// A load, unless it is constant.
    value: Expr,
    is_constant: bool,
}

impl Operand {
    fn from_load(load: &Access, contraction: &Contraction) -> Operand {
        let mut operand = Operand { guard: Cond::TRUE, value: load.to_expr(), is_constant: load.is_constant() };
        if operand.is_constant {
            let weight = inline_weights(contraction);
            return Operand { value: strip_widening(&weight).unwrap_or(&weight).clone(), ..operand };
        }
        for _ in 0..MAX_PRODUCER_DEPTH {
            let inlined = operand
                .value
                .as_load()
                .and_then(|(buffer, indices)| Tensor::from_buffer(buffer).inline_element(indices));
            let Some(inlined) = inlined.filter(|inlined| !is_epilogue(inlined)) else { break };
            let (guard, value) = match inlined.kind() {
                ExprKind::IfThenElse([cond, value, fill])
                    if fill.is_const_value(0.0)
                        && let Some(cond) = cond.as_cond() =>
                {
                    (cond, value)
                }
                _ => (Cond::TRUE, &inlined),
            };
            let value = strip_widening(value).unwrap_or(value);
            if value.as_load().is_none() {
                break;
            }
            (operand.guard, operand.value) = (operand.guard & guard, value.clone());
        }
        operand
    }
}

/// The last stage of an operand: `[batch.., tile, K step]`, then the two axes of a tile.
struct TiledOperand {
    stage: Tensor,
    /// Which of the GEMM's batch axes it has.
    batch_axis_indices: Vec<usize>,
    is_k_innermost: bool,
}

impl TiledOperand {
    fn load_element(&self, batch: &[Index], [tile, offset]: [&Index; 2], [step, k]: [&Index; 2]) -> Expr {
        let outer_indices = self.batch_axis_indices.iter().map(|axis| &batch[*axis]).chain([tile, step]);
        self.stage.at(outer_indices.chain(order_tile_axes(self.is_k_innermost, [offset, k])))
    }
}

/// Converts between `[row or column, k]` and the order of the two in memory.
fn order_tile_axes<T>(is_k_innermost: bool, [first, second]: [T; 2]) -> [T; 2] {
    if is_k_innermost { [first, second] } else { [second, first] }
}

struct TiledGemm<'a> {
    contraction: &'a Contraction,
    problem: GemmProblem,
    tile: BlockTile,
    slice_count: i64,
}

impl TiledGemm<'_> {
    /// In each split-K slice.
    fn count_steps(&self) -> Index {
        self.problem.k_extent.div_ceil(self.tile.k_extent * self.slice_count)
    }

    fn lower_to_stages(&self, [data, weights]: [Operand; 2], target: &Target, gpu: &Gpu) -> LoweredStage {
        let (Contraction { domain, batch_axes, row_axes, column_axes, .. }, tile) = (self.contraction, self.tile);
        let (GemmProblem { row_count, column_count, .. }, is_split) = (&self.problem, self.slice_count > 1);
        let slice_axis = LoopAxis::from_extent(self.slice_count);
        let outer_axes: Vec<LoopAxis> =
            is_split.then_some(&slice_axis).into_iter().chain(batch_axes).cloned().collect();
        let is_attention_candidate = !weights.is_constant && !is_split;
        let operands = [
            self.tile_operand(data, &outer_axes, row_axes, tile.row_count, column_count),
            self.tile_operand(weights, &outer_axes, column_axes, tile.column_count, row_count),
        ];
        let tile_counts = vec![row_count.div_ceil(tile.row_count), column_count.div_ceil(tile.column_count)];
        let shape = [list_extents(&outer_axes), tile_counts, vec![tile.row_count.into(), tile.column_count.into()]];
        let k_extents = [self.count_steps(), tile.k_extent.into()];
        let accumulator = Tensor::reduce("sums", &shape.concat(), Reducer::Sum, &k_extents, |indices, k| {
            let (batch, indices) = indices.split_at(outer_axes.len());
            let [a, b] = [0, 1].map(|side| {
                let element = operands[side].load_element(batch, [&indices[side], &indices[side + 2]], [&k[0], &k[1]]);
                element.cast(domain.body.dtype())
            });
            a * b
        });
        let accumulator = accumulator.with_descriptor(Descriptor::BlockGemm(BlockGemm {
            tile,
            batch_rank: outer_axes.len(),
            operands: [0, 1].map(|load| BlockOperand { load, is_k_innermost: operands[load].is_k_innermost }),
            is_attention_candidate,
        }));

        // All rows are one axis of the output, and so are all columns, so that the schedule can tile them.
        let [row, column] = [row_axes, column_axes].map(|axes| LoopAxis::from_fused(axes));
        let (height, width) = (tile.row_count, tile.column_count);
        let tile_indices = vec![&row.var / height, &column.var / width, &row.var % height, &column.var % width];
        let body = accumulator.at([list_indices(&outer_axes), tile_indices].concat());
        let mut spatial_axes = [batch_axes.clone(), vec![column]].concat();
        spatial_axes.insert(if domain.spatial_axes[0].var == row_axes[0].var { 0 } else { batch_axes.len() }, row);
        let output = Domain { spatial_axes, reduction_axes: Vec::new(), reducer: None, body, ..domain.clone() };
        if !is_split {
            return LoweredStage::new(&output, output.to_tensor("product"));
        }
        let spatial_axes = [vec![slice_axis.clone()], output.spatial_axes.clone()].concat();
        let slices = Domain { spatial_axes, ..output.clone() };
        let body = slices.to_tensor("partial_product").at(list_indices(&slices.spatial_axes));
        let total = Domain { reduction_axes: vec![slice_axis], reducer: Some(Reducer::Sum), body, ..output };
        lower_reduction(total, target, gpu)
    }

    /// `axes` are the operand's rows or columns, of which a tile has `tile_extent`. Each element is used `reuse` times.
    fn tile_operand(
        &self,
        mut operand: Operand,
        outer_axes: &[LoopAxis],
        axes: &[LoopAxis],
        tile_extent: i64,
        reuse: &Index,
    ) -> TiledOperand {
        let (tile, k_axes, is_split) = (self.tile, &self.contraction.domain.reduction_axes, self.slice_count > 1);
        if let Some((source, indices)) = operand.value.as_load().filter(|_| !operand.is_constant)
            && source.dtype().byte_width() > tile.operand_dtype.byte_width()
            && estimate_gpu_extent(reuse) >= MIN_REUSE_TO_ROUND
        {
            let rounded = Tensor::compute("rounded", source.shape(), |i| source.at(i).cast(tile.operand_dtype));
            operand.value = rounded.at(indices);
        }
        let is_k_innermost = match operand.is_constant {
            // Without tensor cores, a lane loads several columns at once.
            true => tile.uses_tensor_cores,
            false => is_copied_along_k(&operand.value, axes, k_axes),
        };
        let has_fragments = tile.uses_tensor_cores && !operand.is_constant;
        // A constant that is the same for the whole batch is packed once.
        let is_used = |axis: &usize| {
            !operand.is_constant || *axis == 0 && is_split || operand.value.uses_var(&outer_axes[*axis].var)
        };
        let batch_axis_indices: Vec<usize> = (0..outer_axes.len()).filter(is_used).collect();
        let batch_axes: Vec<LoopAxis> = batch_axis_indices.iter().map(|axis| outer_axes[*axis].clone()).collect();
        let extent = count_iterations(axes);
        let build_shape = |is_k_innermost| {
            let tile_shape = order_tile_axes(is_k_innermost, [tile_extent.into(), tile.k_extent.into()]);
            [list_extents(&batch_axes), vec![extent.div_ceil(tile_extent), self.count_steps()], tile_shape.into()]
                .concat()
        };
        let tiles = simplify_stage(Tensor::compute("tiles", &build_shape(is_k_innermost), |indices| {
            let (batch, [tile_index, step, outer, inner]) = indices.split_last_chunk().expect("a tile has four axes");
            let [offset, k] = order_tile_axes(is_k_innermost, [outer, inner]);
            let step = if is_split { &batch[0] * self.count_steps() + step } else { step.clone() };
            let (index, k) = (tile_index * tile_extent + offset, step * tile.k_extent + k);
            let all_axes = [&batch_axes, axes, k_axes].concat();
            let indices = [batch, &index.unflatten(&list_extents(axes)), &k.unflatten(&list_extents(k_axes))].concat();
            let is_in_bounds = build_bounds_check(&index, &extent) & build_bounds_check(&k, &self.problem.k_extent);
            let guard = substitute_axes(&operand.guard.clone().into(), &all_axes, &indices).as_cond();
            let value = substitute_axes(&operand.value, &all_axes, &indices);
            let value = if has_fragments { value } else { value.cast(tile.operand_dtype) };
            Expr::if_then_else(is_in_bounds & guard.unwrap_or(Cond::TRUE), value.clone(), value.make_const(0.0))
        }));
        let tiles = tiles.with_descriptor(Descriptor::SharedTile { is_k_innermost });
        if !has_fragments {
            return TiledOperand { stage: tiles, batch_axis_indices, is_k_innermost };
        }
        let fragments = Tensor::compute("fragments", &build_shape(true), |indices| {
            let (outer_indices, tile_indices) = indices.split_last_chunk().expect("a tile has four axes");
            let indices = [outer_indices, &order_tile_axes(is_k_innermost, tile_indices.clone())].concat();
            tiles.at(indices).cast(tile.operand_dtype)
        });
        TiledOperand {
            stage: fragments.with_descriptor(Descriptor::Fragment),
            batch_axis_indices,
            is_k_innermost: true,
        }
    }
}

/// Whether a tile of `value` is best copied with K as its innermost axis.
fn is_copied_along_k(value: &Expr, axes: &[LoopAxis], k_axes: &[LoopAxis]) -> bool {
    let (Some(load), Some(axis), Some(k)) = (Access::collect_loads(value).pop(), axes.last(), k_axes.last()) else {
        return true;
    };
    load.is_contiguous(&k.var) && estimate_gpu_extent(&k.extent) >= MIN_CONTIGUOUS_K_EXTENT
        || load.estimate_stride(&axis.var, &axis.extent) > MAX_DENSE_STRIDE
}

/// `index < limit`, in terms of whole vectors where `limit` allows, so that it is uniform across their lanes.
fn build_bounds_check(index: &Index, limit: &Index) -> Cond {
    let vectors = [8, 4, 2].into_iter().find_map(|width| Some((width, limit.exact_div(&width.into())?)));
    vectors.map_or(index.less_than(limit), |(width, vector_count)| (index / width).less_than(vector_count))
}
