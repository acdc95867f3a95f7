//! Edits that add or remove a buffer between a write and its reads.

use tilery_ir::analysis::{
    Access, AccessKind, StatementContext, are_reads_covered, collect_accesses, collect_read_buffers,
    compute_privatization_depth, get_stmt_at_path, may_precede,
};
use tilery_ir::{Buffer, Func};

use super::order::report_dependence_violation;
use crate::Result;
use crate::error::bail;

/// `inlined` is `func` with each read of `buffer` replaced by the expression of the block at `path`. Checks that the
/// expression's inputs hold the same values there.
pub fn check_inlining(func: &Func, inlined: &Func, path: &[usize], buffer: &Buffer) -> Result<()> {
    let uses = collect_accesses(func, &[], std::slice::from_ref(buffer));
    for input in
        collect_read_buffers(get_stmt_at_path(&func.body, path)).iter().filter(|input| func.writes_buffer(input))
    {
        let input_accesses = collect_accesses(inlined, &[], std::slice::from_ref(input));
        let is_new = |access: &Access| uses.iter().any(|old| old.is_read() && old.path == access.path);
        let depth = if func.temps.contains(input) {
            compute_privatization_depth(&input_accesses).min(compute_privatization_depth(&uses))
        } else {
            0
        };
        let reads = || input_accesses.iter().filter(|access| access.is_read());
        for write in input_accesses.iter().filter(|access| access.is_write()) {
            let follows_block = reads().any(|read| read.path.starts_with(path) && may_precede(read, write, depth));
            if follows_block && reads().any(|read| is_new(read) && may_precede(write, read, depth)) {
                return report_dependence_violation(input, "inlining");
            }
        }
    }
    Ok(())
}

/// Checks that the statement at `path` copies from `source` all that the next one reads of `cache`, and nothing
/// uninitialized.
pub fn check_copy_in(func: &Func, path: &[usize], source: &Buffer, cache: &Buffer) -> Result<()> {
    let (cached, depth) = collect_sibling_accesses(func, path, cache);
    let source_accesses = collect_accesses(func, &[], std::slice::from_ref(source));
    let copied: Vec<Access> = source_accesses.iter().filter(|access| access.path.starts_with(path)).cloned().collect();
    if !are_reads_covered(&cached, &cached, depth)
        || func.temps.contains(source) && !are_reads_covered(&copied, &source_accesses, 0)
    {
        bail!(
            Coverage,
            "no copy was found that has all the block reads of {}, and only what is written",
            source.name()
        );
    }
    Ok(())
}

/// Checks that the statement after the one at `path` copies from `cache` exactly what that one writes to it.
pub fn check_copy_out(func: &Func, path: &[usize], cache: &Buffer) -> Result<()> {
    let (cached, depth) = collect_sibling_accesses(func, path, cache);
    // With the roles swapped, the copy's reads must cover the writes.
    let swapped = |access: &Access| match access.path.starts_with(path) {
        true => access.is_write().then(|| Access { kind: AccessKind::Read, ..access.clone() }),
        false => Some(Access { kind: AccessKind::Write, path: Vec::new(), ..access.clone() }),
    };
    let swapped: Vec<Access> = cached.iter().filter_map(swapped).collect();
    let copied: Vec<Access> = cached.iter().filter(|access| !access.path.starts_with(path)).cloned().collect();
    // An update leaves its element written, as a store does.
    let as_store = |access: &Access| Access { kind: AccessKind::Write, ..access.clone() };
    let stores: Vec<Access> = cached.iter().filter(|access| access.is_write()).map(as_store).collect();
    if !are_reads_covered(&copied, &stores, depth) || !are_reads_covered(&swapped, &swapped, depth) {
        bail!(Coverage, "which elements the block writes is not known exactly");
    }
    Ok(())
}

/// The accesses to `buffer` in the statement at `path` and its siblings, and the number of iteration variables around
/// them.
fn collect_sibling_accesses(func: &Func, path: &[usize], buffer: &Buffer) -> (Vec<Access>, usize) {
    (
        collect_accesses(func, &path[..path.len() - 1], std::slice::from_ref(buffer)),
        StatementContext::from_path(func, path).iter_vars.len(),
    )
}
