//! Describes a model without compiling it, and without reading its external data.

use std::collections::BTreeMap;

use bytes::Bytes;
use tilery_base::signature::{Declaration, Dimension};
use tilery_graph::Result;

use crate::model::{collect_initializer_names, decode_model};
use crate::operators::normalize_domain;
use crate::proto::{GraphProto, NodeProto, ValueInfoProto};
use crate::types;
use crate::validate::{find_unsupported, has_type};

pub struct Summary {
    pub producer: String,
    /// The version of each domain.
    pub opsets: BTreeMap<String, i64>,
    /// With subgraphs, and with functions inlined.
    pub node_count: usize,
    /// The elements of all initializers and tensor attributes, such as those of `Constant` nodes.
    pub parameter_count: u64,
    /// Those without a default.
    pub inputs: Vec<ValueSummary>,
    pub outputs: Vec<ValueSummary>,
    /// Each unsupported operator, attribute, opset or type, with the locations that use it.
    pub unsupported: BTreeMap<String, Vec<String>>,
}

/// An input or an output.
pub struct ValueSummary {
    pub name: String,
    pub type_name: String,
    /// `None` if the rank is unknown.
    pub shape: Option<Vec<Dimension>>,
}

impl Summary {
    pub fn from_bytes(bytes: Bytes) -> Result<Summary> {
        let (mut model, mut graph) = decode_model(bytes)?;
        let function_nodes = model.functions.iter().flat_map(|function| &function.node);
        let parameter_count =
            function_nodes.map(count_node_parameters).fold(count_graph_parameters(&graph), u64::saturating_add);
        let (unsupported, node_count) = find_unsupported(&mut model, &mut graph)?;
        let defaults = collect_initializer_names(&graph);
        let inputs = graph.input.iter().filter(|input| !defaults.contains(input.name.as_str()));
        Ok(Summary {
            producer: model.producer_name,
            opsets: model.opset_import.iter().map(|x| (normalize_domain(&x.domain).into(), x.version)).collect(),
            node_count,
            parameter_count,
            inputs: inputs.map(summarize_value).collect(),
            outputs: graph.output.iter().map(summarize_value).collect(),
            unsupported,
        })
    }
}

impl From<Declaration> for ValueSummary {
    fn from(Declaration { name, kind, shape }: Declaration) -> ValueSummary {
        let optional = if kind.optional { "optional " } else { "" };
        let sequence = if kind.sequence { "sequence of " } else { "" };
        ValueSummary { name, type_name: format!("{optional}{sequence}{}", kind.dtype), shape }
    }
}

fn summarize_value(value: &ValueInfoProto) -> ValueSummary {
    types::import_declaration(&value.name, value.r#type.as_ref()).map_or_else(
        |_| {
            let type_name = if has_type(value) { "unsupported type" } else { "undeclared type" };
            ValueSummary { name: value.name.clone(), type_name: type_name.into(), shape: None }
        },
        ValueSummary::from,
    )
}

fn count_elements(dims: &[i64]) -> u64 {
    dims.iter().fold(1, |count, extent| count.saturating_mul(*extent.max(&0) as u64))
}

fn count_graph_parameters(graph: &GraphProto) -> u64 {
    let dense = graph.initializer.iter().map(|tensor| count_elements(&tensor.dims));
    let sparse = graph.sparse_initializer.iter().map(|tensor| count_elements(&tensor.dims));
    dense.chain(sparse).chain(graph.node.iter().map(count_node_parameters)).fold(0, u64::saturating_add)
}

fn count_node_parameters(node: &NodeProto) -> u64 {
    let counts = node.attribute.iter().flat_map(|attribute| {
        [
            attribute.t.as_ref().map(|tensor| count_elements(&tensor.dims)),
            attribute.sparse_tensor.as_ref().map(|tensor| count_elements(&tensor.dims)),
            attribute.g.as_ref().map(|graph| count_graph_parameters(graph)),
        ]
    });
    counts.flatten().fold(0, u64::saturating_add)
}
