//! Assembles a graph while a model's nodes are turned into tensor expressions.

mod assumptions;
mod concat;
mod control;
mod evaluate;
mod integers;

use std::cell::{RefCell, RefMut};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_base::host::HostOp;
use tilery_ir::te::{Source, Tensor, sort_topologically};
use tilery_ir::{Constraints, DType, Expr, Index, Var};

pub use self::assumptions::InputSizes;
pub use self::control::Iteration;
use self::evaluate::Evaluator;
use crate::{Action, Container, Error, Graph, HostStep, Input, Intermediate, Output, Result, Value};

pub const MAX_RANK: usize = 32;
pub const MAX_TENSOR_BYTES: i64 = tilery_base::MAX_TENSOR_BYTES as i64;
/// An extent with more atoms than this is replaced by a new size, so that shapes cannot grow with a graph's depth.
const MAX_EXTENT_COMPLEXITY: usize = 24;

/// Collects host steps and assumptions, and answers the size queries of operators.
pub struct Builder {
    inputs: Vec<Input>,
    disable_speculation: bool,
    input_sizes: RefCell<InputSizes>,
    /// The graph, then each subgraph that is being built inside it.
    scopes: RefCell<Vec<Scope>>,
    data_sizes: RefCell<FxHashMap<Var, DataSize>>,
    /// The node being built.
    origin: RefCell<Arc<str>>,
    /// Each tensor seen so far, and whether it depends on no placeholder.
    static_cache: RefCell<FxHashMap<Tensor, bool>>,
    /// The tensors not yet checked against the limits.
    unchecked_tensors: RefCell<Vec<Tensor>>,
    evaluator: RefCell<Evaluator>,
}

/// How many subgraphs enclose a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Depth(usize);

#[derive(Default)]
struct Scope {
    steps: Vec<HostStep>,
    constraints: Constraints,
    /// The values of the enclosing scope that this one uses, in order, and the placeholder for each.
    captured: Vec<Value>,
    placeholders: FxHashMap<Value, Value>,
    /// The integers that host steps have read.
    reads: FxHashMap<Expr, Index>,
}

/// A size that a host step binds.
#[derive(Clone, Copy)]
struct DataSize {
    depth: Depth,
    /// It is the positive or negative part of a signed integer, so no speculated inequality on it is likely to hold.
    is_signed_part: bool,
}

impl Builder {
    pub fn new(inputs: Vec<Input>, input_sizes: InputSizes, disable_speculation: bool) -> Builder {
        let mut scope = Scope::default();
        input_sizes.assumptions().iter().for_each(|assumption| scope.constraints.assume(&assumption.cond));
        Builder {
            inputs,
            disable_speculation,
            input_sizes: input_sizes.into(),
            scopes: vec![scope].into(),
            data_sizes: RefCell::default(),
            origin: RefCell::default(),
            static_cache: RefCell::default(),
            unchecked_tensors: RefCell::default(),
            evaluator: RefCell::default(),
        }
    }

    /// What has been learned about the inputs' sizes so far.
    pub fn input_sizes(&self) -> InputSizes {
        self.input_sizes.borrow().clone()
    }

    pub fn finish_graph(&self, outputs: Vec<Output>, intermediates: Vec<Intermediate>) -> Graph {
        let steps = remove_unused_containers(std::mem::take(&mut self.get_current_scope().steps), &outputs);
        let assumptions = self.input_sizes.borrow().assumptions().to_vec();
        Graph { inputs: self.inputs.clone(), assumptions, steps, outputs, intermediates, has_half_storage_types: true }
    }

