//! Sequences and optionals. A short sequence whose tensors are known is tracked at compile time, and costs nothing at
//! run time.

use std::rc::Rc;

use tilery_base::host::HostOp;
use tilery_graph::{Container, Error, Iteration, Result, Type, Value};
use tilery_ir::te::Tensor;
use tilery_ir::{DType, Index, Scalar};
use tilery_ops::shape::{self, ensure_integer, ensure_same_type};
use tilery_ops::{self as ops, bail, ensure, require};

use super::control::require_tensors;
use super::{Operator, define_op, define_value_op, to_values};
use crate::node::Node;
use crate::proto::GraphProto;
use crate::types;

pub const OPERATORS: &[Operator] = &[
    define_value_op("SequenceEmpty", 11, "dtype", |n| {
        Ok(vec![build_sequence(n, n.get_dtype_attribute("dtype")?.unwrap_or(DType::F32), Vec::new())])
    }),
    define_value_op("SequenceConstruct", 11, "", |n| {
        let parts = n.get_inputs_from(0)?;
        ensure_same_type(&parts)?;
        Ok(vec![build_sequence(n, n.get_input(0)?.dtype(), parts)])
    }),
    define_value_op("SequenceInsert", 11, "", |n| {
        Ok(vec![build_sequence_insert(n, get_sequence_input(n, 0)?, n.get_input(1)?, read_position_input(n, 2)?)?])
    }),
    define_value_op("SequenceErase", 11, "", import_sequence_erase),
    define_op("SequenceAt", 11, "", |n| {
        build_sequence_at(
            n,
            get_sequence_input(n, 0)?,
            &read_position_input(n, 1)?.ok_or_else(|| Error::new_invalid_model("the position is missing"))?,
        )
    }),
    define_op("SequenceLength", 11, "", |n| Ok(build_sequence_length(n, get_sequence_input(n, 0)?))),
    define_value_op("SplitToSequence", 11, "axis keepdims", import_split_to_sequence),
    define_op("ConcatFromSequence", 11, "axis new_axis", import_concat_from_sequence),
    define_value_op("SequenceMap", 17, "body", import_sequence_map),
    define_value_op("Optional", 15, "type", import_optional),
    define_op("OptionalHasElement", 15, "", import_optional_has_element),
    define_value_op("OptionalGetElement", 15, "", import_optional_get_element),
];

/// Longer sequences are left to the runtime, so that building one up stays linear.
const MAX_KNOWN_LENGTH: usize = 256;

fn get_sequence_input<'n>(node: &'n Node, index: usize) -> Result<&'n Container> {
    match node.get_value(index)? {
        Value::Container(container) if container.kind.sequence => Ok(container),
        other => bail!("input {index} must be a sequence, but is a {}", other.get_type()),
    }
}

fn read_position_input(node: &Node, index: usize) -> Result<Option<Tensor>> {
    node.get_optional_input(index)?.map(|position| ensure_integer("positions", position)).transpose()?;
    Ok(node.read_optional_scalar(index, "the position")?.map(|position| ops::full(&[], position.cast(DType::I64))))
}

fn lookup_known_sequence(node: &Node, sequence: &Container) -> Option<Rc<[Tensor]>> {
    node.importer.known_sequences.borrow().get(sequence).cloned()
}

/// Normalizes `position` among `length` tensors, if it is a constant from `-length` to `last`.
fn find_static_index(position: &Tensor, length: usize, last: Option<usize>) -> Option<usize> {
    let position = position.inline_element(&[])?.as_const()?.to_int();
    usize::try_from(if position < 0 { position + length as i128 } else { position })
        .ok()
        .filter(|index| Some(*index) <= last)
}

fn emit_sequence_host_op(node: &Node, op: HostOp, inputs: Vec<Value>, dtype: DType, rank: Option<usize>) -> Container {
    let result = Container::new("sequence", Type { dtype, rank, sequence: true, optional: false });
    node.add_host_op(op, inputs, vec![result.clone().into()]);
    result
}

fn emit_tensor_host_op(node: &Node, op: HostOp, inputs: Vec<Value>, result: Tensor) -> Tensor {
    node.add_host_op(op, inputs, vec![result.clone().into()]);
    result
}

fn build_sequence(node: &Node, dtype: DType, parts: Vec<Tensor>) -> Value {
    let rank = parts.first().map(|part| part.rank());
    let result = emit_sequence_host_op(node, HostOp::SequenceConstruct, to_values(parts.clone()), dtype, rank);
    if parts.len() <= MAX_KNOWN_LENGTH {
        node.importer.known_sequences.borrow_mut().insert(result.clone(), parts.into());
    }
    result.into()
}

