use std::cell::RefCell;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use rustc_hash::FxHashSet;

use super::descriptor::LoadIndex;
use super::{Descriptor, Reducer};
use crate::{Buffer, Call, CheckedIndex, Constraints, DType, Expr, Index, Scalar, Var};

/// A buffer with a definition of its contents. It keeps alive every tensor that it reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tensor(Buffer);

#[derive(Clone, Debug)]
pub enum Source {
    /// Supplied by the caller.
    Placeholder,
    /// Little-endian and row-major, at any alignment.
    Constant(Bytes),
    Compute(Compute),
    Update(Update),
    /// The call's inputs are tensors, and its output is this tensor.
    External(Call),
}

/// The element at `axes` is `body`, or its reduction.
#[derive(Clone, Debug)]
pub struct Compute {
    pub axes: Vec<Var>,
    pub reduction: Option<Reduction>,
    pub body: Expr,
}

#[derive(Clone, Debug)]
pub struct Reduction {
    pub reducer: Reducer,
    /// Their extents depend on sizes alone.
    pub axes: Vec<Range>,
}

/// A variable that ranges over `0..extent`.
#[derive(Clone, Debug)]
pub struct Range {
    pub var: Var,
    pub extent: Index,
}

/// A scatter or a scan: starts as `initial`, then stores `value` at `indices` for each point of `loops`, in order.
#[derive(Clone, Debug)]
pub struct Update {
    pub initial: Tensor,
    /// A placeholder, through which `value` reads the current contents of the tensor.
    pub state: Tensor,
    pub loops: Vec<Range>,
    /// Data-dependent indices, for `indices` and `value` to use.
    pub checks: Vec<CheckedIndex>,
    pub indices: Vec<Index>,
    pub value: Expr,
}

pub(crate) struct Definition {
    source: Source,
    descriptor: Descriptor,
    is_constant: bool,
    origins: OnceLock<Vec<Arc<str>>>,
}

impl Range {
    pub fn new(name: &str, extent: impl Into<Index>) -> Range {
        Range { var: Var::new(name), extent: extent.into() }
    }
}

impl Tensor {
    pub fn new(name: &str, dtype: DType, shape: Vec<Index>, source: Source) -> Tensor {
        Tensor::from_definition(name, dtype, shape, source, Descriptor::Generic)
    }

    fn from_definition(name: &str, dtype: DType, shape: Vec<Index>, source: Source, descriptor: Descriptor) -> Tensor {
        let is_constant = shape.iter().all(|extent| extent.as_const().is_some()) && source.is_constant();
        let definition = Definition { source, descriptor, is_constant, origins: OnceLock::new() };
        Tensor(Buffer::with_definition(name, dtype, shape, definition))
    }

    pub fn placeholder(name: &str, dtype: DType, shape: &[Index]) -> Tensor {
        Tensor::new(name, dtype, shape.to_vec(), Source::Placeholder)
    }

    /// `data` holds exactly the elements of `shape`.
    pub fn constant(name: &str, dtype: DType, shape: &[usize], data: Bytes) -> Tensor {
        assert_eq!(data.len(), shape.iter().product::<usize>() * dtype.byte_width(), "the data of {name}");
        Tensor::new(name, dtype, shape.iter().map(|&extent| extent.into()).collect(), Source::Constant(data))
    }

    /// The tensor whose element at `indices` is `element(indices)`.
    pub fn compute(name: &str, shape: &[Index], element: impl FnOnce(&[Index]) -> Expr) -> Tensor {
        Tensor::from_body(name, shape, None, |indices, _| element(indices))
    }

    /// The tensor whose element at `indices` reduces `term(indices, reduction_indices)` over the ranges `extents`.
    pub fn reduce(
        name: &str,
        shape: &[Index],
        reducer: Reducer,
        extents: &[Index],
        term: impl FnOnce(&[Index], &[Index]) -> Expr,
    ) -> Tensor {
        let axes: Vec<Range> =
            extents.iter().enumerate().map(|(i, extent)| Range::new(&format!("k{i}"), extent)).collect();
        Tensor::from_body(name, shape, (!axes.is_empty()).then_some(Reduction { reducer, axes }), term)
    }

    fn from_body(
        name: &str,
        shape: &[Index],
        reduction: Option<Reduction>,
        body: impl FnOnce(&[Index], &[Index]) -> Expr,
    ) -> Tensor {
        let axes: Vec<Var> = (0..shape.len()).map(|axis| Var::new(&format!("i{axis}"))).collect();
        let indices: Vec<Index> = axes.iter().map(Index::from).collect();
        let reduction_indices: Vec<Index> =
            reduction.iter().flat_map(|spec| &spec.axes).map(|axis| (&axis.var).into()).collect();
        let body = body(&indices, &reduction_indices);
        Tensor::new(name, body.dtype(), shape.to_vec(), Source::Compute(Compute { axes, reduction, body }))
    }

