//! Integer matmuls with float results, QLinear operators, and low-bit weights.

use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{BinaryOp, DType, Expr, Index, Scalar, UnaryOp};
use tilery_ops::shape::{self, ensure_float, ensure_same_type, replace_axis};
use tilery_ops::{self as ops, Gemm, Pooling, Quantization, ensure, require};

use super::fused::add_optional;
use crate::node::Node;
use crate::operators::convolution::import_average_pool;
use crate::operators::quantized::{
    broadcast_matrix_parameter, build_integer_matmul, import_dequantize_linear, import_quantize_linear,
    read_centered_matrix,
};
use crate::operators::{Operator, define_op};

pub const OPERATORS: &[Operator] = &[
    define_op("QuantizeLinear", 1, "axis", import_quantize_linear),
    define_op("DequantizeLinear", 1, "axis", import_dequantize_linear).accept_int4(),
    define_op("MatMulIntegerToFloat", 1, "", |n| {
        rescale_accumulator(
            n,
            &build_integer_matmul(n, [0, 4], [1, 5])?,
            n.get_input(2)?,
            n.get_input(3)?,
            n.get_optional_input(6)?,
        )
    }),
    define_op("DynamicQuantizeMatMul", 1, "", import_dynamic_quantize_matmul),
    define_op("QGemm", 1, "alpha transA transB", import_qgemm),
    define_op("MatMulNBits", 1, "K N accuracy_level bits block_size weight_prepacked", import_matmul_nbits),
    define_op("GatherBlockQuantized", 1, "bits block_size gather_axis quantize_axis", gather_blocks).accept_int4(),
    define_op("QLinearAdd", 1, "", |n| import_qlinear_binary(n, BinaryOp::Add)),
    define_op("QLinearMul", 1, "", |n| import_qlinear_binary(n, BinaryOp::Mul)),
    define_op("QLinearSigmoid", 1, "", |n| import_qlinear_unary(n, |x| Ok(ops::unary(UnaryOp::Sigmoid, x)?))),
    define_op("QLinearLeakyRelu", 1, "alpha", |n| {
        import_qlinear_unary(n, |x| Ok(ops::leaky_relu(x, n.get_attribute_or("alpha", 0.01)?)?))
    }),
    define_op("QLinearSoftmax", 1, "axis opset", |n| {
        let axis = n.get_axis_attribute(-1, n.get_input(0)?)?;
        let axes = if n.require_attribute::<i64>("opset")? < 13 {
            shape::get_axes_from(axis, n.get_input(0)?)
        } else {
            vec![axis as i64]
        };
        import_qlinear_unary(n, |x| Ok(ops::softmax(x, &axes)?))
    }),
    define_op("QLinearGlobalAveragePool", 1, "channels_last", |n| {
        import_qlinear_pool(n, |x| Ok(ops::global_pool(x, Pooling::Average { exclusive: true })?))
    }),
    define_op(
        "QLinearAveragePool",
        1,
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
        |n| import_qlinear_pool(n, |x| import_average_pool(n, x)),
    ),
    define_op("QLinearConcat", 1, "axis", |n| {
        let parts =
            (2..n.count_inputs()).step_by(3).map(|index| dequantize_input(n, index)).collect::<Result<Vec<_>>>()?;
        quantize_output(n, &ops::concat(n, &parts, n.require_attribute("axis")?)?, 0, n.get_input(2)?.dtype())
    }),
    define_op("QLinearWhere", 1, "", |n| {
        quantize_output(
            n,
            &ops::select(n, n.get_input(0)?, &dequantize_input(n, 1)?, &dequantize_input(n, 4)?)?,
            7,
            n.get_input(1)?.dtype(),
        )
    }),
];

/// The scale at input `index` and the zero point after it, which defaults to a zero of `dtype`.
fn read_quantization(node: &Node, index: usize, dtype: DType) -> Result<Quantization> {
    let zero_point =
        node.read_optional_scalar(index + 1, "a zero point")?.unwrap_or_else(|| Scalar::from_int(dtype, 0).into());
    Ok(Quantization {
        scale: ops::full(&[], node.read_scalar(index, "a scale")?),
        zero_point: ops::full(&[], zero_point),
    })
}