    fn get_current_scope(&self) -> RefMut<'_, Scope> {
        RefMut::map(self.scopes.borrow_mut(), |scopes| scopes.last_mut().expect("the outermost scope is never left"))
    }

    pub fn get_depth(&self) -> Depth {
        Depth(self.scopes.borrow().len() - 1)
    }

    /// Builds one node of the model. Its new tensors and steps are labelled `origin`, and checked against the limits.
    /// Small data-independent results are returned constant-folded.
    pub fn build_node(&self, origin: Arc<str>, build: impl FnOnce() -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        let enclosing = self.origin.replace(origin);
        let results =
            build().and_then(|results| results.into_iter().map(|result| self.finalize_value(result)).collect());
        self.origin.replace(enclosing);
        results
    }

    fn finalize_value(&self, value: Value) -> Result<Value> {
        let Value::Tensor(mut tensor) = value else { return Ok(value) };
        let is_static = self.is_static(&tensor);
        self.unchecked_tensors.take().iter().try_for_each(check_limits)?;
        let is_complex = |extent: &Index| extent.count_atoms() > MAX_EXTENT_COMPLEXITY;
        if tensor.shape().iter().any(is_complex) {
            let shape: Vec<Index> = tensor
                .shape()
                .iter()
                .map(|extent| if is_complex(extent) { self.bind_extent_to_size(extent) } else { extent.clone() })
                .collect();
            tensor = Tensor::compute("same", &shape, |indices| tensor.at(indices));
        } else if is_static && let Some(evaluated) = self.try_fold_tensor(&tensor) {
            tensor = evaluated;
        }
        self.is_static(&tensor);
        Ok(tensor.into())
    }

    /// Whether `tensor` depends on no placeholder. Sets the origin of each stage that it visits for the first time.
    fn is_static(&self, tensor: &Tensor) -> bool {
        let mut known = self.static_cache.borrow_mut();
        for new in sort_topologically(std::slice::from_ref(tensor), |tensor| known.contains_key(tensor)) {
            if known.contains_key(&new) {
                continue;
            }
            let is_static = match new.source() {
                Source::Placeholder | Source::External(_) => false,
                Source::Constant(_) => true,
                Source::Compute(_) | Source::Update(_) => {
                    new.set_origins(vec![self.origin.borrow().clone()]);
                    new.inputs().iter().all(|input| known[input])
                }
            };
            self.unchecked_tensors.borrow_mut().push(new.clone());
            known.insert(new, is_static);
        }
        known[tensor]
    }

    /// A size for the next host step to bind.
    pub fn create_size(&self, name: &str) -> Index {
        self.declare_size(name, false).into()
    }

    fn declare_size(&self, name: &str, is_signed_part: bool) -> Var {
        let mut data_sizes = self.data_sizes.borrow_mut();
        let var = Var::size(&format!("{name}{}", data_sizes.len()));
        data_sizes.insert(var.clone(), DataSize { depth: self.get_depth(), is_signed_part });
        var
    }

    /// A result of the next host step, with new sizes as its shape.
    pub fn create_tensor(&self, name: &str, dtype: DType, rank: usize) -> Tensor {
        Tensor::placeholder(name, dtype, &(0..rank).map(|_| self.create_size("extent")).collect::<Vec<_>>())
    }

    /// Adds a step that binds `outputs`, which are placeholders, and returns them.
    pub fn add_host_op(&self, op: HostOp, inputs: Vec<Value>, outputs: Vec<Value>) -> Vec<Value> {
        self.add_step(Action::Host(op), inputs, outputs.clone());
        outputs
    }

    fn add_step(&self, action: Action, inputs: Vec<Value>, outputs: Vec<Value>) {
        for tensor in inputs.iter().filter_map(Value::as_tensor) {
            self.is_static(tensor);
        }
        let origin = self.origin.borrow().clone();
        self.get_current_scope().steps.push(HostStep { origin, action, inputs, outputs });
    }

    /// A value created at `depth`, captured into the subgraph that is being built.
    pub fn capture_value(&self, value: &Value, depth: Depth) -> Value {
        if depth == self.get_depth() || value.as_tensor().is_some_and(|tensor| self.is_static(tensor)) {
            return value.clone();
        }
        self.scopes.borrow_mut()[depth.0 + 1..]
            .iter_mut()
            .fold(value.clone(), |outer, scope| scope.capture_value(outer))
    }

    pub fn capture_tensor(&self, tensor: &Tensor, depth: Depth) -> Tensor {
        self.capture_value(&tensor.clone().into(), depth).as_tensor().expect("a tensor is captured as one").clone()
    }
}

impl Scope {
    fn capture_value(&mut self, outer: Value) -> Value {
        let placeholder = self.placeholders.entry(outer).or_insert_with_key(|outer| {
            self.captured.push(outer.clone());
            match outer {
                Value::Tensor(tensor) => Tensor::placeholder(tensor.name(), tensor.dtype(), tensor.shape()).into(),
                Value::Container(container) => Container::new(container.id.name(), container.kind).into(),
            }
        });
        placeholder.clone()
    }
}

fn check_limits(tensor: &Tensor) -> Result<()> {
    let shape = tensor.shape();
    if shape.len() > MAX_RANK {
        return Err(Error::new_invalid_model(format!(
            "a tensor has rank {}, but the limit is {MAX_RANK}",
            shape.len()
        )));
    }
    // Zeros and symbols count as one. An extent that overflowed has a variable that is not a size.
    let factor = |extent: &Index| extent.as_const().unwrap_or(1).max(1);
    let bytes = shape.iter().map(factor).fold(tensor.dtype().byte_width() as i64, i64::saturating_mul);
    if bytes > MAX_TENSOR_BYTES || shape.iter().any(|extent| extent.has_var_where(&mut |var| !var.is_size())) {
        return Err(Error::new_invalid_model(format!(
            "a tensor of shape {shape:?} is past the limit of {MAX_TENSOR_BYTES} bytes"
        )));
    }
    Ok(())
}

/// Removes the steps that only pack tensors into containers that nothing uses.
fn remove_unused_containers(mut steps: Vec<HostStep>, outputs: &[Output]) -> Vec<HostStep> {
    let mut used: FxHashSet<Value> = outputs.iter().map(|output| output.value.clone()).collect();
    steps.reverse();
    steps.retain(|step| {
        let only_packs = matches!(step.action, Action::Host(HostOp::SequenceConstruct | HostOp::Optional));
        let is_needed = !only_packs || step.outputs.iter().any(|output| used.contains(output));
        if is_needed {
            used.extend(step.inputs.iter().cloned());
        }
        is_needed
    });
    steps.reverse();
    steps
}
