//! Branches and loops.

use tilery_graph::{Error, Iteration, Result, Value};
use tilery_ir::te::Tensor;
use tilery_ir::{DType, Expr, Index, Scalar};
use tilery_ops::{self as ops, bail, ensure, require};

use super::{Operator, define_multi_output_op, define_value_op, to_values};
use crate::import::get_subgraph_parameters;
use crate::node::Node;
use crate::proto::GraphProto;
use crate::types;

pub const OPERATORS: &[Operator] = &[
    define_value_op("If", 1, "then_branch else_branch", import_if),
    define_value_op("Loop", 1, "body", import_loop),
    define_multi_output_op(
        "Scan",
        8,
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        |n| if n.opset < 9 { import_batched_scan(n) } else { import_scan(n) },
    ),
];

pub(super) fn require_tensors(role: &str, values: &[Value]) -> Result<Vec<Tensor>> {
    let tensor = |value: &Value| match value {
        Value::Tensor(tensor) => Ok(tensor.clone()),
        _ => bail!("{role} must be tensors, but one is a {}", value.get_type()),
    };
    values.iter().map(tensor).collect()
}

fn import_if(node: &Node) -> Result<Vec<Value>> {
    let name = |holds: bool| if holds { "then_branch" } else { "else_branch" };
    [true, false].into_iter().try_for_each(|holds| node.require_attribute::<&GraphProto>(name(holds)).map(drop))?;
    node.build_if(node.get_input(0)?, |holds| node.import_subgraph(name(holds), &[]))
}

fn import_loop(node: &Node) -> Result<Vec<Value>> {
    let limit = node.get_optional_input(0)?.cloned().unwrap_or_else(|| ops::full(&[], Scalar::max_value(DType::I64)));
    let start = node.get_optional_input(1)?.cloned().unwrap_or_else(|| ops::full(&[], Scalar::from(true)));
    let initial = (2..node.count_inputs()).map(|index| node.get_value(index).cloned()).collect::<Result<Vec<_>>>()?;
    let parameters = get_subgraph_parameters(node.require_attribute("body")?, 2 + initial.len())?;
    // A body may declare the iteration number and the condition as scalars or as vectors of one element.
    let reshape_as_declared = |scalar: &Tensor, index: usize| {
        let declaration = types::import_declaration("", parameters[index].r#type.as_ref());
        let is_vector = declaration.is_ok_and(|declaration| declaration.kind.rank > Some(0));
        if is_vector { ops::unsqueeze(scalar, &[0]) } else { Ok(scalar.clone()) }
    };
    node.build_loop(&limit, &start, &initial, |iteration, should_continue, carried| {
        let loop_variables = to_values([reshape_as_declared(iteration, 0)?, reshape_as_declared(should_continue, 1)?]);
        let results = node.import_subgraph("body", &[&loop_variables, carried].concat())?;
        if results.len() <= carried.len() {
            return Err(Error::new_invalid_model(format!(
                "the body must give a condition and {} carried values",
                carried.len()
            )));
        }
        Ok(Iteration {
            should_continue: require_tensors("conditions", &results[..1])?.remove(0),
            carried: results[1..=carried.len()].to_vec(),
            collected: require_tensors("the scan outputs", &results[carried.len() + 1..])?,
        })
    })
}

/// A list attribute with `count` entries, all zero by default.
fn get_list_attribute(node: &Node, name: &str, count: usize) -> Result<Vec<i64>> {
    let entries = node.get_attribute_or(name, vec![0; count])?;
    ensure!(entries.len() == count, "{name} must have {count} entries, but is {entries:?}");
    Ok(entries)
}

/// The inputs from `first` on, as the states and the tensors to scan.
fn split_scan_inputs(node: &Node, first: usize) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let (mut states, count) =
        (node.get_inputs_from(first)?, node.get_positive_attribute("num_scan_inputs", None)? as usize);
    ensure!(count <= states.len(), "num_scan_inputs is {count}, but there are {} inputs", states.len());
    let scanned = states.split_off(states.len() - count);
    Ok((states, scanned))
}

