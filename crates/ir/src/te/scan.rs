//! Recurrences along the first axis.

use rustc_hash::FxHashSet;

use super::{Compute, Range, Tensor, Update, sort_topologically};
use crate::{Expr, Index};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidScan(String);

/// The tensor that starts with the rows of `first`, and continues with those of `step`, which reads earlier rows of the
/// result through the placeholder `state`.
///
/// `step` may be elementwise or a reduction. Any stage between `state` and it must be elementwise.
pub fn scan(name: &str, first: &Tensor, step: &Tensor, state: &Tensor) -> Result<Tensor, InvalidScan> {
    let get_row_type =
        |part: &Tensor| part.shape().split_first().map(|(_, get_row_type)| (part.dtype(), get_row_type.to_vec()));
    if get_row_type(state).is_none()
        || get_row_type(first) != get_row_type(state)
        || get_row_type(step) != get_row_type(state)
        || step.shape() != state.shape()
    {
        return Err(InvalidScan(format!("{first:?} and {step:?} must be rows of {state:?}, and the step all of them")));
    }
    let Some(Compute { axes, reduction, body }) = step.as_compute() else {
        return Err(InvalidScan(format!("the step {} must be computed from the state", step.name())));
    };
    let (initial_row_count, body) = (&first.shape()[0], inline_state_consumers(body, step, state)?);
    let (time, constraints) = (Index::from(&axes[0]), step.build_constraints());
    let is_earlier = |load_indices: &[Index]| {
        constraints.with_assumption(&time.greater_equal(initial_row_count)).can_prove(&load_indices[0].less_than(&time))
    };
    if let Some((_, load_indices)) =
        body.collect_loads().into_iter().find(|(read, load_indices)| *read == &**state && !is_earlier(load_indices))
    {
        return Err(InvalidScan(format!(
            "row {time} reads row {} of the state, which may not be earlier",
            load_indices[0]
        )));
    }

    let rest = Range { var: axes[0].duplicate(), extent: &state.shape()[0] - initial_row_count };
    let mut indices: Vec<Index> = axes.iter().map(Index::from).collect();
    indices[0] = initial_row_count + &rest.var;
    let term = body.replace_var(&axes[0], &indices[0]);
    let (value, identity) = match reduction {
        Some(part) => {
            (part.reducer.combine(&state.at(&indices), &term), part.reducer.get_identity(state.dtype()).into())
        }
        None => (term, Expr::number(state.dtype(), 0.0)),
    };
    let initial = Tensor::compute(&format!("{name}_start"), state.shape(), |load_indices| {
        Expr::if_then_else(load_indices[0].less_than(initial_row_count), first.at(load_indices), identity)
    });
    let row_axes =
        axes.iter().zip(state.shape()).skip(1).map(|(var, extent)| Range { var: var.clone(), extent: extent.clone() });
    let loops = [rest].into_iter().chain(row_axes).chain(reduction.iter().flat_map(|part| part.axes.clone())).collect();
    Ok(Tensor::from_update(name, Update { initial, state: state.clone(), loops, checks: Vec::new(), indices, value }))
}

/// `body`, with the stages that depend on `state` inlined.
fn inline_state_consumers(body: &Expr, step: &Tensor, state: &Tensor) -> Result<Expr, InvalidScan> {
    let (mut dependent, mut stages) = (FxHashSet::from_iter([state.clone()]), Vec::new());
    for tensor in sort_topologically(&step.inputs(), |_| false) {
        if tensor.inputs().iter().any(|input| dependent.contains(input)) {
            if tensor.as_compute().is_none_or(|compute| compute.reduction.is_some()) {
                return Err(InvalidScan(format!(
                    "{} reduces the state, which only the step itself may do",
                    tensor.name()
                )));
            }
            dependent.insert(tensor.clone());
            stages.push(tensor);
        }
    }
    let inline = |body: Expr, stage: &Tensor| {
        body.map_loads(&mut |read, indices| (read == &**stage).then(|| stage.inline_element(indices))?)
    };
    Ok(stages.iter().rev().fold(body.clone(), inline))
}
