//! Whether values flow through a buffer from one iteration to another.

use super::{Access, AccessKind, MustWriteSet, find_conflicting_pairs, is_loop_carried};
use crate::{Cond, Var};

/// The number of outermost loops of which each iteration could have its own copy of a temporary buffer.
///
/// `accesses` are all those of the buffer in the function. Every read then takes its value from its own iteration.
pub fn compute_privatization_depth(accesses: &[Access]) -> usize {
    let Some(first) = accesses.first() else { return 0 };
    let shared = accesses.iter().map(|access| access.context.compute_common_depth(&first.context)).min().unwrap_or(0);
    let innermost_loop = first.context.iter_vars[..shared].iter().rposition(|iter_var| iter_var.kind.is_some());
    let max_depth = innermost_loop.map_or(0, |level| level + 1);
    let mut depth = (1..=max_depth).rev().find(|depth| are_reads_covered(accesses, accesses, *depth)).unwrap_or(0);
    let has_carried_flow =
        |(a, b): (&Access, &Access), level| (a.is_read() || b.is_read()) && is_loop_carried(a, b, level);
    while depth < max_depth && !find_conflicting_pairs(accesses).any(|pair| has_carried_flow(pair, depth)) {
        depth += 1;
    }
    depth
}

/// Whether each read among `reads` follows a store of its element by one of `writes`, in the same iteration of the
/// `depth` outermost loops.
pub fn are_reads_covered(reads: &[Access], writes: &[Access], depth: usize) -> bool {
    let mut cache: Vec<((usize, usize), MustWriteSet)> = Vec::new();
    reads.iter().filter(|read| read.is_read()).all(|read| {
        let mut sources = Vec::new();
        for (write_index, write) in writes.iter().enumerate() {
            let shared = write.context.compute_common_depth(&read.context);
            let is_store = write.kind == AccessKind::Write && write.buffer == read.buffer;
            if is_store && shared >= depth && write.is_lexically_before(read) {
                let cache_index =
                    cache.iter().position(|(key, _)| *key == (write_index, shared)).unwrap_or_else(|| {
                        cache.push(((write_index, shared), compute_written_prefix(write, depth, shared)));
                        cache.len() - 1
                    });
                sources.push(cache[cache_index].1.build_membership_cond(&read.indices));
            }
        }
        sources.iter().any(|source| can_prove_at_read(read, source))
            || sources.len() != 1 && can_prove_at_read(read, &Cond::any(sources))
    })
}

/// The elements that `write` has stored before a later statement runs under the same `shared` loops. That includes
/// those it stores only in their first iterations, as an init does.
fn compute_written_prefix(write: &Access, depth: usize, shared: usize) -> MustWriteSet {
    let iter_vars = write.context.iter_vars.iter().enumerate().skip(depth);
    let past = iter_vars.filter(|(level, _)| *level >= shared || write.context.is_first_iteration(*level));
    let varying: Vec<Var> = past.map(|(_, iter_var)| iter_var.var.clone()).collect();
    MustWriteSet::from_indices(write, &write.indices, &varying)
}

/// An out-of-bounds read is an error whatever was written, so `read` is assumed to be in bounds.
fn can_prove_at_read(read: &Access, cond: &Cond) -> bool {
    let in_bounds =
        Cond::all(read.indices.iter().zip(read.buffer.shape()).map(|(index, size)| index.is_in_range(size)));
    let is_given =
        |part: &Cond| [&in_bounds, &read.context.guard].iter().any(|given| given.get_conjuncts().contains(part));
    let constraints = read.context.constraints();
    cond.get_conjuncts().iter().all(|part| {
        is_given(part)
            || constraints.can_prove(part)
            || constraints
                .can_refute(&(!part.map_indices(&mut |index| constraints.simplify_index(index)) & in_bounds.clone()))
    })
}
