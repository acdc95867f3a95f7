//! How loops run, and hints that change no result.

use tilery_ir::analysis::RaceChecker;
use tilery_ir::{Annotation, Annotations, Block, BlockId, Buffer, Index, Loop, LoopKind, Prefetch, Stmt, Thread, Var};

use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::trace::args;
use crate::{Handle, Result, Schedule, legality, tree};

impl Schedule {
    /// Shares the loop's iterations among threads.
    pub fn parallel(&mut self, var: &Var) -> Result<()> {
        self.apply_primitive("parallel", args![var], |candidate| set_loop_kind(candidate, var, LoopKind::Parallel))
    }

    /// Runs the loop's iterations as the lanes of vectors. The extent needs a constant bound.
    pub fn vectorize(&mut self, var: &Var) -> Result<()> {
        self.apply_primitive("vectorize", args![var], |candidate| set_loop_kind(candidate, var, LoopKind::Vectorized))
    }

    /// Repeats the loop's body once for each iteration. The extent needs a constant bound.
    pub fn unroll(&mut self, var: &Var) -> Result<()> {
        self.apply_primitive("unroll", args![var], |candidate| set_loop_kind(candidate, var, LoopKind::Unrolled))
    }

    /// Runs the loop's iterations along an axis of a GPU launch.
    pub fn bind(&mut self, var: &Var, thread: Thread) -> Result<()> {
        self.apply_primitive("bind", args![var, thread], |candidate| {
            set_loop_kind(candidate, var, LoopKind::Bound(thread))
        })
    }

    /// Attaches an annotation to a loop or a block. Those of the root block are the function's.
    pub fn annotate(&mut self, target: impl Into<Handle>, key: &str, value: Annotation) -> Result<()> {
        let target = target.into();
        self.apply_primitive("annotate", args![&target, key, &value], |candidate| {
            edit_annotations(candidate, &target, |annotations| _ = annotations.insert(key.into(), value))
        })
    }

    pub fn unannotate(&mut self, target: impl Into<Handle>, key: &str) -> Result<()> {
        let target = target.into();
        self.apply_primitive("unannotate", args![&target, key], |candidate| {
            match edit_annotations(candidate, &target, |annotations| annotations.remove(key))? {
                Some(_) => Ok(()),
                None => bail!(InvalidArgument, "there is no annotation {key:?} here"),
            }
        })
    }

    /// Starts each iteration with a prefetch of the element at the flat `offset` of `buffer`.
    pub fn prefetch(&mut self, var: &Var, buffer: &Buffer, offset: Index) -> Result<()> {
        self.apply_primitive("prefetch", args![var, buffer, &offset], |candidate| {
            let (path, loop_stmt) = candidate.find_loop(var)?;
            if !candidate.func.params.contains(buffer) && !candidate.func.temps.contains(buffer) {
                bail!(InvalidArgument, "the function has no buffer {buffer:?}");
            }
            candidate.check_index(&offset, &tree::get_child_path(&path, 0))?;
            let body = [vec![Prefetch { buffer: buffer.clone(), offset }.into()], loop_stmt.body.clone()].concat();
            candidate.replace_stmt(&path, vec![Loop { body, ..Loop::clone(&loop_stmt) }.into()]);
            candidate.moves_accesses = false;
            Ok(())
        })
    }
}

fn set_loop_kind(candidate: &mut CandidateFunc, var: &Var, kind: LoopKind) -> Result<()> {
    let (path, loop_stmt) = candidate.find_loop(var)?;
    let changed = Stmt::from(Loop { kind, ..Loop::clone(&loop_stmt) });
    candidate.replace_stmt(&path, vec![changed.clone()]);
    candidate.moves_accesses = false;
    legality::check_loop_kind(&candidate.func, &path, &changed, &mut RaceChecker::new(&candidate.func))
}

fn edit_annotations<T>(
    candidate: &mut CandidateFunc,
    target: &Handle,
    edit: impl FnOnce(&mut Annotations) -> T,
) -> Result<T> {
    candidate.moves_accesses = false;
    let (path, output, edited) = match target {
        Handle::Block(id) if *id == BlockId::get_root() => return Ok(edit(&mut candidate.func.annotations)),
        Handle::Block(id) => {
            let (path, block) = candidate.find_block(id)?;
            let mut block = Block::clone(&block);
            (path, edit(&mut block.annotations), block.into())
        }
        Handle::Loop(var) => {
            let (path, loop_stmt) = candidate.find_loop(var)?;
            let mut loop_stmt = Loop::clone(&loop_stmt);
            (path, edit(&mut loop_stmt.annotations), loop_stmt.into())
        }
    };
    candidate.replace_stmt(&path, vec![edited]);
    Ok(output)
}