    pub fn from_update(name: &str, update: Update) -> Tensor {
        Tensor::new(name, update.initial.dtype(), update.initial.shape().to_vec(), Source::Update(update))
    }

    /// The tensor that a read in a tensor expression refers to.
    pub fn from_buffer(buffer: &Buffer) -> Tensor {
        debug_assert!(buffer.definition().is_some(), "{buffer:?} belongs to a function");
        Tensor(buffer.clone())
    }

    pub fn source(&self) -> &Source {
        self.0.definition().map_or(&Source::Placeholder, |definition| &definition.source)
    }

    pub fn as_compute(&self) -> Option<&Compute> {
        if let Source::Compute(compute) = self.source() { Some(compute) } else { None }
    }

    /// The distinct tensors that this one's definition reads.
    pub fn inputs(&self) -> Vec<Tensor> {
        self.source().collect_inputs()
    }

    /// Whether the contents are known at compile time: they depend on no placeholder and no size.
    pub fn is_constant(&self) -> bool {
        self.0.definition().is_some_and(|definition| definition.is_constant)
    }

    /// A new stage with the same expression and with `descriptor`. It has no origins yet.
    pub fn with_descriptor(&self, descriptor: Descriptor) -> Tensor {
        Tensor::from_definition(self.name(), self.dtype(), self.shape().to_vec(), self.source().clone(), descriptor)
    }

    pub fn get_descriptor(&self) -> &Descriptor {
        self.0.definition().map_or(&Descriptor::Generic, |definition| &definition.descriptor)
    }

    /// The first load of `operand` in this stage's expression.
    pub fn find_load(&self, operand: &Buffer) -> Option<LoadIndex> {
        self.as_compute()?.body.collect_loads().iter().position(|(buffer, _)| *buffer == operand)
    }

    pub fn get_operand(&self, load: LoadIndex) -> Option<Tensor> {
        Some(Tensor::from_buffer(self.as_compute()?.body.collect_loads().get(load)?.0))
    }

    /// The same stage with its expressions mapped, or this very tensor if none changes. It keeps its descriptor, so
    /// `map` must keep the order of the loads of a stage that has one.
    pub fn map_exprs(&self, map: &mut impl FnMut(&Expr) -> Expr) -> Tensor {
        let mut changed = false;
        let mut map = |expr: &Expr| {
            let mapped = map(expr);
            changed |= mapped != *expr;
            mapped
        };
        let source = match self.source() {
            Source::Placeholder | Source::Constant(_) => return self.clone(),
            Source::Compute(compute) => Source::Compute(Compute { body: map(&compute.body), ..compute.clone() }),
            Source::Update(update) => {
                let initial = update.initial.redirect_tensor("initial", &mut map);
                let mut check = |check: &CheckedIndex| CheckedIndex { value: map(&check.value), ..check.clone() };
                let checks = update.checks.iter().map(&mut check).collect();
                Source::Update(Update { initial, checks, value: map(&update.value), ..update.clone() })
            }
            Source::External(call) => Source::External(call.map_buffers(|buffer| match buffer.definition() {
                Some(_) => Tensor::from_buffer(buffer).redirect_tensor("argument", &mut map).0,
                None => buffer.clone(),
            })),
        };
        if !changed {
            return self.clone();
        }
        let descriptor = self.get_descriptor().clone();
        let mapped = Tensor::from_definition(self.name(), self.dtype(), self.shape().to_vec(), source, descriptor);
        mapped.set_origins(self.origins().to_vec());
        mapped
    }

    /// The tensor that replaces this one once `map` has redirected its reads. If necessary, a new stage called `name`.
    fn redirect_tensor(&self, name: &str, map: &mut impl FnMut(&Expr) -> Expr) -> Tensor {
        let axes: Vec<Var> = self.shape().iter().map(|_| Var::new("i")).collect();
        let before = self.at(&axes);
        let body = map(&before);
        match body.as_load().filter(|(_, indices)| Some(*indices) == before.as_load().map(|load| load.1)) {
            Some((redirected, _)) if redirected.shape() == self.shape() => Tensor::from_buffer(redirected),
            _ => {
                let source = Source::Compute(Compute { axes, reduction: None, body });
                Tensor::new(name, self.dtype(), self.shape().to_vec(), source)
            }
        }
    }

    /// The ranges of the variables in this tensor's definition.
    pub fn build_constraints(&self) -> Constraints {
        let mut constraints = Constraints::default();
        let ranges: &[Range] = match self.source() {
            Source::Placeholder | Source::Constant(_) | Source::External(_) => &[],
            Source::Compute(compute) => {
                compute.axes.iter().zip(self.shape()).for_each(|(axis, extent)| constraints.bind_var(axis, extent));
                compute.reduction.as_ref().map_or(&[], |reduction| &reduction.axes)
            }
            Source::Update(update) => &update.loops,
        };
        ranges.iter().for_each(|range| constraints.bind_var(&range.var, &range.extent));
        constraints
    }