/// Dequantizes input `index` with the scale and zero point after it.
fn dequantize_input(node: &Node, index: usize) -> Result<Tensor> {
    let x = node.get_input(index)?;
    Ok(read_quantization(node, index + 1, x.dtype())?.dequantize(node, x)?)
}

fn quantize_output(node: &Node, x: &Tensor, scale: usize, dtype: DType) -> Result<Tensor> {
    Ok(read_quantization(node, scale, dtype)?.quantize(node, x)?)
}

fn import_qlinear_unary(node: &Node, operator: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    quantize_output(node, &operator(&dequantize_input(node, 0)?)?, 3, node.get_input(0)?.dtype())
}

fn import_qlinear_binary(node: &Node, op: BinaryOp) -> Result<Tensor> {
    quantize_output(
        node,
        &ops::binary(node, op, &dequantize_input(node, 0)?, &dequantize_input(node, 3)?)?,
        6,
        node.get_input(0)?.dtype(),
    )
}

fn import_qlinear_pool(node: &Node, operator: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let channels = if node.get_attribute_or("channels_last", false)? { -1 } else { 1 };
    import_qlinear_unary(node, |x| Ok(ops::move_axis(&operator(&ops::move_axis(x, channels, 1)?)?, 1, channels)?))
}

/// Dequantizes the integer `accumulator` of a matmul, and adds `bias`.
pub(super) fn rescale_accumulator(
    node: &Node,
    accumulator: &Tensor,
    a_scale: &Tensor,
    b_scale: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    ensure_float(a_scale)?;
    let scale = ops::binary(
        node,
        BinaryOp::Mul,
        &broadcast_matrix_parameter(node, a_scale, accumulator, -1)?,
        &broadcast_matrix_parameter(node, b_scale, accumulator, -1)?,
    )?;
    let rescaled = ops::zip(node, "rescale", [accumulator, &scale], |[sum, scale]| {
        (sum.cast(DType::F32) * scale.cast(DType::F32)).cast(scale.dtype())
    })?;
    add_optional(node, &rescaled, bias)
}

fn import_dynamic_quantize_matmul(node: &Node) -> Result<Tensor> {
    let quantization = ops::compute_dynamic_quantization(node.get_input(0)?)?;
    let quantized_values = Quantization::subtract_zero_point(
        node,
        &quantization.quantize(node, node.get_input(0)?)?,
        Some(&quantization.zero_point),
    )?;
    let accumulator = ops::matmul(node, &quantized_values, &read_centered_matrix(node, [1, 3], -1)?)?;
    rescale_accumulator(node, &accumulator, &quantization.scale, node.get_input(2)?, node.get_optional_input(4)?)
}

fn import_qgemm(node: &Node) -> Result<Tensor> {
    let options = Gemm {
        transpose_a: node.get_attribute_or("transA", false)?,
        transpose_b: node.get_attribute_or("transB", false)?,
        ..Gemm::default()
    };
    let columns = if options.transpose_b { -2 } else { -1 };
    let accumulator = ops::gemm(
        node,
        &read_centered_matrix(node, [0, 2], -2)?,
        &read_centered_matrix(node, [3, 5], columns)?,
        node.get_optional_input(6)?,
        options,
    )?;
    let alpha = node.get_attribute_or("alpha", 1.0)?;
    let rescaled = rescale_accumulator(
        node,
        &accumulator,
        &ops::float_map("alpha", node.get_input(1)?, |scale| scale * alpha)?,
        node.get_input(4)?,
        None,
    )?;
    if node.get_optional_input(7)?.is_some() {
        quantize_output(node, &rescaled, 7, node.get_input(0)?.dtype())
    } else {
        Ok(rescaled)
    }
}

/// The element at `indices` of the tensor whose last axis `bytes` packs in fields of `bits` bits, low bits first.
fn read_packed(bytes: &Tensor, indices: &[Index], bits: i64) -> Expr {
    let (last_axis, per_byte) = (indices.len() - 1, 8 / bits);
    let shift = Expr::from(&indices[last_axis] % per_byte * bits).cast(DType::U8);
    (bytes.at(replace_axis(indices, last_axis, &indices[last_axis] / per_byte)) >> shift) & ((1_i64 << bits) - 1)
}

