//! The direct algorithm for a contraction on a CPU: a GEMM on weights packed in panels as wide as a register tile.

use tilery_base::Target;
use tilery_ir::te::descriptor::{Gemm, WeightFormat};
use tilery_ir::te::{Descriptor, Reducer, Tensor};
use tilery_ir::{Buffer, Expr, ExprKind, Index, PackedDot};

use super::LoweredStage;
use super::integer_gemm::{PackedStep, pack_integer_step};
use super::layout::inline_weights;
use super::reduction::describe_reduction;
use crate::Knobs;
use crate::analysis::{
    Access, Contraction, LoopAxis, count_iterations, count_shared_axes, is_epilogue, is_reduction, list_extents,
    list_indices, simplify_stage, substitute_axes,
};
use crate::cost::cpu::{
    L1_WAY_BYTES, MAX_IMPLICIT_PADDING_FILTERS, MAX_PACKING_OPERATIONS, MAX_PROLOGUE_OPERATIONS, MIN_EXTENT_TO_STAGGER,
    MIN_IMAGE_ROW_WIDTH, get_resident_bytes,
};
use crate::cost::register_tile::{fit_tile_to_panel, select_panel_width};
use crate::cost::{MAX_DENSE_STRIDE, count_operations, estimate_element_count};

/// What one K step multiplies, in terms of the contraction's axes.
struct Operands {
    data: Expr,
    weight: Expr,
    dot: Option<PackedDot>,
    /// To subtract from the accumulator, in terms of the spatial axes.
    zero_point_compensation: Option<Expr>,
}

pub fn lower_gemm(mut contraction: Contraction, fusable: &[Tensor], target: &Target, knobs: &Knobs) -> LoweredStage {
    let operands = inline_padding(&mut contraction, target, knobs).unwrap_or_else(|| {
        batch_uneven_rows(&mut contraction, target);
        pack_integer_operands(&mut contraction, target).unwrap_or_else(|| load_operands(&mut contraction, fusable))
    });
    let contraction = &contraction;
    let Contraction { domain, batch_axes, row_axes, column_axes, .. } = contraction;
    let prologue =
        build_prologue(contraction, &operands, fusable).or_else(|| build_staggered_copy(contraction, &operands, knobs));
    let (row_count, column_count) = (count_iterations(row_axes), count_iterations(column_axes));
    let panel_width = select_panel_width(&row_count, &column_count, contraction.get_dtype(), target, knobs);
    let (panels, batch_rank) = (pack_panels(contraction, &operands.weight, panel_width), batch_axes.len());
    // A tile that may be short of both rows and columns would do all its work under masks.
    let alignment = row_count.as_const().map_or(panel_width, |_| target.get_lane_count(contraction.get_dtype()) as i64);
    let shape = [list_extents(batch_axes), vec![row_count, column_count.div_ceil(alignment) * alignment]].concat();
    let k_extents = list_extents(&domain.reduction_axes);
    let accumulator = simplify_stage(Tensor::reduce("sums", &shape, Reducer::Sum, &k_extents, |indices, k| {
        let (batch, row, column) = (&indices[..batch_rank], &indices[batch_rank], &indices[batch_rank + 1]);
        let weight_batch = select_weight_batch(contraction, batch);
        let weight = panels.at([&weight_batch[..], &[column / panel_width], k, &[column % panel_width]].concat());
        let data = match &prologue {
            Some(prologue) => prologue.at([&indices[..=batch_rank], k].concat()),
            None => substitute_axes(
                &operands.data,
                &[&batch_axes[..], row_axes, &domain.reduction_axes].concat(),
                &[batch, &row.unflatten(&list_extents(row_axes)), k].concat(),
            ),
        };
        operands.dot.map_or_else(|| &data * &weight, |dot| dot.build_expr(&data, &weight))
    }));

    let data = prologue.unwrap_or_else(|| Tensor::from_buffer(operands.data.collect_loads()[0].0));
    let is_only_consumer = *data != contraction.data.buffer || fusable.contains(&data);
    let has_prologue = is_only_consumer && is_computable_by_rows(&data, &accumulator, &panels);
    let accumulator = describe_gemm(&accumulator, [&data, &panels], WeightFormat::Packed, has_prologue, target);
    store_gemm_output(contraction, &|indices| accumulator.at(indices), operands.zero_point_compensation.as_ref())
}