fn build_sequence_insert(node: &Node, sequence: &Container, part: &Tensor, position: Option<Tensor>) -> Result<Value> {
    let Type { dtype, rank, .. } = sequence.kind;
    ensure!(part.dtype() == dtype, "cannot insert {} into a sequence of {dtype}", part.dtype());
    if let Some(parts) = lookup_known_sequence(node, sequence)
        && let Some(index) = position
            .as_ref()
            .map_or(Some(parts.len()), |position| find_static_index(position, parts.len(), Some(parts.len())))
    {
        return Ok(build_sequence(
            node,
            dtype,
            [&parts[..index], std::slice::from_ref(part), &parts[index..]].concat(),
        ));
    }
    let inputs = [sequence.clone().into(), part.clone().into()].into_iter().chain(position.map(Value::from)).collect();
    Ok(emit_sequence_host_op(node, HostOp::SequenceInsert, inputs, dtype, rank.or(Some(part.rank()))).into())
}

fn import_sequence_erase(node: &Node) -> Result<Vec<Value>> {
    let (sequence, position) = (
        get_sequence_input(node, 0)?,
        read_position_input(node, 1)?.unwrap_or_else(|| ops::full(&[], Index::from(-1))),
    );
    let Type { dtype, rank, .. } = sequence.kind;
    if let Some(parts) = lookup_known_sequence(node, sequence)
        && let Some(index) = find_static_index(&position, parts.len(), parts.len().checked_sub(1))
    {
        return Ok(vec![build_sequence(node, dtype, [&parts[..index], &parts[index + 1..]].concat())]);
    }
    Ok(vec![
        emit_sequence_host_op(node, HostOp::SequenceErase, vec![sequence.clone().into(), position.into()], dtype, rank)
            .into(),
    ])
}

fn get_element_rank(container: &Container) -> Result<usize> {
    container.kind.rank.ok_or_else(|| {
        Error::new_needs_call(format!("the rank of the tensors in {:?} is not known", container.id.name()))
    })
}

fn build_sequence_at(node: &Node, sequence: &Container, position: &Tensor) -> Result<Tensor> {
    if let Some(parts) = lookup_known_sequence(node, sequence)
        && let Some(index) = find_static_index(position, parts.len(), parts.len().checked_sub(1))
    {
        return Ok(parts[index].clone());
    }
    let result = node.create_tensor("element", sequence.kind.dtype, get_element_rank(sequence)?);
    Ok(emit_tensor_host_op(node, HostOp::SequenceAt, vec![sequence.clone().into(), position.clone().into()], result))
}

fn build_sequence_length(node: &Node, sequence: &Container) -> Tensor {
    match lookup_known_sequence(node, sequence) {
        Some(parts) => ops::full(&[], Index::from(parts.len())),
        None => emit_tensor_host_op(
            node,
            HostOp::SequenceLength,
            vec![sequence.clone().into()],
            node.create_tensor("length", DType::I64, 0),
        ),
    }
}

fn import_split_to_sequence(node: &Node) -> Result<Vec<Value>> {
    let (x, listed) = (node.get_input(0)?, node.get_optional_input(1)?);
    // Given lengths override keepdims, except for the scalar 1, which PyTorch exports for `unbind`.
    let has_unit_parts =
        |lengths: &Tensor| Ok::<_, Error>(lengths.rank() == 0 && node.read_static_integer(1, "split")? == Some(1));
    let (axis, keep_axis) = (
        node.get_axis_attribute(0, x)?,
        node.get_attribute_or("keepdims", true)? || !listed.map_or(Ok(true), has_unit_parts)?,
    );
    let given = listed.cloned().unwrap_or_else(|| ops::full(&[], Index::ONE));
    ensure_integer("the lengths", &given)?;
    ensure!(given.rank() <= 1, "the lengths must be a scalar or a list, but have shape {:?}", given.shape());
    let Some(lengths) = find_static_lengths(node, &given, &x.shape()[axis]) else {
        let (inputs, rank) =
            (to_values([x.clone(), ops::cast(&given, DType::I64)]), x.rank() - usize::from(!keep_axis));
        return Ok(vec![
            emit_sequence_host_op(node, HostOp::SplitToSequence { axis, keep_axis }, inputs, x.dtype(), Some(rank))
                .into(),
        ]);
    };
    let finished = |part: Tensor| if keep_axis { Ok(part) } else { ops::squeeze(node, &part, &[axis as i64]) };
    let parts = ops::split(node, x, &lengths, axis as i64)?.into_iter().map(finished).collect::<ops::Result<_>>()?;
    Ok(vec![build_sequence(node, x.dtype(), parts)])
}

