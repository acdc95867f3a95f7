//! The schedule that applies to any function on a CPU.

use tilery_base::Target;
use tilery_ir::{Func, Stmt, Var};
use tilery_schedule::Schedule;

use crate::cost::cpu::{INTERLEAVED_SCAN_COUNT, MIN_PARALLEL_ELEMENTS, get_float_lane_count};
use crate::cost::estimate_element_count;
use crate::schedule::loops::{split_loop, try_steps};

/// In each loop nest, vectorizes the innermost loop and parallelizes the outermost, where that is legal.
pub fn build_naive_schedule(func: &Func, target: &Target) -> Schedule {
    let mut s = Schedule::new(func.clone());
    for stmt in &func.body {
        let (mut loops, mut innermost) = (Vec::new(), stmt);
        while let Stmt::Loop(x) = innermost {
            loops.push(x);
            let [only] = &x.body[..] else { break };
            innermost = only;
        }
        let is_large = estimate_element_count(loops.iter().map(|x| &x.extent)) >= MIN_PARALLEL_ELEMENTS;
        let mut vars: Vec<Var> = loops.iter().filter(|x| !x.extent.is_const(1)).map(|x| x.var.clone()).collect();
        if let ([outer @ .., columns], Stmt::Block(_)) = (&mut vars[..], innermost) {
            let is_vectorized = try_steps(&mut s, |s| {
                let [vectors, lanes] = split_loop(s, columns, [None, Some(get_float_lane_count(target))])?;
                s.vectorize(&lanes).map(|()| *columns = vectors)
            });
            // Each step of a scan waits for the one before, so several rows are interleaved.
            if let (Some(rows), false) = (outer.last_mut(), is_vectorized) {
                try_steps(&mut s, |s| {
                    let [row_tiles, row] = split_loop(s, rows, [None, Some(INTERLEAVED_SCAN_COUNT)])?;
                    s.reorder(&[columns.clone(), row.clone()])?;
                    s.unroll(&row).map(|()| *rows = row_tiles)
                });
            }
        }
        if let Some(outermost) = vars.first().filter(|_| is_large && target.threads > 1) {
            try_steps(&mut s, |s| s.parallel(outermost));
        }
    }
    s
}