/// `accumulator` is `[batch.., row, column]`, and the last axis of `panels` is that of one panel's columns.
pub fn describe_gemm(
    accumulator: &Tensor,
    [data, panels]: [&Buffer; 2],
    weight_format: WeightFormat,
    has_prologue: bool,
    target: &Target,
) -> Tensor {
    // Simplification removes a load that only padding or an empty axis would execute.
    let (Some(data), Some(weights)) = (accumulator.find_load(data), accumulator.find_load(panels)) else {
        return describe_reduction(accumulator, target);
    };
    let (panel_width, row_count) = (&panels.shape()[panels.rank() - 1], &accumulator.shape()[accumulator.rank() - 2]);
    accumulator.with_descriptor(Descriptor::Gemm(Gemm {
        data,
        weights,
        weight_format,
        tile: fit_tile_to_panel(panel_width.constant_term(), row_count, accumulator.dtype(), target),
        has_prologue,
        is_attention_candidate: weight_format == WeightFormat::Packed && !Tensor::from_buffer(panels).is_constant(),
    }))
}

/// The output over the contraction's spatial axes, from `load_output` at `[batch.., row, column]`.
pub fn store_gemm_output(
    contraction: &Contraction,
    load_output: &dyn Fn(&[Index]) -> Expr,
    zero_point_compensation: Option<&Expr>,
) -> LoweredStage {
    let Contraction { domain, batch_axes, row_axes, column_axes, .. } = contraction;
    let output = Tensor::compute("product", &list_extents(&domain.spatial_axes), |indices| {
        let select_indices = |axes: &[LoopAxis]| -> Vec<Index> {
            let find_axis = |axis: &LoopAxis| domain.spatial_axes.iter().position(|other| other.var == axis.var);
            axes.iter().filter_map(find_axis).map(|axis| indices[axis].clone()).collect()
        };
        let matrix_indices = [row_axes, column_axes].map(|x| Index::flatten(&select_indices(x), &list_extents(x)));
        let value = load_output(&[&select_indices(batch_axes)[..], &matrix_indices].concat());
        match zero_point_compensation {
            Some(compensation) => value - substitute_axes(compensation, &domain.spatial_axes, indices),
            None => value,
        }
    });
    LoweredStage::new(domain, output)
}

/// Whether a block of the rows of `data` is best computed just before the GEMM uses it.
fn is_computable_by_rows(data: &Tensor, accumulator: &Tensor, panels: &Tensor) -> bool {
    let shared_axis_count = count_shared_axes(data, accumulator);
    if data.get_descriptor().as_transform().is_some() {
        return shared_axis_count >= 2;
    }
    // An epilogue belongs with its reduction, and a normalization with the statistics of its rows.
    let is_fused_elsewhere = |input: &Tensor| is_reduction(input) || input.shape() == &data.shape()[..1];
    panels.is_constant() && shared_axis_count == 1 && data.rank() == 2 && !data.inputs().iter().any(is_fused_elsewhere)
}

/// With few filters, a padded copy of an image takes about as long as the GEMM. So a wide image is loaded in place,
/// one image row at a time: only the tiles at the ends of a row then test for padding.
fn inline_padding(contraction: &mut Contraction, target: &Target, knobs: &Knobs) -> Option<Operands> {
    let Contraction { domain, row_axes, column_axes, data, weights, .. } = &*contraction;
    let data = Tensor::from_buffer(&data.buffer).inline_element(&data.indices)?.simplify(&domain.build_constraints());
    let (ExprKind::IfThenElse([cond, pixel, fill]), [_, .., width_axis]) = (data.kind(), &row_axes[..]) else {
        return None;
    };
    let is_zero_padding = cond.as_cond().is_some() && fill.is_const_value(0.0) && pixel.as_load().is_some();
    let is_applicable = is_zero_padding
        && !is_epilogue(pixel)
        && contraction.get_dtype().is_float()
        && weights.is_constant()
        && weights.estimate_buffer_bytes() <= get_resident_bytes(target) as f64;
    let is_profitable = width_axis.extent.as_const().is_some_and(|width| width >= MIN_IMAGE_ROW_WIDTH)
        && domain.reduction_axes.last().is_some_and(|channel| !cond.uses_var(&channel.var))
        && estimate_element_count(&list_extents(column_axes)) <= MAX_IMPLICIT_PADDING_FILTERS;
    if !is_applicable || !knobs.select_flag("through_padding", is_profitable) {
        return None;
    }
    batch_outer_row_axes(contraction);
    Some(Operands { data, weight: inline_weights(contraction), dot: None, zero_point_compensation: None })
}

