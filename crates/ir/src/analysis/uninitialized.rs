//! Finds reads of uninitialized elements.
//!
//! That every read follows a write cannot be proved of a recurrence, so this searches for a read instance that provably
//! has none.

use std::rc::Rc;

use super::{Access, StatementContext, are_reads_covered, collect_accesses, may_precede};
use crate::{Cond, Func, Index, Var};

/// The values that the sizes take in the search. They are distinct primes, so no usual tile size divides them.
const SAMPLE_SIZES: [i64; 4] = [67, 71, 73, 79];

/// An instance of a read that precedes every write of its element.
pub struct UninitializedRead {
    /// Its indices are constants.
    pub read: Access,
    pub sizes: Vec<(Var, i64)>,
}

/// Samples the first, middle and last iterations of the loops around each read of a temporary.
pub fn find_uninitialized_read(func: &Func) -> Option<UninitializedRead> {
    let sizes: Vec<(Var, i64)> = func.sizes.iter().cloned().zip(SAMPLE_SIZES.into_iter().cycle()).collect();
    let temp_accesses = collect_accesses(func, &[], &func.temps);
    let writes: Vec<Access> = temp_accesses.iter().filter(|access| access.is_write()).cloned().collect();
    let is_candidate = |read: &&Access| {
        let always_runs =
            read.context.is_guard_exact && read.context.iter_vars.iter().all(|iter_var| iter_var.kind.is_some());
        read.is_read() && always_runs && !are_reads_covered(std::slice::from_ref(read), &writes, 0)
    };
    let is_uninitialized = |instance: &Access| {
        !writes.iter().any(|write| write.buffer == instance.buffer && may_precede(write, instance, 0))
    };
    let read = temp_accesses.iter().filter(is_candidate).find_map(|read| {
        let mut points: Vec<Vec<(Var, i64)>> = generate_sample_points(&read.context, &sizes).collect();
        points.dedup();
        points.iter().filter_map(|point| instantiate_read(read, point)).find(is_uninitialized)
    })?;
    Some(UninitializedRead { read, sizes })
}

/// Selects an iteration of a loop of this extent.
type IterationSelector = fn(i64) -> i64;

/// Values for the sizes and iteration variables: all loops but one are at their first or last iteration.
fn generate_sample_points(context: &StatementContext, sizes: &[(Var, i64)]) -> impl Iterator<Item = Vec<(Var, i64)>> {
    const BOUNDARY_SELECTORS: [IterationSelector; 2] = [|_| 0, |extent| extent - 1];
    const INTERIOR_SELECTORS: [IterationSelector; 2] = [|extent| (extent - 1).min(1), |extent| extent / 2];
    let build_point =
        move |select_default: IterationSelector, varied_level: usize, select_varied: IterationSelector| {
            let mut values = sizes.to_vec();
            for (level, iter_var) in context.iter_vars.iter().enumerate() {
                let extent = iter_var.extent.evaluate(&build_lookup(&values)).filter(|extent| *extent > 0)?;
                values.push((
                    iter_var.var.clone(),
                    if level == varied_level { select_varied(extent) } else { select_default(extent) },
                ));
            }
            Some(values)
        };
    let variations = (0..context.iter_vars.len().max(1)).flat_map(|level| {
        BOUNDARY_SELECTORS.into_iter().chain(INTERIOR_SELECTORS).map(move |selector| (level, selector))
    });
    variations.flat_map(move |(level, select_varied)| {
        BOUNDARY_SELECTORS
            .into_iter()
            .filter_map(move |select_default| build_point(select_default, level, select_varied))
    })
}

/// The instance of `read` at `point`, if its guard holds there.
fn instantiate_read(read: &Access, point: &[(Var, i64)]) -> Option<Access> {
    let value = build_lookup(point);
    read.context.guard.evaluate(&value).filter(|holds| *holds)?;
    let indices = read.indices.iter().map(|index| index.evaluate(&value).map(Index::from)).collect::<Option<_>>()?;
    let mut context = StatementContext::clone(&read.context);
    context.add_guard(&Cond::all(point.iter().map(|(var, coordinate)| Index::from(var).equals(*coordinate))));
    Some(Access { indices, context: Rc::new(context), ..read.clone() })
}

fn build_lookup(values: &[(Var, i64)]) -> impl Fn(&Var) -> Option<i64> {
    |var| Some(values.iter().find(|(known, _)| known == var)?.1)
}
