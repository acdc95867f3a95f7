//! Operators that select by index or by value.

use tilery_base::host::HostOp;
use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};
use tilery_ops::shape::{
    self, ensure_integer, ensure_numeric, ensure_same_type, insert_axis, replace_axis, require_shape, splice_axis,
};
use tilery_ops::{self as ops, ensure, require};

use super::{Operator, define_multi_output_op, define_op, to_values};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("Gather", 1, "axis", |n| {
        Ok(ops::gather(n, n.get_input(0)?, n.get_input(1)?, n.get_attribute_or("axis", 0)?)?)
    }),
    define_op("GatherElements", 11, "axis", |n| {
        Ok(ops::gather_elements(n, n.get_input(0)?, n.get_input(1)?, n.get_attribute_or("axis", 0)?)?)
    }),
    define_op("GatherND", 11, "batch_dims", import_gather_nd),
    define_op("Scatter", 9, "axis", import_scatter_elements),
    define_op("ScatterElements", 11, "axis reduction", import_scatter_elements),
    define_op("ScatterND", 11, "reduction", import_scatter_nd),
    define_op("TensorScatter", 24, "axis mode", import_tensor_scatter),
    define_op("OneHot", 9, "axis", import_one_hot),
    define_op("Trilu", 14, "upper", import_trilu),
    define_op("ReverseSequence", 10, "batch_axis time_axis", import_reverse_sequence),
    define_op("NonZero", 9, "", |n| Ok(emit_non_zero(n, n.get_input(0)?))),
    define_op("Compress", 9, "axis", import_compress),
    define_multi_output_op("TopK", 1, "axis k largest sorted", import_top_k),
    define_multi_output_op("Unique", 11, "axis sorted", import_unique),
];

fn import_gather_nd(node: &Node) -> Result<Tensor> {
    let batch_axes = node.get_attribute_since(12, "batch_dims", 0_i64)?;
    ensure!(batch_axes >= 0, "batch_dims is negative");
    Ok(ops::gather_nd(node, node.get_input(0)?, &read_index_tuples(node)?, batch_axes as usize)?)
}

/// The second input, with the extent of its last axis made static.
fn read_index_tuples(node: &Node) -> Result<Tensor> {
    node.fix_last_extent(1, "the length of the index tuples")
}

/// Scatters the third input into the first with `operator`, combining as the node says.
fn import_scatter(
    node: &Node,
    operator: impl Fn(&Tensor, &Tensor, Option<Reducer>) -> ops::Result<Tensor>,
) -> Result<Tensor> {
    use Reducer::*;
    let (x, updates) = (node.get_input(0)?, node.get_input(2)?);
    let reducers = [("none", None), ("add", Some(Sum)), ("mul", Some(Product)), ("max", Some(Max)), ("min", Some(Min))];
    if node.get_attribute_since(29, "reduction", "")? != "mean" {
        let reducer = match node.opset {
            ..16 => None,
            16..18 => node.get_enum_attribute("reduction", &reducers[..3])?,
            _ => node.get_enum_attribute("reduction", &reducers)?,
        };
        return Ok(operator(x, updates, reducer)?);
    }
    ensure_numeric(x)?;
    ensure_same_type([x, updates])?;
    let wide = match x.dtype() {
        dtype if dtype.is_float() => DType::F64,
        dtype if dtype.is_signed() => DType::I64,
        _ => DType::U64,
    };
    let ones = |x: &Tensor| ops::full(x.shape(), Expr::number(wide, 1.0));
    let totals = operator(&ops::cast(x, wide), &ops::cast(updates, wide), Some(Sum))?;
    let counts = operator(&ones(x), &ones(updates), Some(Sum))?;
    Ok(ops::zip(node, "mean", [&totals, &counts], |[total, count]| {
        if wide.is_float() { total / count } else { total.floor_div(count) }.cast(x.dtype())
    })?)
}