/// Rows that are unevenly spaced need a division each, which is much of the work if K is short.
fn batch_uneven_rows(contraction: &mut Contraction, target: &Target) {
    let Contraction { batch_axes, row_axes, data, weights, .. } = &*contraction;
    if let [.., outer, inner] = &row_axes[..]
        && batch_axes.is_empty()
        && inner.extent.as_const().is_none_or(|width| width >= 4 * MIN_IMAGE_ROW_WIDTH)
        && data.get_stride(&outer.var) != data.get_stride(&inner.var).map(|stride| stride * &inner.extent)
        && weights.estimate_buffer_bytes() <= target.l1_bytes as f64
    {
        batch_outer_row_axes(contraction);
    }
}

/// Makes all row axes but the last into batch axes, on which the weights do not depend.
fn batch_outer_row_axes(Contraction { batch_axes, row_axes, .. }: &mut Contraction) {
    batch_axes.splice(..0, row_axes.drain(..row_axes.len() - 1));
}

/// Of `values`, one for each batch axis, those of the axes on which the weights depend.
fn select_weight_batch<T: Clone>(contraction: &Contraction, values: &[T]) -> Vec<T> {
    let pairs = values.iter().zip(&contraction.batch_axes);
    pairs.filter(|(_, axis)| contraction.weights.offset.uses_var(&axis.var)).map(|(value, _)| value.clone()).collect()
}

/// The data's producer as a matrix, if it is cheap, has no other consumer, and each of its rows is loaded once.
fn build_prologue(contraction: &Contraction, operands: &Operands, fusable: &[Tensor]) -> Option<Tensor> {
    let Contraction { domain, batch_axes, row_axes, .. } = contraction;
    let ((buffer, indices), [k_axis]) = (operands.data.as_load()?, &domain.reduction_axes[..]) else { return None };
    let producer = Tensor::from_buffer(buffer);
    let is_applicable = (fusable.contains(&producer) || operands.dot.is_some())
        && batch_axes.is_empty()
        && !row_axes.is_empty()
        && producer.count_elements() == count_iterations(row_axes) * &k_axis.extent
        && producer.get_descriptor().as_transform().is_none();
    let is_cheap = |value: &Expr| !is_epilogue(value) && count_operations(value) <= MAX_PROLOGUE_OPERATIONS;
    let value = producer.inline_element(indices).filter(|value| is_applicable && is_cheap(value))?;
    // A statistic of each row is best used in the kernel that computes it.
    let is_row_statistic =
        |load: &Access| !load.offset.uses_var(&k_axis.var) && row_axes.iter().any(|row| load.offset.uses_var(&row.var));
    let is_dense = |load: &Access| load.estimate_stride(&k_axis.var, &k_axis.extent) <= MAX_DENSE_STRIDE;
    let is_profitable = Access::collect_loads(&value).iter().all(|load| is_dense(load) && !is_row_statistic(load));
    is_profitable.then(|| build_data_matrix(contraction, &value))
}

/// A copy of the data, if its rows would all fall in one L1 set. The schedule pads the rows of the copy.
fn build_staggered_copy(contraction: &Contraction, operands: &Operands, knobs: &Knobs) -> Option<Tensor> {
    let Contraction { domain, batch_axes, row_axes, column_axes, data, .. } = contraction;
    let (row, [k_axis], []) = (row_axes.last()?, &domain.reduction_axes[..], &batch_axes[..]) else { return None };
    let row_stride = data.get_stride(&row.var)?.as_const().filter(|_| row.extent.as_const().is_some())?;
    let has_set_conflicts = row_stride * contraction.get_dtype().byte_width() as i64 % L1_WAY_BYTES == 0
        && data.is_contiguous(&k_axis.var)
        && operands.dot.is_none();
    let is_profitable =
        [row_axes, column_axes].iter().all(|axes| estimate_element_count(&list_extents(axes)) >= MIN_EXTENT_TO_STAGGER);
    (has_set_conflicts && knobs.select_flag("stagger_rows", is_profitable))
        .then(|| build_data_matrix(contraction, &operands.data))
}

