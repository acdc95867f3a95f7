//! GEMMs whose weights have low-bit, blockwise quantization. The weights stay packed in 32-bit words.

use tilery_base::Target;
use tilery_ir::te::descriptor::WeightFormat;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{BinaryOp, Constraints, DType, Expr, ExprKind, Index, Instruction, PackedDot, Var};

use super::LoweredStage;
use super::gemm::{describe_gemm, store_gemm_output};
use super::layout::inline_weights;
use super::reduction::describe_reduction;
use crate::analysis::{
    Contraction, LoopAxis, count_iterations, is_epilogue, list_extents, simplify_stage, substitute_axes,
};
use crate::cost::cpu::{
    MAX_INTEGER_STEP, MIN_ROWS_TO_DEQUANTIZE_PANELS, get_float_lane_count, get_integer_step_vector_count,
};
use crate::cost::register_tile::rank_tiles;

const WORD_BITS: i64 = 32;
/// The block sizes that quantizers use.
const BLOCK_SIZES: [i64; 5] = [256, 128, 64, 32, 16];

/// `(quantized - zero_point) * scale`, where only `quantized` varies within a block of the last reduction axis.
struct BlockQuantization {
    /// An int32 of at least `min_quantized`, with a range of `bit_count` bits.
    quantized: Expr,
    min_quantized: i64,
    bit_count: i64,
    zero_point: Expr,
    scale: Expr,
    block_size: i64,
}

pub fn lower_low_bit_gemm(contraction: &Contraction, target: &Target) -> Option<LoweredStage> {
    let Contraction { domain, batch_axes, row_axes, column_axes, weights, .. } = contraction;
    let ([], [column_axis], Some(k_axis)) = (&batch_axes[..], &column_axes[..], domain.reduction_axes.last()) else {
        return None;
    };
    let k_extent =
        k_axis.extent.as_const().filter(|_| contraction.get_dtype() == DType::F32 && weights.is_constant())?;
    let weights = &BlockQuantization::from_expr(&inline_weights(contraction), k_axis, &domain.build_constraints())?;
    // Bytes with one scale for a whole column are mostly small filters, which are faster as floats.
    if weights.bit_count == 8 && !weights.scale.uses_var(&k_axis.var) || k_extent % (WORD_BITS / weights.bit_count) != 0
    {
        return None;
    }
    let create_gemm =
        |panel_width| LowBitGemm { contraction, weights, column_axis, k_axis, k_extent, panel_width, target };
    create_gemm(get_float_lane_count(target) * get_integer_step_vector_count(target)).lower_to_integers().or_else(
        || {
            let tiles = rank_tiles(&count_iterations(row_axes), &column_axis.extent, DType::F32, target);
            // A panel's row is dequantized as one vector, and LLVM scalarizes those whose length is no power of two.
            let panel_width = tiles.iter().map(|tile| tile.get_column_count()).find(|width| width.count_ones() == 1)?;
            Some(create_gemm(panel_width).lower_to_floats())
        },
    )
}

impl BlockQuantization {
    fn from_expr(expr: &Expr, k_axis: &LoopAxis, constraints: &Constraints) -> Option<BlockQuantization> {
        BLOCK_SIZES.into_iter().find_map(|block_size| {
            let (block, offset, mut constraints) = (Var::new("block"), Var::new("offset"), constraints.clone());
            constraints.bind_var(&block, &k_axis.extent.div_ceil(block_size));
            constraints.bind_var(&offset, &block_size.into());
            let is_blockwise = |x: &Expr| {
                !x.replace_var(&k_axis.var, &(&block * block_size + &offset)).simplify(&constraints).uses_var(&offset)
            };
            let (scales, others): (Vec<&Expr>, Vec<&Expr>) =
                list_multiplicands(expr).into_iter().partition(|x| is_blockwise(x));
            let [centered] = others[..] else { return None };
            let (quantized, zero_point) = match strip_casts(centered).as_binary(BinaryOp::Sub) {
                Some([quantized, zero_point]) if quantized.dtype().bit_width() >= 32 && is_blockwise(zero_point) => {
                    (quantized, zero_point.cast(DType::F32))
                }
                _ => (centered, expr.make_const(0.0)),
            };
            let byte = Some(strip_casts(quantized)).filter(|x| x.dtype().is_integer() && x.dtype().bit_width() == 8)?;
            let mask = byte.as_binary(BinaryOp::And).and_then(|[_, mask]| mask.as_const()).map(|mask| mask.to_int());
            let (min_quantized, bit_count) = match mask {
                Some(3) => (0, 2),
                Some(15) => (0, 4),
                _ => (byte.dtype().get_integer_range().0 as i64, 8),
            };
            let (quantized, scale) = (byte.cast(DType::I32), scales.into_iter().cloned().reduce(|a, b| a * b)?);
            Some(BlockQuantization { quantized, min_quantized, bit_count, zero_point, scale, block_size })
        })
    }
}