/// Gathers from a block-quantized table. Only the selected slices are dequantized, so the table stays quantized.
fn gather_blocks(node: &Node) -> Result<Tensor> {
    let ([table, indices, scales], zero_points) = (node.get_inputs()?, node.get_optional_input(3)?);
    ensure_float(scales)?;
    ensure_same_type([table].into_iter().chain(zero_points))?;
    let gather_axis = shape::normalize_axis(node.get_attribute_or("gather_axis", 0)?, table.rank())?;
    let block_axis = shape::normalize_axis(node.get_attribute_or("quantize_axis", 1)?, table.rank())?;
    let (block_size, bits) =
        (node.get_positive_attribute("block_size", Some(128))?, node.get_attribute_or("bits", 4_i64)?);
    // A uint8 table packs its last axis, and by default is centered on the middle of its range.
    let is_packed = !node.importer.is_int4(node.get_value(0)?);
    ensure!([2, 4, 8].contains(&bits), "bits must be 2, 4 or 8, but is {bits}");
    ensure!(
        !is_packed || (table.dtype() == DType::U8 && block_axis == table.rank() - 1),
        "the data must be int4, uint4, or uint8 with its last axis as quantize_axis"
    );
    let (per_element, default_zero_point) = if is_packed { (8 / bits, 1 << (bits - 1)) } else { (1, 0) };
    let table_shape = replace_axis(table.shape(), block_axis, &table.shape()[block_axis] * per_element);
    let block_count = table_shape[block_axis].div_ceil(block_size);
    shape::require_shape(node, "the scales", scales, &replace_axis(&table_shape, block_axis, &block_count))?;
    if let Some(zero_points) = zero_points {
        let expected_shape = replace_axis(&table_shape, block_axis, block_count.div_ceil(per_element));
        shape::require_shape(node, "the zero points", zero_points, &expected_shape)?;
    }
    shape::ensure_integer("the indices", indices)?;

    let read = |x: &Tensor, indices: &[Index]| {
        if is_packed { read_packed(x, indices, bits) } else { x.at(indices) }.cast(DType::F32)
    };
    let (extent, index_axes) = (&table_shape[gather_axis], gather_axis..gather_axis + indices.rank());
    let output_shape = shape::splice_axis(&table_shape, gather_axis, indices.shape());
    Ok(Tensor::compute("gather_blocks", &output_shape, |output_indices| {
        let index = indices.at(&output_indices[index_axes.clone()]).cast(DType::I64);
        let index = Expr::select(index.less_than(0_i64), &index + Expr::from(extent), index);
        Expr::with_checked_index(index, extent, "an index is out of range for gather_axis", |index| {
            let source = [&output_indices[..gather_axis], &[index], &output_indices[index_axes.end..]].concat();
            let block = replace_axis(&source, block_axis, &source[block_axis] / block_size);
            let default = Expr::number(DType::F32, f64::from(default_zero_point));
            let zero_point = zero_points.map_or(default, |zero_points| read(zero_points, &block));
            ((read(table, &source) - zero_point) * scales.at(&block).cast(DType::F32)).cast(scales.dtype())
        })
    }))
}