fn import_scatter_elements(node: &Node) -> Result<Tensor> {
    let (indices, axis) = (node.get_input(1)?, node.get_attribute_or("axis", 0)?);
    import_scatter(node, |x, updates, reducer| ops::scatter_elements(node, x, indices, updates, axis, reducer))
}

fn import_scatter_nd(node: &Node) -> Result<Tensor> {
    let indices = read_index_tuples(node)?;
    import_scatter(node, |x, updates, reducer| ops::scatter_nd(node, x, &indices, updates, reducer))
}

fn import_tensor_scatter(node: &Node) -> Result<Tensor> {
    let ([cache, update], starts) = (node.get_inputs()?, node.get_optional_input(2)?);
    let (axis, wraps) = (
        node.get_axis_attribute(-2, cache)?,
        node.get_enum_attribute("mode", &[("linear", false), ("circular", true)])?,
    );
    ensure!(
        axis > 0 && update.rank() == cache.rank(),
        "the axis must follow the batch axis of two tensors of one rank"
    );
    require_shape(node, "the update", update, &replace_axis(cache.shape(), axis, &update.shape()[axis]))?;
    starts.map(|starts| require_shape(node, "the write indices", starts, &cache.shape()[..1])).transpose()?;
    let capacity = Expr::from(&cache.shape()[axis]);
    let positions = Tensor::compute("positions", update.shape(), |indices| {
        let cache_index = starts
            .iter()
            .fold(Expr::from(&indices[axis]), |step, starts| step + starts.at(&indices[..1]).cast(DType::I64));
        // A scatter would count a negative index from the end, so it is mapped out of range.
        if wraps {
            cache_index.floor_mod(capacity)
        } else {
            Expr::select(cache_index.less_than(0_i64), capacity, cache_index)
        }
    });
    Ok(ops::scatter_elements(node, cache, &positions, update, axis as i64, None)?)
}

fn import_one_hot(node: &Node) -> Result<Tensor> {
    let [indices, _, off_and_on] = node.get_inputs()?;
    ensure_numeric(indices)?;
    require_shape(node, "the values", off_and_on, &[2.into()])?;
    let (axis, depth) = (
        shape::normalize_axis(node.get_attribute_or("axis", -1)?, indices.rank() + 1)?,
        node.read_count(1, "the depth")?,
    );
    Ok(Tensor::compute("one_hot", &insert_axis(indices.shape(), axis, &depth), |output_indices| {
        let index = indices.at(splice_axis(output_indices, axis, &[])).cast(DType::I64);
        let mut is_hot = index.equals(Expr::from(&output_indices[axis]));
        if node.opset >= 11 {
            is_hot = is_hot | index.equals(Expr::from(&output_indices[axis] - &depth));
        }
        Expr::select(is_hot, off_and_on.at([1]), off_and_on.at([0]))
    }))
}

fn import_trilu(node: &Node) -> Result<Tensor> {
    let (x, upper) = (node.get_input(0)?, node.get_attribute_or("upper", true)?);
    let row = shape::normalize_axis(-2, x.rank())?;
    let diagonal = node.read_optional_scalar(1, "k")?.map_or(Index::ZERO.into(), |k| k.cast(DType::I64));
    Ok(Tensor::compute("trilu", x.shape(), |indices| {
        let offset = Expr::from(&indices[row + 1] - &indices[row]);
        let is_kept = if upper { offset.greater_equal(diagonal) } else { offset.less_equal(diagonal) };
        Expr::select(is_kept, x.at(indices), Expr::number(x.dtype(), 0.0))
    }))
}