/// `value` as `[row, k]`.
fn build_data_matrix(Contraction { domain, row_axes, .. }: &Contraction, value: &Expr) -> Tensor {
    let shape = [vec![count_iterations(row_axes)], list_extents(&domain.reduction_axes)].concat();
    simplify_stage(Tensor::compute("prologue", &shape, |indices| {
        let indices = [&indices[0].unflatten(&list_extents(row_axes)), &indices[1..]].concat();
        substitute_axes(value, &[&row_axes[..], &domain.reduction_axes].concat(), &indices)
    }))
}

fn load_operands(contraction: &mut Contraction, fusable: &[Tensor]) -> Operands {
    contraction.fuse_reduction_axes();
    Operands {
        data: contraction.data.to_expr(),
        weight: inline_weight_producer(contraction, fusable).unwrap_or_else(|| inline_weights(contraction)),
        dot: None,
        zero_point_compensation: None,
    }
}

/// The expression of run-time weights, if packing can compute it on the way, as it can a scale.
fn inline_weight_producer(Contraction { domain, weights, .. }: &Contraction, fusable: &[Tensor]) -> Option<Expr> {
    let producer = Some(Tensor::from_buffer(&weights.buffer)).filter(|x| fusable.contains(x) && !x.is_constant())?;
    let value = producer.inline_element(&weights.indices)?.simplify(&domain.build_constraints());
    (value.collect_loads().len() == 1 && count_operations(&value) <= MAX_PACKING_OPERATIONS && !is_epilogue(&value))
        .then_some(value)
}

/// Takes the last reduction axis several elements at a time, if the operands are small integers.
fn pack_integer_operands(contraction: &mut Contraction, target: &Target) -> Option<Operands> {
    let (unpacked_weight, k_axes) = (inline_weights(contraction), &contraction.domain.reduction_axes);
    let PackedStep { dot, data, weight, zero_point } =
        pack_integer_step(&contraction.data, &unpacked_weight, k_axes.last()?, target)?;
    let zero_point_compensation = zero_point.filter(|zero_point| !zero_point.is_const_value(0.0)).map(|zero_point| {
        let axes = [&select_weight_batch(contraction, &contraction.batch_axes)[..], &contraction.column_axes].concat();
        let weight_sums =
            Tensor::reduce("sums", &list_extents(&axes), Reducer::Sum, &list_extents(k_axes), |indices, k| {
                substitute_axes(&unpacked_weight, &[&axes[..], k_axes].concat(), &[indices, k].concat())
            });
        let weight_sums = describe_reduction(&weight_sums, target);
        zero_point
            * Tensor::compute("reduced", weight_sums.shape(), |indices| weight_sums.at(indices)).at(list_indices(&axes))
    });
    let k_axis = contraction.domain.reduction_axes.last_mut()?;
    k_axis.extent = k_axis.extent.div_ceil(dot.get_element_count());
    Some(Operands { data, weight, dot: Some(dot), zero_point_compensation })
}

/// `weight` as `[batch.., panel, k.., column]`.
fn pack_panels(contraction: &Contraction, weight: &Expr, panel_width: i64) -> Tensor {
    let Contraction { domain, column_axes, weights, .. } = contraction;
    let (batch_axes, k_axes) = (select_weight_batch(contraction, &contraction.batch_axes), &domain.reduction_axes);
    let column_count = count_iterations(column_axes);
    let panel_count = column_count.div_ceil(panel_width);
    let shape = [list_extents(&batch_axes), vec![panel_count], list_extents(k_axes), vec![panel_width.into()]].concat();
    let (batch_rank, axes) = (batch_axes.len(), [&batch_axes[..], k_axes, column_axes].concat());
    let is_contiguous = column_axes.last().is_some_and(|axis| weights.is_contiguous(&axis.var));
    simplify_stage(Tensor::compute("panels", &shape, |indices| {
        let (k, lane) = indices[batch_rank + 1..].split_at(k_axes.len());
        let column = &indices[batch_rank] * panel_width + &lane[0];
        let load_weight = |column: &Index| {
            let indices = [&indices[..batch_rank], k, &column.unflatten(&list_extents(column_axes))].concat();
            substitute_axes(weight, &axes, &indices)
        };
        // Nothing loads the accumulators past the last column, so their weights are whatever is cheapest to load.
        match is_contiguous {
            true => Expr::if_then_else(column.less_than(&column_count), load_weight(&column), weight.make_const(0.0)),
            false => load_weight(&column.clamp_max(&column_count - 1)),
        }
    }))
}