fn list_multiplicands(expr: &Expr) -> Vec<&Expr> {
    expr.as_binary(BinaryOp::Mul).map_or_else(|| vec![expr], |both| both.iter().flat_map(list_multiplicands).collect())
}

/// The byte or int32 that `expr` is converted from, or else `expr`.
fn strip_casts(expr: &Expr) -> &Expr {
    use DType::{F32, I8, I32, U8};
    match expr.kind() {
        ExprKind::Cast(x) if matches!((x.dtype(), expr.dtype()), (I8 | U8 | I32, I32 | F32)) => strip_casts(x),
        _ => expr,
    }
}

/// Loads `[panel, outer k.., last k.., column]`.
fn load_panels(panels: &Tensor, column: &Index, outer_k: &[Index], last_k: &[Index]) -> Expr {
    let width = panels.shape()[panels.rank() - 1].constant_term();
    panels.at([&[column / width], outer_k, last_k, &[column % width]].concat())
}

struct LowBitGemm<'a> {
    contraction: &'a Contraction,
    weights: &'a BlockQuantization,
    column_axis: &'a LoopAxis,
    /// The last reduction axis, and its extent.
    k_axis: &'a LoopAxis,
    k_extent: i64,
    panel_width: i64,
    target: &'a Target,
}

impl LowBitGemm<'_> {
    /// A few rows dequantize each weight in registers. More share a float panel, dequantized just before its use.
    fn lower_to_floats(&self) -> LoweredStage {
        let BlockQuantization { min_quantized, bit_count, zero_point, scale, block_size, .. } = self.weights;
        // The values are stored signed, so that the usual zero point takes no subtraction.
        let (part_count, midpoint) = (WORD_BITS / bit_count, min_quantized + (1 << (bit_count - 1)));
        let words = self.pack_words(midpoint, |part| part);
        let (load_zero_point, load_scale) = (self.pack_block_parameter(zero_point), self.pack_block_parameter(scale));
        let dequantize_weight = |column: &Index, k: &[Index]| {
            let [outer_k @ .., word, part] = k else { unreachable!("the last K axis is split into words and parts") };
            let block = word / (block_size / part_count);
            // The mask changes no value, but spares the shift its test for a count past the word.
            let shift = Expr::from(-(part + 1) * *bit_count + WORD_BITS).cast(DType::I32) & (WORD_BITS - 1);
            let word = load_panels(&words, column, outer_k, std::slice::from_ref(word));
            let quantized = ((word << shift) >> (WORD_BITS - bit_count)).cast(DType::F32);
            let zero_point = load_zero_point(column, outer_k, &block) - midpoint as f64;
            let centered = if zero_point.is_const_value(0.0) { quantized } else { quantized - zero_point };
            centered * load_scale(column, outer_k, &block)
        };
        let data = &self.contraction.data;
        let build_gemm = |row_count: &Index, word_count: Index, load_weight: &dyn Fn(&Index, &[Index]) -> Expr| {
            self.build_accumulator(row_count, &[word_count, part_count.into()], |row, column, k| {
                let [outer_k @ .., word, part] = k else { unreachable!("the last K axis is split in two") };
                self.evaluate_data(&data.to_expr(), row, outer_k, word * part_count + part) * load_weight(column, k)
            })
        };

        // With a dynamic row count both GEMMs are compiled, and the sizes leave one of them empty.
        let (row_count, width) = (count_iterations(&self.contraction.row_axes), self.panel_width);
        let has_many_rows = (&row_count / MIN_ROWS_TO_DEQUANTIZE_PANELS).clamp_max(1);
        let word_count = Index::from(self.k_extent / part_count);
        let register_gemm =
            build_gemm(&(&row_count - &row_count * &has_many_rows), word_count.clone(), &dequantize_weight);
        let register_gemm =
            describe_gemm(&register_gemm, [&data.buffer, &words], WeightFormat::LowBit, false, self.target);
        let panel_shape = [
            vec![self.column_axis.extent.div_ceil(width)],
            self.list_outer_k_extents(),
            vec![&word_count * &has_many_rows, part_count.into(), width.into()],
        ];
        let panels = simplify_stage(Tensor::compute("unpacked", &panel_shape.concat(), |indices| {
            let [panel, k @ .., lane] = indices else { unreachable!("the shape has these axes") };
            dequantize_weight(&(panel * width + lane), k)
        }));
        let panel_gemm =
            build_gemm(&row_count, word_count * &has_many_rows, &|column, k| load_panels(&panels, column, k, &[]));
        let panel_gemm =
            describe_gemm(&panel_gemm, [&data.buffer, &panels], WeightFormat::Dequantized, false, self.target);
        if let Some(has_many_rows) = has_many_rows.as_const() {
            let accumulator = if has_many_rows == 1 { panel_gemm } else { register_gemm };
            return store_gemm_output(self.contraction, &|indices| accumulator.at(indices), None);
        }
        let [register_output, panel_output] = [register_gemm, panel_gemm].map(|accumulator| {
            let shape = [accumulator.shape()[0].clone(), self.column_axis.extent.clone()];
            Tensor::compute("product", &shape, |indices| accumulator.at(indices))
        });
        let has_few_rows = row_count.less_than(MIN_ROWS_TO_DEQUANTIZE_PANELS);
        let load_output = |indices: &[Index]| {
            Expr::if_then_else(has_few_rows.clone(), register_output.at(indices), panel_output.at(indices))
        };
        store_gemm_output(self.contraction, &load_output, None)
    }

    /// `None` unless the data is signed bytes with a scale for each block, and the target multiplies bytes.
    fn lower_to_integers(&self) -> Option<LoweredStage> {
        let BlockQuantization { min_quantized, bit_count, zero_point, scale, block_size, .. } = self.weights;
        let (Contraction { domain, row_axes, data, .. }, target) = (self.contraction, self.target);
        let data =
            Tensor::from_buffer(&data.buffer).inline_element(&data.indices).filter(|value| !is_epilogue(value))?;
        let constraints = domain.build_constraints();
        let data = BlockQuantization::from_expr(&data.simplify(&constraints), self.k_axis, &constraints)?;
        let (step, part_count) = (data.block_size.min(*block_size).min(MAX_INTEGER_STEP), WORD_BITS / bit_count);
        let dot = Instruction::select_dot(target, &[PackedDot::Bytes, PackedDot::SaturatingBytes])?;
        let is_symmetric_int8 = data.min_quantized == -128 && data.zero_point.is_const_value(0.0);
        if *bit_count >= 8 || !is_symmetric_int8 || self.k_extent % step != 0 {
            return None;
        }
        let build_data_shape = |k_stride: i64| {
            [vec![count_iterations(row_axes)], self.list_outer_k_extents(), vec![(self.k_extent / k_stride).into()]]
                .concat()
        };
        let store_data = |name, value: &Expr, k_stride: i64| {
            simplify_stage(Tensor::compute(name, &build_data_shape(k_stride), |indices| {
                let [row, outer_k @ .., k] = indices else { unreachable!("the shape has these axes") };
                self.evaluate_data(value, row, outer_k, k * k_stride)
            }))
        };
        let data_bytes = store_data("narrowed", &data.quantized.cast(DType::I8), 1);
        let data_scales = store_data("scales", &data.scale, step);
        let load_byte = |indices: &[Index], k_stride: i64, offset: Index| {
            let (k, outer_indices) = indices.split_last().expect("the data has a K axis");
            data_bytes.at([outer_indices, &[k * k_stride + offset]].concat()).cast(DType::I32)
        };
        let data_words = Tensor::compute("words", &build_data_shape(4), |indices| {
            dot.pack_elements(|part| load_byte(indices, 4, part.into()))
        });
        let data_sums = Tensor::reduce("sums", data_scales.shape(), Reducer::Sum, &[step.into()], |indices, k| {
            load_byte(indices, step, k[0].clone())
        });
        let data_sums = describe_reduction(&data_sums, target);
        let data_sums = Tensor::compute("reduced", data_sums.shape(), |indices| data_sums.at(indices).cast(DType::F32));

        // A shift and a mask leave four consecutive values, one in each byte.
        let values_per_byte = part_count / 4;
        let words = self.pack_words(*min_quantized, |part| part % 4 * values_per_byte + part / 4);
        let (load_zero_point, load_scale) = (self.pack_block_parameter(zero_point), self.pack_block_parameter(scale));
        let step_count = Index::from(self.k_extent / step);
        let accumulator = self.build_accumulator(&data_words.shape()[0], &[step_count], |row, column, k| {
            let (step_index, outer_k) = k.split_last().expect("a GEMM has a K axis");
            let load_data = |data: &Tensor, k: Index| data.at([std::slice::from_ref(row), outer_k, &[k]].concat());
            let multiply_quad = |quad: i64| {
                let word_index = step_index * (step / part_count) + quad / values_per_byte;
                let word = load_panels(&words, column, outer_k, &[word_index]);
                let bytes = (word >> (quad % values_per_byte * bit_count)) & (((1 << bit_count) - 1) * 0x0101_0101_i64);
                dot.build_expr(&bytes, &load_data(&data_words, step_index * (step / 4) + quad))
            };
            let sum = (1..step / 4).fold(multiply_quad(0), |sum, quad| sum + multiply_quad(quad)).cast(DType::F32);
            let block = step_index / (block_size / step);
            let zero_point = load_zero_point(column, outer_k, &block) - *min_quantized as f64;
            let compensation = zero_point * load_data(&data_sums, step_index.clone());
            (sum - compensation) * (load_scale(column, outer_k, &block) * load_data(&data_scales, step_index.clone()))
        });
        let accumulator = describe_gemm(&accumulator, [&data_words, &words], WeightFormat::LowBit, false, target);
        Some(store_gemm_output(self.contraction, &|indices| accumulator.at(indices), None))
    }

    /// The extents of all reduction axes but the last.
    fn list_outer_k_extents(&self) -> Vec<Index> {
        let k_axes = &self.contraction.domain.reduction_axes;
        list_extents(&k_axes[..k_axes.len() - 1])
    }

    /// `[row, column]`, summed over the outer reduction axes and then `inner_k_extents`.
    fn build_accumulator(
        &self,
        row_count: &Index,
        inner_k_extents: &[Index],
        multiply_operands: impl FnOnce(&Index, &Index, &[Index]) -> Expr,
    ) -> Tensor {
        let shape = [row_count.clone(), self.column_axis.extent.div_ceil(self.panel_width) * self.panel_width];
        let k_extents = [&self.list_outer_k_extents(), inner_k_extents].concat();
        simplify_stage(Tensor::reduce("sums", &shape, Reducer::Sum, &k_extents, |indices, k| {
            multiply_operands(&indices[0], &indices[1], k)
        }))
    }

    /// `value`, an expression of the row and reduction axes, at these indices.
    fn evaluate_data(&self, value: &Expr, row: &Index, outer_k: &[Index], last_k: Index) -> Expr {
        let Contraction { row_axes, domain, .. } = self.contraction;
        let indices = [&row.unflatten(&list_extents(row_axes)), outer_k, &[last_k]].concat();
        substitute_axes(value, &[&row_axes[..], &domain.reduction_axes].concat(), &indices)
    }

    /// Panels of the quantized weights less `offset`. Value `part` of a word is in its bit field `get_field(part)`.
    fn pack_words(&self, offset: i64, get_field: impl Fn(i64) -> i64) -> Tensor {
        let (BlockQuantization { quantized, bit_count, .. }, k) = (self.weights, &self.k_axis.var);
        let build_field = |part: i64| {
            ((quantized.replace_var(k, &(k + part)) - offset) & ((1 << bit_count) - 1)) << (get_field(part) * bit_count)
        };
        let word = (1..WORD_BITS / bit_count).fold(build_field(0), |word, part| word | build_field(part));
        self.pack_panels(&word, WORD_BITS / bit_count)
    }

    /// Stores a float for each block, as the integer that it is converted from if there is one. The result loads it
    /// at a column, the outer reduction axes and a block.
    fn pack_block_parameter(&self, value: &Expr) -> impl Fn(&Index, &[Index], &Index) -> Expr + use<> {
        let (scalar, panels) = (value.as_const(), self.pack_panels(strip_casts(value), self.weights.block_size));
        move |column, outer_k, block| match scalar {
            Some(scalar) => scalar.into(),
            None => load_panels(&panels, column, outer_k, std::slice::from_ref(block)).cast(DType::F32),
        }
    }

    /// `value` at every `k_stride`th index of the last reduction axis, as `[panel, k.., column]`.
    fn pack_panels(&self, value: &Expr, k_stride: i64) -> Tensor {
        let (column_count, width) = (&self.column_axis.extent, self.panel_width);
        let shape = [
            vec![column_count.div_ceil(width)],
            self.list_outer_k_extents(),
            vec![self.k_axis.extent.div_ceil(k_stride), width.into()],
        ];
        let axes = [&self.contraction.domain.reduction_axes[..], std::slice::from_ref(self.column_axis)].concat();
        simplify_stage(Tensor::compute("panels", &shape.concat(), |indices| {
            let [panel, outer_k @ .., k, lane] = indices else { unreachable!("the shape has these axes") };
            // Nothing loads the accumulators past the last column.
            let column = (panel * width + lane).clamp_max(column_count - 1);
            substitute_axes(value, &axes, &[outer_k, &[k * k_stride, column]].concat())
        }))
    }
}
