//! Sampling, regions of interest and boxes.

use tilery_base::host::{HostOp, RoiAlign};
use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Cond, DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float, ensure_integer, ensure_same_type, require_shape};
use tilery_ops::{self as ops, Border, Deformation, Filter, Sampler, ensure};

use super::convolution::{read_conv_options, read_stencil_options};
use super::{Operator, define_op, to_values};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("GridSample", 16, "align_corners mode padding_mode", import_grid_sample),
    define_op("AffineGrid", 20, "align_corners", import_affine_grid),
    define_op("DeformConv", 19, "dilations group kernel_shape offset_group pads strides", import_deformable_conv),
    define_op("Col2Im", 18, "dilations pads strides", |n| {
        let (extents, kernel) = (n.read_extents(1, "the image shape")?, n.read_extents(2, "the block shape")?);
        Ok(ops::col2im(n, n.get_input(0)?, &extents, &kernel, &read_stencil_options(n)?)?)
    }),
    define_op(
        "RoiAlign",
        10,
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        import_roi_align,
    ),
    define_op("MaxRoiPool", 1, "pooled_shape spatial_scale", import_roi_pool),
    define_op("NonMaxSuppression", 10, "center_point_box", import_non_max_suppression),
];

fn import_grid_sample(node: &Node) -> Result<Tensor> {
    use Filter::*;
    let filters =
        [("linear", Linear), ("bilinear", Linear), ("nearest", Nearest), ("cubic", Cubic), ("bicubic", Cubic)];
    let borders = [("zeros", Border::Zeros), ("border", Border::Edge), ("reflection", Border::Reflection)];
    let (filter, border) =
        (node.get_enum_attribute("mode", &filters)?, node.get_enum_attribute("padding_mode", &borders)?);
    Ok(ops::grid_sample(
        node,
        node.get_input(0)?,
        node.get_input(1)?,
        Sampler { filter, border, align_corners: node.get_attribute_or("align_corners", false)? },
    )?)
}

fn import_affine_grid(node: &Node) -> Result<Tensor> {
    let (matrices, size, align_corners) =
        (node.get_input(0)?, node.read_extents(1, "the size")?, node.get_attribute_or("align_corners", false)?);
    ensure_float(matrices)?;
    ensure!(matches!(size.len(), 4 | 5), "the size must have 4 or 5 extents, but is {size:?}");
    let (extents, rank) = (&size[2..], size.len() - 2);
    require_shape(node, "theta", matrices, &[size[0].clone(), rank.into(), (rank + 1).into()])?;
    Ok(Tensor::compute("affine_grid", &[&size[..1], extents, &[rank.into()]].concat(), |indices| {
        let entry = |column: usize| matrices.at([&indices[0], &indices[rank + 1], &column.into()]).cast(DType::F64);
        let to_float = |index: Index| Expr::from(index).cast(DType::F64);
        let coordinate = |axis: usize| match align_corners {
            // An axis of extent 1 has the coordinate 0, as in PyTorch.
            true => to_float(&indices[1 + axis] * 2 + 1 - &extents[axis]) / to_float((&extents[axis] - 1).clamp_min(1)),
            false => to_float(&indices[1 + axis] * 2 + 1) / to_float(extents[axis].clone()) - 1.0,
        };
        (0..rank)
            .fold(entry(rank), |sum, column| sum + entry(column) * coordinate(rank - 1 - column))
            .cast(matrices.dtype())
    }))
}

fn import_deformable_conv(node: &Node) -> Result<Tensor> {
    let [x, weights, offsets] = node.get_inputs()?;
    let (stencil, groups) = read_conv_options(node, weights)?;
    let deformation = Deformation {
        groups: node.get_positive_attribute("offset_group", Some(1))?,
        offsets,
        mask: node.get_optional_input(4)?,
    };
    Ok(ops::deformable_conv(node, x, weights, node.get_optional_input(3)?, &stencil, groups, deformation)?)
}

/// The maximum of `counts`, `[regions, 2]`, over all regions for each of the two axes: the reduction extents.
fn compute_max_counts(node: &Node, counts: &Tensor) -> Result<Vec<Index>> {
    let maxima = ops::reduce(counts, Reducer::Max, &[0], false)?;
    node.read_counts("the size of a region", &[0, 1].map(|axis| maxima.at([axis]).cast(DType::I64).max(0_i64)))
}