    /// The element at `indices` with no read of this tensor: the body of an elementwise op, or a constant's value.
    pub fn inline_element(&self, indices: &[Index]) -> Option<Expr> {
        match self.source() {
            Source::Compute(compute) if compute.reduction.is_none() => Some(compute.instantiate_body(indices)),
            Source::Constant(data) => {
                let offset = usize::try_from(Index::flatten(indices, self.shape()).as_const()?).ok()?;
                (offset < data.len() / self.dtype().byte_width())
                    .then(|| Scalar::read_element(self.dtype(), data, offset).into())
            }
            _ => None,
        }
    }

    /// The names of the model nodes that this tensor implements.
    pub fn origins(&self) -> &[Arc<str>] {
        self.0.definition().and_then(|definition| definition.origins.get()).map_or(&[], Vec::as_slice)
    }

    /// Records the origins unless they are already set. Returns whether it did.
    pub fn set_origins(&self, origins: Vec<Arc<str>>) -> bool {
        self.0.definition().is_some_and(|definition| definition.origins.set(origins).is_ok())
    }
}

impl Source {
    fn collect_exprs(&self) -> Vec<&Expr> {
        match self {
            Source::Placeholder | Source::Constant(_) | Source::External(_) => Vec::new(),
            Source::Compute(compute) => vec![&compute.body],
            Source::Update(update) => update.checks.iter().map(|check| &check.value).chain([&update.value]).collect(),
        }
    }

    fn collect_inputs(&self) -> Vec<Tensor> {
        let update = if let Source::Update(update) = self { Some(update) } else { None };
        let call = if let Source::External(call) = self { Some(call) } else { None };
        let loaded = self.collect_exprs().into_iter().flat_map(Expr::collect_loads).map(|(buffer, _)| buffer);
        let read = loaded.chain(call.into_iter().flat_map(Call::iter_inputs)).map(Tensor::from_buffer);
        let mut seen: FxHashSet<Tensor> = update.iter().map(|update| update.state.clone()).collect();
        update
            .map(|update| update.initial.clone())
            .into_iter()
            .chain(read)
            .filter(|tensor| seen.insert(tensor.clone()))
            .collect()
    }

    fn is_constant(&self) -> bool {
        let mut indices: Vec<&Index> = Vec::new();
        match self {
            // A library is opened only where the program runs.
            Source::Placeholder | Source::External(_) => return false,
            Source::Constant(_) => return true,
            Source::Compute(definition) => indices
                .extend(definition.reduction.iter().flat_map(|reduction| &reduction.axes).map(|axis| &axis.extent)),
            Source::Update(definition) => {
                indices.extend(definition.loops.iter().map(|range| &range.extent));
                indices.extend(definition.checks.iter().map(|check| &check.extent).chain(&definition.indices));
            }
        }
        let mut has_size = indices.iter().any(|index| index.has_var_where(&mut Var::is_size));
        for expr in self.collect_exprs() {
            expr.for_each_index(&mut |index| has_size |= index.has_var_where(&mut Var::is_size));
        }
        !has_size && self.collect_inputs().iter().all(Tensor::is_constant)
    }
}

impl Compute {
    /// The body with the axes replaced by `indices`.
    pub fn instantiate_body(&self, indices: &[Index]) -> Expr {
        let value = |var: &Var| self.axes.iter().position(|axis| axis == var).map(|axis| indices[axis].clone());
        self.body.with_renamed_binders().substitute(&value)
    }
}

impl Deref for Tensor {
    type Target = Buffer;
    fn deref(&self) -> &Buffer {
        &self.0
    }
}

/// `roots` and their transitive inputs, each after its inputs. The traversal stops at a tensor for which `is_leaf`
/// holds.
pub fn sort_topologically(roots: &[Tensor], mut is_leaf: impl FnMut(&Tensor) -> bool) -> Vec<Tensor> {
    let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
    let mut pending: Vec<(Tensor, bool)> = roots.iter().rev().map(|root| (root.clone(), false)).collect();
    while let Some((tensor, inputs_are_done)) = pending.pop() {
        if inputs_are_done {
            order.push(tensor);
        } else if seen.insert(tensor.clone()) {
            let inputs = if is_leaf(&tensor) { Vec::new() } else { tensor.inputs() };
            pending.push((tensor, true));
            pending.extend(inputs.into_iter().rev().map(|input| (input, false)));
        }
    }
    order
}

/// Frees a long chain of tensors in a loop, where recursion would overflow the stack.
impl Drop for Definition {
    fn drop(&mut self) {
        thread_local!(static WAITING: RefCell<Option<Vec<Source>>> = const { RefCell::new(None) });
        let source = std::mem::replace(&mut self.source, Source::Placeholder);
        let _ = WAITING.try_with(|waiting| {
            let is_outermost = waiting.borrow().is_none();
            waiting.borrow_mut().get_or_insert_default().push(source);
            if is_outermost {
                let next = || waiting.borrow_mut().as_mut()?.pop();
                std::iter::from_fn(next).for_each(drop);
                waiting.take();
            }
        });
    }
}
