//! Edits that run the same statements in another order.

use std::cell::LazyCell;
use std::cmp::Ordering;
use std::ops::Range;

use tilery_ir::analysis::{
    Access, Overlap, StatementContext, collect_accesses, collect_read_buffers, collect_written_buffers,
    find_conflicting_pairs, get_stmt_at_path, may_precede,
};
use tilery_ir::{Buffer, Func};

use super::{is_privatizable, may_conflict};
use crate::error::bail;
use crate::{Result, tree};

/// Checks that the perfect nest at `path` may run its loops in `order`, which lists their current levels.
pub fn check_permutation(func: &Func, path: &[usize], order: &[usize]) -> Result<()> {
    let depth = StatementContext::from_path(func, path).iter_vars.len();
    let reversals = find_reversed_directions(order, depth);
    for buffer in collect_written_buffers(get_stmt_at_path(&func.body, path)) {
        let loop_accesses = collect_accesses(func, path, std::slice::from_ref(&buffer));
        let is_private = LazyCell::new(|| is_privatizable(func, &buffer, depth + order.len() - 1));
        let is_reversed = |a: &Access, b: &Access| {
            Overlap::new(a, b, depth).is_some_and(|overlap| {
                reversals.iter().any(|direction| {
                    !overlap.is_trivially_infeasible(direction) && !*is_private && overlap.allows_direction(direction)
                })
            })
        };
        let mut pairs = find_conflicting_pairs(&loop_accesses).filter(|(a, b)| !a.commutes_with(b));
        if pairs.any(|(a, b)| is_reversed(a, b) || !std::ptr::eq(a, b) && is_reversed(b, a)) {
            return report_dependence_violation(&buffer, "the new order of the loops");
        }
    }
    Ok(())
}

/// The direction vectors that are forward now, and backward once the loops are in `order`.
fn find_reversed_directions(order: &[usize], depth: usize) -> Vec<Vec<(usize, Ordering)>> {
    let mut directions = Vec::new();
    for (new_level, &new_carrier) in order.iter().enumerate() {
        for &old_carrier in order[new_level + 1..].iter().filter(|loop_| **loop_ < new_carrier) {
            let equal =
                (0..old_carrier).chain(order[..new_level].iter().copied()).map(|level| (level, Ordering::Equal));
            let differing = [(old_carrier, Ordering::Less), (new_carrier, Ordering::Greater)];
            directions
                .push(differing.into_iter().chain(equal).map(|(level, ordering)| (depth + level, ordering)).collect());
        }
    }
    directions
}

/// Checks that the perfect nest from `top` to the loop at `path` is equivalent to one nest for the first `cut`
/// statements of its body, then one for the rest.
pub fn check_distribution(func: &Func, top: &[usize], path: &[usize], cut: usize, edit: &str) -> Result<()> {
    let depth = StatementContext::from_path(func, top).iter_vars.len();
    let loop_accesses = collect_accesses(func, top, &collect_written_buffers(get_stmt_at_path(&func.body, top)));
    let is_early = |access: &Access| access.path[path.len()] < cut;
    for (early, late) in find_conflicting_pairs(&loop_accesses) {
        if is_early(early) && !is_early(late) && !early.commutes_with(late) && may_precede(late, early, depth) {
            return report_dependence_violation(&early.buffer, edit);
        }
    }
    Ok(())
}

/// Checks that the child at `child_index` of the statement at `parent` may run on either side of the children `passed`.
pub fn check_sibling_reorder(func: &Func, parent: &[usize], child_index: usize, passed: Range<usize>) -> Result<()> {
    let child_path = tree::get_child_path(parent, child_index);
    let (depth, stmt) =
        (StatementContext::from_path(func, &child_path).iter_vars.len(), get_stmt_at_path(&func.body, &child_path));
    let parent_accesses =
        collect_accesses(func, parent, &[collect_read_buffers(stmt), collect_written_buffers(stmt)].concat());
    for other in parent_accesses.iter().filter(|access| passed.contains(&access.path[parent.len()])) {
        let may_overlap = |access: &Access| may_precede(access, other, depth) || may_precede(other, access, depth);
        if parent_accesses
            .iter()
            .any(|access| access.path.starts_with(&child_path) && may_conflict(access, other) && may_overlap(access))
        {
            return report_dependence_violation(&other.buffer, "passing the statements between the loops");
        }
    }
    Ok(())
}

/// Checks that all instances of the statements for which `is_init` holds may precede the rest of the loop at `path`.
pub fn check_init_hoisting(func: &Func, path: &[usize], is_init: impl Fn(&[usize]) -> bool) -> Result<()> {
    let depth = StatementContext::from_path(func, path).iter_vars.len();
    let loop_accesses = collect_accesses(func, path, &collect_written_buffers(get_stmt_at_path(&func.body, path)));
    let (init, rest): (Vec<&Access>, Vec<&Access>) = loop_accesses.iter().partition(|access| is_init(&access.path));
    for start in init {
        if rest.iter().any(|other| may_conflict(other, start) && may_precede(other, start, depth)) {
            return report_dependence_violation(&start.buffer, "running the init before this loop");
        }
    }
    Ok(())
}

pub(super) fn report_dependence_violation(buffer: &Buffer, edit: &str) -> Result<()> {
    bail!(Dependence, "{edit} may swap a write of an element of {} with another access to it", buffer.name())
}