fn import_roi_align(node: &Node) -> Result<Tensor> {
    let [x, regions, batch_indices] = node.get_inputs()?;
    ensure_float(x)?;
    ensure_same_type([x, regions])?;
    ensure_integer("the batch indices", batch_indices)?;
    let ([batch, channels, height, width], [count]) =
        (shape::unpack_shape("the input", x)?, shape::unpack_shape("the batch indices", batch_indices)?);
    require_shape(node, "the regions", regions, &[count.clone(), 4.into()])?;
    let is_centered = node.opset >= 16
        && node.get_enum_attribute(
            "coordinate_transformation_mode",
            &[("half_pixel", true), ("output_half_pixel", false)],
        )?;
    let takes_max = node.get_enum_attribute("mode", &[("avg", false), ("max", true)])?;
    let bin_counts =
        [node.get_positive_attribute("output_height", Some(1))?, node.get_positive_attribute("output_width", Some(1))?];
    let bins = bin_counts.map(Index::from);
    let (scale, ratio) =
        (node.get_attribute_or("spatial_scale", 1.0_f64)?, node.get_attribute_or("sampling_ratio", 0_i64)?);

    let (image, regions) = (ops::cast_to_accumulator(x), ops::cast_to_accumulator(regions));
    let shape = [&[count.clone(), channels], &bins[..]].concat();
    // The loops of a kernel run as long for every region as for the largest one. Those of a host step do not.
    if node.importer.targets_cpu && image.dtype() == DType::F32 {
        let options = RoiAlign {
            bin_counts: bin_counts.map(|count| count as usize),
            sampling_ratio: ratio.max(0) as usize,
            spatial_scale_bits: (scale as f32).to_bits(),
            is_half_pixel: is_centered,
            takes_max,
        };
        let pooled = Tensor::placeholder("roi_align", DType::F32, &shape);
        node.add_host_op(
            HostOp::RoiAlign(options),
            to_values([image, regions, batch_indices.clone()]),
            to_values([pooled.clone()]),
        );
        return Ok(ops::cast(&pooled, x.dtype()));
    }
    let to_float = |index: &Index| Expr::from(index).cast(image.dtype());
    // A region is x1, y1, x2, y2, and these tables have y first.
    let corner = |indices: &[Index], end: i64| {
        regions.at([&indices[0], &(-&indices[1] + 1 + 2 * end)]) * scale - if is_centered { 0.5 } else { 0.0 }
    };
    let table = [count.clone(), 2.into()];
    let starts = Tensor::compute("starts", &table, |indices| corner(indices, 0));
    let bin_sizes = Tensor::compute("bin_sizes", &table, |indices| {
        let length = corner(indices, 1) - corner(indices, 0);
        (if is_centered { length } else { length.max(1.0) })
            / Expr::build_switch(&indices[1], &bins.each_ref().map(to_float))
    });
    let samples =
        ops::map("samples", &bin_sizes, |size| if ratio > 0 { size.make_const(ratio as f64) } else { size.ceil() });
    let max_samples = if ratio > 0 { vec![ratio.into(); 2] } else { compute_max_counts(node, &samples)? };

    let sampler = Sampler { border: Border::Edge, ..Sampler::LINEAR };
    let points = [max_samples, vec![sampler.get_tap_count(); 2]].concat();
    let reducer = if takes_max { Reducer::Max } else { Reducer::Sum };
    let unused = reducer.get_identity(image.dtype()).into();
    let pooled = Tensor::reduce("roi_align", &shape, reducer, &points, |indices, point| {
        let entry = |table: &Tensor, axis: usize| table.at([&indices[0], &axis.into()]);
        let (mut coordinates, mut is_inside) = (Vec::new(), Expr::from(Cond::TRUE));
        for (axis, extent) in [&height, &width].into_iter().enumerate() {
            let (start, size) = (entry(&starts, axis), entry(&bin_sizes, axis));
            let coordinate = start
                + to_float(&indices[2 + axis]) * &size
                + (to_float(&point[axis]) + 0.5) * size / entry(&samples, axis);
            is_inside = is_inside & coordinate.greater_equal(-1.0) & coordinate.less_equal(to_float(extent));
            coordinates.push(coordinate.max(0.0).min(to_float(&(extent - 1))));
        }
        let term = Expr::with_checked_index(
            batch_indices.at(&indices[..1]),
            &batch,
            "a batch index is out of range",
            |item| sampler.build_weighted_tap(&image, &[item, indices[1].clone()], &coordinates, &point[2..]),
        );
        let is_used =
            to_float(&point[0]).less_than(entry(&samples, 0)) & to_float(&point[1]).less_than(entry(&samples, 1));
        Expr::select(is_used, Expr::select(is_inside, term.clone(), term.make_const(0.0)), unused)
    });
    Ok(Tensor::compute("per_sample", &shape, |indices| {
        let used = samples.at([&indices[0], &Index::ZERO]).max(0.0) * samples.at([&indices[0], &Index::ONE]).max(0.0);
        let value = if takes_max { pooled.at(indices) } else { pooled.at(indices) / &used };
        Expr::select(used.equals(0.0), used, value).cast(x.dtype())
    }))
}