fn import_matmul_nbits(node: &Node) -> Result<Tensor> {
    let [a, packed, scales] = node.get_inputs()?;
    ensure_float(a)?;
    ensure_same_type([a, scales])?;
    let [reduction_extent, columns, block] = [
        node.get_positive_attribute("K", None)?,
        node.get_positive_attribute("N", None)?,
        node.get_positive_attribute("block_size", None)?,
    ];
    let bits = node.get_attribute_or("bits", 4)?;
    ensure!(
        [2, 4, 8].contains(&bits) && packed.dtype() == DType::U8,
        "the weights must be 2, 4 or 8 bits each, in uint8"
    );
    ensure!(
        node.get_attribute_or("weight_prepacked", 0)? == 0,
        "the weights are packed for one device; use the original model"
    );
    // The level allows less precision than the input has. Only its lowest, with narrow weights, gains any speed.
    let group_indices = node.get_optional_input(4)?;
    let uses_int8_activations = node.get_attribute_or("accuracy_level", 0)? == 4
        && bits < 8
        && reduction_extent % block == 0
        && group_indices.is_none();
    let data = if uses_int8_activations {
        fake_quantize_blocks(node, &ops::cast(a, DType::F32), reduction_extent, block)?
    } else {
        ops::cast(a, DType::F32)
    };
    let (blocks, per_byte) = (Index::from(reduction_extent).div_ceil(block), 8 / bits);
    let by_column = |x: &Tensor, length: Index| ops::reshape(node, x, &[columns.into(), length]);
    let unpack_value = |bytes: &Tensor, column: &Index, index: &Index| {
        read_packed(bytes, &[column.clone(), index.clone()], bits).cast(DType::F32)
    };
    let (packed, scales) =
        (by_column(packed, (&blocks * block).div_ceil(per_byte))?, by_column(scales, blocks.clone())?);
    let row_length =
        |zeros: &Tensor| if zeros.dtype() == DType::U8 { blocks.div_ceil(per_byte) } else { blocks.clone() };
    let zero_points = node.get_optional_input(3)?.map(|zeros| by_column(zeros, row_length(zeros))).transpose()?;
    let dequantize_weight = |row: &Index, column: &Index, block: Index| {
        let zero_point = match &zero_points {
            Some(zeros) if zeros.dtype() == DType::U8 => unpack_value(zeros, column, &block),
            Some(zeros) => zeros.at([column, &block]).cast(DType::F32),
            None => Expr::number(DType::F32, f64::from(1 << (bits - 1))),
        };
        (unpack_value(&packed, column, row) - zero_point) * scales.at([column, &block]).cast(DType::F32)
    };
    if let Some(group_indices) = group_indices {
        shape::ensure_integer("the group indices", group_indices)?;
        // They may be padded to a whole number of blocks.
        let [length] = shape::unpack_shape("g_idx", group_indices)?;
        require!(
            node,
            length.greater_equal(reduction_extent),
            "g_idx has {length} entries, but K is {reduction_extent}"
        );
    }
    let weights = Tensor::compute("unpacked", &[reduction_extent.into(), columns.into()], |indices| {
        let read_weight = |block: Index| dequantize_weight(&indices[0], &indices[1], block);
        match group_indices {
            Some(groups) => {
                let group = groups.at(&indices[..1]).cast(DType::I64);
                Expr::with_checked_index(group, &blocks, "an entry of g_idx is out of range", read_weight)
            }
            None => read_weight(&indices[0] / block),
        }
    });
    add_optional(node, &ops::cast(&ops::matmul(node, &data, &weights)?, a.dtype()), node.get_optional_input(5)?)
}

/// Quantizes each block of the last axis of `x` to int8, scaled by its maximum magnitude, and dequantizes it again.
fn fake_quantize_blocks(node: &Node, x: &Tensor, reduction_extent: i64, block: i64) -> Result<Tensor> {
    let last = shape::normalize_axis(-1, x.rank())?;
    shape::require_shape(node, "the input", x, &replace_axis(x.shape(), last, reduction_extent))?;
    let block_maxima = Tensor::reduce(
        "peaks",
        &replace_axis(x.shape(), last, reduction_extent / block),
        Reducer::Max,
        &[block.into()],
        |indices, k| x.at(replace_axis(indices, last, &indices[last] * block + &k[0])).abs(),
    );
    Ok(Tensor::compute("rounded", &replace_axis(x.shape(), last, reduction_extent), |indices| {
        let block_max = block_maxima.at(replace_axis(indices, last, &indices[last] / block));
        // A block of zeros gives NaN here, which the conversion makes zero again.
        let quantized_values = (x.at(indices) * (127.0 / &block_max)).round().cast(DType::I8);
        quantized_values.cast(DType::F32) * (block_max / 127.0)
    }))
}
