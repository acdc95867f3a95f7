//! The schedule that applies to any function on a GPU: the independent loops of each nest become the threads.

use tilery_ir::{Dimension, Func, LoopKind, Stmt, Thread, Var};
use tilery_schedule::{Result, Schedule};

use crate::cost::gpu::BLOCK_THREAD_COUNT;
use crate::schedule::loops::{fuse_loops, reorder_loops, split_loop, try_steps};

pub fn build_naive_schedule(func: &Func) -> Schedule {
    let mut s = Schedule::new(func.clone());
    func.body.iter().for_each(|stmt| schedule_nest(&mut s, stmt));
    s
}

fn schedule_nest(s: &mut Schedule, stmt: &Stmt) {
    let mut is_scheduled = false;
    stmt.walk(&mut |stmt| is_scheduled |= matches!(stmt, Stmt::Loop(x) if matches!(x.kind, LoopKind::Bound(_))));
    let (mut loops, mut body) = (Vec::new(), std::slice::from_ref(stmt));
    while let [Stmt::Loop(x)] = body
        && x.kind == LoopKind::Serial
    {
        loops.push(x.var.clone());
        body = &x.body;
    }
    if is_scheduled || loops.is_empty() {
        return;
    }
    let (parallel, serial): (Vec<Var>, Vec<Var>) = loops.iter().cloned().partition(|x| s.clone().parallel(x).is_ok());
    // If the parallel loops cannot go outermost, the loops outside their innermost sequence repeat its launch.
    let sequences = loops.split(|var| serial.contains(var));
    let is_bound = sequences.rev().find(|sequence| !sequence.is_empty()).is_some_and(|innermost_sequence| {
        try_steps(s, |s| reorder_loops(s, parallel.iter().chain(&serial)).and_then(|()| bind_to_threads(s, &parallel)))
            || try_steps(s, |s| bind_to_threads(s, innermost_sequence))
    });
    if let ([Stmt::Block(block)], Some(first)) = (body, serial.first()) {
        try_steps(s, |s| s.decompose_reduction(&block.id, first).map(drop));
    }
    if !is_bound && body.len() > 1 {
        body.iter().for_each(|inner| schedule_nest(s, inner));
    }
}

fn bind_to_threads(s: &mut Schedule, loops: &[Var]) -> Result<()> {
    let Some(fused) = fuse_loops(s, loops.to_vec())? else { return Ok(()) };
    let [block, thread] = split_loop(s, &fused, [None, Some(BLOCK_THREAD_COUNT)])?;
    s.bind(&block, Thread::Block(Dimension::X))?;
    s.bind(&thread, Thread::Thread(Dimension::X))
}
