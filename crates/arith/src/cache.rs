//! Remembers the solver's results. Each scheduling step analyzes most of a function again, and so repeats its queries.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::{Cond, Interval, Var};

/// A full cache is cleared.
const MAX_ENTRY_COUNT: usize = 4096;

/// Everything that a result depends on, so that a cached one equals a recomputed one.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Query {
    pub cond: Cond,
    pub constraints: Vec<Cond>,
    pub intervals: Vec<(Var, Interval)>,
    /// The variables with symbolic ranges.
    pub ranged_vars: Vec<Var>,
}

thread_local!(static RESULTS: RefCell<FxHashMap<Query, bool>> = RefCell::default());

pub(crate) fn get_or_solve(query: Query, solve: impl FnOnce() -> bool) -> bool {
    RESULTS.with_borrow(|results| results.get(&query).copied()).unwrap_or_else(|| {
        let result = solve();
        RESULTS.with_borrow_mut(|results| {
            if results.len() == MAX_ENTRY_COUNT {
                results.clear();
            }
            results.insert(query, result);
        });
        result
    })
}
