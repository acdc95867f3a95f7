//! Low-bit quantized values packed into words. Each group of values is one number in some radix; the groups form a bit
//! stream.

use tilery_graph::{Error, Result};
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};
use tilery_ops::shape::{replace_axis, require_shape};
use tilery_ops::{self as ops, ensure};

use super::{Operator, define_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("Pack", 29, "axis bits group_size output_type radix", import_pack),
    define_op("Unpack", 29, "axis bits group_size radix", import_unpack),
];

struct PackingFormat {
    axis: usize,
    radix: i64,
    group_size: i64,
    /// The bits that a group takes.
    group_bits: i64,
}

impl PackingFormat {
    fn from_node(node: &Node) -> Result<PackingFormat> {
        let (radix, group_size) = match (
            node.get_attribute::<i64>("bits")?,
            node.get_attribute::<i64>("radix")?,
            node.get_attribute::<i64>("group_size")?,
        ) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(group_size @ 1..64)) => (radix, group_size),
            _ => {
                return Err(Error::new_invalid_model(
                    "give either bits, from 1 to 8, or both a radix, from 2 to 256, and a group_size",
                ));
            }
        };
        let values = radix
            .checked_pow(group_size as u32)
            .ok_or_else(|| Error::new_invalid_model("a group's values do not fit in 63 bits"))?;
        Ok(PackingFormat {
            axis: node.get_axis_attribute(-1, node.get_input(0)?)?,
            radix,
            group_size,
            group_bits: i64::from((values - 1).ilog2()) + 1,
        })
    }

    fn build_radix_powers(&self) -> Tensor {
        let values: Vec<Expr> =
            (0..self.group_size).map(|index| Index::from(self.radix.pow(index as u32)).into()).collect();
        ops::literal("place_values", &[self.group_size.into()], &values)
    }

    /// Concatenates the low `from` bits of each element along the axis, and splits that stream into `count` int64s of
    /// `to` bits.
    fn repack_bits(&self, x: &Tensor, from: i64, to: i64, count: Index) -> Tensor {
        let axis = self.axis;
        Tensor::reduce("bits", &replace_axis(x.shape(), axis, count), Reducer::Sum, &[to.into()], |indices, bit| {
            let index = &indices[axis] * to + &bit[0];
            let source = x.at(replace_axis(indices, axis, &index / from)).cast(DType::I64);
            let moved = ((source >> Expr::from(&index % from)) & 1_i64) << Expr::from(&bit[0]);
            Expr::if_then_else(index.less_than(&x.shape()[axis] * from), moved, Index::ZERO.into())
        })
    }
}

fn get_word_bits(dtype: DType) -> Result<i64> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), "the words must be uint8 or uint32, not {dtype}");
    Ok(dtype.bit_width().into())
}

fn import_pack(node: &Node) -> Result<Tensor> {
    let (x, format, dtype) = (
        node.get_input(0)?,
        PackingFormat::from_node(node)?,
        node.get_dtype_attribute("output_type")?.unwrap_or(DType::U8),
    );
    ensure!(x.dtype() == DType::U8, "the quantized values must be uint8, not {}", x.dtype());
    let PackingFormat { axis, group_size, group_bits: width, .. } = format;
    let (count, radix_powers) = (x.shape()[axis].div_ceil(group_size), format.build_radix_powers());
    let groups = Tensor::reduce(
        "groups",
        &replace_axis(x.shape(), axis, &count),
        Reducer::Sum,
        &[group_size.into()],
        |indices, index| {
            let source_index = &indices[axis] * group_size + &index[0];
            let weighted_value =
                x.at(replace_axis(indices, axis, &source_index)).cast(DType::I64) * radix_powers.at(index);
            Expr::if_then_else(source_index.less_than(&x.shape()[axis]), weighted_value, Index::ZERO.into())
        },
    );
    let bits = get_word_bits(dtype)?;
    Ok(ops::cast(&format.repack_bits(&groups, width, bits, (count * width).div_ceil(bits)), dtype))
}

fn import_unpack(node: &Node) -> Result<Tensor> {
    let (x, format, count) = (node.get_input(0)?, PackingFormat::from_node(node)?, node.read_count(1, "the count")?);
    let (PackingFormat { axis, radix, group_size, group_bits: width }, bits) = (&format, get_word_bits(x.dtype())?);
    let group_count = count.div_ceil(*group_size);
    require_shape(
        node,
        "the packed words",
        x,
        &replace_axis(x.shape(), *axis, (&group_count * *width).div_ceil(bits)),
    )?;
    let (groups, radix_powers) = (format.repack_bits(x, bits, *width, group_count), format.build_radix_powers());
    Ok(Tensor::compute("codes", &replace_axis(x.shape(), *axis, count), |indices| {
        (groups.at(replace_axis(indices, *axis, &indices[*axis] / *group_size))
            / radix_powers.at([&indices[*axis] % *group_size])
            % *radix)
            .cast(DType::U8)
    }))
}
