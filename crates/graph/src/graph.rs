use std::sync::Arc;

use bytes::Bytes;
use tilery_base::host::HostOp;
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Var};

use crate::Value;

/// Outputs as tensor expressions of inputs, constants and the results of host steps.
///
/// Inputs and results are placeholders. Giving one its value *binds* it: the dtype and rank must match, an extent that
/// is a single unbound size takes the actual extent, and every other extent must equal the actual one. A subgraph sees
/// the sizes that were bound before its step, and its own sizes are rebound each time it runs.
///
/// A graph *accepts* a call that feeds exactly its inputs, if they bind, have their specialized contents, and satisfy
/// the assumptions. No expression then reads out of bounds, provided that each is computed after the steps that precede
/// the first step to need it.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub inputs: Vec<Input>,
    /// On the sizes that the inputs bind. A subgraph has none.
    pub assumptions: Vec<Assumption>,
    /// In the order in which they run.
    pub steps: Vec<HostStep>,
    /// Any value may be an output, more than once: a constant or an input too.
    pub outputs: Vec<Output>,
    /// The output tensors of the model's nodes, in order. Any of them can be made a graph output. A subgraph lists
    /// none.
    pub intermediates: Vec<Intermediate>,
    /// Whether float16 and bfloat16 are only storage types, as in a model. A user's tensor expression keeps its types.
    pub has_half_storage_types: bool,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub name: String,
    pub value: Value,
    /// The contents that this graph is specialized for.
    pub specialized_contents: Option<Bytes>,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub name: String,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub struct Intermediate {
    pub node: Arc<str>,
    pub name: String,
    pub tensor: Tensor,
}

#[derive(Clone, Debug)]
pub struct Assumption {
    pub cond: Cond,
    /// Names the node and what it needs, for when no other variant can be made.
    pub message: String,
}

#[derive(Clone, Debug)]
pub struct HostStep {
    /// The model's node, to begin error messages with.
    pub origin: Arc<str>,
    pub action: Action,
    /// Any values, including tensor expressions and constants.
    pub inputs: Vec<Value>,
    /// Bound to the results, in order. A result that does not bind is an error.
    pub outputs: Vec<Value>,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Sets these sizes from the elements of the one input, an int64 vector. A negative element is an error.
    ReadSizes(Vec<Var>),
    /// Stops the run with `message` unless `cond` holds. If it was a speculation, the call may still be valid: run it
    /// again on a variant [without speculation](crate::Specialization::disable_speculation), and prefer that variant
    /// afterwards.
    Require {
        cond: Cond,
        message: String,
        is_speculation: bool,
    },
    Host(HostOp),
    /// The first input is a boolean scalar. The others are the inputs of either branch, whose outputs are the results.
    If {
        then: Box<Graph>,
        otherwise: Box<Graph>,
    },
    /// The inputs are the maximum iteration count (an int64 scalar), the initial condition (a boolean scalar),
    /// `carried` initial values, and values that the body only reads.
    ///
    /// The body takes the same list, but with the iteration index first and the latest of the others. It returns the
    /// continue condition, the next `carried` values, and tensors to collect.
    ///
    /// The results are the last carried values, then each collected tensor stacked along a new first axis. After zero
    /// iterations such a stack is empty, and its unbound sizes are zero.
    Loop {
        body: Box<Graph>,
        carried: usize,
    },
}

impl Graph {
    /// The graph of tensor expressions from `inputs`, which are placeholders, to `outputs`, each under its own name.
    pub fn from_tensors(inputs: &[Tensor], outputs: &[Tensor]) -> Graph {
        let input = |tensor: &Tensor| Input {
            name: tensor.name().into(),
            value: tensor.clone().into(),
            specialized_contents: None,
        };
        let output = |tensor: &Tensor| Output { name: tensor.name().into(), value: tensor.clone().into() };
        Graph {
            inputs: inputs.iter().map(input).collect(),
            outputs: outputs.iter().map(output).collect(),
            ..Graph::default()
        }
    }
}
