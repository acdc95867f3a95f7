//! Branches and loops.

use tilery_base::host::HostOp;
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, DType, Expr, Index, Scalar};
use tilery_ops::{self as ops, SizeAnalyzer, bail, ensure};

use super::{Builder, Scope, remove_unused_containers};
use crate::{Action, Container, Error, ErrorKind, Graph, Input, Output, Result, Type, Value};

/// Scans of at most this many steps are unrolled.
const MAX_UNROLLED_STEPS: i64 = 2;

/// The results of one iteration of a loop's body.
pub struct Iteration {
    /// A boolean scalar.
    pub should_continue: Tensor,
    pub carried: Vec<Value>,
    pub collected: Vec<Tensor>,
}

/// A completed subgraph's scope and outputs.
struct Subgraph {
    scope: Scope,
    outputs: Vec<Value>,
}

impl Subgraph {
    /// The graph that takes `params`, then placeholders for the `captured` values of the enclosing scope.
    fn into_graph(mut self, params: Vec<Value>, captured: &[Value]) -> Box<Graph> {
        let values = params.into_iter().chain(captured.iter().map(|outer| self.scope.capture_value(outer.clone())));
        let inputs = values.map(|value| Input { name: String::new(), value, specialized_contents: None }).collect();
        let outputs: Vec<Output> =
            self.outputs.into_iter().map(|value| Output { name: String::new(), value }).collect();
        let steps = remove_unused_containers(self.scope.steps, &outputs);
        Box::new(Graph { inputs, steps, outputs, ..Graph::default() })
    }
}

fn require_bool(role: &str, tensor: &Tensor) -> Result<Tensor> {
    ensure!(tensor.dtype() == DType::Bool, "{role} must be bool, but is {}", tensor.dtype());
    Ok(tensor.clone())
}

impl Builder {
    fn build_subgraph(&self, build: impl FnOnce() -> Result<Vec<Value>>) -> Result<Subgraph> {
        let (constraints, reads) = {
            let enclosing = self.get_current_scope();
            (enclosing.constraints.clone(), enclosing.reads.clone())
        };
        self.scopes.borrow_mut().push(Scope { constraints, reads, ..Scope::default() });
        let outputs =
            build().and_then(|outputs| outputs.into_iter().map(|output| self.finalize_value(output)).collect());
        let scope = self.scopes.borrow_mut().pop().unwrap_or_default();
        Ok(Subgraph { scope, outputs: outputs? })
    }

    /// `extent` if it is bound outside the subgraph that it came from, else a new size for the next step to bind.
    fn export_extent(&self, extent: &Index) -> Index {
        let is_inner = extent.has_var_where(&mut |var| {
            self.data_sizes.borrow().get(var).is_some_and(|size| size.depth > self.get_depth())
        });
        if is_inner { self.create_size("extent") } else { extent.clone() }
    }

    /// A placeholder that either value can bind, if they have the same rank.
    fn unify_values(&self, a: &Value, b: &Value) -> Result<Option<Value>> {
        let (first, second) = (a.get_type(), b.get_type());
        let is_compatible = first.dtype == second.dtype && first.sequence == second.sequence;
        ensure!(is_compatible, "one value must not be both a {first} and a {second}");
        let (Value::Tensor(a), Value::Tensor(b)) = (a, b) else {
            let kind = Type { rank: first.rank.or(second.rank), optional: first.optional || second.optional, ..first };
            return Ok(Some(Container::new("either", kind).into()));
        };
        let extent = |(a, b): (&Index, &Index)| {
            if self.can_prove(&a.equals(b)) { self.export_extent(a) } else { self.create_size("extent") }
        };
        let shape: Vec<Index> = a.shape().iter().zip(b.shape()).map(extent).collect();
        Ok((a.rank() == b.rank()).then(|| Tensor::placeholder("either", a.dtype(), &shape).into()))
    }