/// Runs `body` on the states and on one slice of each of `scanned`, whose first axes must agree.
pub(super) fn scan_first_axes(
    node: &Node,
    states: &[Tensor],
    scanned: &[Tensor],
    body: impl Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    ensure!(scanned.iter().all(|x| x.rank() > 0), "cannot scan a scalar");
    let (length, depth) = (&scanned[0].shape()[0], node.get_depth());
    for x in scanned {
        require!(node, x.shape()[0].equals(length), "cannot scan lengths {length} and {} together", x.shape()[0]);
    }
    node.build_scan(length, states, |iteration, states| {
        let slice = |x: &Tensor| ops::gather(node, &node.capture_tensor(x, depth), iteration, 0);
        body(states, &scanned.iter().map(slice).collect::<ops::Result<Vec<_>>>()?)
    })
}

fn import_scan_body(node: &Node, states: &[Tensor], slices: &[Tensor]) -> Result<Vec<Tensor>> {
    require_tensors("the body's outputs", &node.import_subgraph("body", &to_values([states, slices].concat()))?)
}

pub(super) fn reverse_if(backwards: bool, x: &Tensor) -> ops::Result<Tensor> {
    if backwards { ops::reverse(x, &[0]) } else { Ok(x.clone()) }
}

fn import_scan(node: &Node) -> Result<Vec<Tensor>> {
    let (states, mut scanned) = split_scan_inputs(node, 0)?;
    let count = scanned.len();
    let (axes, directions) = (
        get_list_attribute(node, "scan_input_axes", count)?,
        get_list_attribute(node, "scan_input_directions", count)?,
    );
    for ((x, axis), direction) in scanned.iter_mut().zip(axes).zip(directions) {
        *x = reverse_if(direction != 0, &ops::move_axis(x, axis, 0)?)?;
    }
    let mut results =
        scan_first_axes(node, &states, &scanned, |states, slices| import_scan_body(node, states, slices))?;
    let count = results.len() - states.len();
    let (axes, directions) = (
        get_list_attribute(node, "scan_output_axes", count)?,
        get_list_attribute(node, "scan_output_directions", count)?,
    );
    for ((x, axis), direction) in results[states.len()..].iter_mut().zip(axes).zip(directions) {
        *x = ops::move_axis(&reverse_if(direction != 0, x)?, 0, axis)?;
    }
    Ok(results)
}

/// Opset 8 scans each item of a batch by itself, perhaps only up to its own length, and pads its results with zeros.
fn import_batched_scan(node: &Node) -> Result<Vec<Tensor>> {
    let ((states, scanned), lengths) = (split_scan_inputs(node, 1)?, node.get_optional_input(0)?);
    let directions = get_list_attribute(node, "directions", scanned.len())?;
    let batched: Vec<Tensor> = states.iter().chain(&scanned).chain(lengths).cloned().collect();
    scan_first_axes(node, &[], &batched, |_, item| {
        let (own_states, rest) = item.split_at(states.len());
        let (whole, length) = rest.split_at(scanned.len());
        let full_length = whole[0].shape().first().cloned().unwrap_or_default();
        let length = match length {
            [length] => node.read_counts("a length", &[ops::load_scalar("a length", length)?])?.remove(0),
            _ => full_length.clone(),
        };
        require!(node, length.less_equal(&full_length), "a length of {length} is past the sequence axis");
        let used = |(x, direction): (&Tensor, &i64)| {
            reverse_if(*direction != 0, &ops::slice(node, x, &[ops::Slice::new(0, 0, &length)], &[])?)
        };
        let used = whole.iter().zip(&directions).map(used).collect::<ops::Result<Vec<_>>>()?;
        let mut results =
            scan_first_axes(node, own_states, &used, |states, slices| import_scan_body(node, states, slices))?;
        for x in &mut results[states.len()..] {
            let mut margins = vec![[Index::ZERO, Index::ZERO]; x.rank()];
            margins[0][1] = &full_length - &x.shape()[0];
            *x = ops::pad(node, x, &margins, &ops::PadMode::Constant(Expr::number(x.dtype(), 0.0)))?;
        }
        Ok(results)
    })
}