fn import_reverse_sequence(node: &Node) -> Result<Tensor> {
    let [x, lengths] = node.get_inputs()?;
    let axes = shape::normalize_axes(
        &[node.get_attribute_or("batch_axis", 1)?, node.get_attribute_or("time_axis", 0)?],
        x.rank().min(2),
    )?;
    let (batch, time) = (axes[0], axes[1]);
    ensure_integer("the lengths", lengths)?;
    require_shape(node, "the lengths", lengths, &x.shape()[batch..=batch])?;
    Ok(Tensor::compute("reverse_sequence", x.shape(), |indices| {
        let (length, step) = (lengths.at([&indices[batch]]).cast(DType::I64), Expr::from(&indices[time]));
        let source = Expr::select(step.less_than(&length), length - 1_i64 - &step, step);
        Expr::with_checked_index(source, &x.shape()[time], "a length is past the time axis", |source| {
            x.at(replace_axis(indices, time, source))
        })
    }))
}

fn emit_non_zero(node: &Node, x: &Tensor) -> Tensor {
    let indices = Tensor::placeholder("non_zero", DType::I64, &[x.rank().into(), node.create_size("count")]);
    node.add_host_op(HostOp::NonZero, vec![x.clone().into()], vec![indices.clone().into()]);
    indices
}

/// The input with the axis to work along, or flattened if the node names none.
fn get_input_and_axis(node: &Node) -> Result<(Tensor, usize)> {
    let x = node.get_input(0)?;
    Ok(match node.get_attribute::<i64>("axis")? {
        Some(_) => (x.clone(), node.get_axis_attribute(0, x)?),
        None => (ops::reshape(node, x, &[x.count_elements()])?, 0),
    })
}

fn import_compress(node: &Node) -> Result<Tensor> {
    let ((x, axis), condition) = (get_input_and_axis(node)?, node.get_input(1)?);
    shape::unpack_shape::<1>("the condition", condition)?;
    // Entries past the end of the axis select nothing.
    let condition = &ops::slice(node, condition, &[ops::Slice::new(0, 0, &x.shape()[axis])], &[])?;
    if node.importer.targets_cpu {
        let selected =
            Tensor::placeholder("selected", x.dtype(), &replace_axis(x.shape(), axis, node.create_size("count")));
        node.add_host_op(HostOp::Compress { axis }, to_values([x, condition.clone()]), to_values([selected.clone()]));
        return Ok(selected);
    }
    Ok(ops::gather(node, &x, &ops::squeeze(node, &emit_non_zero(node, condition), &[0])?, axis as i64)?)
}

fn import_top_k(node: &Node) -> Result<Vec<Tensor>> {
    let x = node.get_input(0)?;
    ensure_numeric(x)?;
    let (axis, largest) = (node.get_axis_attribute(-1, x)?, node.get_attribute_since(11, "largest", true)?);
    // A sorted result serves either way.
    node.get_attribute_since(11, "sorted", true)?;
    let k = if node.opset < 10 { node.require_attribute::<i64>("k")?.into() } else { node.read_count(1, "k")? };
    require!(
        node,
        k.is_in_range(&x.shape()[axis] + 1),
        "cannot take {k} elements on axis {axis} of shape {:?}",
        x.shape()
    );
    let results =
        [x.dtype(), DType::I64].map(|dtype| Tensor::placeholder("top", dtype, &replace_axis(x.shape(), axis, &k)));
    node.add_host_op(
        HostOp::TopK { axis, largest },
        to_values([x.clone(), ops::full(&[], k)]),
        to_values(results.clone()),
    );
    Ok(results.into())
}

fn import_unique(node: &Node) -> Result<Vec<Tensor>> {
    let ((x, axis), count) = (get_input_and_axis(node)?, node.create_size("count"));
    let list = |name, length: &Index| Tensor::placeholder(name, DType::I64, std::slice::from_ref(length));
    let distinct = Tensor::placeholder("distinct", x.dtype(), &replace_axis(x.shape(), axis, &count));
    let results = vec![distinct, list("firsts", &count), list("places", &x.shape()[axis]), list("counts", &count)];
    node.add_host_op(
        HostOp::Unique { axis, sorted: node.get_attribute_or("sorted", true)? },
        to_values([x]),
        to_values(results.clone()),
    );
    Ok(results)
}