    /// The values that `arm(true)` builds if `condition` holds, else those of `arm(false)`.
    ///
    /// Only one arm is built if the condition is known. An arm with invalid operands fails at run time, when it is
    /// taken.
    pub fn build_if(&self, condition: &Tensor, arm: impl Fn(bool) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        let condition = ops::reshape(self, &require_bool("the condition", condition)?, &[])?;
        let holds = self.fold_element(&condition, &[]);
        if let Some(taken) = holds.as_cond().and_then(|cond| self.decide_cond(&cond)) {
            return arm(taken);
        }
        let is_deferred = |error: &Error| error.kind == ErrorKind::Operands;
        let build_failing_arm = |error: Error, other: &Subgraph| {
            self.build_subgraph(|| {
                self.add_step(
                    Action::Require { cond: Cond::FALSE, message: error.to_string(), is_speculation: false },
                    vec![],
                    vec![],
                );
                Ok(other.outputs.iter().map(|output| self.build_dummy_value(output)).collect())
            })
        };
        let (then, otherwise) = match [true, false].map(|taken| self.build_subgraph(|| arm(taken))) {
            [Ok(then), Ok(otherwise)] => (then, otherwise),
            [Ok(then), Err(error)] if is_deferred(&error) => {
                build_failing_arm(error, &then).map(|otherwise| (then, otherwise))?
            }
            [Err(error), Ok(otherwise)] if is_deferred(&error) => (build_failing_arm(error, &otherwise)?, otherwise),
            [Err(error), Err(other)] => return Err(if is_deferred(&error) { other } else { error }),
            [Err(error), _] | [_, Err(error)] => return Err(error),
        };
        ensure!(then.outputs.len() == otherwise.outputs.len(), "the branches give different numbers of values");
        let results = then.outputs.iter().zip(&otherwise.outputs).map(|(a, b)| self.unify_values(a, b));
        let Some(results) = results.collect::<Result<Option<Vec<Value>>>>()? else {
            let taken = self.require_constants("the condition of branches that give different ranks", &condition)?;
            return arm(taken[0].is_true());
        };
        let only_otherwise =
            otherwise.scope.captured.iter().filter(|outer| !then.scope.placeholders.contains_key(outer));
        let captured: Vec<Value> = then.scope.captured.iter().chain(only_otherwise).cloned().collect();
        let [then, otherwise] = [then, otherwise].map(|arm| arm.into_graph(Vec::new(), &captured));
        self.add_step(Action::If { then, otherwise }, [vec![condition.into()], captured].concat(), results.clone());
        Ok(results)
    }

    /// A dummy value with the type of `value`, for a branch that fails before it returns.
    fn build_dummy_value(&self, value: &Value) -> Value {
        let bind_unreachable = |result: Value| self.add_host_op(HostOp::Optional, Vec::new(), vec![result]).remove(0);
        let Value::Tensor(tensor) = value else {
            return bind_unreachable(Container::new("none", value.get_type()).into());
        };
        let is_bound_outside = |extent: &Index| {
            !extent.has_var_where(&mut |var| {
                self.data_sizes.borrow().get(var).is_some_and(|size| size.depth >= self.get_depth())
            })
        };
        let extent = |extent: &Index| if is_bound_outside(extent) { extent.clone() } else { Index::ZERO };
        bind_unreachable(
            Tensor::placeholder("none", tensor.dtype(), &tensor.shape().iter().map(extent).collect::<Vec<_>>()).into(),
        )
    }

    /// Runs `body` on the iteration index, a true condition and the carried values, while its condition holds and at
    /// most `limit` times. Returns the last carried values, then the collected tensors, each stacked on a new first
    /// axis.
    pub fn build_loop(
        &self,
        limit: &Tensor,
        start: &Tensor,
        initial: &[Value],
        body: impl Fn(&Tensor, &Tensor, &[Value]) -> Result<Iteration>,
    ) -> Result<Vec<Value>> {
        ensure!(limit.dtype() == DType::I64, "the number of iterations must be int64, but is {}", limit.dtype());
        let (limit, start) =
            (ops::reshape(self, limit, &[])?, ops::reshape(self, &require_bool("the condition", start)?, &[])?);
        let iteration = Tensor::placeholder("iteration", DType::I64, &[]);
        // Shapes are first assumed to be loop-invariant; each extent that changes then becomes a dynamic dimension.
        let mut templates = initial.to_vec();
        let (subgraph, carried) = loop {
            let mut carried = Vec::new();
            let subgraph = self.build_subgraph(|| {
                carried = templates
                    .iter()
                    .zip(initial)
                    .map(|(template, first)| self.build_carried_placeholder(template, first))
                    .collect();
                let next = body(&iteration, &ops::full(&[], Scalar::from(true)), &carried)?;
                ensure!(next.carried.len() == carried.len(), "the body must give {} carried values", carried.len());
                let should_continue =
                    ops::reshape(self, &require_bool("the body's condition", &next.should_continue)?, &[])?;
                Ok([should_continue.into()]
                    .into_iter()
                    .chain(next.carried)
                    .chain(next.collected.into_iter().map(Value::from))
                    .collect())
            })?;
            let mut widened = Vec::new();
            for (before, after) in carried.iter().zip(&subgraph.outputs[1..]) {
                let Some(unified) = self.unify_values(before, after)? else {
                    bail!("a carried value changes its rank")
                };
                widened.push(unified);
            }
            let has_converged = widened
                .iter()
                .zip(&templates)
                .zip(initial)
                .all(|((new, old), first)| compute_variation(new, first) == compute_variation(old, first));
            templates = widened;
            if has_converged {
                break (subgraph, carried);
            }
        };

        let is_true =
            |flag: &Value| flag.as_tensor().is_some_and(|flag| self.fold_element(flag, &[]).is_const_value(1.0));
        let runs_to_limit = is_true(&start.clone().into()) && is_true(&subgraph.outputs[0]);
        let known_count = self.fold_element(&limit, &[]).as_index().filter(|_| runs_to_limit);
        let count =
            known_count.map_or_else(|| self.create_size("iterations"), |limit| self.simplify(&limit.clamp_min(0)));
        let stack = |tensor: &Tensor| {
            let shape: Vec<Index> = [count.clone()]
                .into_iter()
                .chain(tensor.shape().iter().map(|extent| self.export_extent(extent)))
                .collect();
            Value::from(Tensor::placeholder("collected", tensor.dtype(), &shape))
        };
        let collected = subgraph.outputs[1 + initial.len()..].iter().filter_map(Value::as_tensor).map(stack);
        let results: Vec<Value> = templates.into_iter().chain(collected).collect();

        let captured = subgraph.scope.captured.clone();
        let params = [vec![iteration.into(), Tensor::placeholder("go_on", DType::Bool, &[]).into()], carried].concat();
        let action = Action::Loop { body: subgraph.into_graph(params, &captured), carried: initial.len() };
        self.add_step(action, [&[limit.into(), start.into()], initial, &captured].concat(), results.clone());
        Ok(results)
    }