fn import_roi_pool(node: &Node) -> Result<Tensor> {
    let ([x, regions], bins, scale) = (
        node.get_inputs()?,
        node.require_attribute::<Vec<i64>>("pooled_shape")?,
        node.get_attribute_or("spatial_scale", 1.0)?,
    );
    ensure_float(x)?;
    ensure_same_type([x, regions])?;
    ensure!(
        bins.len() == 2 && bins.iter().all(|count| *count > 0),
        "pooled_shape must be two positive numbers, but is {bins:?}"
    );
    let ([batch, channels, ..], [count, _]) =
        (shape::unpack_shape::<4>("the input", x)?, shape::unpack_shape("the regions", regions)?);
    require_shape(node, "the regions", regions, &[count.clone(), 5.into()])?;
    // A region is its batch index, then x1, y1, x2, y2, with both ends inside it.
    let corner = |region: &Index, axis: usize, end: usize| {
        let scaled = regions.at([region, &(2 - axis + 2 * end).into()]).cast(DType::F32) * scale;
        (&scaled + ops::math::sign(scaled.clone()) * 0.5).trunc()
    };
    let bin_size = |region: &Index, axis: usize| {
        (corner(region, axis, 1) - corner(region, axis, 0) + 1.0).max(1.0) / bins[axis] as f64
    };
    let extent = |axis: usize| Expr::from(&x.shape()[2 + axis]).cast(DType::F32);
    let spans = Tensor::compute("spans", &[count.clone(), 2.into()], |indices| {
        Expr::build_switch(
            &indices[1],
            &[0, 1].map(|axis| (bin_size(&indices[0], axis).ceil() + 1.0).min(extent(axis))),
        )
    });
    let bounds = |indices: &[Index], axis: usize| {
        let edge = |bin: Index| Expr::from(bin).cast(DType::F32) * bin_size(&indices[0], axis);
        let edges = [edge(indices[2 + axis].clone()).floor(), edge(&indices[2 + axis] + 1).ceil()];
        edges.map(|edge| (edge + corner(&indices[0], axis, 0)).max(0.0).min(extent(axis)).cast(DType::I64))
    };
    let shape = [count, channels, bins[0].into(), bins[1].into()];
    let pooled =
        Tensor::reduce("roi_pool", &shape, Reducer::Max, &compute_max_counts(node, &spans)?, |indices, step| {
            let [[top, bottom], [left, right]] = [0, 1].map(|axis| bounds(indices, axis));
            let (row, column) = (top + Expr::from(&step[0]), left + Expr::from(&step[1]));
            let error_message = "a region is out of range";
            let pixel = Expr::with_checked_index(
                regions.at([&indices[0], &Index::ZERO]).cast(DType::I64),
                &batch,
                error_message,
                |item| {
                    Expr::with_checked_index(row.clone(), &x.shape()[2], error_message, |row| {
                        Expr::with_checked_index(column.clone(), &x.shape()[3], error_message, |column| {
                            x.at([item, indices[1].clone(), row, column])
                        })
                    })
                },
            );
            Expr::if_then_else(
                row.less_than(bottom) & column.less_than(right),
                pixel,
                Expr::number(x.dtype(), f64::NEG_INFINITY),
            )
        });
    Ok(Tensor::compute("or_zero", &shape, |indices| {
        let [[top, bottom], [left, right]] = [0, 1].map(|axis| bounds(indices, axis));
        Expr::select(top.less_than(bottom) & left.less_than(right), pooled.at(indices), Expr::number(x.dtype(), 0.0))
    }))
}

fn import_non_max_suppression(node: &Node) -> Result<Tensor> {
    let [boxes, scores] = node.get_inputs()?;
    ensure_float(scores)?;
    ensure_same_type([boxes, scores])?;
    let [batch, _, count] = shape::unpack_shape("the scores", scores)?;
    require_shape(node, "the boxes", boxes, &[batch, count, 4.into()])?;
    let setting = |index: usize, role: &str, dtype: DType, default: f64| -> Result<Tensor> {
        let is_given = node.get_optional_input(index)?.is_some_and(|given| !given.count_elements().is_const(0));
        Ok(ops::full(
            &[],
            if is_given { node.read_scalar(index, role)?.cast(dtype) } else { Expr::number(dtype, default) },
        ))
    };
    let inputs = [
        ops::cast(boxes, DType::F32),
        ops::cast(scores, DType::F32),
        setting(2, "the maximum box count per class", DType::I64, 0.0)?,
        setting(3, "the overlap threshold", DType::F32, 0.0)?,
        setting(4, "the score threshold", DType::F32, f64::NAN)?,
    ];
    let selected = Tensor::placeholder("selected", DType::I64, &[node.create_size("count"), 3.into()]);
    node.add_host_op(
        HostOp::NonMaxSuppression { centered: node.get_attribute_or("center_point_box", false)? },
        to_values(inputs),
        to_values([selected.clone()]),
    );
    Ok(selected)
}
