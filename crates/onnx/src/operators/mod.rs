//! The one registry of supported operators. Each is built from the operator library, with the meaning of its opset.

mod activation;
mod angle;
mod attention;
mod control;
mod convolution;
mod elementwise;
mod generate;
mod indexing;
mod linear;
mod loss;
mod microsoft;
mod movement;
mod normalize;
mod packing;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sequence;
mod signal;
mod stateful;
mod vision;

use std::collections::BTreeMap;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use tilery_graph::{Error, Result, Value};
use tilery_ir::te::Tensor;

use crate::node::Node;
use crate::proto::{NodeProto, OperatorSetIdProto};

const STANDARD: &str = "ai.onnx";
const MAX_OPSET: i64 = 29;

const STANDARD_GROUPS: &[&[Operator]] = &[
    attention::OPERATORS,
    control::OPERATORS,
    convolution::OPERATORS,
    elementwise::OPERATORS,
    generate::OPERATORS,
    indexing::OPERATORS,
    linear::OPERATORS,
    loss::OPERATORS,
    movement::OPERATORS,
    normalize::OPERATORS,
    packing::OPERATORS,
    quantized::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    sequence::OPERATORS,
    signal::OPERATORS,
    stateful::OPERATORS,
    vision::OPERATORS,
];

static REGISTRY: LazyLock<BTreeMap<&str, BTreeMap<&str, &Operator>>> = LazyLock::new(|| {
    let by_name = |groups: &[&'static [Operator]]| {
        groups.iter().copied().flatten().map(|operator| (operator.name, operator)).collect()
    };
    BTreeMap::from([
        (STANDARD, by_name(STANDARD_GROUPS)),
        ("ai.onnx.preview", by_name(&[attention::PREVIEW_OPERATORS])),
        ("com.microsoft", by_name(microsoft::GROUPS)),
    ])
});

pub struct Operator {
    name: &'static str,
    /// The first opset in which it is supported.
    since: i64,
    /// The attribute names of all opsets, separated by spaces.
    attributes: &'static str,
    /// Two nodes with the same inputs may still differ.
    pub is_random: bool,
    /// Whether an input may be an int4 or uint4 initializer.
    pub accepts_int4: bool,
    build: ImportFn,
}

enum ImportFn {
    Single(fn(&Node) -> Result<Tensor>),
    Multiple(fn(&Node) -> Result<Vec<Tensor>>),
    General(fn(&Node) -> Result<Vec<Value>>),
}

/// An operator with one tensor output.
const fn define_op(
    name: &'static str,
    since: i64,
    attributes: &'static str,
    build: fn(&Node) -> Result<Tensor>,
) -> Operator {
    Operator { name, since, attributes, is_random: false, accepts_int4: false, build: ImportFn::Single(build) }
}

/// An operator with several tensor outputs.
const fn define_multi_output_op(
    name: &'static str,
    since: i64,
    attributes: &'static str,
    build: fn(&Node) -> Result<Vec<Tensor>>,
) -> Operator {
    Operator { name, since, attributes, is_random: false, accepts_int4: false, build: ImportFn::Multiple(build) }
}

/// An operator whose outputs may be sequences and optionals.
const fn define_value_op(
    name: &'static str,
    since: i64,
    attributes: &'static str,
    build: fn(&Node) -> Result<Vec<Value>>,
) -> Operator {
    Operator { name, since, attributes, is_random: false, accepts_int4: false, build: ImportFn::General(build) }
}

impl Operator {
    const fn mark_random(self) -> Operator {
        Operator { is_random: true, ..self }
    }

    const fn accept_int4(self) -> Operator {
        Operator { accepts_int4: true, ..self }
    }

    pub fn iter_attribute_names(&self) -> impl Iterator<Item = &'static str> {
        self.attributes.split_whitespace()
    }

    pub fn import_node(&self, node: &Node) -> Result<Vec<Value>> {
        match self.build {
            ImportFn::Single(build) => Ok(vec![build(node)?.into()]),
            ImportFn::Multiple(build) => Ok(to_values(build(node)?)),
            ImportFn::General(build) => build(node),
        }
    }
}

fn to_values(tensors: impl IntoIterator<Item = Tensor>) -> Vec<Value> {
    tensors.into_iter().map(Value::from).collect()
}

/// The version of each domain that a model or function uses.
pub struct Opsets(FxHashMap<String, i64>);

pub fn normalize_domain(domain: &str) -> &str {
    if domain.is_empty() { STANDARD } else { domain }
}

impl Opsets {
    pub fn new(imports: &[OperatorSetIdProto]) -> Opsets {
        Opsets(imports.iter().map(|import| (normalize_domain(&import.domain).into(), import.version)).collect())
    }
}

/// A node's operator and its standard opset. The operators of other domains build on the newest.
pub fn find_operator(node: &NodeProto, opsets: &Opsets) -> Result<(&'static Operator, i64)> {
    let (domain, name) = (normalize_domain(&node.domain), node.op_type.as_str());
    if domain == "com.microsoft.nchwc" {
        return Err(Error::new_invalid_model(
            "ONNX Runtime laid this model out for one processor; use the original model",
        ));
    }
    let Some(operator) = REGISTRY.get(domain).and_then(|operators| operators.get(name)) else {
        let prefix = if domain == STANDARD { String::new() } else { format!("{domain}.") };
        return Err(Error::new_invalid_model(format!(
            "operator {} is not supported",
            format!("{prefix}{name}").escape_debug()
        )));
    };

    Err(Error::new_invalid_model(match opsets.0.get(domain).copied() {
        // As in ONNX Runtime, whose tools leave out the import of their own domain.
        None if domain != STANDARD => return Ok((operator, MAX_OPSET)),
        None => format!("the model does not say which opset of {domain} it uses"),
        Some(opset) if domain == STANDARD && opset > MAX_OPSET => {
            format!("opset {opset} is not supported; convert the model to opset {MAX_OPSET}")
        }
        Some(opset) if opset < operator.since => format!("operator {name} needs opset {}, not {opset}", operator.since),
        Some(opset) => return Ok((operator, if domain == STANDARD { opset } else { MAX_OPSET })),
    }))
}

/// The supported operators as Markdown, with a table for each domain.
pub fn format_operator_table() -> String {
    let mut text = String::new();
    for (domain, operators) in REGISTRY.iter() {
        text += &format!("\n## Domain `{domain}`\n\n| operator | from opset | attributes |\n|---|---|---|\n");

        for operator in operators.values() {
            let mut attributes: Vec<String> = operator.iter_attribute_names().map(|name| format!("`{name}`")).collect();
            attributes.sort();
            text += &format!("| {} | {} | {} |\n", operator.name, operator.since, attributes.join(", "));
        }
    }
    text
}