    /// A body input with the type of `template`, and new sizes where that differs from the `first` value.
    fn build_carried_placeholder(&self, template: &Value, first: &Value) -> Value {
        let (Value::Tensor(template), Value::Tensor(first)) = (template, first) else {
            return Container::new("carried", template.get_type()).into();
        };
        let extent = |(extent, first): (&Index, &Index)| {
            if extent == first { first.clone() } else { self.create_size("extent") }
        };
        Tensor::placeholder(
            "carried",
            first.dtype(),
            &template.shape().iter().zip(first.shape()).map(extent).collect::<Vec<_>>(),
        )
        .into()
    }

    /// Runs `step` on the int64 scalars `0..length` and the latest states. It returns the next states, then tensors to
    /// collect; so does this, with those stacked. `step` must [capture](Builder::capture_value) every other value it
    /// uses.
    pub fn build_scan(
        &self,
        length: &Index,
        initial: &[Tensor],
        step: impl Fn(&Tensor, &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let checked_step = |iteration: &Tensor, states: &[Tensor]| -> Result<(Vec<Tensor>, Vec<Tensor>)> {
            let mut states = step(iteration, states)?;
            ensure!(states.len() >= initial.len(), "the body must give {} states", initial.len());
            let collected = states.split_off(initial.len());
            Ok((states, collected))
        };
        if let Some(length @ 1..=MAX_UNROLLED_STEPS) = length.as_const() {
            let (mut states, mut rows) = (initial.to_vec(), Vec::new());
            for iteration in 0..length {
                let (next, collected) = checked_step(&ops::full(&[], Index::from(iteration)), &states)?;
                states = next;
                rows.push(collected);
            }
            for output_index in 0..rows[0].len() {
                states.push(ops::stack(
                    self,
                    &rows.iter().map(|row| row[output_index].clone()).collect::<Vec<_>>(),
                    0,
                )?);
            }
            return Ok(states);
        }
        let tensors = |values: &[Value]| values.iter().filter_map(Value::as_tensor).cloned().collect::<Vec<_>>();
        let values = |tensors: &[Tensor]| tensors.iter().cloned().map(Value::from).collect::<Vec<_>>();
        let (limit, start) = (ops::full(&[], Expr::from(length)), ops::full(&[], Scalar::from(true)));
        let results = self.build_loop(&limit, &start, &values(initial), |iteration, should_continue, states| {
            let (states, collected) = checked_step(iteration, &tensors(states))?;
            Ok(Iteration { should_continue: should_continue.clone(), carried: values(&states), collected })
        })?;
        Ok(tensors(&results))
    }
}

/// The type of a carried value, and which of its extents differ from those of `first`.
fn compute_variation(template: &Value, first: &Value) -> (Type, Vec<bool>) {
    let shapes = template.as_tensor().zip(first.as_tensor());
    let differ =
        shapes.iter().flat_map(|(template, first)| template.shape().iter().zip(first.shape())).map(|(a, b)| a != b);
    (template.get_type(), differ.collect())
}