/// The lengths of the parts, if they are few and depend on no data. A scalar is the length of all but the last.
fn find_static_lengths(node: &Node, given: &Tensor, extent: &Index) -> Option<Vec<Index>> {
    given.count_elements().as_const().filter(|count| *count <= MAX_KNOWN_LENGTH as i64)?;
    let lengths: Vec<Index> = node
        .fold_elements("the lengths", given)
        .ok()?
        .iter()
        .map(|length| node.as_index(length))
        .collect::<Option<_>>()?;
    if given.rank() == 1 {
        return Some(lengths);
    }
    let (extent, length) =
        (extent.as_const()? as usize, usize::try_from(lengths[0].as_const()?).ok().filter(|length| *length > 0)?);
    let starts = (0..extent).step_by(length);
    (starts.len() <= MAX_KNOWN_LENGTH).then(|| starts.map(|start| length.min(extent - start).into()).collect())
}

fn import_concat_from_sequence(node: &Node) -> Result<Tensor> {
    let (sequence, axis, new_axis) =
        (get_sequence_input(node, 0)?, node.require_attribute("axis")?, node.get_attribute_or("new_axis", false)?);
    if let Some(parts) = lookup_known_sequence(node, sequence) {
        return Ok(if new_axis { ops::stack(node, &parts, axis)? } else { node.concat(&parts, axis)? });
    }
    let rank = get_element_rank(sequence)? + usize::from(new_axis);
    let op = HostOp::ConcatFromSequence { axis: shape::normalize_axis(axis, rank)?, new_axis };
    Ok(emit_tensor_host_op(
        node,
        op,
        vec![sequence.clone().into()],
        node.create_tensor("joined", sequence.kind.dtype, rank),
    ))
}

fn import_sequence_map(node: &Node) -> Result<Vec<Value>> {
    let inputs = (0..node.count_inputs()).map(|index| node.get_value(index)).collect::<Result<Vec<_>>>()?;
    let (count, depth) = (build_sequence_length(node, get_sequence_input(node, 0)?), node.get_depth());
    for other in
        inputs.iter().skip(1).filter_map(|input| if let Value::Container(other) = input { Some(other) } else { None })
    {
        let lengths = node.read_counts(
            "a length",
            &[
                ops::load_scalar("a length", &count)?,
                ops::load_scalar("a length", &build_sequence_length(node, other))?,
            ],
        )?;
        require!(node, lengths[0].equals(&lengths[1]), "the sequences differ in length");
    }
    let mut empty = Vec::new();
    for output in &node.require_attribute::<&GraphProto>("body")?.output {
        empty.push(build_sequence(
            node,
            types::import_declaration(&output.name, output.r#type.as_ref())?.kind.dtype,
            Vec::new(),
        ));
    }
    node.build_loop(&count, &ops::full(&[], Scalar::from(true)), &empty, |iteration, should_continue, accumulated| {
        let argument = |input: &&Value| match node.capture_value(input, depth) {
            Value::Container(sequence) => build_sequence_at(node, &sequence, iteration).map(Value::from),
            tensor => Ok(tensor),
        };
        let results = require_tensors(
            "the body's outputs",
            &node.import_subgraph("body", &inputs.iter().map(argument).collect::<Result<Vec<_>>>()?)?,
        )?;
        let append = |(sequence, result): (&Value, &Tensor)| match sequence {
            Value::Container(sequence) => build_sequence_insert(node, sequence, result, None),
            Value::Tensor(_) => bail!("the results must be sequences"),
        };
        let carried = accumulated.iter().zip(&results).map(append).collect::<Result<_>>()?;
        Ok(Iteration { should_continue: should_continue.clone(), carried, collected: Vec::new() })
    })
}

fn import_optional(node: &Node) -> Result<Vec<Value>> {
    let (content, declared) = (node.get_optional_value(0), node.get_attribute("type")?);
    let kind = match content {
        Some(content) => content.get_type(),
        None => types::import_declaration("type", declared)?.kind,
    };
    let result = Container::new("optional", Type { optional: true, ..kind });
    Ok(node.add_host_op(HostOp::Optional, content.cloned().into_iter().collect(), vec![result.into()]))
}

fn import_optional_has_element(node: &Node) -> Result<Tensor> {
    Ok(match node.get_optional_value(0) {
        Some(value) if value.get_type().optional => emit_tensor_host_op(
            node,
            HostOp::OptionalHasElement,
            vec![value.clone()],
            node.create_tensor("has_element", DType::Bool, 0),
        ),
        value => ops::full(&[], Scalar::from(value.is_some())),
    })
}

fn import_optional_get_element(node: &Node) -> Result<Vec<Value>> {
    let value = node.get_value(0)?;
    let result = match value {
        Value::Container(container @ Container { kind, .. }) if kind.optional => match kind.sequence {
            true => Container::new("element", Type { optional: false, ..*kind }).into(),
            false => node.create_tensor("element", kind.dtype, get_element_rank(container)?).into(),
        },
        _ => return Ok(vec![value.clone()]),
    };
    Ok(node.add_host_op(HostOp::OptionalGetElement, vec![value.clone()], vec![result]))
}
